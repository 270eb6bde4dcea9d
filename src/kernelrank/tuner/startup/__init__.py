"""`kernelrank run` puts this folder on PYTHONPATH, for its `sitecustomize`."""
