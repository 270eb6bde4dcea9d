"""hipDNN's descriptors, graphs and model files."""
