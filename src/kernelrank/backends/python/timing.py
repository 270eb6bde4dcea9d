"""Timing one call of a Python function: on a GPU without the host's time, or else by the wall clock."""

import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

from kernelrank.core.errors import KernelrankError

Call = Callable[[], object]

# In clock cycles of the GPU. The first is about 100 µs at 2 GHz, and the last about 0.1 s.
_SHORTEST_GATE, _LONGEST_GATE = 200_000, 200_000_000


class Synchronises(KernelrankError):
    """The function waits for the GPU, so no gate can hold its launches. Use a `WallTimer`."""


class Timer(Protocol):
    """`protocol` names the method in a revision."""

    protocol: str

    def time(self, call: Call, before: Call | None = None, after: Call | None = None) -> float:
        """Microseconds for one call. `before` and `after` are not timed, and `after` is skipped on an error."""


class GatedTimer:
    """Device time between two events on PyTorch's current stream, on ROCm or CUDA.

    The GPU is kept busy by a spinning kernel, the gate, while the host queues the call. A reading counts only
    if the first event was still waiting when the second had been queued. Otherwise the gate is made longer.
    Call the function once beforehand: compiling it and loading its code would outlast any gate.
    """

    protocol = "python-gated-1"

    def __init__(self) -> None:
        self._cuda = sys.modules["torch"].cuda
        self._spare_events: list[tuple[Any, Any]] = []
        self._cycles = _SHORTEST_GATE

    def time(self, call: Call, before: Call | None = None, after: Call | None = None) -> float:
        return self.queue(call, before, after)()

    def queue(self, call: Call, before: Call | None = None, after: Call | None = None) -> Callable[[], float]:
        """Like `time`, but it does not wait for the GPU. Call what it returns, once, for the reading."""
        cuda, spare = self._cuda, self._spare_events
        start, end = spare.pop() if spare else (cuda.Event(enable_timing=True) for _ in range(2))

        def reading() -> float:
            end.synchronize()
            spare.append((start, end))
            return 1000 * float(start.elapsed_time(end))

        cycles, stream = self._cycles, cuda.current_stream(cuda.current_device())  # naming it is quicker
        while cycles <= _LONGEST_GATE:
            if before:
                before()
            cuda._sleep(cycles)
            start.record(stream)
            call()
            end.record(stream)
            held = not start.query()
            if after:
                after()
            if held:
                self._cycles = max(_SHORTEST_GATE, cycles * 7 // 8)  # one pause of the host is soon forgotten
                return reading
            end.synchronize()
            cycles *= 3
        raise Synchronises("the function waits for the GPU, so its time cannot be told from the host's")


class WallTimer:
    """The whole time of a call. With `gpu`, that is until PyTorch's current card is idle."""

    def __init__(self, gpu: bool = False) -> None:
        self.protocol = self.protocol_of(gpu)
        self._wait: Any = sys.modules["torch"].cuda.synchronize if gpu else lambda: None

    @staticmethod
    def protocol_of(gpu: bool) -> str:
        return "python-synchronised-1" if gpu else "python-wall-1"

    def time(self, call: Call, before: Call | None = None, after: Call | None = None) -> float:
        if before:
            before()
        self._wait()
        start = time.perf_counter_ns()
        call()
        self._wait()
        elapsed_ns = time.perf_counter_ns() - start
        if after:
            after()
        return max(elapsed_ns, 1) / 1000


def capturing() -> bool:
    """Whether PyTorch's current stream is recording a graph, in which nothing can be timed or waited for."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
