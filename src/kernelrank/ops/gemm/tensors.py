"""BLAS shows a matrix with its fastest axis first, which is NumPy's Fortran order."""

from kernelrank.ops.view import View

VIEW = View("in Fortran order", "contiguous", customary=True)
