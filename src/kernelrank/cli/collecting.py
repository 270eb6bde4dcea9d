"""What `collect` does with its flags: a collection here or on Slurm, attaching, cancelling, or one row again."""

import argparse
import logging
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from kernelrank.cli import budget_options, options, runner_options, slurm_options
from kernelrank.cli.campaign import Campaign, Notes
from kernelrank.collector.collect import Collector, Local, Request, Settings, Site, Summary, summarise
from kernelrank.collector.replay import Replay
from kernelrank.collector.rerun import Rerun, options_of, rerun
from kernelrank.collector.slurm import cluster
from kernelrank.collector.slurm.resources import Resources
from kernelrank.collector.slurm.submission import JobRequest, Submission, find_submission
from kernelrank.core.errors import InputError
from kernelrank.core.files import digest
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import problem_from_key

_REASONS_SHOWN = 8

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    store = Store(args.store)
    if args.cancel is not None:
        return _cancel(args, find_submission(store, args.cancel))
    if args.attach is not None:
        return _attach(args, find_submission(store, args.attach))
    if args.row is not None:
        return _rerun(args, store)

    budget_options.check(args)
    resources, stated = slurm_options.resources(args), runner_options.gather(args)
    problems = _read_problems(args)
    settings = Settings(timeout_s=args.timeout, shape_seconds=args.shape_seconds, again=args.again)
    site: Site
    if args.replay:
        site, problems = _replay(args, problems)
    elif resources is None:
        site = Local(runner_options.make_setup(stated, problems))
    else:
        runner_options.check(stated)
        site = cluster.Cluster(
            store, _job_request(args, stated, resources, problems), settings, runner_options.make_setup
        )
        if (running := site.running()) and not args.dry_run:
            log.info("run %s of this command is still in Slurm", running.manifest.settings.run)
            # A budget's round, or the sample that confirms inherited rows, is only a step of the command.
            if not args.budget and running.manifest.settings.again == args.again:
                return _detached(args, running) if args.detach else _attach(args, running)
            cluster.follow(running, runner_options.make_setup)

    request = dict.fromkeys((problem for problem in problems if _in_shard(args, problem)), args.instance)
    collector = Collector(site, store, settings, None if args.replay else stated)
    campaign = Campaign(collector, request, args.inherit, lambda problem: _in_shard(args, problem))
    if args.detach and isinstance(site, cluster.Cluster):
        collector.check(request)
        collector.open()
        if jobs := collector.jobs(request):
            return _detached(args, site.submit(jobs, settings))
    if args.dry_run:
        notes = campaign.dry_run(args.budget)
        options.emit(args, notes.fields, "\n".join(notes.lines))
        return 0
    return _finish(args, *campaign.run(args.budget, args.seed))


def _read_problems(args: argparse.Namespace) -> list[Problem]:
    from kernelrank.formats.shapes import read_shapes

    if not args.shapes:
        if args.replay:
            return []
        raise InputError("--shapes is missing: name a file of shapes, or make one with `kernelrank corpus`")
    shapes = read_shapes(args.shapes, args.op, args.dtype, args.layout)
    shapes.report()
    return list(shapes.counts)


def _replay(args: argparse.Namespace, problems: Sequence[Problem]) -> tuple[Replay, list[Problem]]:
    from kernelrank.formats.text import report_unread
    from kernelrank.formats.timings.read import read_timings
    from kernelrank.formats.timings.record import Options

    tables = read_timings(args.replay, Options(None, args.op, args.dtype, args.layout))
    report_unread([entry for table in tables for entry in table.unread], limit=5)
    tables = [table for table in tables if table.revision.catalog.op == args.op] or tables
    if len(tables) > 1:
        kinds = ", ".join(f"{t.revision.catalog.op} on {t.revision.conditions.device}" for t in tables)
        raise InputError(f"{args.replay} holds {kinds}: choose one with --op, or split the table by device")
    for note in tables[0].notes:
        log.warning("%s: %s", args.replay, note)
    site = Replay(tables[0])
    if not problems:
        return site, site.problems
    recorded = set(site.problems)
    if not (found := [problem for problem in problems if problem in recorded]):
        raise InputError(f"{args.replay} has none of the {len(problems):,} shapes: leave out --shapes")
    if len(found) < len(problems):
        log.warning(
            "%d of the shapes are not in %s, and are left out", len(problems) - len(found), args.replay
        )
    return site, found


def _in_shard(args: argparse.Namespace, problem: Problem) -> bool:
    """By hash, so that a longer or reordered list moves no shape to another shard."""
    return not args.shard or bool(int(problem.id, 16) % args.shard[1] == args.shard[0])


def _job_request(
    args: argparse.Namespace, stated: Mapping[str, object], resources: Resources, problems: Sequence[Problem]
) -> JobRequest:
    keys = [problem.key for problem in problems]
    asked = [i for i, problem in enumerate(problems) if _in_shard(args, problem)]
    where = [resources.partition, resources.constraint]
    key = digest(
        [stated, where, sorted(keys[i] for i in asked), args.instance, args.again, bool(args.budget)]
    )
    return JobRequest(key, stated, resources, keys, asked, args.instance)


def _detached(args: argparse.Namespace, submission: Submission) -> int:
    manifest = submission.manifest
    run, where = manifest.settings.run, f" --store {shlex.quote(args.store)}" if args.store else ""
    result = {
        "revision": manifest.revision,
        "run": run,
        "pairs": sum(manifest.chunks),
        "job_name": submission.job_name,
    }
    options.emit(
        args,
        result | {"logs": str(submission.logs)},
        f"run {run} is in Slurm, with {sum(manifest.chunks):,} pairs of revision {manifest.revision}\n"
        f"  follow it: kernelrank collect --attach {run}{where}\n"
        f"  end it:    kernelrank collect --cancel {run}{where}",
    )
    return 0


def _attach(args: argparse.Namespace, submission: Submission) -> int:
    manifest, store, started = submission.manifest, submission.store, time.monotonic()
    if not manifest.revision:
        raise InputError(
            f"run {manifest.settings.run} has submitted no array: run its command again, or --cancel it"
        )
    try:
        outcome = cluster.follow(submission, runner_options.make_setup)
    except KeyboardInterrupt:
        log.info("the jobs go on: end them with --cancel %s", manifest.settings.run)
        raise
    request: Request = {submission.problems[i]: manifest.request.instances for i in manifest.request.asked}
    revision, seconds = store.revision(manifest.revision), time.monotonic() - started
    return _finish(
        args, summarise(store, revision, request, manifest.settings.run, outcome, seconds), Notes({}, [])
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
    revision_id, row = store.row(args.row)
    usual = runner_options.defaults()
    given = {name: value for name, value in runner_options.gather(args).items() if value != usual[name]}
    stated = usual | options_of(store, revision_id, row["run"]) | given
    if "device" not in given:
        stated["device"] = stated["device"].partition(":")[0]
    if stated["runner"] != runner_options.BENCH and stated["catalog"] is None:
        raise InputError("the store does not say which catalog made this row: add --catalog, or --runner")
    log.info("using %s", stated["bench" if stated["runner"] == runner_options.BENCH else "catalog"])
    setup = runner_options.make_setup(stated, [problem_from_key(row["problem"])])
    result = rerun(setup, store, revision_id, row, Settings(timeout_s=stated["timeout"]))
    options.emit(args, asdict(result), _describe_rerun(result, problem_from_key(row["problem"])))
    return int(result.now["status"] != "ok")


def _describe_rerun(result: Rerun, problem: Problem) -> str:
    lines = [f"{result.instance} on {problem}"]
    for name, row in (("before", result.before), ("now", result.now)):
        found = f"{row['time_us']:.2f} us from {row['samples']} samples" if row["time_us"] else row["reason"]
        lines.append(
            f"{name:>8}  {row['status']}: {found}"
            + (f" ({row['host']} {row['card']})" if row["host"] else "")
        )
    kept = f"the new row is not kept, since its revision differs: {result.differences}"
    return "\n".join([*lines, f"both rows are in revision {result.revision}" if result.kept else kept])


def _finish(args: argparse.Namespace, summary: Summary, notes: Notes) -> int:
    options.emit(args, asdict(summary) | notes.fields, "\n".join([_describe(summary), *notes.lines]))
    return int(summary.requested.pairs > 0 and summary.requested.measured == 0)


def _describe(summary: Summary) -> str:
    asked = summary.requested
    lines = [
        f"revision {summary.revision}: {summary.problems:,} problems, {summary.rows:,} rows",
        f"run {summary.run} timed {summary.timed:,} pairs in {summary.seconds:.1f} s",
        f"requested {asked.pairs:,} pairs: {asked.measured:,} measured, {asked.failed:,} failed, "
        f"{asked.skipped:,} skipped",
    ]
    for reason, count in list(asked.reasons.items())[:_REASONS_SHOWN]:
        detail = f" (for one: {asked.details[reason]})" if reason in asked.details else ""
        lines.append(f"  {count:>7,}  {reason}{detail}")
    if asked.unserved:
        lines.append(f"no instance serves {sum(asked.unserved.values()):,} problems:")
        lines += [f"  {count:>7,}  {why}" for why, count in list(asked.unserved.items())[:_REASONS_SHOWN]]
    return "\n".join(lines + [f"retired {card}: {reason}" for card, reason in summary.retired.items()])
