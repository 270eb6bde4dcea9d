"""Dispatches each problem of a shapes file through HIP, and prints what ran and how far off NumPy it was."""

import json
import sys
from pathlib import Path

import numpy as np

from helpers.shapes import conv_shapes, numpy_dgrad
from kernelrank.ops.parse import problem_from_key
from kernelrank.serving import Dispatcher

catalog, model, shapes = sys.argv[1:]
random = np.random.default_rng(0)
with Dispatcher(catalog, model=model, device="hip") as dispatcher:
    device = dispatcher.device
    for problem in map(problem_from_key, Path(shapes).read_text().splitlines()):
        arrays = [random.standard_normal(shape).astype(np.float16) for shape in conv_shapes(problem)]
        dx, w, dy = pointers = [device.allocate(array.nbytes) for array in arrays]
        for pointer, array in zip(pointers, arrays, strict=True):
            device.write(pointer, array.tobytes())
        record = dispatcher.launch(problem.to_json(), dy=dy, w=w, dx=dx)
        device.synchronize(0)
        wanted = numpy_dgrad(problem, arrays[2], arrays[1]).ravel()
        error = np.abs(np.frombuffer(device.read(dx, arrays[0].nbytes), np.float16) - wanted).max()
        print(json.dumps({"source": record.source, "error": float(error / np.abs(wanted).max())}))
