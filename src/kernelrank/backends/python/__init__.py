"""Kernels that are called from Python, on NumPy arrays or PyTorch tensors."""
