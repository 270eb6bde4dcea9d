"""Convolutions: forward, and the gradients of the input and of the weights."""
