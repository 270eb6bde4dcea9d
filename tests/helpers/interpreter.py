"""Runs a GPU catalog's plans on the CPU in Triton's interpreter, in fp16, and prints each one's error.

It is a program of its own, because Triton reads TRITON_INTERPRET once: `python -m helpers.interpreter OP`.
"""

import importlib
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from helpers.shapes import NUMPY, conv, gemm
from kernelrank.backends.compiled.lookup import catalog_file
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.core.records.plan import EXPECTED, WORKSPACE, Values

# Knobs that choose a path through a kernel, where the others only size it.
PATHS = ("algorithm", "volume", "baked_filter", "baked_stride", "turn_a", "turn_b", "vector_dy")


def problems(op):
    if op == "gemm":
        padded = {"m": 72, "n": 40, "k": 776, "batch": 2, "lda": 784, "ldb": 792}
        return [
            gemm("fp16", trans=a + b, **sizes) for a in "NT" for b in "NT" for sizes in (padded, {"k": 7})
        ]
    depthwise = {"c": 16, "k": 16, "groups": 16, "input": [15, 9], "pad": [2, 3], "pad_end": [4, 1]}
    cases = [
        {
            "c": 48,
            "k": 80,
            "groups": 2,
            "input": [19, 9],
            "stride": [2, 1],
            "dilation": [1, 2],
            "pad": [1, 2],
        },
        {"c": 72, "k": 40, "input": [13, 13], "filter": [1, 1]},
        {"c": 3, "k": 24, "input": [19, 17], "pad": [1, 0]},
        {"c": 32, "k": 32, "input": [4, 5, 6], "filter": [2, 3, 2], "pad": [1, 1, 1], "stride": [2, 1, 1]},
        {"c": 24, "k": 21, "input": [9, 7], "stride": [1, 2]},
        {"c": 40, "k": 40, "groups": 10, "input": [7, 9]},
        {"c": 16, "k": 32, "groups": 16, "input": [7, 9], "stride": [2, 1], "pad": [1, 0]},
        {"c": 3, "k": 24, "input": [9, 16], "filter": [3, 8], "stride": [2, 8], "pad": [1, 0]},
        {"c": 5, "k": 10, "groups": 5, "input": [11], "filter": [4]},
        depthwise,
        depthwise | {"filter": [5, 5], "stride": [2, 2]},
        depthwise | {"filter": [9, 2], "dilation": [1, 2]},
        depthwise | {"filter": [9, 2]},
    ]
    return [conv(op, "fp16", n=2, **case) for case in cases]


def accept_numpy():
    """The interpreter expects PyTorch's tensors, and a NumPy that turns an array of one element into an int."""
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *args: None
    patch = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index
    # Without Triton's debug mode its tests for overflow assert nothing, and they take half of the time.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def pointer(array, kind):
    return SimpleNamespace(data_ptr=lambda: array.ctypes.data, dtype=tl.dtype(kind[1:]))


def run(file, label, values, buffers):
    for step in file.plans[label]:
        if not step.kernel:
            buffers[step.args[0].buffer][:] = 0
            continue
        source = file.sources[step.kernel]
        module = importlib.import_module(f"kernelrank.backends.compiled.kernels.{Path(source.path).stem}")
        args = [
            pointer(buffers[arg.buffer], kind) if arg.buffer else values[arg.value]
            for arg, kind in zip(step.args, source.types, strict=True)
        ]
        getattr(module, source.function)[tuple(values[size] for size in step.grid)](*args, **source.constants)


def sample(file, problem, seen):
    """The largest tile of each path that no earlier problem took, and the reference."""
    instances = [
        i for i in (*file.catalog.instances, *file.references.instances) if i.knobs["element"] == "fp16"
    ]
    served = file.catalog.serves([problem])[0]
    fit = {label for label, serves in zip(file.catalog.labels, served, strict=True) if serves}
    fit |= {reference.label for reference in file.references.instances if not reference.refusal(problem)}
    for instance in sorted(instances, key=lambda i: -i.knobs.get("tile_m", 0) * i.knobs.get("tile_n", 0)):
        knobs = instance.knobs
        path = (*map(knobs.get, (*PATHS, "wide")), knobs.get("split_k") == 1, knobs.get("vector") == 8)
        if instance.label in fit and path not in seen:
            seen.add(path)
            yield instance


def main(op):
    accept_numpy()
    file, rng, seen = read_catalog_file(catalog_file(op, "gfx950")), np.random.default_rng(0), set()
    for problem in problems(op):
        values = Values(problem.variables)
        shapes = {name: [values[extent] for extent in tensor.shape] for name, tensor in file.tensors.items()}
        *inputs, output = buffers = {
            name: rng.standard_normal(s).astype(np.float16) for name, s in shapes.items()
        }
        wanted = NUMPY[op](problem, *map(buffers.get, inputs)).ravel()
        for instance in sample(file, problem, seen):
            buffers[output][:] = np.nan
            buffers |= {name: np.full(2**20, np.nan, np.float32) for name in (EXPECTED, WORKSPACE)}
            run(file, instance.label, values, buffers)
            algorithm = instance.knobs.get("algorithm", "reference")
            got = buffers[EXPECTED if algorithm == "reference" else output].ravel()[: wanted.size]
            error = np.abs(got - wanted).max() / np.abs(wanted).max()
            print(json.dumps({"instance": instance.label, "algorithm": algorithm, "error": error}))


if __name__ == "__main__":
    main(sys.argv[1])
