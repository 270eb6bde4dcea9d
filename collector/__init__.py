"""Timing a catalog: runners, checks, workers and Slurm."""
