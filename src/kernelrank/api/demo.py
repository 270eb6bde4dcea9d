"""The demo's steps, through the same functions as the other commands."""

import json
import logging
import random
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from kernelrank.backends.compiled.built import BuiltCatalog
from kernelrank.backends.compiled.lookup import open_built
from kernelrank.collector.collect import collect
from kernelrank.collector.device_runner import DeviceRunner, DeviceSetup
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.records.plan import Values
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store
from kernelrank.devices.base import Card
from kernelrank.devices.discovery import find_cards
from kernelrank.ops.demo import CPU_CATALOG, GPU_CATALOG, demo_problems
from kernelrank.serving import Dispatcher
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.evaluation.metrics import fixed_order, summary
from kernelrank.training.train import train

FEWEST_LAYERS = 25

_UNSEEN_SHARE = 0.2
_REPEATS = 9

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    device: str
    revision: str
    problems: int
    rows: int
    model: str
    dispatched: int
    instances_picked: int
    regret: dict[str, Any]
    fixed_order_regret: dict[str, Any]
    speedup: float
    best_speedup: float


def demo(device: str, count: int, store: Store) -> Result:
    if count < FEWEST_LAYERS:
        raise InputError(f"--layers must be {FEWEST_LAYERS} or more, to have some to learn from")
    log.info("1/5 building the catalog")
    cards, built = _catalog(device)
    setup, layers = DeviceSetup(built.folder, cards), _layers(built, cards[0], count)
    held = round(_UNSEEN_SHARE * len(layers))
    seen = layers[held:]

    log.info("2/5 timing %d %s kernels on %d shapes", len(built.plans), built.catalog.op, len(seen))
    revision = collect(setup, store, dict.fromkeys(seen)).revision
    log.info("3/5 training")
    model, path = train(store, [revision], holdout=0)
    unseen = [problem for problem in layers[:held] if problem.id not in (model.trained_on or ())]
    if not unseen:
        raise InputError(
            f"{store.root} already holds these shapes, so none is unseen: choose another --store"
        )
    scores = fixed_order(load_dataset(store, [revision]))
    fixed = [
        built.catalog.labels[np.where(s, scores, -np.inf).argmax()] for s in built.catalog.serves(unseen)
    ]

    log.info("4/5 serving the model, and dispatching %d unseen shapes through it", len(unseen))
    runner = setup.open(cards[0])
    with _endpoint(path) as url:
        where = f"{cards[0].kind}:{cards[0].ordinal}"
        with Dispatcher(built.folder, endpoint=url, device=where, timeout_s=60) as dispatcher:
            outcomes = [_dispatch(runner, dispatcher, *pair) for pair in zip(unseen, fixed, strict=True)]
    picks, speedups = zip(*outcomes, strict=True)

    log.info("5/5 timing every kernel on those shapes, to see what the picks lost")
    totals = collect(setup, store, dict.fromkeys(unseen))
    times: dict[str, dict[str, float]] = {}
    for row in store.read(revision, ["problem", "instance", "time_us"]).drop_null().to_pylist():
        times.setdefault(row["problem"], {})[row["instance"]] = row["time_us"]

    def regret(labels: Sequence[str]) -> dict[str, Any]:
        pairs = zip((times[problem.key] for problem in unseen), labels, strict=True)
        return summary(np.array([1 - min(t.values()) / t.get(label, np.inf) for t, label in pairs]))

    return Result(
        device=str(cards[0].info),
        revision=revision,
        problems=totals.problems,
        rows=totals.rows,
        model=str(path),
        dispatched=len(picks),
        instances_picked=len(set(picks)),
        regret=regret(picks),
        fixed_order_regret=regret(fixed),
        speedup=geometric_mean(speedups),
        best_speedup=max(speedups),
    )


def _catalog(device: str) -> tuple[list[Card], BuiltCatalog]:
    try:
        cards = find_cards(device)
        return cards, open_built(CPU_CATALOG if cards[0].kind == "cpu" else GPU_CATALOG, cards[0].info.arch)
    except KernelrankError as error:
        if device != "auto":
            raise
        log.warning("trying the CPU instead: %s", error)
        return _catalog("cpu")


def _layers(built: BuiltCatalog, card: Card, count: int) -> list[Problem]:
    small = demo_problems(card.kind == "cpu")
    served = [p for p, row in zip(small, built.catalog.serves(small), strict=True) if row.any()]
    return random.Random(0).sample(served, min(count, len(served)))


@contextmanager
def _endpoint(model: Path) -> Iterator[str]:
    command = [sys.executable, "-P", "-m", "kernelrank.cli", "serve", str(model), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if server.stdout is None or not (line := server.stdout.readline()):
                raise KernelrankError("the endpoint did not start: see its message above")
            yield json.loads(line)["url"]
        finally:
            server.terminate()


@dataclass
class _Dispatched:
    """A dispatch in the form of a launch, for the collector's check to run."""

    dispatcher: Dispatcher
    problem: Problem
    instance: str = ""

    def run(self, buffers: Mapping[str, int], stream: int) -> None:
        tensors = {name: buffers[name] for name in self.dispatcher.built.tensors}
        record = self.dispatcher.launch(self.problem, stream=stream, **tensors)
        if record.source != "endpoint":
            raise KernelrankError(f"the endpoint gave no order: {'; '.join(record.warnings)}")
        self.instance = record.instance


def _dispatch(
    runner: DeviceRunner, dispatcher: Dispatcher, problem: Problem, other: str
) -> tuple[str, float]:
    """The pick, once its result is checked, and its speed-up over `other` when the two take turns."""
    built, values, dispatched = dispatcher.built, Values(problem.variables), _Dispatched(dispatcher, problem)
    runner.rig.stage(problem, 0, 1)
    dispatched.run(runner.rig.buffers, 0)  # asks the endpoint, which must not happen behind the timer's gate
    dispatcher.device.synchronize(0)
    ((reading, fault),) = runner.rig.check([(dispatched, 0)])
    if fault or isinstance(reading, Exception):
        raise KernelrankError(f"{dispatched.instance} failed on {problem}: {fault or reading}")
    if dispatched.instance == other:
        return other, 1.0
    both = (other, dispatched.instance)
    runner.rig.stage(problem, max(built.workspace_bytes(label, values) for label in both), 1)
    readings = runner.rig.repeat([runner.launcher.prepare(built.plans[x], values) for x in both] * _REPEATS)
    theirs, ours = (median(r for r in readings[i::2] if isinstance(r, float) and r > 0) for i in range(2))
    return dispatched.instance, theirs / ours
