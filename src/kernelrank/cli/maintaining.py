"""The flags of `maintain` as its options, its loop, and its results as text and JSON."""

import argparse
import logging
import multiprocessing
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from kernelrank.cli import options
from kernelrank.cli.main import exit_status
from kernelrank.core.child import die_with_parent
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.store.store import Store
from kernelrank.training.maintenance.records import Round, only_one

if TYPE_CHECKING:
    from kernelrank.api.maintain import Checked

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    with nullcontext() if args.dry_run else only_one(Store(args.store)):
        return _once(args) if args.once or args.dry_run else _stay_up(args)


def _stay_up(args: argparse.Namespace) -> int:
    """Each check has a process of its own, which reads the catalog afresh and may crash or run out of memory."""
    parent, first = os.getpid(), True

    def check() -> None:
        die_with_parent(parent)
        sys.exit(exit_status(lambda: _once(args)))

    while True:
        if args.served.exists():
            child = multiprocessing.get_context("fork").Process(target=check)
            child.start()
            child.join()
            if first and child.exitcode == InputError.exit_code:
                return InputError.exit_code
            if child.exitcode:
                log.warning(
                    "the check ended with status %d, and the next is in %g s", child.exitcode, args.every
                )
            first = False
        else:
            log.warning("%s does not exist yet: start `serve --log-shapes` on it", args.served)
        time.sleep(args.every)


def _once(args: argparse.Namespace) -> int:
    from kernelrank.api import runners
    from kernelrank.api.maintain import MaintainOptions, maintain
    from kernelrank.cli import collecting
    from kernelrank.collector.replay import open_replay
    from kernelrank.training.maintenance.drift import THRESHOLD
    from kernelrank.training.train import Settings

    store, source = Store(args.store), collecting.source_options(args)
    if args.replay:
        source = replace(
            source, replay=(replay := open_replay(args.replay, collecting.table_options(args), ())[0])
        )
        op = replay.revision.catalog.op
    else:
        runners.check(source.runner)
        op = runners.operation_of(args.catalog).name if args.catalog else args.op
    is_new = args.served.is_file() and not args.served.stat().st_size
    served = {} if is_new else collecting.read_counts(args, [args.served])
    train = Settings(recipe=args.recipe, seed=args.seed, max_nodes=args.max_nodes)
    threshold = THRESHOLD if args.drift is None else args.drift
    result = maintain(
        store, op, served, MaintainOptions(source, train, threshold, args.dry_run, not args.no_mlflow)
    )
    done = result.round
    summary = {"promoted": bool(done and done.state == "promoted"), "timed": done.timed if done else 0}
    options.emit(args, asdict(result) | summary | {"model": done and done.model}, _text(result, threshold))
    if done and done.objections:
        raise KernelrankError(f"round {done.number} promoted nothing: {'; '.join(done.objections)}")
    return 0


def round_text(done: Round) -> str:
    ending = {
        "promoted": f"promoted {done.model}",
        "refused": f"the gate refused {done.model}",
        "failed": "failed",
    }.get(done.state, f"unfinished, {done.state}")
    return f"round {done.number}  {done.started}  {done.drift:.0%} drift, {done.shapes:,} shapes, {ending}"


def _text(result: "Checked", threshold: float) -> str:
    from kernelrank.training.registry import gate

    if not result.shapes:
        return "nothing to do: no shape that the catalog can time has been served"
    found = f"{result.drift:.0%} of the time of {result.shapes:,} served shapes"
    if not result.due:
        return f"nothing to do: {found} has drifted, and a round starts at {threshold:.0%}"
    if (done := result.round) is None:
        return f"a round is due: {found} is on {result.reason}"
    spent = f" in {done.spent_s:.3g} s of device time" if done.spent_s is not None else ""
    lines = [f"{found} is on {done.reason}", f"timed {done.timed:,} pairs of {done.shapes:,} shapes{spent}"]
    lines += [gate.describe(done.name, done.comparison)] if done.comparison else []
    return "\n".join([*lines, round_text(done)])
