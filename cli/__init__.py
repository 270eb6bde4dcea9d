"""The kernelrank command."""
