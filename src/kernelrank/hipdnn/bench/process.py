"""The user's hipdnn_bench: one process for each question about one graph."""

import ctypes
import json
import logging
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.expr.expressions import KERNEL
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.core.store.graphs import GraphFiles
from kernelrank.hipdnn.bench.trees import Copy
from kernelrank.hipdnn.descriptors.engine import flatten
from kernelrank.hipdnn.graphs.binary import is_flatbuffer
from kernelrank.hipdnn.graphs.graph import graph_bytes, with_fp32_dw
from kernelrank.hipdnn.timings.slots import kernels_of, of_slot

_PR_SET_PDEATHSIG = 1
_REAP_SECONDS = 30  # a process stuck in a GPU driver can outlive SIGKILL
_TRIES = 3
_LISTING_THREADS = 8
_LISTING_FACTOR = 5  # listing is quick, but the first process reads the plugins from a cold disk
# What hipDNN says, in its several versions, of an engine that does not serve a graph.
DECLINED = re.compile(r"(?i)not applicable|not in a valid range of engine IDs|No engine configurations")
_ENVIRONMENT = {
    "HIPDNN_INGESTOR_CANDIDATE_LIMIT": None,  # it would hide kernels
    "HIPDNN_FORCE_BENCHMARKING": "0",  # else the engine would pick its own
    "HIPDNN_HEUR_RANKING_METRIC": None,
    "HIPDNN_LOG_FILE": None,  # it would take hipDNN's messages off stderr
    "HIPDNN_LOG_LEVEL": None,
}

log = logging.getLogger(__name__)

_prctl = ctypes.CDLL(None).prctl


class BenchFailed(KernelrankError):
    """`status` is what one kernel would be charged with. `refused` stands for the bench's own error exits."""

    def __init__(self, message: str, status: Status = Status.FAILED) -> None:
        super().__init__(message)
        self.status = status


class Candidate(NamedTuple):
    """`pins` are the whole numbers that select it. `knobs` are its values, which differ for text."""

    id: str
    pins: Mapping[str, int]
    knobs: Mapping[str, Scalar]


class Listing(NamedTuple):
    """`page` is the bench's first reply. Without candidates, `cause` says why, and `failed` that it is a fault.

    `pins` hold the other slots of a slotted engine at one kernel each.
    """

    candidates: Sequence[Candidate]
    page: Mapping[str, Any]
    seconds: float = 0.0
    cause: str = ""
    failed: bool = False
    pins: Mapping[str, int] = {}

    @property
    def names(self) -> dict[str, Scalar]:
        """What the build binds for the graph."""
        return flatten(self.page.get("problem_features") or {})


@dataclass(frozen=True)
class Bench:
    """`env` changes the environment, and None there unsets. `beat` is called while a process is awaited.

    With a `slot`, the candidates are that slot's kernels. `tree` keeps the copy that `env` names from being removed.
    `on_trial` says that `env` names a source tree, which the bench may be unable to run.
    """

    executable: str
    engine: str
    plugin_dirs: Sequence[Path] = ()
    env: Mapping[str, str | None] = field(default_factory=dict)
    timeout_s: float = 30.0
    beat: Callable[[], None] | None = None
    slot: str = ""
    graphs: GraphFiles | None = None
    tree: Copy | None = None
    on_trial: bool = False

    def on_own_tree(self) -> "Bench":
        """The bench left to find its descriptors."""
        return replace(self, env={}, tree=None, on_trial=False)

    def enumerate(self, problem: Problem) -> Listing:
        """Every kernel that the engine offers for `problem`. Nothing is timed."""
        try:
            return self._enumerate(problem)
        except BenchFailed as error:
            cause = str(error)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = str(self._unreadable(error))
        if "mbiguous" in cause:
            cause += ". Pass the packaged tree that this build loads as --descriptors"
        return Listing([], {}, cause=cause, failed=not DECLINED.search(cause))

    def _enumerate(self, problem: Problem) -> Listing:
        others: dict[str, str] = {}
        pins: dict[str, int] = {}
        # The first candidate has each slot's first kernel by id, which is upstream's reference too.
        for first in self._page(problem, ["--limit", "1"])["candidates"][:1] if self.slot else ():
            others = {slot: kernel for slot, kernel in kernels_of(first["id"]).items() if slot != self.slot}
            pins = {k: int(v) for k, v in first["knob_settings"].items() if k.partition(".")[0] in others}
        pages, offset, started = list[Any](), 0, time.monotonic()
        while offset is not None:
            pages.append(page := self._page(problem, ["--offset", str(offset), *_pinning(pins)]))
            if page.get("next_offset") is not None and page["next_offset"] <= offset:
                raise ValueError("its pages do not advance")
            offset = page.get("next_offset")
        entries = [
            e for page in pages for e in page["candidates"] if others.items() <= kernels_of(e["id"]).items()
        ]
        seconds = (time.monotonic() - started) / len(pages)
        return Listing([*map(self._candidate, entries)], pages[0], seconds, pins=pins)

    def _page(self, problem: Problem, flags: list[str]) -> Any:
        return self.ask(problem, flags, verb="enumerate")[0]

    def _candidate(self, entry: Mapping[str, Any]) -> Candidate:
        pins = {name: int(value) for name, value in entry["knob_settings"].items()}
        knobs = flatten(
            {name.removeprefix(KERNEL): value for name, value in entry["kernel_features"].items()}
        )
        return Candidate(self._kernel(entry["id"]), pins, of_slot(knobs, self.slot))

    def _kernel(self, candidate: str) -> str:
        if self.slot and self.slot not in kernels_of(candidate):
            slots = ", ".join(kernels_of(candidate))
            raise InputError(f"{self.engine} has no slot {self.slot}: {slots or 'leave --slot out'}", "slot")
        return (kernels_of(candidate)[self.slot] if self.slot else candidate).lower()

    def listings(self, problems: Sequence[Problem]) -> Iterator[Listing]:
        pool = ThreadPoolExecutor(min(_LISTING_THREADS, len(os.sched_getaffinity(0))))
        try:
            yield from pool.map(self.enumerate, problems)
        finally:
            pool.shutdown(cancel_futures=True)

    def serves(self, problems: Sequence[Problem]) -> list[bool]:
        """Whether the engine offers a kernel for each problem, or for its form with an fp32 dW."""
        listings = dict(zip(problems, self.listings(problems), strict=True))
        twins = {
            p: twin for p, found in listings.items() if not found.candidates and (twin := with_fp32_dw(p))
        }
        listings |= {
            p: found
            for p, found in zip(twins, self.listings([*twins.values()]), strict=True)
            if found.candidates
        }
        if self.on_trial and not any(found.candidates for found in listings.values()):
            return self.on_own_tree().serves(problems)
        failed = [
            f"hipdnn_bench cannot list kernels for {p}: {found.cause}"
            for p, found in listings.items()
            if found.failed
        ]
        if len(failed) == len(listings) > 1:
            raise KernelrankError(failed[0])
        for failure in failed:
            log.warning("%s", failure)
        return [bool(listings[problem].candidates) for problem in problems]

    def sweep(
        self, problem: Problem, pins: Mapping[str, int], seconds: float
    ) -> dict[str, Mapping[str, Any]]:
        """Time every candidate that has these knob settings, and give the results by kernel id."""
        reply, _ = self.ask(problem, ["--sweep", "--json", *_pinning(pins)], seconds)
        try:
            return {self._kernel(result["candidate_id"]): result for result in reply["results"]}
        except (LookupError, TypeError, AttributeError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception, said: str = "") -> BenchFailed:
        cause = said or f"{error!r:.100}"
        return BenchFailed(f"{self.executable} did not print hipdnn_bench's JSON ({cause}): check --bench")

    def _graph(self, problem: Problem) -> bytes:
        try:
            if data := graph_bytes(self.graphs.attached(problem) if self.graphs else problem):
                return data
        except InputError as error:
            raise BenchFailed(str(error)) from None
        raise BenchFailed("its graph file is not in the store: name that file with --shapes")

    def ask(
        self, problem: Problem, flags: list[str], seconds: float = 0.0, verb: str = ""
    ) -> tuple[Any, str]:
        """The JSON reply of one process, and its stderr. Without `seconds` it has as long as a listing."""
        data, seconds = self._graph(problem), seconds or _LISTING_FACTOR * self.timeout_s
        with tempfile.NamedTemporaryFile(
            suffix=".fb" if is_flatbuffer(data) else ".json", prefix="graph-"
        ) as graph:
            graph.write(data)
            graph.flush()
            plugins = [part for folder in self.plugin_dirs for part in ("--plugin-dir", str(folder))]
            command = [
                self.executable,
                *filter(None, [verb]),
                "--graph",
                graph.name,
                "--engine-name",
                self.engine,
                *plugins,
                *flags,
            ]
            for _ in range(_TRIES):
                code, output, errors = self._run(command, seconds)
                if -code not in (signal.SIGKILL, signal.SIGTERM):
                    break
            else:
                raise BenchFailed(f"it was killed from outside {_TRIES} times", Status.KILLED)
        # The bench's own message is its last line, apart from hipDNN's log lines, which start with a bracket.
        lines = sorted(
            errors.replace(graph.name, "the graph").strip().splitlines(), key=lambda line: line[:1] != "["
        )
        last_words = lines[-1][:400] if lines else ""
        # A wrapper script reports its child's signal as 128 plus the number.
        if code < 0 or 128 < code < 128 + signal.NSIG:
            cause = signal.strsignal(-code if code < 0 else code - 128) or f"signal {code}"
            raise BenchFailed(f"{cause}: {last_words}".removesuffix(": "), Status.CRASHED)
        if code:
            raise BenchFailed(
                f"hipdnn_bench exited with {code}: {last_words or 'no results'}", Status.REFUSED
            )
        try:
            # Libraries may log to stdout around the reply.
            start = 0 if output.startswith("{") else output.index("\n{") + 1
            return json.JSONDecoder().raw_decode(output, start)[0], errors
        except (ValueError, RecursionError) as error:  # an old bench exits with 0 on an unknown flag
            raise self._unreadable(error, last_words) from None

    def _run(self, command: list[str], seconds: float) -> tuple[int, str, str]:
        with (
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as errors,
            # A winner that an earlier process has cached would outrank any model.
            tempfile.TemporaryDirectory(prefix="hipdnn-cache-", ignore_cleanup_errors=True) as cache,
        ):
            changed = {**os.environ, **_ENVIRONMENT, "HIPDNN_CACHE_DIR": cache, **self.env}
            env = {name: value for name, value in changed.items() if value is not None}
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    env=env,
                    start_new_session=True,
                    preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
                )
            except OSError as error:
                raise InputError(f"cannot run {self.executable}: {error.strerror}. Check --bench") from None
            try:
                code = self._wait(process, seconds)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_REAP_SECONDS)
            output.seek(0)
            errors.seek(0)
            return code, output.read().decode(errors="replace"), errors.read().decode(errors="replace")

    def _wait(self, process: subprocess.Popen[bytes], seconds: float) -> int:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self.beat:
                self.beat()
            with suppress(subprocess.TimeoutExpired):
                return process.wait(min(left, self.timeout_s))
        raise BenchFailed(f"no answer in time: {seconds:.3g} s", Status.TIMEOUT)


def _pinning(pins: Mapping[str, int]) -> list[str]:
    return [part for name, value in pins.items() for part in ("--knob", f"{name}={value}")]
