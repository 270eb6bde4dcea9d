"""What a decorated function holds for the tuner. The tuner itself is imported at the first new key."""

import os
import threading
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from kernelrank.backends.python.configs import Config
from kernelrank.tuner.call import Call
from kernelrank.tuner.options import Options

if TYPE_CHECKING:
    from kernelrank.serving.following import Periodic
    from kernelrank.serving.traffic.reporter import Tally
    from kernelrank.serving.updates import Updates
    from kernelrank.tuner.tuner import Choice, Tuner

_states: "weakref.WeakSet[State]" = weakref.WeakSet()


class State:
    """`last` says how the config for the latest new key was chosen."""

    def __init__(self, options: Options) -> None:
        self._options, self._lock = options, threading.RLock()
        self._tuner: Tuner | None = None
        self.last: Choice | None = None
        self.reports = False
        self._tallies: dict[Hashable, Tally | None] = {}  # of every key that was settled here
        self._cache: dict[Hashable, Config] = {}
        self._revisited: set[Hashable] = set()
        self._updates: Updates | None = None
        self._follower: Periodic | None = None
        _states.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self._options,)

    def choose(self, key: Hashable, call: Call) -> Config:
        """Threads with new keys take turns. Those with known keys never come here."""
        from kernelrank.serving.following import REFRESH_S, Periodic
        from kernelrank.serving.updates import Updates
        from kernelrank.tuner.tuner import Tuner

        owner = call.owner
        with self._lock:
            if key in owner.cache:
                return owner.cache[key]
            if self._updates is None:
                self._updates, self._cache = Updates(self._options.model, self._options.policy), owner.cache
                if self._updates.follows:
                    self._follower = Periodic(self._follow, REFRESH_S)
                    self._follower.start()
            self._tuner = self._tuner or Tuner(self._options, call, self._updates)
            choice = self.last = self._tuner.choose(call)
            if choice.source == "capture":
                return choice.config
            owner.bench_time = choice.seconds
            if choice.timings:
                in_ms = [(config, [time_us / 1000] * 3) for config, time_us in choice.timings]
                owner.configs_timings = (
                    dict(in_ms) if all(isinstance(c, Hashable) for c, _ in in_ms) else in_ms
                )
            if key not in self._revisited:  # a new model must not zero a sum that is being built
                owner.pre_hook(call.hook_arguments(choice.config), reset_only=True)
            self._revisited.discard(key)
            self._tallies[key], self.reports = choice.tally, self.reports or choice.tally is not None
            owner.cache[key] = choice.config
            if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
                print(f"kernelrank autotuning for function {self._tuner.name}, with key {key}: {choice}")
            return choice.config

    def count(self, key: Hashable) -> None:
        if tally := self._tallies.get(key):
            tally.count()

    def _follow(self) -> None:
        """In the background: after a new model or policy, each key is settled again on its next call."""
        if self._updates is not None and self._updates.refresh():
            with self._lock:
                self._revisited.update(self._tallies)
                for key in self._tallies:
                    self._cache.pop(key, None)

    def _after_fork(self) -> None:
        """Another thread may have been tuning. It does not exist in the child, and its work is half done."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()
            self._tuner = None
        if self._follower is not None:
            self._follower.start()


def _after_fork() -> None:
    for state in _states:
        state._after_fork()


os.register_at_fork(after_in_child=_after_fork)
