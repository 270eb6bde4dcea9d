"""Rankers in hipDNN's own form: their files, their features and their scores."""
