"""Choosing what to time when not everything can be."""
