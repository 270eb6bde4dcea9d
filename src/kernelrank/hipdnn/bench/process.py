"""The user's hipdnn_bench: one process for each question about one graph."""

import ctypes
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.expr.expressions import KERNEL
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.hipdnn.descriptors.engine import flatten
from kernelrank.hipdnn.graphs.graph import problem_to_graph

_PR_SET_PDEATHSIG = 1
_REAP_SECONDS = 30  # a process stuck in a GPU driver can outlive SIGKILL
_TRIES = 3
_LISTING_THREADS = 8
_LISTING_FACTOR = 5  # listing is quick, but the first process reads the plugins from a cold disk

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
    """`page` is the bench's first reply. `refusal` is what it said instead, if it has no candidates."""

    candidates: Sequence[Candidate]
    page: Mapping[str, Any]
    seconds: float = 0.0
    refusal: str = ""


@dataclass(frozen=True)
class Bench:
    """`env` changes the environment, and None there unsets. `beat` is called while a process is awaited."""

    executable: str
    engine: str
    plugin_dirs: Sequence[Path] = ()
    env: Mapping[str, str | None] = field(default_factory=dict)
    timeout_s: float = 30.0
    beat: Callable[[], None] | None = None

    def enumerate(self, problem: Problem) -> Listing:
        """Every kernel that the engine offers for `problem`. Nothing is timed."""
        candidates, pages, offset = [], list[Any](), 0
        started, limit = time.monotonic(), _LISTING_FACTOR * self.timeout_s
        try:
            while offset is not None:
                pages.append(page := self._ask(problem, ["enumerate"], ["--offset", str(offset)], limit))
                candidates += [_candidate(entry) for entry in page["candidates"]]
                if page.get("next_offset") is not None and page["next_offset"] <= offset:
                    raise ValueError("its pages do not advance")
                offset = page.get("next_offset")
        except BenchFailed as error:
            if error.status != Status.REFUSED or pages:
                raise
            return Listing([], {}, refusal=str(error))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._unreadable(error) from None
        return Listing(candidates, pages[0], (time.monotonic() - started) / len(pages))

    def serves(self, problems: Sequence[Problem]) -> list[bool]:
        """Whether the engine offers a kernel for each problem."""
        with ThreadPoolExecutor(min(_LISTING_THREADS, len(os.sched_getaffinity(0)))) as pool:
            return [bool(listing.candidates) for listing in pool.map(self.enumerate, problems)]

    def sweep(
        self, problem: Problem, pins: Mapping[str, int], seconds: float
    ) -> dict[str, Mapping[str, Any]]:
        """Time every candidate that has these knob settings, and give the results by kernel id."""
        flags = [part for name, value in pins.items() for part in ("--knob", f"{name}={value}")]
        reply = self._ask(problem, [], ["--sweep", "--json", *flags], seconds)
        try:
            return {result["candidate_id"].lower(): result for result in reply["results"]}
        except (LookupError, TypeError, AttributeError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> BenchFailed:
        return BenchFailed(
            f"{self.executable} did not print hipdnn_bench's JSON ({error!r:.100}): check --bench"
        )

    def _ask(self, problem: Problem, verb: list[str], flags: list[str], seconds: float) -> Any:
        with tempfile.NamedTemporaryFile("w", suffix=".json", prefix="graph-") as graph:
            json.dump(problem_to_graph(problem), graph)
            graph.flush()
            plugins = [part for folder in self.plugin_dirs for part in ("--plugin-dir", str(folder))]
            command = [
                self.executable,
                *verb,
                "--graph",
                graph.name,
                "--engine-name",
                self.engine,
                *plugins,
                *flags,
            ]
            for _ in range(_TRIES):
                code, output, last_words = self._run(command, seconds)
                if -code not in (signal.SIGKILL, signal.SIGTERM):
                    break
            else:
                raise BenchFailed(f"it was killed from outside {_TRIES} times", Status.KILLED)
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
            return json.JSONDecoder().raw_decode(output, start)[0]
        except (ValueError, RecursionError) as error:
            raise self._unreadable(error) from None

    def _run(self, command: list[str], seconds: float) -> tuple[int, str, str]:
        # A candidate limit would hide kernels, and forced benchmarking would let the engine pick its own.
        changed = {"HIPDNN_INGESTOR_CANDIDATE_LIMIT": None, "HIPDNN_FORCE_BENCHMARKING": "0", **self.env}
        env = {name: value for name, value in {**os.environ, **changed}.items() if value is not None}
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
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
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
            lines = errors.read().decode(errors="replace").strip().splitlines()
            return code, output.read().decode(errors="replace"), lines[-1][:300] if lines else ""

    def _wait(self, process: subprocess.Popen[bytes], seconds: float) -> int:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self.beat:
                self.beat()
            with suppress(subprocess.TimeoutExpired):
                return process.wait(min(left, self.timeout_s))
        raise BenchFailed(f"no answer in time: {seconds:.3g} s", Status.TIMEOUT)


def _candidate(entry: Mapping[str, Any]) -> Candidate:
    pins = {name: int(value) for name, value in entry["knob_settings"].items()}
    knobs = flatten({name.removeprefix(KERNEL): value for name, value in entry["kernel_features"].items()})
    return Candidate(entry["id"].lower(), pins, knobs)
