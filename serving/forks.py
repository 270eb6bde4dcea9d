"""Puts the dispatchers right in a forked child, where only the forking thread lives on."""

import os
import sys
import threading
import weakref
from functools import cached_property
from typing import Protocol

from kernelrank.core.errors import KernelrankError


class Recoverable(Protocol):
    def _after_fork(self) -> None: ...


_watched: weakref.WeakSet[Recoverable] = weakref.WeakSet()
_gpu_process = 0  # the process in which a dispatcher opened a GPU


def watch(owner: Recoverable, uses_gpu: bool) -> None:
    global _gpu_process
    _watched.add(owner)
    if uses_gpu:
        _gpu_process = os.getpid()


def refuse_inherited_gpu() -> None:
    """The driver's threads and queues are not copied, so a call into it may hang."""
    if _gpu_process not in (0, os.getpid()):
        raise KernelrankError(
            "this process was forked after a dispatcher opened a GPU, and a GPU context cannot be used in a "
            "forked child: start it with multiprocessing's spawn method, or fork before making a Dispatcher"
        )


def _recover() -> None:
    for owner in _watched:
        owner._after_fork()
    if _watched and sys.version_info < (3, 12):  # until then, each cached_property has a lock for its class
        modules = [module for name, module in sys.modules.items() if name.startswith("kernelrank.")]
        for kind in {item for module in modules for item in vars(module).values() if isinstance(item, type)}:
            for member in vars(kind).values():
                if isinstance(member, cached_property):
                    vars(member)["lock"] = threading.RLock()


os.register_at_fork(after_in_child=_recover)
