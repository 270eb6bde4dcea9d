"""One problem's tensors on the device, and the check of a launch against the reference, which stays there.

Every buffer lies between guards that are a NaN in every type that has one, so a kernel that reads past an input spoils
its result, and one that writes past a buffer changes a guard. The inputs and the expected values
share one region, so one checksum after a launch shows a write into any of them.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from kernelrank.backends.compiled.built import ALIGNMENT
from kernelrank.backends.compiled.checked_tensors import GUARD_BYTES, POISON, Input, Output, checking_kernel
from kernelrank.backends.compiled.launcher import Launch, Launcher
from kernelrank.backends.compiled.timer import Runnable, Shot, Timer
from kernelrank.core.errors import InputError
from kernelrank.core.files import canonical_json
from kernelrank.core.records.plan import WORKSPACE, Values, expected_buffers
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import Device, DeviceError

INPUTS = "near-normal-1"  # names the fill kernel's recipe, for the revision

# What one checked launch leaves is a slot of cells, since kernels want their pointers 16-byte aligned.
# It starts with checksums of the inputs and of the workspace's guards. Then each output has a cell with its wrong,
# unwritten and stray elements, and one with those of a launch on other inputs, which should have some wrong.
_CELL = struct.Struct("<3I4x")
_INPUTS_AT, _GUARDS_AT, _OUTPUTS_AT, _OTHER_INPUTS_AT = 0, 16, 32, 48
_OUTPUT_STRIDE = 32

# Integer expected values start as one of these bytes. A right value may repeat the first, so the second decides.
_UNSET = (0x80, 0x7E)

# More expected values than this are checksummed once for each batch of launches, until a kernel writes into them.
# Reading them again after each launch would take a large share of the time of a collection.
_SMALL_EXPECTED_BYTES = 2**22

_PROBE_COUNT = 2**21
_PROBE_SHOTS = 9


Candidate = tuple[Runnable, int]  # a launch, and the bytes of its workspace


class Verdict(NamedTuple):
    """The result of checking a launch. `fault` is empty for a right result. `reading` is the timer's."""

    reading: float | DeviceError
    fault: str


class _Slot(NamedTuple):
    """`results` and `on_other_inputs` have each output's counts of wrong, unwritten and stray elements."""

    inputs: int
    guards: int
    results: list[tuple[int, ...]]
    on_other_inputs: list[tuple[int, ...]]

    @classmethod
    def read(cls, data: bytes) -> "_Slot":
        inputs, guards, *outputs = _CELL.iter_unpack(data)
        return cls(inputs[0], guards[0], outputs[::2], outputs[1::2])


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
        self._slot_bytes = _OUTPUTS_AT + _OUTPUT_STRIDE * sum(t.output for t in self._built.tensors.values())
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
        return checking_kernel(self._launcher, name, **variables)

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
        expected = self._built.expected.get(reference.label, {})
        self._inputs, self._outputs = dict[str, Input](), list[Output]()
        for name, (dtype, shape) in self._built.buffers(problem).items():
            described = self._launcher, name, dtype, math.prod(shape)
            if self._built.tensors[name].output:
                self._outputs.append(Output(*described, expected.get(name, "fp32")))
            else:
                self._inputs[name] = Input(*described, values)
        self._allocate(workspace_bytes, most_checks)
        self._sum_expected = self.helper("checksum", count=self._expected_bytes // 4)
        self._sum_guard = self.helper("checksum", count=GUARD_BYTES // 4)
        self._draws = self._draw = 0
        self._restore(meanwhile)

    def _allocate(self, workspace_bytes: int, most_checks: int) -> None:
        regions, outputs = self._regions, self._outputs
        # The inputs come last, so that the checksum leaves them in the caches.
        sizes = [*(output.expected_size for output in outputs), *(one.size for one in self._inputs.values())]
        *offsets, self._input_bytes = accumulate(
            (_round_up(size, GUARD_BYTES) + GUARD_BYTES for size in sizes), initial=GUARD_BYTES
        )
        self._expected_bytes = [*offsets, self._input_bytes][len(outputs)] - GUARD_BYTES
        starts = [0, *accumulate(_round_up(output.size, GUARD_BYTES) for output in outputs[:-1])]
        inputs, out = (
            regions["in"].reserve(self._input_bytes),
            regions["out"].reserve(starts[-1] + outputs[-1].size),
        )
        self.buffers = {
            name: inputs + at for name, at in zip(self._inputs, offsets[len(outputs) :], strict=True)
        }
        self.buffers[WORKSPACE] = regions[WORKSPACE].reserve(workspace_bytes + 3 * GUARD_BYTES) + GUARD_BYTES
        self._results = regions["results"].reserve(self._slot_bytes * (most_checks + 2))
        for place, output in enumerate(outputs):
            output.start, output.wanted = out + starts[place], inputs + offsets[place]
            output.summary = self._results + _OUTPUTS_AT + _OUTPUT_STRIDE * place
            self.buffers[output.name] = output.start + GUARD_BYTES
        wanted = {output.name: output.wanted for output in outputs}
        self.buffers |= {
            buffer: wanted[name] for buffer, name in expected_buffers(self._built.tensors).items()
        }

    def change_inputs(self) -> None:
        """Put new values into the same buffers, and run the reference on them."""
        self._draws = self._draw = self._draws + 1
        self._restore()

    @property
    def inputs_changed(self) -> bool:
        return self._draw > 0

    def _fill_inputs(self, draw: int) -> None:
        for place, (name, one) in enumerate(self._inputs.items(), 1 + draw * len(self._inputs)):
            one.fill(self.buffers[name], (0x9E3779B9 * place + self._seed) % 2**32, self._stream)

    def _restore(self, meanwhile: Callable[[], None] | None = None) -> None:
        missed = self._run_reference(_UNSET[0], meanwhile)
        if missed and all(output.exact for output in missed):
            missed = [output for output in self._run_reference(_UNSET[1]) if output in missed]
        if missed:
            raise InputError(
                f"the reference left elements{self._of(missed[0])} unwritten or not finite: fix the reference"
            )

    def _of(self, output: Output) -> str:
        return f" of {output.name}" if self._outputs[1:] else ""

    def _run_reference(self, unset: int, meanwhile: Callable[[], None] | None = None) -> list[Output]:
        """Returns the outputs that seem to lack expected values.

        The first slot gets each output's mean square, and the checksums of the intact buffers.
        """
        device, stream, inputs = self._device, self._stream, self._regions["in"].address
        each_launch = self._expected_was_written or self._expected_bytes <= _SMALL_EXPECTED_BYTES
        self._skipped_bytes = 0 if each_launch else self._expected_bytes
        self._sum_inputs = self.helper("checksum", count=(self._input_bytes - self._skipped_bytes) // 4)
        device.fill(inputs, POISON, self._input_bytes, stream)
        device.fill(self._results, 0, self._slot_bytes, stream)
        for name, one in self._inputs.items():
            for mark in one.marks(self.buffers[name]):
                device.fill(*mark, stream)
        for output in self._outputs:
            if output.exact and output.count:
                device.fill(output.wanted, unset, output.expected_size, stream)
        self._fill_inputs(self._draw)
        self._reference.run(self.buffers, stream)
        self._fill_inputs(self._draw)  # a reference may use its inputs as scratch memory
        for output in self._outputs:
            output.summarize(unset, stream)
        self._sum_inputs.run(
            {"data": inputs + self._skipped_bytes, "result": self._results + _INPUTS_AT}, stream
        )
        self._checksum_expected(self._results)
        for _ in range(2):
            self._sum_guard.run({"data": inputs, "result": self._results + _GUARDS_AT}, stream)
        if meanwhile:
            meanwhile()
        device.synchronize(stream)
        self._first_slot = first = device.read(self._results, self._slot_bytes)
        self._intact = _Slot.read(first)
        return [one for one in self._outputs if one.reference_missed(first[one.summary - self._results :])]

    def _checksum_expected(self, slot: int) -> None:
        """The sum goes to a cell for other inputs, which neither the first slot nor a batch's last one uses."""
        if self._skipped_bytes:
            data = self._regions["in"].address
            self._sum_expected.run({"data": data, "result": slot + _OTHER_INPUTS_AT}, self._stream)

    def check(self, launches: Sequence[Candidate]) -> list[Verdict]:
        """Run each launch once on poisoned outputs and workspace, and check it. The readings are rough."""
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
            self._compare_outputs(slot + _OTHER_INPUTS_AT)
            self._fill_inputs(self._draw)

        inspect = partial(self._inspect, workspace, slot)
        return [Shot(launch, self.buffers, fill_new_inputs), Shot(launch, self.buffers, refill, inspect)]

    def _checked(
        self,
        launches: Sequence[Candidate],
        shots_of: Callable[[Runnable, int, int], list[Shot]],
        overlap: bool,
    ) -> list[Verdict]:
        verdicts, most, size = list[Verdict](), len(launches), self._slot_bytes
        while pending := launches[len(verdicts) :][:most]:
            places = [self._results + size * (i + 1) for i in range(len(pending) + 1)]
            self._device.fill(places[0], 0, size * len(places), self._stream)
            shots = [shot for one, at in zip(pending, places, strict=False) for shot in shots_of(*one, at)]
            shots[-1] = shots[-1]._replace(after=partial(self._end_batch, shots[-1], places[-1]))
            readings = self._timer.time(shots, overlap=overlap)[:: len(shots) // len(pending)]
            results = self._device.read(self._results, size * (len(places) + 1))
            *slots, last = (_Slot.read(results[at : at + size]) for at in range(size, len(results), size))
            expected_intact = last.on_other_inputs == self._intact.on_other_inputs
            if not (expected_intact and results.startswith(self._first_slot)):
                # No verdict of this batch can be trusted. They run again singly, to find the one that wrote.
                if len(pending) == 1:
                    verdicts.append(Verdict(readings[0], "it wrote outside its buffers"))
                most = 1
                self._expected_was_written |= not expected_intact
                self._restore()
                continue
            wrong_on_others = (wrong for slot in slots for wrong, _, _ in slot.on_other_inputs)
            if len(shots) > len(pending) and not self.inputs_changed and not all(wrong_on_others):
                self.change_inputs()  # one gave the same result on other inputs, so only a new reference can tell
                continue
            for (_, workspace), reading, slot in zip(pending, readings, slots, strict=True):
                damage = self._damage(slot, workspace)
                verdicts.append(Verdict(reading, damage or self._mismatch(slot)))
                if damage:  # those after it ran on spoiled data, so they run again
                    self._restore()
                    break
        return verdicts

    def _end_batch(self, last: Shot, slot: int) -> None:
        assert last.after
        last.after()
        self._checksum_expected(slot)

    def _poison(self, workspace: int) -> None:
        for output in self._outputs:
            output.poison(self._stream)
        if workspace:
            size = _round_up(workspace, ALIGNMENT) + 2 * GUARD_BYTES
            self._device.fill(self._regions[WORKSPACE].address, POISON, size, self._stream)
        if self._evict:
            self._evict()

    def _compare_outputs(self, first_cell: int) -> None:
        for place, output in enumerate(self._outputs):
            output.compare(first_cell + _OUTPUT_STRIDE * place, self._stream)

    def _inspect(self, workspace: int, slot: int) -> None:
        regions, stream = self._regions, self._stream
        self._compare_outputs(slot + _OUTPUTS_AT)
        inputs = regions["in"].address + self._skipped_bytes
        self._sum_inputs.run({"data": inputs, "result": slot + _INPUTS_AT}, stream)
        if workspace:
            after = self.buffers[WORKSPACE] + _round_up(workspace, ALIGNMENT)
            for guard in (regions[WORKSPACE].address, after):
                self._sum_guard.run({"data": guard, "result": slot + _GUARDS_AT}, stream)

    def _damage(self, slot: _Slot, workspace: int) -> str:
        for output, (_, _, stray) in zip(self._outputs, slot.results, strict=True):
            if stray:
                return "it wrote outside its output" + f" {output.name}" * (len(self._outputs) > 1)
        if slot.inputs != self._intact.inputs:
            return "it wrote into or beside an input"
        return "it wrote outside its workspace" if workspace and slot.guards != self._intact.guards else ""

    def _mismatch(self, slot: _Slot) -> str:
        for output, (wrong, unwritten, _) in zip(self._outputs, slot.results, strict=True):
            if wrong:
                kind = (
                    "it left output unwritten"
                    if unwritten == wrong
                    else "its result differs from the reference"
                )
                return f"{kind}: {wrong} of {output.count} elements{self._of(output)}"
        return ""

    def probe(self) -> float:
        """Fill a buffer with known kernels, check what they wrote, and return the quickest of several fills."""
        data = self._regions["in"].reserve(4 * _PROBE_COUNT)
        result = self._regions["results"].reserve(_CELL.size)
        self._device.fill(data, POISON, 4 * _PROBE_COUNT, self._stream)
        self._device.fill(result, 0, _CELL.size, self._stream)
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
