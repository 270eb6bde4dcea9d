"""Checking a node before it collects."""
