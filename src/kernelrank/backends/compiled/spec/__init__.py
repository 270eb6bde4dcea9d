"""Reading a catalog file."""
