"""The native scorer. Everything else about the package is in pyproject.toml."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "kernelrank.models.native",
            sources=["models/native.c", "models/machine.c"],
            depends=["models/machine.h", "models/lanes.h", "models/prune.h", "models/walk.h"],
            # A fused multiply-add rounds differently, which would move a feature across a threshold.
            extra_compile_args=[
                "-O3",
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fno-trapping-math",
                "-Wno-psabi",
            ],
            libraries=["m"],
            optional=True,  # without a compiler, models are scored with NumPy and say so
        )
    ]
)
