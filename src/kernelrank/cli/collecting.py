"""The flags of `collect` as a collection's options, and its results as text and JSON."""

import argparse
import logging
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.api import collection, runners
from kernelrank.api.campaign import Collected, DryRun
from kernelrank.cli import options
from kernelrank.collector.options import BENCH, RunnerOptions
from kernelrank.collector.replay import open_replay
from kernelrank.collector.runner import UNLISTED
from kernelrank.collector.slurm import cluster
from kernelrank.collector.slurm.resources import Resources, read_resources
from kernelrank.collector.slurm.submission import Submission, find_submission
from kernelrank.core.errors import InputError, counted
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store
from kernelrank.formats.shapes import read_shapes
from kernelrank.formats.timings.record import Options

_REASONS_SHOWN = 8

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    store = Store(args.store)
    if args.cancel is not None:
        return _cancel(args, find_submission(store, args.cancel))
    if args.attach is not None:
        return _emit(args, _finished(collection.attach(find_submission(store, args.attach))))
    if args.row is not None:
        return _rerun(args, store)

    for flag in ("again", "instance") if args.replay else ():
        if getattr(args, flag):
            raise InputError(f"--replay reads every instance of its table exactly once: leave out --{flag}")
    asked = source_options(args)
    if not (args.shapes or args.replay):
        raise InputError("--shapes is missing: name a file of shapes, or make one with `kernelrank corpus`")
    problems = list(read_counts(args, args.shapes or ()))
    if args.replay:
        replay, problems = open_replay(args.replay, table_options(args), problems)
        asked = replace(asked, replay=replay)
    asked = replace(
        asked, shard=args.shard, instances=args.instance, again=args.again, shape_seconds=args.shape_seconds
    )
    slots = runners.for_each_slot(asked.runner)
    results = {
        str(runner.slot): _collect(
            args, collection.Collection(store, problems, replace(asked, runner=runner))
        )
        for runner in slots
    }
    return _emit(args, _of_slots(results) if slots[1:] else next(iter(results.values())))


class _Result(NamedTuple):
    json: dict[str, Any]
    text: str
    exit_code: int = 0


def _emit(args: argparse.Namespace, result: _Result) -> int:
    options.emit(args, result.json, result.text)
    return result.exit_code


def _collect(args: argparse.Namespace, work: collection.Collection) -> _Result:
    if args.dry_run:
        estimate = work.dry_run()
        return _Result(estimate.to_json(), dry_run_text(estimate))
    result = work.submit() if args.detach else work.run()
    return _detached(args, result) if isinstance(result, Submission) else _finished(result)


def _of_slots(results: dict[str, _Result]) -> _Result:
    """The counts are totals, and the other keys are those of the last slot, whose revision is `latest`."""
    each = {slot: result.json for slot, result in results.items()}
    *_, last = each.values()
    totals = {
        key: sum(one.get(key, 0) for one in each.values())
        for key in ("rows", "timed", "failed")
        if key in last
    }
    texts = [f"slot {slot}\n{result.text}" for slot, result in results.items()]
    advice = f"Train and ship a model for each slot, as in `kernelrank train --revision {next(iter(each))}`."
    code = max(result.exit_code for result in results.values())
    return _Result(last | totals | {"slots": each}, "\n\n".join([*texts, advice]), code)


def source_options(args: argparse.Namespace) -> collection.CollectOptions:
    """Where timings come from and how many, which `maintain` asks in the same flags. A replay is left to open."""
    if args.replay and args.catalog:
        raise InputError("--replay takes the instances from its table: leave out --catalog")
    slurm = _resources(args)
    return collection.CollectOptions(_runner(args), slurm, budget=args.budget, inherit=args.inherit)


def table_options(args: argparse.Namespace) -> Options:
    return Options(None, args.op, args.dtype, args.layout)


def read_counts(args: argparse.Namespace, paths: Sequence[Path]) -> dict[Problem, int]:
    operation = runners.operation_of(args.catalog) if args.catalog else None
    op = args.op or (operation.name if operation and ".py:" in args.catalog else None)
    fields, own = (operation.fields, operation.name == op) if operation else ((), False)
    shapes = read_shapes(paths, op, args.dtype, args.layout, fields=fields, own=own)
    shapes.report()
    return shapes.counts


def _runner(args: argparse.Namespace) -> RunnerOptions:
    if args.runner != BENCH and (args.engine or args.descriptors or args.plugin_dir or args.slot):
        raise InputError(f"--engine, --slot, --descriptors and --plugin-dir need --runner {BENCH}: add it")
    paths = {
        "descriptors": args.descriptors and str(args.descriptors),
        "plugin_dir": map(str, args.plugin_dir),
    }
    return RunnerOptions.from_json(vars(args) | paths)


def _resources(args: argparse.Namespace) -> Resources | None:
    """None without --slurm."""
    flags = {name: value for name in vars(Resources()) if (value := getattr(args, name)) is not None}
    if args.slurm is None:
        if stray := next(iter(flags), "detach" if args.detach else None):
            raise InputError(f"--{stray.replace('_', '-')} needs --slurm: add it")
        return None
    if args.replay:
        raise InputError("--replay needs no cluster: leave --slurm out")
    if args.detach and (args.budget or args.dry_run):
        raise InputError("--budget and --dry-run need this command to keep running: leave --detach out")
    if ":" in args.device:
        raise InputError(
            f"Slurm chooses the cards: use --device {args.device.partition(':')[0]} and --gpus N"
        )
    return read_resources(
        None if args.slurm is True else args.slurm, flags | {"sbatch": dict(args.sbatch or ())}
    )


def _detached(args: argparse.Namespace, submission: Submission) -> _Result:
    manifest, where = submission.manifest, f" --store {shlex.quote(args.store)}" if args.store else ""
    run, pairs = manifest.settings.run, sum(manifest.chunks)
    result = {"revision": manifest.revision, "run": run, "pairs": pairs, "job_name": submission.job_name}
    return _Result(
        result | {"logs": str(submission.logs)},
        f"run {run} is in Slurm, with {pairs:,} pairs of revision {manifest.revision}\n"
        f"  follow it: kernelrank collect --attach {run}{where}\n"
        f"  end it:    kernelrank collect --cancel {run}{where}",
    )


def _cancel(args: argparse.Namespace, submission: Submission) -> int:
    run, count = submission.manifest.settings.run, cluster.cancel(submission)
    text = f"cancelled {count} tasks of run {run}: what they timed is kept, and the same command continues"
    options.emit(args, {"run": run, "cancelled": count}, text if count else f"run {run} has no task in Slurm")
    return 0


def _rerun(args: argparse.Namespace, store: Store) -> int:
    if args.shapes or args.instance or args.slurm or args.replay or args.budget or args.dry_run:
        raise InputError(
            "--row names its own shape and instance, and times them here: leave the other flags out"
        )
    problem, result = collection.rerun_row(store, args.row, _runner(args))
    lines = [f"{result.instance} on {problem}"]
    for name, row in (("before", result.before), ("now", result.now)):
        found = f"{row['time_us']:.2f} us from {row['samples']} samples" if row["time_us"] else row["reason"]
        place = f" ({row['host']} {row['card']})" if row["host"] else ""
        lines.append(f"{name:>8}  {row['status']}: {found}{place}")
    dropped = f"the new row is not kept, since its revision differs: {result.differences}"
    lines.append(f"both rows are in revision {result.revision}" if result.kept else dropped)
    options.emit(args, asdict(result), "\n".join(lines))
    return int(result.now["status"] != "ok")


def _finished(result: Collected) -> _Result:
    asked = result.summary.requested
    unlisted = sum(count for reason, count in asked.reasons.items() if UNLISTED in reason)
    if unlisted:
        log.error(
            "the bench failed to list the kernels of %s, so they are not timed", counted(unlisted, "graph")
        )
    return _Result(
        result.to_json(), collected_text(result), int(unlisted > 0 or asked.pairs > 0 == asked.measured)
    )


def _duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= (1.5 if size > 1 else 0.1) * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.3g} ms"


def collected_text(result: Collected) -> str:
    summary, asked = result.summary, result.summary.requested
    lines = [
        f"revision {summary.revision}: {summary.problems:,} problems, {summary.rows:,} rows",
        f"run {summary.run} timed {summary.timed:,} pairs in {summary.seconds:.1f} s",
        f"requested {asked.pairs:,} pairs: {asked.measured:,} measured, {asked.failed:,} failed, "
        f"{asked.skipped:,} skipped",
    ]
    for reason, count in list(asked.reasons.items())[:_REASONS_SHOWN]:
        detail = f" (for example: {asked.details[reason]})" if reason in asked.details else ""
        lines.append(f"  {count:>7,}  {reason}{detail}")
    if asked.unserved:
        lines.append(f"no instance serves {sum(asked.unserved.values()):,} problems:")
        lines += [f"  {count:>7,}  {why}" for why, count in list(asked.unserved.items())[:_REASONS_SHOWN]]
    lines += [f"retired {card}: {reason}" for card, reason in summary.retired.items()]
    if old := result.inheritance:
        amount = "nothing" if old.refused else f"{old.rows:,} rows"
        check = old.sample or "no instance is new, so nothing was timed to confirm them"
        lines.append(f"inherited {amount} from {', '.join(old.sources)}: {check}")
    if report := result.budget:
        lines += [
            f"spent {_duration(report.spent_s)} of {_duration(report.budget_s)} ({report.counts}): "
            f"{'about ' * report.estimated}{report.share:.1%} of the exhaustive {_duration(report.exhaustive_s)}",
            f"{report.complete:,} problems are timed in full, {report.test_problems:,} of them as test problems; "
            f"{report.partial:,} in part and {report.untimed:,} not at all",
        ]
    return "\n".join(lines)


def dry_run_text(result: DryRun) -> str:
    cost = result.cost
    lines = [
        f"revision {result.revision}: {'' if cost.exact else 'about '}{cost.pairs:,} pairs of {cost.problems:,} "
        "problems are left to time",
        f"that would take one card about {_duration(cost.card_s)}, {_duration(cost.launch_s)} of it in launches",
        f"estimated from {cost.basis}",
    ]
    if result.inherited:
        check = f", if a sample of {result.sample} pairs agrees" if result.sample else ""
        lines.append(f"{result.inherited:,} rows would be inherited from {', '.join(result.sources)}{check}")
    if (share := result.share) is not None:
        earlier = ", less what earlier budgets have spent on these shapes" * result.spent_before
        lines.append(
            f"the budget would take {share:.1%} of that: about {_duration(share * cost.card_s)}{earlier}"
        )
    return "\n".join(lines)
