"""hipDNN's graphs, and the variables that it binds for them."""
