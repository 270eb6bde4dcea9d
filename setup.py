"""The native scorer. Everything else about the package is in pyproject.toml."""

from setuptools import Extension, setup

NATIVE = "src/kernelrank/models/native"
FLAGS = [
    "-O3",
    "-ffp-contract=off",  # a fused multiply-add rounds differently, which moves features across thresholds
    "-fno-math-errno",  # this and the next let sqrt, ceil and comparisons go into vector lanes
    "-fno-trapping-math",
    "-fno-wrapv",  # Python's own flags have -fwrapv, which slows every indexed loop
    "-Wno-psabi",
]

setup(
    ext_modules=[
        Extension(
            "kernelrank.models.native.extension",
            sources=[f"{NATIVE}/{name}.c" for name in ("extension", "machine")],
            depends=[
                f"{NATIVE}/{name}.h" for name in ("machine", "grid", "lanes", "lexicon", "prune", "walk")
            ],
            extra_compile_args=FLAGS,
            libraries=["m"],
            optional=True,  # without a compiler, models are scored with NumPy and say so
        )
    ]
)
