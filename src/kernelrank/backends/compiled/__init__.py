"""Catalogs of code objects: their file, their build, the built-in kernels, the launcher and the timer."""
