"""Checking and timing configs on the caller's own arguments, which end up as they were."""

import math
import random
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from kernelrank.backends.python.arrays import Snapshot, arrays, attribute_arrays, leaves
from kernelrank.backends.python.configs import Config
from kernelrank.backends.python.launches import Launch, recorded_launches
from kernelrank.backends.python.timing import Synchronises, Timer
from kernelrank.collector.race import Race
from kernelrank.core.records.measurement import Status
from kernelrank.devices.base import Card
from kernelrank.tuner.agreement import Agreement, Group, Outputs, blank_makers, count_invalid
from kernelrank.tuner.call import Call
from kernelrank.tuner.options import Options

# A vote ends at this lead. If 3 configs in 10 are wrong alike, they win one vote in 900.
_DECISIVE_LEAD, _MOST_VOTERS = 8, 64
_UNREPEATABLE_GROUPS = 3
_WINNER_CHECKS = 2
_EARLY_SAMPLES = (
    1  # until the last config has entered. The rest are taken in turn, so that drift favours none
)
_ENOUGH_SAMPLES, _ENOUGH_US = 3, 3000.0  # a long kernel needs few readings
_QUANTILES = (0.5, 0.2, 0.8)


class NoMajority(Exception):
    """The largest groups of agreeing configs are of one size. `config` is the first of them in the user's list."""

    def __init__(self, config: int, difference: str) -> None:
        super().__init__(difference)
        self.config = config


def _generators(card: Card, arguments: Mapping[str, Any]) -> Callable[[], None]:
    """A function that sets the global random generators, and those among the arguments, back to their present state."""
    resets = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
    ]
    if torch := sys.modules.get("torch"):
        resets.append(partial(torch.set_rng_state, torch.get_rng_state()))
        if card.kind != "cpu":
            resets.append(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state()))
    for _, value in leaves(arguments):
        if isinstance(value, np.random.Generator):
            resets.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, np.random.RandomState) or (torch and isinstance(value, torch.Generator)):
            resets.append(partial(value.set_state, value.get_state()))

    def reset() -> None:
        for one in resets:
            one()

    return reset


class Trial:
    """A context manager. `configs` are numbered, in the user's order. Without a `timer`, their `do_bench` times.

    `failures` has the status and the reason of each config that must not be kept.
    """

    def __init__(
        self, call: Call, configs: Mapping[int, Config], card: Card, timer: Timer | None, options: Options
    ) -> None:
        self._call, self._configs, self._card, self._timer, self._options = (
            call,
            configs,
            card,
            timer,
            options,
        )
        self._written: list[str] = []
        self._blanks: list[Any] = []
        self._own_hooks = any(getattr(c, "pre_hook", None) for c in configs.values())
        self._repeated = False
        self._exits = ExitStack()
        self.race = Race()
        self.checked: set[int] = set()
        self.failures: dict[int, tuple[Status, str]] = {}
        self.errors: list[Exception] = []
        self.launches: dict[int, list[Launch]] = {}
        self.unrepeatable: set[str] = set()
        self.compile_seconds = 0.0

    def __enter__(self) -> "Trial":
        with ExitStack() as exits:
            if torch := sys.modules.get("torch"):
                exits.enter_context(torch.no_grad())  # or autograd would record every run
                if self._card.kind != "cpu":
                    exits.enter_context(torch.cuda.device(self._card.ordinal))
                    torch.cuda.synchronize()  # an error of earlier work must not be laid on a config
            self._snapshot = Snapshot(arrays(self._call.named) | attribute_arrays(self._call.named))
            self._agreement = Agreement(self._snapshot, self._options.tolerance, self._options.scratch)
            # A Triton kernel cannot draw from them, and another thread might.
            self._reset_generators: Callable[[], None] = (
                (lambda: None) if self._call.compiler else _generators(self._card, self._call.named)
            )
            exits.callback(self._reset_generators)
            exits.callback(self._put_back)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.close()

    def _put_back(self) -> None:
        self._agreement.groups.clear()
        if not self.crashed:
            self._snapshot.restore()

    @property
    def crashed(self) -> list[int]:
        return [config for config, (status, _) in self.failures.items() if status == Status.CRASHED]

    @property
    def verified(self) -> bool:
        return self._agreement.compared and not self.unrepeatable

    @property
    def times_us(self) -> dict[int, float]:
        times = {int(label): readings.time_us for label, readings in self.race.readings.items()}
        return times | dict.fromkeys(self.failures, math.inf)

    def check(self, configs: Sequence[int]) -> None:
        """Run these once. If any result differs from another, further configs are run to decide which is right."""
        self._check(configs)
        if len(self._agreement.groups) > 1:
            self._vote()
        for config in self.failures:
            self.race.readings.pop(str(config), None)

    def add(self, configs: Sequence[int]) -> None:
        """Check these, and take the first readings of those that pass."""
        self.check(configs)
        passed = [config for config in configs if config not in self.failures]
        if passed and self._timer and self._card.kind != "cpu":
            self._time(
                passed[0]
            )  # the check has emptied the caches, which would count against the first alone
        for config in configs:
            if config not in self.failures and (reading := self._time(config)) is not None:
                # The slack for a first use also forgives one pause of a busy host.
                self.race.enter(str(config), reading, first_use=self._card.kind == "cpu")
        self._sample(_EARLY_SAMPLES)

    def finish(self) -> None:
        """Race to the end. The winner must give its result again, or the race goes on without it."""
        while True:
            self._sample(math.inf)
            times = {config: time_us for config, time_us in self.times_us.items() if time_us < math.inf}
            if len(times) < 2 or self._repeats(best := min(times, key=times.__getitem__)):
                return
            del self.race.readings[str(best)]

    def _repeats(self, config: int) -> bool:
        wanted = next(group.outputs for group in self._agreement.groups if config in group.members)

        def compare(outputs: Outputs) -> None:
            for path, how in self._agreement.differences(outputs, wanted or outputs).items():
                self.failures[config] = Status.WRONG, f"a later call gave another result in {path}: {how}"

        for _ in range(_WINNER_CHECKS):
            self._inspect(config, compare)
        return config not in self.failures

    def _sample(self, most: float) -> None:
        def wants(label: str) -> bool:
            samples = self.race.readings[label].samples
            return len(samples) < most and (len(samples) < _ENOUGH_SAMPLES or sum(samples) < _ENOUGH_US)

        while self._timer and (labels := list(filter(wants, self.race.next_round()))):
            for label in labels:
                if (reading := self._time(int(label))) is None:
                    del self.race.readings[label]
                else:
                    self.race.add(label, reading)

    def _hooked(self, config: Config, arguments: dict[str, Any]) -> object:
        """The hooks come in Triton's order."""
        if hook := getattr(config, "pre_hook", None):
            hook(arguments)
        self._call.owner.pre_hook(arguments)
        result = self._run(config, arguments)
        self._call.owner.post_hook(arguments, exception=None)
        return result

    def _run(self, config: Config, arguments: dict[str, Any]) -> object:
        try:
            return self._call.run(config)
        except Exception as error:
            self._call.owner.post_hook(arguments, exception=error)
            raise

    def _fail(self, config: int, error: Exception, status: Status = Status.REFUSED) -> None:
        lines = str(error).strip().splitlines() or [""]
        self.failures[config] = status, f"{type(error).__name__}: {lines[-(status == Status.REFUSED)]}"[:300]
        self.errors.append(error)

    def _changed(self, config: int) -> list[str]:
        """This waits for the GPU, which is where a fault in the config's kernel shows."""
        try:
            if self._card.kind != "cpu":
                sys.modules["torch"].cuda.current_stream().synchronize()
        except RuntimeError as error:
            self._fail(config, error, Status.CRASHED)
            raise
        changed = self._snapshot.changed()
        self._written += [path for path in changed if path not in self._written]
        return changed

    def _outputs(self, config: int) -> Outputs | None:
        self._snapshot.restore(self._written)
        self._reset_generators()
        blanks = [make() for make in self._blanks]
        del blanks
        chosen, owner = self._configs[config], self._call.owner
        arguments = self._call.hook_arguments(chosen)
        try:
            if hook := getattr(chosen, "pre_hook", None):
                hook(arguments)
            owner.pre_hook(arguments)
            with recorded_launches() as self.launches[config]:
                result = self._run(chosen, arguments)
        except Exception as error:
            self._fail(config, error)
            self._changed(config)
            return None
        outputs = self._agreement.outputs(self._changed(config), result)
        self._blanks = blank_makers(outputs)
        return outputs

    def _inspect(self, config: int, look: Callable[[Outputs], object]) -> None:
        """Run it once, and `look` at what it wrote before a `post_hook` undoes that."""
        if (outputs := self._outputs(config)) is not None:
            look(outputs)
            self._call.owner.post_hook(self._call.hook_arguments(self._configs[config]), exception=None)

    def _check(self, configs: Iterable[int]) -> None:
        new = [config for config in configs if config not in self.checked]
        start = time.perf_counter()
        self._call.compile([self._configs[config] for config in new])
        self.compile_seconds += time.perf_counter() - start
        if self._own_hooks and new:
            self._snapshot.restore()  # compiling calls the configs' hooks
        for config in new:
            self.checked.add(config)
            self._inspect(config, partial(self._agreement.add, config))
            if len(self._agreement.groups) == min(_UNREPEATABLE_GROUPS, len(self._configs)) > 1:
                self._find_unrepeatable()

    def _find_unrepeatable(self) -> None:
        """An output that no config gives twice alike, such as one drawn at random, says nothing about any of them."""
        groups, found = self._agreement.groups, list[set[str]]()
        if self._repeated or any(len(group.members) > 1 for group in groups):
            return
        self._repeated = True

        def compare(first: Outputs, again: Outputs) -> None:
            found.append(set(self._agreement.differences(again, first)))

        for group in groups:
            self._inspect(group.members[0], partial(compare, group.outputs or {}))
        if paths := found and set.intersection(*found):
            self.unrepeatable = paths
            self._agreement.ignore(paths)

    def _vote(self) -> None:
        """The voters are a random sample, since the configs that were chosen for their speed are alike."""
        voters = list(self._configs)
        random.Random(0).shuffle(voters)  # always the same, so that few are compiled for this alone
        count, lead, votes = 0, 0, dict[Group, int]()
        while lead < _DECISIVE_LEAD and count < len(voters) and (count < _MOST_VOTERS or not lead):
            count += _DECISIVE_LEAD - lead
            self._check(voters[:count])
            asked = set(voters[:count])
            votes = {group: len(asked.intersection(group.members)) for group in self._agreement.groups}
            most, second, *_ = sorted([*votes.values(), 0], reverse=True)
            lead = most - second
            if most == 1 and count >= _MOST_VOTERS:
                break
        leaders = [group for group in votes if votes[group] == max(votes.values())]
        if len(leaders) > 1:
            invalid = {group: count_invalid(group) for group in leaders}
            leaders = [group for group in leaders if invalid[group] == min(invalid.values())]
        if len(leaders) > 1:
            tied = {config for group in leaders for config in group.members}
            raise NoMajority(next(c for c in self._configs if c in tied), leaders[0].difference)
        for group in self._agreement.groups:
            for config in group.members:
                if group is not leaders[0]:
                    self.failures[config] = (
                        Status.WRONG,
                        f"it disagrees with most configs in {group.difference}",
                    )
                elif self.failures.get(config, ("",))[0] == Status.WRONG:
                    del self.failures[config]

    def _time(self, config: int) -> float | None:
        chosen, owner = self._configs[config], self._call.owner
        arguments = self._call.hook_arguments(chosen)
        restore, hooked = (
            partial(self._snapshot.restore, self._written),
            partial(self._hooked, chosen, arguments),
        )

        def before() -> None:
            restore()
            owner.pre_hook(arguments)

        try:
            if self._timer is None:
                restore()
                reading = 1000 * float(np.ravel(owner._do_bench(hooked, quantiles=_QUANTILES))[0])
            elif self._own_hooks:  # a config's own hook is part of its cost, and comes before the others
                reading = self._timer.time(hooked, restore)
            else:
                after = partial(owner.post_hook, arguments, exception=None)
                reading = self._timer.time(partial(self._run, chosen, arguments), before, after)
        except Synchronises:
            raise
        except Exception as error:
            self._fail(config, error)
            self._changed(config)
            return None
        if not 0 <= reading < math.inf:
            self.failures[config] = Status.INVALID, f"its time was read as {reading}"
            return None
        return max(reading, 1e-3)
