"""A whole collection, on this machine, on Slurm or from a recorded table, and the ways back to an earlier one."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from kernelrank.api import runners
from kernelrank.api.campaign import Campaign, Collected, DryRun
from kernelrank.backends.joining import AnyCatalog
from kernelrank.collector.collect import Collector, Local, Request, Settings, Site, summarise
from kernelrank.collector.options import BENCH, RunnerOptions
from kernelrank.collector.replay import Replay
from kernelrank.collector.rerun import Rerun, options_of, rerun
from kernelrank.collector.slurm import cluster
from kernelrank.collector.slurm.resources import Resources
from kernelrank.collector.slurm.submission import JobRequest, Submission
from kernelrank.core.errors import InputError
from kernelrank.core.files import digest
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import problem_from_key
from kernelrank.training.budget.amount import Budget

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CollectOptions:
    """Timing is on this machine, unless `slurm` asks for nodes or `replay` stands in for the device.

    `shard` is this one's number and how many there are. `instances` limits timing to those labels.
    `catalog` is one that has no name for `runner` to hold, which only this process can time.
    `traffic` is the time that each problem costs in service, by which a budget is spent.
    """

    runner: RunnerOptions = field(default_factory=RunnerOptions)
    slurm: Resources | None = None
    replay: Replay | None = None
    budget: Budget | None = None
    inherit: str = "auto"
    shard: tuple[int, int] | None = None
    instances: Sequence[str] | None = None
    again: bool = False
    shape_seconds: float | None = None
    catalog: AnyCatalog | None = None
    traffic: Mapping[Problem, float] | None = None

    def __post_init__(self) -> None:
        if self.budget and (self.again or self.instances):
            flag = "--again" if self.again else "--instance"
            raise InputError(f"--budget chooses what to time by itself: leave out {flag}")

    def in_shard(self, problem: Problem) -> bool:
        """By hash, so that a longer or reordered list moves no shape to another shard."""
        return not self.shard or int(problem.id, 16) % self.shard[1] == self.shard[0]


class Collection:
    """`problems` are those of all shards. Making one times nothing and adds no revision."""

    def __init__(self, store: Store, problems: Sequence[Problem], options: CollectOptions) -> None:
        self._options, runner = options, runners.absolute(options.runner)
        self._asked = dict.fromkeys(filter(options.in_shard, problems))
        if runner.runner == BENCH:
            store.graphs.keep(problems)
            runner = replace(runner, graphs=str(store.graphs.folder))
        settings = Settings(
            timeout_s=runner.timeout, shape_seconds=options.shape_seconds, again=options.again
        )
        site: Site
        if options.replay:
            site = options.replay
        elif options.catalog is not None:
            site = Local(runners.catalog_setup(options.catalog, runner, problems))
        elif options.slurm:
            runners.check(runner)
            request = self._job_request(runner, options.slurm, problems)
            site = cluster.Cluster(store, request, settings, runners.make_setup)
        else:
            site = Local(runners.make_setup(runner, problems))
        self._collector = Collector(site, store, settings, None if options.replay else runner.to_json())

    @property
    def revision(self) -> Revision:
        return self._collector.revision

    @cached_property
    def _timed(self) -> dict[Problem, Problem]:
        return _timed_problems(self._collector.store, self._options.runner, self.revision, self._asked)

    @cached_property
    def _request(self) -> Request:
        return dict.fromkeys(self._timed, self._options.instances)

    def _job_request(
        self, runner: RunnerOptions, slurm: Resources, problems: Sequence[Problem]
    ) -> JobRequest:
        options, keys = self._options, [problem.key for problem in problems]
        asked = [i for i, problem in enumerate(problems) if problem in self._asked]
        what = [sorted(keys[i] for i in asked), options.instances, options.again, bool(options.budget)]
        key = digest([runner.to_json(), [slurm.partition, slurm.constraint], *what])
        return JobRequest(key, runner, slurm, keys, asked, options.instances)

    def _campaign(self) -> Campaign:
        # A shard goes by the shapes that were given, so it alone knows the problems that they became.
        changed = self._options.shard and self._timed.keys() != self._asked.keys()
        within = self._timed.__contains__ if changed else self._options.in_shard
        return Campaign(self._collector, self._request, self._options.inherit, within)

    def _in_slurm(self) -> Submission | None:
        """This very collection, if Slurm still has it. One that is only a step of it is waited for."""
        site = self._collector.site
        if not isinstance(site, cluster.Cluster) or not (running := site.running()):
            return None
        log.info("run %s of this command is still in Slurm", running.manifest.settings.run)
        # The steps are a budget's rounds, and the sample that confirms inherited rows.
        if not self._options.budget and running.manifest.settings.again == self._options.again:
            return running
        cluster.follow(running, runners.make_setup)
        return None

    def dry_run(self) -> DryRun:
        return self._campaign().dry_run(self._options.budget)

    def run(self) -> Collected:
        if running := self._in_slurm():
            return attach(running)
        options = self._options
        given = options.traffic
        traffic = given and {
            problem: given[source] for problem, source in self._timed.items() if source in given
        }
        return self._campaign().run(options.budget, options.runner.seed, traffic)

    def submit(self) -> Submission | Collected:
        """Return once Slurm has the work. If nothing is left to submit, the result is that of `run`."""
        if running := self._in_slurm():
            return running
        collector, campaign = self._collector, self._campaign()
        collector.check(self._request)
        collector.open()
        if isinstance(collector.site, cluster.Cluster) and (jobs := collector.jobs(self._request)):
            return collector.site.submit(jobs, collector.settings)
        return campaign.run()


def _timed_problems(
    store: Store, runner: RunnerOptions, revision: Revision, given: Iterable[Problem]
) -> dict[Problem, Problem]:
    """Each problem to time, with the given one that it comes from. They differ only for a hipDNN engine."""
    if runner.runner != BENCH:
        return {problem: problem for problem in given}
    from kernelrank.hipdnn.bench.requests import timed_problems

    return timed_problems(given, revision, store.graphs)


def attach(submission: Submission) -> Collected:
    """Follow a submitted run to its end."""
    manifest, store, started = submission.manifest, submission.store, time.monotonic()
    run, asked = manifest.settings.run, manifest.request
    if not manifest.revision:
        raise InputError(f"run {run} has submitted no array: run its command again, or --cancel it")
    try:
        outcome = cluster.follow(submission, runners.make_setup)
    except KeyboardInterrupt:
        log.info("the jobs go on: end them with --cancel %s", run)
        raise
    revision, seconds = store.revision(manifest.revision), time.monotonic() - started
    timed = _timed_problems(
        store, asked.options, revision, (store.graphs.attached(submission.problems[i]) for i in asked.asked)
    )
    request: Request = dict.fromkeys(timed, asked.instances)
    return Collected(summarise(store, revision, request, run, outcome, seconds))


def rerun_row(store: Store, row_id: str, changes: RunnerOptions) -> tuple[Problem, Rerun]:
    """Time a row again with its run's options, except where `changes` differs from the defaults."""
    revision_id, row = store.row(row_id)
    recorded, usual = RunnerOptions.from_json(options_of(store, revision_id, row["run"])), RunnerOptions()
    given = {
        name: value for name, value in vars(runners.absolute(changes)).items() if value != vars(usual)[name]
    }
    options = replace(replace(recorded, device=recorded.device.partition(":")[0]), **given)
    options = replace(options, graphs=str(store.graphs.folder))
    if options.runner != BENCH and options.catalog is None:
        raise InputError("the store does not say which catalog made this row: add --catalog, or --runner")
    log.info("using %s", options.bench if options.runner == BENCH else options.catalog)
    problem = problem_from_key(row["problem"])
    setup = runners.make_setup(options, [problem])
    return problem, rerun(setup, store, revision_id, row, Settings(timeout_s=options.timeout))
