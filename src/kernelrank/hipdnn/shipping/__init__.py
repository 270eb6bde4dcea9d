"""Putting one of our models into a descriptor tree, and checking it there."""
