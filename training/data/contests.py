"""Winners in the form that rankers are scored on: a row for every instance that the winner may have beaten."""

from dataclasses import replace

import numpy as np

from kernelrank.core.records.catalog import Catalog
from kernelrank.training.data.dataset import Dataset


def contests(winners: Dataset, rules: Catalog, most: int | None = None) -> Dataset:
    """Each winner has speed 1 and its rivals 0, so a ranker's regret is 0 where it agrees and 1 elsewhere.

    These are marks and not times. The rivals are those that `rules` allow, or about `most` of them at random.
    """
    ones, random = np.ones(len(winners)), np.random.default_rng(0)
    cases, instances = [winners.case], [winners.instance]
    for case, instance in winners.allowed(rules):
        keep = random.random(len(case)) * np.bincount(case)[case] < (most or np.inf)
        cases.append(case[keep])
        instances.append(instance[keep])
    marked = replace(winners, time_us=ones, fastest_us=ones, complete=ones > 0)
    return marked.with_failures(np.concatenate(cases), np.concatenate(instances))
