"""The built-in kernels, and the build that turns a catalog file into code objects."""
