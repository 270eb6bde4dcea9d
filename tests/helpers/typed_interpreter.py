"""Runs the GPU's kernels for any type in Triton's interpreter, and the CPU's on the same bytes. They must agree.

It is a program of its own, because Triton reads TRITON_INTERPRET once: `python -m helpers.typed_interpreter FOLDER`.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from helpers.interpreter import accept_numpy
from helpers.typed_rig import TypedRig
from kernelrank.backends.compiled.builtin import KERNELS
from kernelrank.backends.compiled.checked_tensors import _encoding, checking_kernel
from kernelrank.backends.compiled.kernels import typed_checks
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.core.records.plan import Values
from kernelrank.devices.discovery import find_card

_TYPES = {"i32": "int32", "u32": "uint32", "i64": "int64", "f64": "fp64"}
FILE = read_catalog_file(KERNELS / "typed_checks.gpu.toml")
EXPECTED_TYPES = {"fp64": ["float64"], "int64": ["int64"], "int32": ["int32"], "int8": ["float32", "int32"]}
COUNT, GUARD = 251, 2


def interpret(name, values, buffers):
    (step,) = FILE.plans[name]
    source, args = FILE.sources[step.kernel], []
    for arg, kind in zip(step.args, source.types, strict=True):
        if arg.buffer:
            args.append(
                SimpleNamespace(data_ptr=buffers[arg.buffer].ctypes.data.__int__, dtype=tl.dtype(kind[1:]))
            )
        else:
            number, dtype = (
                np.array([values[arg.value]], _TYPES[kind].replace("fp", "float")),
                tl.dtype(_TYPES[kind]),
            )
            args.append(tl.tensor(TensorHandle(number, dtype), dtype))
    getattr(typed_checks, name)[(values[step.grid[0]],)](*args, **source.constants)


def main(folder):
    accept_numpy()
    launcher, rng = TypedRig(find_card("cpu"), folder).launcher, np.random.default_rng(0)

    def both(name, variables, **buffers):
        twins = {key: array.copy() for key, array in buffers.items()}
        interpret(name, Values(variables), twins)
        checking_kernel(launcher, name, **variables).run(
            {key: a.ctypes.data for key, a in buffers.items()}, 0
        )
        for key, array in buffers.items():
            agree = (
                np.allclose(array, twins[key], 1e-12, 0, True)
                if array.dtype == float
                else (array == twins[key]).all()
            )
            assert agree or array.tobytes() == twins[key].tobytes(), (name, key, variables, array, twins[key])

    for dtype, bits in ELEMENT_BITS.items():
        known = _encoding("x", dtype)._asdict() | {
            "count": COUNT,
            "seed": 2**32 - 5,
            "unset": 0x80,
            "guard": GUARD,
        }
        words = -(-COUNT * bits // 64) + 2 * GUARD
        data = rng.integers(-(2**63), 2**63, words).view(float if dtype == "fp64" else np.int64)
        for uniform in (1, 0) if known["bias"] else (1,):
            both("typed_fill", known | {"uniform": uniform, "low": -6, "high": 4}, data=data)
        for expected in EXPECTED_TYPES.get(dtype, ["float32"]):
            wanted = np.r_[rng.normal(0, 2, COUNT - 3), -1, -1e6, 1e6, 0].astype(expected)
            own = known | {"wide": "64" in expected, "exact": "int" in expected, "guard_byte": 0xA5}
            own |= {"relative": 0.1, "absolute": 0.2}
            summary, missed = np.zeros(2), wanted.copy()
            missed.view(np.uint8)[:16] = 0x80 if own["exact"] else 0xFF
            both("typed_energy", own, wanted=missed, result=summary)
            got = data.view(np.int64).copy()
            for poison in (0, 1):
                got[: GUARD * (1 - poison)] = got[-GUARD - 1 :] = np.frombuffer(b"\xa5" * 8, np.int64)[0]
                result = np.zeros(4, np.int32)
                both(
                    "typed_compare",
                    own | {"poison": poison},
                    data=got,
                    wanted=wanted,
                    mean_square=summary,
                    result=result,
                )
        print(dtype)


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main(Path(sys.argv[1]))
