"""One problem's tensors on the device, and the check of a launch against the reference, which stays there.

Every buffer lies between guards that are a NaN in every float type, so a kernel that reads past an input spoils
its result, and one that writes past a buffer changes a guard. The inputs and the expected values
share one region, so one checksum after a launch shows a write into any of them.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kernelrank.backends.compiled.built import ALIGNMENT
from kernelrank.backends.compiled.check_identity import tolerance
from kernelrank.backends.compiled.launcher import Launch, Launcher
from kernelrank.backends.compiled.timer import Runnable, Shot, Timer
from kernelrank.core.errors import InputError
from kernelrank.core.files import canonical_json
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

# What one checked launch leaves: wrong, unwritten and stray elements, then checksums of the inputs and of the
# workspace's guards. Kernels want their pointers 16-byte aligned, hence the gaps.
# The last field counts the wrong elements of a launch on other inputs, which should have some.
_SLOT = struct.Struct("<3I4xI12xI12xI12x")
_INPUTS_AT, _GUARDS_AT, _OTHER_INPUTS_AT = 16, 32, 48

# More expected values than this are checksummed once for each batch of launches, until a kernel writes into them.
# Reading them again after each launch would take a large share of the time of a collection.
_SMALL_EXPECTED_BYTES = 2**22

_SEED_ARGUMENT = 2  # of the fill kernels

_PROBE_COUNT = 2**21
_PROBE_SHOTS = 9


Candidate = tuple[Runnable, int]  # a launch, and the bytes of its workspace


class Verdict(NamedTuple):
    """The result of checking a launch. `fault` is empty for a right result. `reading` is the timer's."""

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
        self._regions = {name: Region(self._device) for name in ("in", "out", WORKSPACE, "results")}
        self._output = next(name for name, tensor in self._built.tensors.items() if tensor.output)
        self.buffers: dict[str, int] = {}
        self._expected_was_written = False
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

    def stage(
        self,
        problem: Problem,
        workspace_bytes: int,
        most_checks: int,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """Allocate, fill the inputs and run the reference. `meanwhile` is work for the host while that runs."""
        reference = next((r for r in self._built.references.instances if r.refusal(problem) is None), None)
        if reference is None:
            raise InputError(f"no reference serves it: {self._built.references.why_none(problem)}")
        values = Values(problem.variables)
        self._reference = self._launcher.prepare(self._built.helpers[reference.label], values)
        needed = values.count(canonical_json(reference.workspace), "the reference's workspace")
        workspace_bytes = max(workspace_bytes, needed)
        tensors = {
            name: (dtype, math.prod(shape)) for name, (dtype, shape) in self._built.buffers(problem).items()
        }
        for name, (kind, _) in tensors.items():
            if kind not in ELEMENT_BYTES:
                raise InputError(
                    f"the type of {name} is {kind}: give the shapes a dtype, or fix the tensor's"
                )
        dtype, self._count = tensors.pop(self._output)

        # The inputs come last, so that the checksum leaves them in the caches.
        offsets, self._input_bytes = {}, GUARD_BYTES
        for name, (kind, count) in {EXPECTED: ("fp32", self._count), **tensors}.items():
            offsets[name] = self._input_bytes
            self._input_bytes += _round_up(count * ELEMENT_BYTES[kind], GUARD_BYTES) + GUARD_BYTES
        self._fills = {
            name: self.helper(f"fill_{kind}", count=count, seed=0) for name, (kind, count) in tensors.items()
        }
        limits = tolerance(self._built, dtype)
        guard = GUARD_BYTES // ELEMENT_BYTES[dtype]
        self._compare = self.helper(f"compare_{dtype}", count=self._count, guard=guard, **limits)
        self._expected_bytes = _round_up(4 * self._count, GUARD_BYTES) + GUARD_BYTES
        self._sum_expected = self.helper("checksum", count=self._expected_bytes // 4)
        self._sum_guard = self.helper("checksum", count=GUARD_BYTES // 4)
        self._energy = self.helper("energy", count=self._count)

        self._output_bytes = self._count * ELEMENT_BYTES[dtype] + 2 * GUARD_BYTES
        regions = self._regions
        inputs = regions["in"].reserve(self._input_bytes)
        self.buffers = {name: inputs + offset for name, offset in offsets.items()} | {
            self._output: regions["out"].reserve(self._output_bytes) + GUARD_BYTES,
            WORKSPACE: regions[WORKSPACE].reserve(workspace_bytes + 3 * GUARD_BYTES) + GUARD_BYTES,
        }
        self._marks = [
            self.buffers[name] + (count + 1) * ELEMENT_BYTES[kind] - min(2, ELEMENT_BYTES[kind])
            for name, (kind, count) in tensors.items()
        ]
        self._results = regions["results"].reserve(_SLOT.size * (most_checks + 2))
        self._draws = self._draw = 0
        self._restore(meanwhile)

    def change_inputs(self) -> None:
        """Put new values into the same buffers, and run the reference on them."""
        self._draws = self._draw = self._draws + 1
        self._restore()

    @property
    def inputs_changed(self) -> bool:
        return self._draw > 0

    def _fill_inputs(self, draw: int) -> None:
        for place, (name, fill) in enumerate(self._fills.items(), 1 + draw * len(self._fills)):
            fill.set_argument(_SEED_ARGUMENT, (0x9E3779B9 * place + self._seed) % 2**32)
            fill.run({"data": self.buffers[name]}, self._stream)

    def _restore(self, meanwhile: Callable[[], None] | None = None) -> None:
        """The first slot gets the reference's mean square, and the checksums of the intact buffers."""
        device, stream, inputs = self._device, self._stream, self._regions["in"].address
        each_launch = self._expected_was_written or self._expected_bytes <= _SMALL_EXPECTED_BYTES
        self._skipped_bytes = 0 if each_launch else self._expected_bytes
        self._sum_inputs = self.helper("checksum", count=(self._input_bytes - self._skipped_bytes) // 4)
        device.fill(inputs, POISON, self._input_bytes, stream)
        device.fill(self._results, 0, _SLOT.size, stream)
        for mark in self._marks:
            device.fill(mark, _MARK, 1, stream)
        self._fill_inputs(self._draw)
        self._reference.run(self.buffers, stream)
        self._fill_inputs(self._draw)  # a reference may use its inputs as scratch memory
        self._energy.run({"wanted": self.buffers[EXPECTED], "result": self._results}, stream)
        self._sum_inputs.run(
            {"data": inputs + self._skipped_bytes, "result": self._results + _INPUTS_AT}, stream
        )
        self._checksum_expected(self._results)
        for _ in range(2):
            self._sum_guard.run({"data": inputs, "result": self._results + _GUARDS_AT}, stream)
        if meanwhile:
            meanwhile()
        device.synchronize(stream)
        self._first_slot = device.read(self._results, _SLOT.size)
        self._intact = _SLOT.unpack(self._first_slot)[3:]
        if not math.isfinite(struct.unpack_from("<f", self._first_slot)[0]):
            raise InputError("the reference left elements unwritten or not finite: fix the reference")

    def _checksum_expected(self, slot: int) -> None:
        """The sum goes to the slot's last field, which neither the first slot nor a batch's last one uses."""
        if self._skipped_bytes:
            data = self._regions["in"].address
            self._sum_expected.run({"data": data, "result": slot + _OTHER_INPUTS_AT}, self._stream)

    def check(self, launches: Sequence[Candidate]) -> list[Verdict]:
        """Run each launch once on a poisoned output and workspace, and check it. The readings are rough."""
        return self._checked(launches, self._on_poison, overlap=True)

    def sample(self, launches: Sequence[Candidate]) -> list[Verdict]:
        """Like `check`, but one launch at a time, for exact readings."""
        return self._checked(launches, self._on_poison, overlap=False)

    def check_reuse(self, launches: Sequence[Candidate]) -> list[Verdict]:
        """Check each launch as a program calls it: its buffers hold what its last launch, on other inputs, left.

        The reading is of that earlier launch, whose inputs no kernel has seen before.
        """
        return self._checked(launches, self._on_leftovers, overlap=True)

    def repeat(self, launches: Sequence[Runnable]) -> list[float | DeviceError]:
        """Time each launch once more, unchecked. This is only for kernels that have passed."""
        return self._timer.time([Shot(launch, self.buffers, self._evict) for launch in launches])

    def _on_poison(self, launch: Runnable, workspace: int, slot: int) -> list[Shot]:
        before, after = partial(self._poison, workspace), partial(self._inspect, workspace, slot)
        return [Shot(launch, self.buffers, before, after)]

    def _on_leftovers(self, launch: Runnable, workspace: int, slot: int) -> list[Shot]:
        def fill_new_inputs() -> None:
            self._draws += 1
            self._fill_inputs(self._draws)
            self._poison(workspace)

        def refill() -> None:
            self._compare_output(slot + _OTHER_INPUTS_AT)
            self._fill_inputs(self._draw)

        inspect = partial(self._inspect, workspace, slot)
        return [Shot(launch, self.buffers, fill_new_inputs), Shot(launch, self.buffers, refill, inspect)]

    def _checked(
        self,
        launches: Sequence[Candidate],
        shots_of: Callable[[Runnable, int, int], list[Shot]],
        overlap: bool,
    ) -> list[Verdict]:
        verdicts, most = list[Verdict](), len(launches)
        while pending := launches[len(verdicts) :][:most]:
            places = [self._results + _SLOT.size * (i + 1) for i in range(len(pending) + 1)]
            self._device.fill(places[0], 0, _SLOT.size * len(places), self._stream)
            shots = [shot for one, at in zip(pending, places, strict=False) for shot in shots_of(*one, at)]
            shots[-1] = shots[-1]._replace(after=partial(self._end_batch, shots[-1], places[-1]))
            readings = self._timer.time(shots, overlap=overlap)[:: len(shots) // len(pending)]
            results = self._device.read(self._results, _SLOT.size * (len(places) + 1))
            _, *slots, last = _SLOT.iter_unpack(results)
            expected_intact = last[-1] == self._intact[-1]
            if not (expected_intact and results.startswith(self._first_slot)):
                # No verdict of this batch can be trusted. They run again singly, to find the one that wrote.
                if len(pending) == 1:
                    verdicts.append(Verdict(readings[0], "it wrote outside its buffers"))
                most = 1
                self._expected_was_written |= not expected_intact
                self._restore()
                continue
            if len(shots) > len(pending) and not self.inputs_changed and not all(slot[-1] for slot in slots):
                self.change_inputs()  # one gave the same result on other inputs, so only a new reference can tell
                continue
            for (_, workspace), reading, slot in zip(pending, readings, slots, strict=True):
                damage = self._damage(slot, workspace)
                verdicts.append(Verdict(reading, damage or self._mismatch(*slot[:2])))
                if damage:  # those after it ran on spoiled data, so they run again
                    self._restore()
                    break
        return verdicts

    def _end_batch(self, last: Shot, slot: int) -> None:
        assert last.after
        last.after()
        self._checksum_expected(slot)

    def _poison(self, workspace: int) -> None:
        self._device.fill(self._regions["out"].address, POISON, self._output_bytes, self._stream)
        if workspace:
            size = _round_up(workspace, ALIGNMENT) + 2 * GUARD_BYTES
            self._device.fill(self._regions[WORKSPACE].address, POISON, size, self._stream)
        if self._evict:
            self._evict()

    def _compare_output(self, result: int) -> None:
        against = {"wanted": self.buffers[EXPECTED], "mean_square": self._results}
        self._compare.run({"data": self._regions["out"].address, "result": result, **against}, self._stream)

    def _inspect(self, workspace: int, slot: int) -> None:
        regions, stream = self._regions, self._stream
        self._compare_output(slot)
        inputs = regions["in"].address + self._skipped_bytes
        self._sum_inputs.run({"data": inputs, "result": slot + _INPUTS_AT}, stream)
        if workspace:
            after = self.buffers[WORKSPACE] + _round_up(workspace, ALIGNMENT)
            for guard in (regions[WORKSPACE].address, after):
                self._sum_guard.run({"data": guard, "result": slot + _GUARDS_AT}, stream)

    def _damage(self, slot: tuple[int, ...], workspace: int) -> str:
        _, _, stray, inputs, guards, _ = slot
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
