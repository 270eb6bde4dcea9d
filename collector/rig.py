"""One problem's tensors on the device, and the check of a launch against the reference, which stays there.

Every buffer lies between guards that are a NaN in every float type, so a kernel that reads past an input spoils
its result, and one that writes past a buffer changes a guard.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kernelrank.backends.compiled.built import ALIGNMENT
from kernelrank.backends.compiled.launcher import Launch, Launcher
from kernelrank.backends.compiled.timer import Runnable, Shot, Timer
from kernelrank.core.errors import InputError
from kernelrank.core.records.dtypes import ELEMENT_BYTES
from kernelrank.core.records.plan import EXPECTED, WORKSPACE, Values
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import Device, DeviceError

INPUTS = "near-normal-1"  # names the fill kernel's recipe, for the revision
GUARD_BYTES = 32_768  # one block of the checksum kernel
POISON = 0xFF
# In the second-highest byte of the element after each input, this makes another NaN. Without it, a kernel that
# overruns both an input and its output could copy one guard onto the other unseen.
_MARK = 0xC1

# An element may be off by relative * |itself| + absolute * the output's root mean square. The first is twice
# the type's rounding. The second covers any order of fp32 sums, and is under what one dropped term of a
# million-term sum would change.
_TOLERANCES = {
    "bf16": {"relative": 2**-7, "absolute": 2**-10},
    "fp16": {"relative": 2**-10, "absolute": 2**-10},
    "fp32": {"relative": 2**-16, "absolute": 2**-12},
}

# What one checked launch leaves: wrong, unwritten and stray elements, then checksums of the inputs and of the
# workspace's guards. Kernels want their pointers 16-byte aligned, hence the gaps.
_SLOT = struct.Struct("<3I4xI12xI12x")
_INPUTS_AT, _GUARDS_AT = 16, 32

_PROBE_COUNT = 2**21
_PROBE_SHOTS = 9


class Verdict(NamedTuple):
    """`fault` is empty for a right result. `reading` is the timer's."""

    reading: float | DeviceError
    fault: str


class Region:
    """Device memory that only grows, so that a long sweep does not keep allocating."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.address = self.size = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self.release()
            self.address, self.size = self._device.allocate(size), size
        return self.address

    def release(self) -> None:
        if self.size:
            self._device.free(self.address)
        self.address = self.size = 0


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Rig:
    """Call `stage` for a problem, and then `check` for its instances. `buffers` has the tensors' addresses."""

    def __init__(self, launcher: Launcher, timer: Timer, stream: int, seed: int, cold: bool) -> None:
        self._launcher, self._timer, self._stream, self._seed = launcher, timer, stream, seed
        self._built, self._device = launcher.built, launcher.device
        self._regions = {name: Region(self._device) for name in ("in", "out", EXPECTED, WORKSPACE, "results")}
        self._output = next(name for name, tensor in self._built.tensors.items() if tensor.output)
        self.buffers: dict[str, int] = {}
        self._evict = self._evictor() if cold else None

    def _evictor(self) -> Callable[[], None]:
        """It reads twice what the caches hold. Writing would leave dirty lines for the kernel to pay for."""
        size = _round_up(2 * self._device.card.cache_bytes, GUARD_BYTES)
        data = self._device.allocate(size + ALIGNMENT)
        self._device.fill(data, POISON, size, self._stream)
        return partial(
            self.helper("checksum", count=size // 4).run, {"data": data, "result": data + size}, self._stream
        )

    def helper(self, name: str, **variables: float) -> Launch:
        return self._launcher.prepare(self._built.check(name), Values(variables))

    def release(self) -> None:
        for region in self._regions.values():
            region.release()

    def stage(self, problem: Problem, workspace_bytes: int, most_checks: int) -> None:
        """Allocate, fill the inputs and run the reference."""
        references = [r for r in self._built.references.instances if r.refusal(problem) is None]
        if not references:
            raise InputError(f"no reference serves it: {self._built.references.why_none(problem)}")
        values = Values(problem.variables)
        self._reference = self._launcher.prepare(self._built.helpers[references[0].label], values)
        tensors = {
            name: (dtype, math.prod(shape)) for name, (dtype, shape) in self._built.buffers(problem).items()
        }
        for name, (kind, _) in tensors.items():
            if kind not in ELEMENT_BYTES:
                raise InputError(
                    f"the type of {name} is {kind}: give the shapes a dtype, or fix the tensor's"
                )
        dtype, self._count = tensors.pop(self._output)

        offsets, self._input_bytes = {}, GUARD_BYTES
        for name, (kind, count) in tensors.items():
            offsets[name] = self._input_bytes
            self._input_bytes += _round_up(count * ELEMENT_BYTES[kind], GUARD_BYTES) + GUARD_BYTES
        self._fills = {
            name: self.helper(f"fill_{kind}", count=count, seed=(0x9E3779B9 * (i + 1) + self._seed) % 2**32)
            for i, (name, (kind, count)) in enumerate(tensors.items())
        }
        limits = {**_TOLERANCES.get(dtype, {}), **self._built.tolerance}
        guard = GUARD_BYTES // ELEMENT_BYTES[dtype]
        self._compare = self.helper(f"compare_{dtype}", count=self._count, guard=guard, **limits)
        self._sum_inputs = self.helper("checksum", count=self._input_bytes // 4)
        self._sum_guard = self.helper("checksum", count=GUARD_BYTES // 4)
        self._energy = self.helper("energy", count=self._count)

        self._output_bytes = self._count * ELEMENT_BYTES[dtype] + 2 * GUARD_BYTES
        regions = self._regions
        inputs = regions["in"].reserve(self._input_bytes)
        self.buffers = {name: inputs + offset for name, offset in offsets.items()} | {
            self._output: regions["out"].reserve(self._output_bytes) + GUARD_BYTES,
            EXPECTED: regions[EXPECTED].reserve(4 * self._count),
            WORKSPACE: regions[WORKSPACE].reserve(workspace_bytes + 3 * GUARD_BYTES) + GUARD_BYTES,
        }
        self._marks = [
            self.buffers[name] + (count + 1) * ELEMENT_BYTES[kind] - min(2, ELEMENT_BYTES[kind])
            for name, (kind, count) in tensors.items()
        ]
        self._results = regions["results"].reserve(_SLOT.size * (most_checks + 1))
        self._restore()

    def _restore(self) -> None:
        """The first slot gets the reference's mean square, and the checksums of intact inputs and guards."""
        device, stream, inputs = self._device, self._stream, self._regions["in"].address
        device.fill(inputs, POISON, self._input_bytes, stream)
        device.fill(self.buffers[EXPECTED], POISON, 4 * self._count, stream)
        device.fill(self._results, 0, _SLOT.size, stream)
        for mark in self._marks:
            device.fill(mark, _MARK, 1, stream)
        for name, fill in self._fills.items():
            fill.run({"data": self.buffers[name]}, stream)
        self._reference.run(self.buffers, stream)
        self._energy.run({"wanted": self.buffers[EXPECTED], "result": self._results}, stream)
        self._sum_inputs.run({"data": inputs, "result": self._results + _INPUTS_AT}, stream)
        for _ in range(2):
            self._sum_guard.run({"data": inputs, "result": self._results + _GUARDS_AT}, stream)
        device.synchronize(stream)
        slot = device.read(self._results, _SLOT.size)
        self._intact = _SLOT.unpack(slot)[3:]
        if not math.isfinite(struct.unpack_from("<f", slot)[0]):
            raise InputError("the reference left elements unwritten or not finite: fix the reference")

    def check(self, launches: Sequence[tuple[Runnable, int]]) -> list[Verdict]:
        """Run each launch, given with its workspace's size, once on a poisoned output, timed and checked."""
        verdicts: list[Verdict] = []
        while pending := launches[len(verdicts) :]:
            first = self._results + _SLOT.size
            self._device.fill(first, 0, _SLOT.size * len(pending), self._stream)
            shots = [
                Shot(
                    launch,
                    self.buffers,
                    partial(self._poison, workspace),
                    partial(self._inspect, workspace, first + i * _SLOT.size),
                )
                for i, (launch, workspace) in enumerate(pending)
            ]
            readings = self._timer.time(shots, overlap=True)
            slots = _SLOT.iter_unpack(self._device.read(first, _SLOT.size * len(pending)))
            for (_, workspace), reading, slot in zip(pending, readings, slots, strict=True):
                damage = "" if isinstance(reading, DeviceError) else self._damage(slot, workspace)
                verdicts.append(Verdict(reading, damage or self._mismatch(*slot[:2])))
                if damage:  # those after it ran on spoiled data, so they run again
                    self._restore()
                    break
        return verdicts

    def repeat(self, launches: Sequence[Runnable]) -> list[float | DeviceError]:
        """Time each launch once more, unchecked."""
        return self._timer.time([Shot(launch, self.buffers, self._evict) for launch in launches])

    def _poison(self, workspace: int) -> None:
        self._device.fill(self._regions["out"].address, POISON, self._output_bytes, self._stream)
        if workspace:
            size = _round_up(workspace, ALIGNMENT) + 2 * GUARD_BYTES
            self._device.fill(self._regions[WORKSPACE].address, POISON, size, self._stream)
        if self._evict:
            self._evict()

    def _inspect(self, workspace: int, slot: int) -> None:
        regions, stream = self._regions, self._stream
        against = {"wanted": self.buffers[EXPECTED], "mean_square": self._results}
        self._compare.run({"data": regions["out"].address, "result": slot, **against}, stream)
        self._sum_inputs.run({"data": regions["in"].address, "result": slot + _INPUTS_AT}, stream)
        if workspace:
            after = self.buffers[WORKSPACE] + _round_up(workspace, ALIGNMENT)
            for guard in (regions[WORKSPACE].address, after):
                self._sum_guard.run({"data": guard, "result": slot + _GUARDS_AT}, stream)

    def _damage(self, slot: tuple[int, ...], workspace: int) -> str:
        _, _, stray, inputs, guards = slot
        if stray:
            return "it wrote outside its output"
        if inputs != self._intact[0]:
            return "it wrote into or beside an input"
        return "it wrote outside its workspace" if workspace and guards != self._intact[1] else ""

    def _mismatch(self, wrong: int, unwritten: int) -> str:
        if not wrong:
            return ""
        kind = "it left output unwritten" if unwritten == wrong else "its result differs from the reference"
        return f"{kind}: {wrong} of {self._count} elements"

    def probe(self) -> float:
        """Fill a buffer with known kernels, check what they wrote, and return the quickest of several fills."""
        data = self._regions["in"].reserve(4 * _PROBE_COUNT)
        result = self._regions["results"].reserve(_SLOT.size)
        self._device.fill(data, POISON, 4 * _PROBE_COUNT, self._stream)
        self._device.fill(result, 0, _SLOT.size, self._stream)
        fill, total = (
            self.helper("fill_fp32", count=_PROBE_COUNT, seed=0),
            self.helper("energy", count=_PROBE_COUNT),
        )
        readings = self._timer.time([Shot(fill, {"data": data})] * _PROBE_SHOTS)
        total.run({"wanted": data, "result": result}, self._stream)
        self._device.synchronize(self._stream)
        (mean_square,) = struct.unpack("<f", self._device.read(result, 4))
        if not abs(mean_square - 1) < 0.01:
            raise DeviceError(f"the probe kernel gave a mean square of {mean_square:.3g}, not 1")
        return min((r for r in readings if isinstance(r, float) and r > 0), default=math.nan)
