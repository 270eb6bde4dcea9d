"""Measuring a model on test problems, beside its baselines, and reporting the result."""
