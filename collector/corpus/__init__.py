"""Generating training shapes."""
