"""Scratch memory for launch plans: a block for each thread and stream, since those run at the same time."""

import os
import threading
import weakref
from contextlib import suppress

from kernelrank.devices.base import Device, DeviceError, OutOfMemory

_MAX_STREAMS = 64  # for each thread; PyTorch hands out 32 of each priority


def _free(device: Device, blocks: dict[int, list[tuple[int, int]]]) -> None:
    """Both GPU drivers wait for queued work before they free memory."""
    with suppress(DeviceError):  # the driver may be shutting down
        while blocks:
            for address, _ in blocks.popitem()[1]:
                device.free(address)


def _free_unless_forked(device: Device, blocks: dict[int, list[tuple[int, int]]], owner: int) -> None:
    """A fork ends the other threads in the child, which must not call its parent's GPU driver."""
    if os.getpid() == owner or device.card.kind == "cpu":
        _free(device, blocks)


class _OfThread:
    """Each stream's blocks as (address, size), the largest last. They are freed when the thread ends."""

    def __init__(self, device: Device) -> None:
        self.blocks: dict[int, list[tuple[int, int]]] = {}
        weakref.finalize(self, _free_unless_forked, device, self.blocks, os.getpid()).atexit = False


class Workspaces:
    """An outgrown block is kept, because a captured graph may still point to it. Doubling bounds the waste."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._local = threading.local()

    def get(self, stream: int, size: int) -> int:
        try:
            address, held = self._local.own.blocks[stream][-1]
        except (AttributeError, LookupError):
            address, held = 0, 0
        return address if size <= held else self._grow(stream, size, held)

    def _grow(self, stream: int, size: int, held: int) -> int:
        if not hasattr(self._local, "own"):
            self._local.own = _OfThread(self._device)
        blocks = self._local.own.blocks
        if stream not in blocks and len(blocks) >= _MAX_STREAMS:
            _free(self._device, {0: blocks.pop(next(iter(blocks)))})
        try:
            block = self._device.allocate(max(size, 2 * held)), max(size, 2 * held)
        except OutOfMemory:
            block = self._device.allocate(size), size
        blocks.setdefault(stream, []).append(block)
        return block[0]

    def close(self) -> None:
        self._local = threading.local()  # drops every thread's blocks
