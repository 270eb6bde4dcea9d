"""Which instance a dispatcher launches for each shape, and keeping that in step with promotions and bans."""

import math
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kernelrank.backends.python.timing import capturing
from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import DeviceError
from kernelrank.serving.following import Periodic
from kernelrank.serving.members import Buffers, Members
from kernelrank.serving.ranker import RETRY_S, Allowed, RankedLabels, Ranker, within
from kernelrank.serving.traffic import audits
from kernelrank.serving.updates import Updates
from kernelrank.serving.winners import Winner, Winners

if TYPE_CHECKING:
    from kernelrank.serving.traffic.reporter import Tally


@dataclass
class Choice:
    """A problem's ranking, shared by all threads. Instances that refuse move from `labels` to `skipped`.

    `checked` is the version of the updates whose bans and pins it obeys. Once `stale`, it is made again on its next
    launch, from its `successor` if the background thread has left one. A fallback whose cause may pass is
    reconsidered at `retry_at`, and waits twice as long should it fall back again.
    """

    problem: Problem
    ranking: RankedLabels
    labels: list[str]
    checked: int
    timed: bool = False
    times_us: dict[str, float] = field(default_factory=dict)
    new_times: bool = False
    audited: bool = False
    skipped: tuple[tuple[str, str], ...] = ()
    warnings: tuple[str, ...] = ()
    retry_at: float = 0.0
    retries: int = 0
    stale: bool = False
    successor: RankedLabels | None = None
    tally: "Tally | None" = None

    @property
    def newest(self) -> RankedLabels:
        return self.successor or self.ranking

    def retry_later(self) -> None:
        self.retry_at = time.monotonic() + RETRY_S * (1 if self.ranking.provisional else 2**self.retries)


class Choices:
    """Callers hold `lock` for `choose`, `keep` and `drop`. The follower asks the endpoint without it."""

    def __init__(
        self,
        members: Members,
        ranker: Ranker,
        updates: Updates,
        winners: Winners | None,
        *,
        tune: bool,
        audit: float,
        capacity: int,
        refresh_s: float | None,
    ) -> None:
        self._members, self._ranker, self._updates, self._winners = members, ranker, updates, winners
        self._tunes, self._audit, self._capacity, self._refresh_s = tune, audit, capacity, refresh_s
        self._ranked = updates.model is not None or updates.client is not None
        self.lock = threading.Lock()  # a repeated shape never takes it
        self._choices: OrderedDict[Problem, Choice] = OrderedDict()
        self._epoch, self._fell_back = 0, False  # see `_rank`
        self._behind = False  # whether the follower has choices to rank again
        self._follower, self._paused = Periodic(self._follow, refresh_s), True

    def resume(self) -> None:
        self._paused = False
        if self._refresh_s and self._updates.follows:
            self._follower.start()

    def pause(self) -> None:
        self._paused = True
        self._follower.stop()

    def launchable(self, problem: Problem) -> Allowed:
        own = problem.op == self._members.catalog.op
        return self._ranker.launchable(problem, self._members.serving(problem) if own else None)

    def still_holds(self, choice: Choice) -> bool:
        """The endpoint is asked in another thread, so that a repeated shape never waits for it."""
        if not choice.stale and time.monotonic() >= choice.retry_at:
            if not choice.ranking.provisional:
                choice.stale = True
            elif not self._ranker.waiting:
                choice.retry_later()
                choice.ranking, self._behind = choice.ranking._replace(version=-1), True
                self._follower.wake()
                return True
        return not choice.stale

    def keep(self, choice: Choice) -> None:
        """A choice that is not kept gets no updates, so no thread may go on using it."""
        if (replaced := self._choices.pop(choice.problem, choice)) is not choice:
            replaced.stale = True
        self._choices[choice.problem] = choice
        if len(self._choices) > self._capacity:
            self._choices.popitem(last=False)[1].stale = True
        if choice.ranking.version != self._updates.version:
            self._behind = True

    def drop(self, choice: Choice) -> None:
        self._choices.pop(choice.problem, choice).stale = True

    def _drop_all(self) -> None:
        for choice in list(self._choices.values()):
            self.drop(choice)

    def forget(self) -> None:
        with self.lock:
            self._drop_all()
            if self._winners is not None:
                self._winners.clear()

    def _follow(self) -> None:
        """In the background: take in the updates, and rank again the shapes that were ranked before them."""
        if self._refresh_s and self._updates.refresh():
            self._ranker.stop_waiting()
        elif not self._behind:
            return
        self._behind, version = False, self._updates.version
        with self.lock:
            outdated = [c for c in reversed(self._choices.values()) if c.newest.version != version]
        for choice in outdated:  # first, since a ban must not wait for the endpoint's rankings
            if choice.checked != version and self._ranker.overrules(choice.problem, choice.labels[:1]):
                choice.successor, choice.stale = choice.newest, True
            choice.checked = version
        deadline = time.monotonic() + (self._refresh_s or RETRY_S)
        for choice in outdated:
            if self._paused:
                self._behind = True
                return
            if time.monotonic() > deadline:  # look for newer bans, and then go on
                self._behind = True
                self._follower.wake()
                return
            if self._ranker.waiting and not choice.newest.provisional:
                self._behind = True  # the endpoint's last order is better than a fallback
            else:
                self._review(choice)

    def _review(self, choice: Choice) -> None:
        old, version = choice.newest, self._updates.version
        try:
            allowed = self.launchable(choice.problem)
            new = self._ranker.rank(choice.problem, allowed, self._is_audited(choice.problem), quiet=True)
        except InputError:  # all are banned, which the next launch will say
            choice.ranking = old._replace(provisional=True, version=version)
            choice.successor, choice.stale = None, True
            return
        if new.provisional and not old.provisional and self._ranker.waiting:
            new = old._replace(version=-1)
        if new.version < 0:
            self._behind = True
        if choice.stale or new._replace(version=0, warnings=()) != old._replace(version=0, warnings=()):
            choice.successor, choice.stale = new, True
        else:
            choice.ranking = new

    def _is_audited(self, problem: Problem) -> bool:
        return audits.covers(self._audit, problem, self._updates.model_id)

    def _recall(self, problem: Problem, allowed: Allowed, model: str) -> Winner | None:
        """The winner on disk, if it came from the shortlist of `model`. If that is unknown, any model will do."""
        winner = self._winners.get(problem) if self._winners and not allowed.pinned else None
        if winner is None or (self._ranked and not winner.model):  # the best of a blind shortlist
            return None
        if model not in ("", winner.model) or not set(winner.banned).isdisjoint(allowed.labels):
            return None
        if winner.instance not in allowed.labels:
            self._ranker.warn(
                f"{brief(winner.instance)} is a cached winner that may no longer run, and is skipped"
            )
            return None
        return winner

    def choose(
        self,
        problem: Problem,
        allowed: Allowed,
        exhausted: Choice | None,
        tensors: Buffers,
        addresses: dict[str, int],
        stream: int,
    ) -> Choice:
        """The choice in memory, else the winner on disk, else a new one."""
        earlier = exhausted or self._choices.get(problem)
        if earlier and not earlier.stale and (earlier.labels or not earlier.ranking.partial):
            return earlier
        successor = earlier.successor if earlier else None
        retries = earlier.retries + earlier.stale if earlier and not successor else 0
        skipped = earlier.skipped if earlier and not earlier.stale else ()
        audited, ranking = self._is_audited(problem), None
        model = successor.model if successor and not successor.provisional else self._updates.model_id
        winner = None if skipped else self._recall(problem, allowed, model)
        if successor and not (ranking := within(successor, allowed)).labels:
            ranking = self._ranker.rank(problem, allowed, ask=False, quiet=True)
        elif winner and not successor and not audited:
            ranking = RankedLabels([winner.instance], "cache", model=winner.model, version=allowed.version)
            ranking = ranking._replace(partial=True, out_of_range=winner.out_of_range)
        elif earlier and not successor and not skipped and not earlier.ranking.provisional:
            ranking = None if earlier.ranking.source == "cache" else within(earlier.ranking, allowed)
        if ranking is None or not ranking.labels:
            ranking = self._rank(problem, allowed, audited or bool(skipped))
        labels = [label for label in ranking.labels if label not in dict(skipped)]
        choice = Choice(problem, ranking, labels, allowed.version, skipped=skipped, retries=retries)
        if ranking.provisional or skipped:
            choice.retry_later()
        if winner:
            choice.labels = list(dict.fromkeys([winner.instance, *labels]))
            choice.timed, choice.times_us = bool(winner.times_us), winner.times_us
        tunes = self._tunes and not winner and not allowed.pinned
        if tunes or audited:
            self._time(choice, tunes, audited, tensors, addresses, stream)
        if ranking.partial and not choice.labels:  # the timing rejected all of the first few
            return self.choose(problem, allowed, choice, tensors, addresses, stream)
        if tunes and self._winners and choice.labels and not choice.retry_at and ranking.version >= 0:
            times_us = {label: choice.times_us[label] for label in choice.labels if label in choice.times_us}
            facts = ranking.model, times_us if choice.timed else {}, self._ranker.banned(problem)
            self._winners.put(problem, Winner(choice.labels[0], *facts, ranking.out_of_range))
        return choice

    def _rank(self, problem: Problem, allowed: Allowed, whole: bool) -> RankedLabels:
        """An endpoint that cannot be polled shows a change only in its answer for a new shape.

        Such an answer ends the other shapes' fallbacks, and one from a new model ends all choices.
        """
        ranking = self._ranker.rank(problem, allowed, whole)
        epoch, self._epoch = self._epoch, self._ranker.epoch
        if self._updates.reached:
            return ranking
        if self._epoch != epoch:
            self._drop_all()
        if ranking.provisional:
            self._fell_back = True
        elif self._fell_back:
            self._fell_back = False
            for choice in self._choices.values():
                choice.stale |= choice.ranking.provisional
        return ranking

    def _time(
        self,
        choice: Choice,
        tunes: bool,
        audited: bool,
        tensors: Buffers,
        addresses: dict[str, int],
        stream: int,
    ) -> None:
        """Tuning puts the shortlist in the order of its times. An audit times more, and changes no order."""
        shortlist = choice.labels[: choice.ranking.shortlist if tunes else 1]
        labels = list(dict.fromkeys([*shortlist, *(audits.candidates(choice.labels) if audited else ())]))
        if not (labels[1:] or (labels and audited)):
            return
        try:
            if capturing():
                raise DeviceError("a graph is being captured")
            times_us, rejected = self._members.time(choice.problem, labels, tensors, addresses, stream)
        except DeviceError as error:
            if shortlist[1:]:
                message = f"a shortlist could not be timed, so its first instance is used: {error}"
                choice.warnings = (self._ranker.warn(message),)
                choice.retry_later()
            else:
                self._ranker.warn(f"a shape could not be audited: {error}", kind="audit")
            return
        for label, reason in rejected.items():
            self._ranker.warn(f"{label} is not launched: {reason}")
            choice.labels.remove(label)
            choice.skipped += ((label, reason),)
        choice.times_us, choice.new_times, choice.audited = times_us, True, audited
        if shortlist[1:]:
            contest = {label: times_us[label] for label in shortlist if label in times_us}
            choice.labels.sort(key=lambda label: contest.get(label, math.inf))
            choice.timed = bool(contest)
