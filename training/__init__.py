"""Fitting, evaluating and promoting rankers."""
