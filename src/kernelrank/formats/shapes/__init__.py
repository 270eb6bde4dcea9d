"""Shape lists."""

from kernelrank.formats.shapes.read import read_shapes
from kernelrank.formats.shapes.record import Shapes

__all__ = ["Shapes", "read_shapes"]
