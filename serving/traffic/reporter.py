"""Sends launch counts and timings in batches from a thread of its own. A launch only adds to a counter."""

import itertools
import logging
import multiprocessing.util
import os
import re
import secrets
import socket
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelrank.core.errors import InputError, KernelrankError, brief, counted
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import MAX_TEXT, Problem
from kernelrank.core.records.times import LEAST_US, MOST_US
from kernelrank.serving.client import Client
from kernelrank.serving.following import Periodic, check_seconds
from kernelrank.serving.traffic.journal import MAX_SHAPES, MAX_TIMINGS, Journal, check_source

if TYPE_CHECKING:
    from kernelrank.serving.traffic.schema import Batch, ShapeReport

SOURCE_VARIABLE = "KERNELRANK_SOURCE"
MAX_QUEUED = 50_000  # shapes that wait to be sent

_BATCH_BYTES = 2**20
_SEND_S = 10  # for one batch
_FLUSH_S = 5  # how long `flush`, and so the end of the program, may wait

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """What the shapes of one batch have in common. `toolchain` has the compiler and the runtime."""

    op: str
    device: DeviceInfo
    protocol: str
    toolchain: tuple[str, str]


class Tally:
    """The launches of one instance on one problem. Any thread may `count`, and none takes a lock."""

    __slots__ = ("__weakref__", "_counter", "_reporter", "_taken", "catalog", "origin", "queued", "shape")

    def __init__(self, reporter: "Reporter", origin: Origin, catalog: Catalog, shape: "ShapeReport") -> None:
        self._reporter, self.origin, self.catalog, self.shape = reporter, origin, catalog, shape
        self._counter, self._taken, self.queued = itertools.count(), 0, False

    @property
    def launched(self) -> bool:
        return self.queued or bool(self._taken)

    def count(self) -> None:
        next(self._counter)  # one step, where `+= 1` is three
        if not self.queued:
            self._reporter.enqueue(self)

    def take(self) -> "ShapeReport":
        """What has not been taken before."""
        self.queued = False  # first, so that a launch which this reading misses queues it again
        reading = next(self._counter)
        shape = self.shape.copy()
        shape["launches"], self._taken = reading - self._taken, reading + 1
        self.shape.pop("timings", None)
        return shape


class Reporter:
    """While a batch cannot be delivered, it alone is held and retried, and the tallies go on counting."""

    def __init__(self, send: Callable[["Batch"], object], source: str, interval_s: float) -> None:
        self._send, self._source = send, source
        self._queue: deque[Tally] = deque()
        self._unsent: deque[Batch] = deque()
        self._tallies: weakref.WeakSet[Tally] = weakref.WeakSet()
        self._thread = Periodic(self._deliver, interval_s)
        self._started, self._overflowed, self._failing = False, False, False
        os.register_at_fork(after_in_child=self._after_fork)

    def tally(
        self,
        origin: Origin,
        catalog: Catalog,
        problem: Problem,
        instance: str,
        *,
        model: str = "",
        out_of_range: bool = False,
        times_us: Mapping[str, float] | None = None,
        new_times: bool = True,
        audited: bool = False,
    ) -> Tally:
        """`times_us` are sent once, and not at all unless they are `new_times`."""
        shape: ShapeReport = {"problem": problem.key, "launches": 0, "instance": instance, "model": model}
        timings = {
            label: float(time_us)
            for label, time_us in sorted((times_us or {}).items(), key=lambda pair: pair[1])[:MAX_TIMINGS]
            if LEAST_US <= time_us <= MOST_US and label in catalog.index
        }
        if out_of_range:
            shape["out_of_range"] = True
        if instance in timings:
            shape["time_us"] = timings[instance]
            if audited:
                shape["best"], shape["best_us"] = next(iter(timings.items()))
        if timings and new_times:
            shape["timings"] = timings
        self._tallies.add(tally := Tally(self, origin, catalog, shape))
        return tally

    def enqueue(self, tally: Tally) -> None:
        if len(self._queue) >= MAX_QUEUED:
            self._overflowed = True
            return
        tally.queued = True
        self._queue.append(tally)
        if not self._started:
            self._started = True
            self._thread.start()
            # Unlike atexit, this also runs at the end of a child of multiprocessing.
            multiprocessing.util.Finalize(None, self.flush, exitpriority=0)
        if len(self._queue) == MAX_SHAPES:
            self._thread.wake()

    def flush(self) -> None:
        """Send what is queued, waiting for a few seconds at most."""
        if self._started and (not self._thread.run_now(_FLUSH_S) or self._unsent):
            shapes = len(self._queue) + sum(len(batch["shapes"]) for batch in list(self._unsent))
            log.warning(
                "%s could not be delivered, and will be lost if this process ends first",
                counted(shapes, "report"),
            )

    def _after_fork(self) -> None:
        """What was counted so far is the parent's to send."""
        for tally in list(self._tallies):
            tally.take()
        self._queue.clear()
        self._unsent.clear()
        self._started = False

    def _deliver(self) -> None:
        if self._overflowed:
            self._overflowed = False
            log.warning(
                "over %d shapes wait to be reported: others count only if they are launched again", MAX_QUEUED
            )
        left = len(self._queue)  # shapes that are launched again meanwhile wait for the next time
        while self._unsent or left:
            if not self._unsent:
                left -= self._pack(left)
            try:
                self._send(self._unsent[0])
            except KernelrankError as error:
                if not getattr(
                    error, "field", None
                ):  # the store or the endpoint is at fault, and not the batch
                    if not self._failing:
                        log.warning("reports are held back, and will be sent again: %s", error)
                    self._failing = True
                    return
                log.warning("a batch of reports was refused, and is dropped: %s", error)
            self._failing = False
            self._unsent.popleft()

    def _pack(self, most: int) -> int:
        """Move tallies from the queue into batches, and say how many."""
        groups: dict[object, Batch] = {}
        taken = size = 0
        while taken < min(most, MAX_SHAPES) and size < _BATCH_BYTES:
            tally = self._queue.popleft()
            if (group := (tally.origin, id(tally.catalog))) not in groups:
                groups[group] = self._new_batch(tally.origin)
            batch, shape = groups[group], tally.take()
            batch["shapes"].append(shape)
            timed = shape.get("timings", {})
            batch["digests"].update(
                {label: found for label in timed if (found := tally.catalog[label].digest)}
            )
            size += len(shape["problem"]) + sum(2 * len(label) + 50 for label in timed)
            taken += 1
        self._unsent.extend(groups.values())
        return taken

    def _new_batch(self, origin: Origin) -> "Batch":
        return {
            "batch": secrets.token_hex(8),
            "source": self._source,
            "op": origin.op,
            "device": asdict(origin.device),
            "protocol": origin.protocol,
            "toolchain": "; ".join(filter(None, origin.toolchain))[:MAX_TEXT],
            "digests": {},
            "shapes": [],
        }


_reporters: dict[object, Reporter] = {}


def reporter_for(destination: object, source: str | None, interval_s: float) -> Reporter:
    """The process's one reporter to an endpoint, given as a URL or a client, or to a store's folder."""
    if source is None:
        host = re.sub(r"[^A-Za-z0-9.-]+", "-", socket.gethostname()).strip(".-")[:128]
        source = os.environ.get(SOURCE_VARIABLE) or host or "unknown"
    check_source(source)
    interval_s = check_seconds(interval_s, "report_s")
    if isinstance(destination, str) and "://" in destination:
        destination = Client(destination)
    send: Callable[[Batch], object]
    if isinstance(destination, Client):
        key, send = destination.identity, destination.with_timeout(_SEND_S).report
    elif isinstance(destination, str | PathLike) and destination and not Path(destination).is_file():
        if re.fullmatch(r"[\w.-]+:\d+", str(destination)):
            raise InputError(f"{brief(destination)} is not an endpoint: write http://HOST:PORT", "report")
        key, send = (os.path.abspath(destination), ""), Journal(os.path.abspath(destination)).append  # noqa: PTH100
    else:
        raise InputError(
            f"report must be an endpoint's URL or a store's folder, not {brief(destination)}", "report"
        )
    place = key, source, interval_s
    return _reporters.get(place) or _reporters.setdefault(place, Reporter(send, source, interval_s))
