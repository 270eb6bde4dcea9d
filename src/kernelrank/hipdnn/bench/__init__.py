"""Timing a hipDNN engine's kernels through the user's hipdnn_bench."""
