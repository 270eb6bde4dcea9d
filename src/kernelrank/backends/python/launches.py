"""Recording the Triton kernels that a Python function launches."""

import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

_KERNEL_CLASSES = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}

_recording = threading.local()
_users: Counter[Any] = Counter()  # the open recordings of each class
_patching = threading.Lock()
os.register_at_fork(
    before=_patching.acquire, after_in_parent=_patching.release, after_in_child=_patching.release
)


@dataclass(frozen=True)
class Launch:
    """`registers` and `spill_bytes` are for a thread. Triton's interpreter gives only the grid, and the rest is 0."""

    kernel: str
    grid: tuple[int, ...]
    registers: int = 0
    shared_bytes: int = 0
    spill_bytes: int = 0

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)


def _recorder(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def recorded(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launches = getattr(_recording, "launches", None)
        if launches is None or warmup:
            return run(self, *args, grid=grid, warmup=warmup, **kwargs)
        sizes = []

        def noted(meta: Any) -> Any:
            sizes.append(grid(meta) if callable(grid) else grid)
            return sizes[-1]

        binary = run(self, *args, grid=noted, warmup=False, **kwargs)
        if sizes:
            facts = (binary.n_regs, binary.metadata.shared, 4 * binary.n_spills) if binary else ()
            launches.append(Launch(self.fn.__name__, tuple(map(int, sizes[-1])), *facts))
        return binary

    return recorded


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Yields a list that receives this thread's launches. It stays empty if Triton has not been imported.

    Triton's launch hooks are not told the grid, so its kernels' `run` is wrapped for the length of the block.
    """
    kinds = [getattr(sys.modules[m], name) for m, name in _KERNEL_CLASSES.items() if m in sys.modules]
    outer, _recording.launches = getattr(_recording, "launches", None), []
    with _patching:
        for kind in kinds:
            if not _users[kind]:
                kind.run = _recorder(kind.run)
            _users[kind] += 1
    try:
        yield _recording.launches
    finally:
        _recording.launches = outer
        with _patching:
            for kind in kinds:
                _users[kind] -= 1
                if not _users[kind]:
                    kind.run = kind.run.__wrapped__
