"""A made-up GEMM catalog whose times come from a formula, as a table and as a site that needs no worker."""

import csv
import math
import random
import time
from dataclasses import replace
from itertools import product

from kernelrank.api.campaign import Campaign
from kernelrank.cli.collecting import collected_text, dry_run_text
from kernelrank.collector.collect import Collector, Outcome
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store.rows import to_table
from kernelrank.ops.parse import parse_problem
from kernelrank.training.budget.amount import parse_budget

CONDITIONS = Conditions(DeviceInfo("Formula", "gfx950", 64), "cc 1", "rt 1", "formula", "warm")


def gemms(count, seed=0):
    draw, found = random.Random(seed), {}
    while len(found) < count:
        sizes = {name: 8 * round(2 ** draw.uniform(1, 8)) for name in "mnk"}
        found[parse_problem({"op": "gemm", "dtype": "bf16", **sizes})] = None
    return list(found)


def tile(m, n, k=32, build=1, **more):
    label = f"t{m}x{n}x{k}"
    return Instance(label, {"tile_m": m, "tile_n": n, "tile_k": k}, digest=f"{label} {build}", **more)


def tiles(depths=(32,)):
    return [tile(*sides) for sides in product((16, 32, 64, 128, 256), (16, 32, 64, 128, 256), depths)]


def formula_us(problem, instance):
    m, n, k = (problem.fields[name] for name in "mnk")
    tm, tn, tk = (instance.knobs[f"tile_{name}"] for name in "mnk")
    turns = math.ceil(math.ceil(m / tm) * math.ceil(n / tn) / 64)
    return 3 + turns * math.ceil(k / tk) * (0.02 + tk * (tm * tn / 2e6 + (tm + tn) / 4e4))


def write_table(path, problems, instances, time_us=formula_us):
    """Contenders have 12 samples and the others 1, as in a real collection."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["dtype", *"mnk", "instance", "tile_m", "tile_n", "tile_k", "time_us", "samples"])
        for problem in problems:
            times = [time_us(problem, instance) for instance in instances]
            for instance, us in zip(instances, times, strict=True):
                knobs, samples = instance.knobs.values(), 12 if us < 1.2 * min(times) else 1
                writer.writerow(
                    ["bf16", *(problem.fields[x] for x in "mnk"), instance.label, *knobs, us, samples]
                )
    return path


def cost_us(rows):
    return sum(r["time_us"] * (r["samples"] + (r["samples"] > 1)) for r in rows if r["time_us"])


def _raced(rows, best_us):
    limit_us = 1.2 * min(best_us or math.inf, *(row.time_us for row in rows))
    samples = 11 if sum(row.time_us < limit_us for row in rows) > 1 else 5
    return [replace(row, samples=samples if row.time_us < limit_us else 1) for row in rows]


class Formula:
    """`timed` lists every pair that it ran. It stops, as on Ctrl-C, once it has run `stop_after` pairs.

    Where the catalog has no rules, `serves` says which instances the runner finds.
    Its clock runs `overhead_ms` for each problem, plus the launches. Each row has three samples, unless it is
    `racing` as the collector does: then contenders have 11, a lone leader 5 and the others 1.
    """

    def __init__(self, instances, conditions=CONDITIONS, time_us=formula_us, serves=None, **more):
        self.revision = Revision(
            Catalog("tiles", "gemm", tuple(instances), checked=serves is None), conditions
        )
        self.time_us, self.serves = time_us, serves or (lambda problem, instance: True)
        self.stop_after, self.overhead_ms = more.get("stop_after", math.inf), more.get("overhead_ms", 0)
        self.timed, self.held_ms, self.racing = [], 0.0, more.get("racing", False)

    def time(self, store, jobs, settings):
        catalog, before, tables = self.revision.catalog, len(self.timed), []
        clock = math.ceil(time.time() * 1000) + 1
        for task in (job.task for job in jobs):
            if len(self.timed) >= self.stop_after:
                break
            served = [i.label for i in catalog.instances if self.serves(task.problem, i)]
            labels, count = [x for x in task.labels if x in served], task.candidates or len(served)
            if task.seconds == 0:
                rows = [Measurement(task.problem.key, x, Status.SKIPPED, candidates=count) for x in labels]
            else:
                rows = [self._row(task.problem, catalog[label], count) for label in labels]
                rows = _raced(rows, task.best_us) if self.racing else rows
                self.timed += [(task.problem, label) for label in labels]
            took_ms = self.overhead_ms + sum(4 * (row.time_us or 0) for row in rows) / 1000
            clock, self.held_ms = clock + took_ms, self.held_ms + took_ms
            tables += [(row, round(clock)) for row in rows]
        if tables:
            rows = to_table([row for row, _ in tables], run=settings.run, host="node", card="0")
            stamps = rows.schema.get_field_index("measured_at")
            store.append(self.revision.id, rows.set_column(stamps, "measured_at", [[at for _, at in tables]]))
        if self.overhead_ms:  # rounds are stamped by the real clock, which must not fall behind this one
            time.sleep(max(0, (clock + 2) / 1000 - time.time()))
        if len(self.timed) >= self.stop_after:
            raise KeyboardInterrupt
        return Outcome(len(self.timed) - before, {})

    def _row(self, problem, instance, count):
        if (us := self.time_us(problem, instance)) is None:
            return Measurement(problem.key, instance.label, Status.WRONG, candidates=count, reason="planted")
        return Measurement(problem.key, instance.label, Status.OK, us, 3, candidates=count)


def collect(site, store, problems, budget=None, inherit="auto", dry_run=False, seed=0, within=lambda p: True):
    """What `collect --json` would print, with `site` for the device."""
    campaign = Campaign(Collector(site, store), dict.fromkeys(problems), inherit, within)
    budget = budget and parse_budget(budget)
    if dry_run:
        estimate = campaign.dry_run(budget)
        return estimate.to_json() | {"lines": dry_run_text(estimate).splitlines()}
    result = campaign.run(budget, seed)
    return result.to_json() | vars(result.summary) | {"lines": collected_text(result).splitlines()}
