"""Our timing protocol beside 3 warm-ups and 10 timed launches for every pair, on one GPU in one run.

Both name a winner for each shape. A third pass then times the leaders of both 31 times, interleaved, and gives
each winner's regret. Launches and device time count every launch of a ranked kernel; wall time also holds our
references and checks, which the fixed protocol does not have.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

from table_shapes import table_shapes

from kernelrank.backends.compiled.lookup import open_built
from kernelrank.collector.device_runner import DeviceRunner, DeviceSetup
from kernelrank.collector.runner import Task
from kernelrank.core.records.plan import Values
from kernelrank.core.terminal import table
from kernelrank.devices.discovery import find_cards

WARM_UPS, TIMED, RETIMINGS, LEADERS = 3, 10, 31, 6
PLACES, SHORT_US = 31, 20


def repeat(runner: DeviceRunner, task: Task, order: list[str]) -> dict[str, list[float]]:
    values, plans = Values(task.problem.variables), runner.launcher.built.plans
    launches = {label: runner.launcher.prepare(plans[label], values) for label in set(order)}
    samples = defaultdict(list)
    for label, reading in zip(order, runner.rig.repeat([launches[label] for label in order]), strict=True):
        assert isinstance(reading, float), reading
        samples[label].append(reading)
    return samples


def ours(runner: DeviceRunner, task: Task) -> dict[str, float]:
    return {row.instance: row.time_us for row in runner.measure(task, lambda label: None) if row.time_us}


def fixed(runner: DeviceRunner, task: Task) -> dict[str, float]:
    samples = repeat(runner, task, [label for label in task.labels for _ in range(WARM_UPS + TIMED)])
    return {label: statistics.median(times[WARM_UPS:]) for label, times in samples.items()}


def place_effect_us(runner: DeviceRunner, task: Task, label: str, overlap: bool) -> list[float]:
    """For one kernel launched again and again: each place's reading, less the median of them all."""
    built, values = runner.launcher.built, Values(task.problem.variables)
    launch = runner.launcher.prepare(built.plans[label], values), built.workspace_bytes(label, values)
    check = runner.rig.check if overlap else runner.rig.sample
    readings = [verdict.reading for verdict in check([launch] * (1 + PLACES))[1:]]
    middle = statistics.median(readings)
    return [reading - middle for reading in readings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--catalog", default="conv_dgrad")
    parser.add_argument("--shapes", type=int, default=200)
    args = parser.parse_args()
    card = find_cards()[0]
    built = open_built(args.catalog, card.info.arch)
    runner = DeviceSetup(built.folder, [card]).open(card)
    problems, rng = table_shapes(args.shapes), random.Random(0)
    protocols: dict[str, Callable[[DeviceRunner, Task], dict[str, float]]] = {"ours": ours, "3 + 10": fixed}
    totals = {name: defaultdict[str, float](float) for name in protocols}
    pairs, ratios, effects = 0, [], defaultdict[bool, list[list[float]]](list)
    for problem, served in zip(problems, built.catalog.serves(problems), strict=True):
        task = Task(
            problem, tuple(x for x, serves in zip(built.catalog.labels, served, strict=True) if serves)
        )
        pairs += len(task.labels)
        leaders, times = {}, {}
        for name, protocol in protocols.items():
            before = runner.timer.launches, runner.timer.device_us, time.perf_counter()
            times[name] = protocol(runner, task)
            totals[name]["launches"] += runner.timer.launches - before[0]
            totals[name]["device"] += (runner.timer.device_us - before[1]) / 1e6
            totals[name]["wall"] += time.perf_counter() - before[2]
            leaders[name] = sorted(times[name], key=times[name].__getitem__)[:LEADERS]
        retimed = sorted({label for labels in leaders.values() for label in labels})
        order = [label for _ in range(RETIMINGS) for label in rng.sample(retimed, len(retimed))]
        truth = {label: statistics.median(own) for label, own in repeat(runner, task, order).items()}
        for name, labels in leaders.items():
            totals[name]["regret"] += (1 - min(truth.values()) / truth[labels[0]]) / len(problems)
        winner = leaders["ours"][0]
        ratios.append(times["ours"][winner] / truth[winner])
        if truth[winner] < SHORT_US:
            for overlap in (False, True):
                effects[overlap].append(place_effect_us(runner, task, winner, overlap))

    print(f"{card.info}: {len(problems)} shapes, {pairs:,} pairs")
    lines = [
        [name, f"{t['launches'] / pairs:.2f}", f"{t['device']:.2f}", f"{t['wall']:.2f}", f"{t['regret']:.4f}"]
        for name, t in totals.items()
    ]
    print(table([["protocol", "launches a pair", "device s", "wall s", "regret"], *lines]))
    a, b = totals.values()
    print(f"{b['launches'] / a['launches']:.2f} times fewer launches (target 3)")
    print(f"{b['device'] / a['device']:.2f} times less device time (target 5)")
    print(f"regret {a['regret'] - b['regret']:+.4f} against the fixed protocol's (target: at most +0.001)")
    print(f"{pairs / a['wall']:,.0f} checked pairs a second")
    low, *_, high = statistics.quantiles(ratios, n=10)
    print(
        f"a winner's time over that of its unchecked launches: median {statistics.median(ratios):.3f}, "
        f"deciles {low:.3f} to {high:.3f}"
    )
    for overlap, rows in effects.items():
        by_place, step = [statistics.median(place) for place in zip(*rows, strict=True)], 2 if overlap else 3
        moved = max(by_place) - min(by_place)
        print(
            f"in step {step}, a launch's place moves its reading by {moved:.2f} us ({len(rows)} short shapes)"
        )


if __name__ == "__main__":
    main()
