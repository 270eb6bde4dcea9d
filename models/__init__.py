"""The model file, its scorer, and shipping."""

from kernelrank.models.file import load

__all__ = ["load"]
