"""The one launcher: loads a built catalog's kernels, packs their arguments and queues their plans."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache

from kernelrank.backends.compiled.built import BuiltCatalog
from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.plan import ARGUMENT_CODES, POINTER, Plan, Step, Values, layout
from kernelrank.devices.base import Device, Function

# CUDA's limits on a grid. HIP's is on threads, and its driver reports that itself.
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


@lru_cache(maxsize=1024)
def _packing(types: tuple[str, ...]) -> tuple[struct.Struct, list[int]]:
    return struct.Struct("".join(ARGUMENT_CODES[t] for t in types)), [offset for offset, _ in layout(types)]


class ArgumentBlock:
    """A step's arguments for one problem. Only the pointers are left to fill in, which each run does."""

    def __init__(self, step: Step, values: Values, padding: int) -> None:
        types = tuple([arg.type for arg in step.args] + [POINTER] * padding)
        numbers = [values[arg.value] for arg in step.args] + [0] * padding
        packer, offsets = _packing(types)
        self.types, self.offsets = types, offsets
        self.block = ctypes.create_string_buffer(packer.size)
        try:
            packer.pack_into(self.block, 0, *numbers)
        except (struct.error, OverflowError):
            raise _out_of_range(types, numbers) from None
        base = ctypes.addressof(self.block)
        self._params = struct.pack(f"{len(offsets)}Q", *[base + offset for offset in offsets])
        self.params = ctypes.cast(ctypes.c_char_p(self._params), ctypes.c_void_p).value or 0
        self.pointers = [
            (cell := ctypes.c_uint64.from_buffer(self.block, offset), arg.buffer, cell.value)
            for arg, offset in zip(step.args, offsets, strict=False)
            if arg.buffer
        ]


# By the identity of a step's arguments, which a built catalog's instances share, and the null pointers after them.
Blocks = dict[tuple[int, int], ArgumentBlock]


class PackedStep:
    def __init__(self, step: Step, values: Values, function: Function | None, blocks: Blocks) -> None:
        self.function = function
        padding = function.kernel.null_pointers if function else 0
        if (key := (id(step.args), padding)) not in blocks:
            blocks[key] = ArgumentBlock(step, values, padding)
        self.arguments = blocks[key]
        x, y, z = [values.count(formula, "the grid") for formula in step.grid] + [1] * (3 - len(step.grid))
        self.grid = x, y, z
        if x > _GRID_LIMITS[0] or y > _GRID_LIMITS[1] or z > _GRID_LIMITS[2]:
            raise InputError(
                f"the grid {self.grid} is over the limit of {_GRID_LIMITS}: add a rule that excludes such shapes"
            )


def _out_of_range(types: Sequence[str], numbers: Sequence[object]) -> InputError:
    for position, (kind, number) in enumerate(zip(types, numbers, strict=True), 1):
        try:
            struct.pack(f"={ARGUMENT_CODES[kind]}", number)
        except (struct.error, OverflowError):
            return InputError(
                f"argument {position} is {brief(number)}, which does not fit {kind}: widen its type, "
                "or add a rule that excludes such shapes"
            )
    raise AssertionError("every argument fits")


class Launch:
    """A plan, ready to run on one problem any number of times. One thread may use it at a time."""

    def __init__(self, device: Device, steps: list[PackedStep]) -> None:
        self._device = device
        self.steps = [step for step in steps if all(step.grid)]

    def set_argument(self, position: int, number: int) -> None:
        """Change a number of the first step for later runs, which is far quicker than preparing it again."""
        for own in (step.arguments for step in self.steps[:1]):
            struct.pack_into(ARGUMENT_CODES[own.types[position]], own.block, own.offsets[position], number)

    def run(self, buffers: Mapping[str, int], stream: int) -> None:
        """Queue every step. `buffers` has the address of each tensor, and of any workspace."""
        for step in self.steps:
            for cell, name, offset in step.arguments.pointers:
                cell.value = buffers[name] + offset
            if step.function is not None:
                self._device.launch(step.function, step.grid, step.arguments.params, stream)
            else:
                address, size = struct.unpack("QQ", step.arguments.block)
                self._device.fill(address, 0, size, stream)


class Launcher:
    def __init__(self, built: BuiltCatalog, device: Device) -> None:
        self.built, self.device = built, device
        self._functions: dict[str, Function] = {}

    def prepare(self, plan: Plan, values: Values, blocks: Blocks | None = None) -> Launch:
        """Raises InputError if the plan cannot describe this problem, and DeviceError if it does not load.

        Launches of one problem that are given the same `blocks` pack equal arguments once, and share one thread.
        """
        blocks = {} if blocks is None else blocks
        return Launch(self.device, [PackedStep(s, values, self._function(s.kernel), blocks) for s in plan])

    def load(self, plan: Plan) -> None:
        """Load the plan's kernels ahead of `prepare`, to tell their errors from those of a problem."""
        for step in plan:
            self._function(step.kernel)

    def _function(self, name: str) -> Function | None:
        if not name:
            return None
        if name not in self._functions:
            kernel = self.built.kernels[name]
            self._functions[name] = self.device.load(self.built.code_object(kernel), kernel)
        return self._functions[name]
