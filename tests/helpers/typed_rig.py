"""A rig with the outputs `y` and `z` of any type, whose reference and kernels are played from the host.

As a program, it plants faults in every type: `python -m helpers.typed_rig DEVICE FOLDER`.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np

from kernelrank.backends.compiled.build import build
from kernelrank.backends.compiled.builtin import KERNELS
from kernelrank.backends.compiled.launcher import Launcher
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.targets import find_target
from kernelrank.collector.rig import Rig
from kernelrank.core.records.dtypes import ELEMENT_BITS, size_in_bytes
from kernelrank.devices.discovery import find_card, open_device
from kernelrank.ops.parse import parse_problem

FLOAT8 = {
    "fp8": "float8_e4m3fn", "bf8": "float8_e5m2", "fp8_fnuz": "float8_e4m3fnuz", "bf8_fnuz": "float8_e5m2fnuz",
}  # fmt: skip
NARROW = [*FLOAT8, "fp4", "int8", "int4"]
_ML_DTYPES = {ours: getattr(ml_dtypes, name) for ours, name in (FLOAT8 | {"bf16": "bfloat16"}).items()}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_NIBBLES = {"fp4": np.concatenate([_E2M1, -_E2M1]), "int4": np.r_[0:8, -8:0]}

_CATALOG = """
format = "kernelrank-catalog"
version = 1
op = "typed"
variables = ["dtype", "n", "low", "high"]
families = [{{ label = "k", steps = ["k"] }}]
references = [{{ label = "reference", steps = ["reference"] }}]

[tensors]
x.shape = ["n"]
ranged = {{ shape = ["n"], range = ["low", "high"] }}
y = {{ shape = ["n"], output = true }}
z = {{ shape = ["n"], output = true }}

[kernels.k]
{source}
args = ["*int32 y", {count}"*int32 z"]

[kernels.reference]
{source}
args = ["*int32 expected_y", {count}"*int32 expected_z"]
"""


def decode(dtype, data, count):
    if dtype in _NIBBLES:
        pairs = np.frombuffer(data, np.uint8)
        return _NIBBLES[dtype][np.stack([pairs & 15, pairs >> 4], 1).ravel()[:count]]
    if dtype in _ML_DTYPES:
        return np.frombuffer(data, _ML_DTYPES[dtype]).astype(np.float64)
    return np.frombuffer(data, dtype.replace("fp", "float"))


def values_of(dtype):
    """Every finite value of a type of up to 8 bits."""
    values = decode(dtype, bytes(range(256)), 512).astype(float)
    return np.unique(values[np.isfinite(values)])


def encode(dtype, values):
    """The bytes of the nearest values."""
    if dtype in NARROW:
        values = np.clip(values, *values_of(dtype)[[0, -1]])
    if dtype in _NIBBLES:
        codes = np.abs(np.r_[values, [0] * (len(values) % 2)][:, None] - _NIBBLES[dtype]).argmin(1)
        return (codes[::2] | codes[1::2] << 4).astype(np.uint8).tobytes()
    if dtype in _ML_DTYPES:
        return np.asarray(values).astype(_ML_DTYPES[dtype]).tobytes()
    return (np.rint(values) if dtype == "int8" else values).astype(dtype.replace("fp", "float")).tobytes()


class TypedRig:
    def __init__(self, card, folder):
        source = f'triton = "{KERNELS}/checks.py:checksum"\nconstants.BLOCK = 8192\noptions.num_warps = 8\ngrid = [1]'
        parts = {"source": source, "count": ""}
        if card.kind == "cpu":
            parts = {"source": f'c = "{KERNELS}/checks.c:checksum"', "count": '"i64 n", '}
        (folder / "typed.toml").write_text(_CATALOG.format(**parts))
        file = read_catalog_file(folder / "typed.toml")
        self.built = build(file, find_target(card.info.arch), folder / "built").built
        self.device = open_device(card)
        self.launcher, self.stream, self.rig = (
            Launcher(self.built, self.device),
            self.device.create_stream(),
            None,
        )

    def _time(self, shots, overlap):
        """In place of the timer, behind whose gate the host could not write."""
        for shot in shots:
            shot.before()
            shot.launch.run(shot.buffers, self.stream)
            if shot.after:
                shot.after()
        self.device.synchronize(self.stream)
        return [1.0] * len(shots)

    def writer(self, writes):
        """A launch that writes each (buffer, offset, bytes)."""

        def run(buffers, stream):
            self.device.synchronize(stream)
            for name, offset, data in writes:
                self.device.write(buffers[name] + offset, data)
            self.device.synchronize(0)

        return SimpleNamespace(run=run)

    def stage(self, dtype, wanted, count=None, tolerance=None, low=1, high=2):
        expected = dtype if dtype in ("fp64", "int32", "int64") else "fp32"
        limits = {} if tolerance is None else {"relative": tolerance, "absolute": 0}
        self.launcher.built = replace(
            self.built, expected={"reference": dict.fromkeys("yz", expected)}, tolerance=limits
        )
        if self.rig:
            self.rig.release()
        self.rig = Rig(self.launcher, SimpleNamespace(time=self._time), self.stream, 0, False)
        self.dtype, self.count = dtype, count or len(wanted)
        reference = self.writer([(f"expected_{name}", 0, encode(expected, wanted)) for name in "yz"])
        prepare = self.launcher.prepare

        def played(plan, values):
            return reference if plan is self.built.helpers["reference"] else prepare(plan, values)

        with mock.patch.object(self.launcher, "prepare", played):
            problem = {"op": "typed", "dtype": dtype, "n": self.count, "low": low, "high": high}
            self.rig.stage(parse_problem(problem), 0, 1)

    def fault_of(self, *writes):
        return self.rig.check([(self.writer(writes), 0)])[0].fault

    def fault(self, data):
        return self.fault_of(("y", 0, data), ("z", 0, data))

    def read(self, name):
        data = self.device.read(self.rig.buffers[name], size_in_bytes(self.dtype, self.count))
        return decode(self.dtype, data, self.count)


def check_planted_faults(rig, dtype):
    count, element = 5001, size_in_bytes(dtype, 1)
    wanted = np.random.default_rng(0).normal(0, 2, count)
    # Where all ones is a value, the last element has it, so that it would pass if that were its poison.
    all_ones = decode(dtype, b"\xff" * element, 1)[0]
    wanted[-1] = all_ones if np.isfinite(all_ones) else 1
    wanted = wanted.astype(dtype) if dtype in ("int32", "int64") else wanted
    rig.stage(dtype, wanted)
    right, changed = encode(dtype, wanted), wanted.copy()
    changed[777] = -3 if wanted[777] > 0 else 3
    both = [("y", 0, right), ("z", 0, right)]
    assert rig.fault_of(*both) == ""
    stray = b"\xff" if np.isfinite(all_ones) else b"\0"
    for name, other in ("yz", "zy"):
        one = f"1 of {count} elements of {name}"
        assert rig.fault_of(*both, (name, 0, encode(dtype, changed))) == (
            f"its result differs from the reference: {one}"
        )
        assert (
            rig.fault_of((other, 0, right), (name, 0, right[:-element])) == f"it left output unwritten: {one}"
        )
        for offset in (-1, len(right), len(right) + 20_000):
            assert rig.fault_of(*both, (name, offset, stray)) == f"it wrote outside its output {name}"
        assert rig.fault_of(*both, (f"expected_{name}", 0, b"\1\2\3\4")) == "it wrote into or beside an input"
    assert rig.fault_of(*both, ("x", len(right), b"\1")) == "it wrote into or beside an input"
    assert rig.rig.check_reuse([(rig.writer(both), 0)])[0].fault == ""


if __name__ == "__main__":
    typed, done = TypedRig(find_card(sys.argv[1]), Path(sys.argv[2])), []
    for name in ELEMENT_BITS:
        check_planted_faults(typed, name)
        done.append(name)
    print(json.dumps(done))
