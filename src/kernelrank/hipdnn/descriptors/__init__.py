"""A descriptor tree, read as hipDNN's loader reads it."""
