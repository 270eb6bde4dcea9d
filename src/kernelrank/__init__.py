"""Time GPU kernels, learn to rank them, and launch the best one for each shape."""

__version__ = "0.1.0"
