"""The searches, against trying every table."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelrank.tables.lookups import Bounds, Nearest, Padded, PowersOfTwo
from kernelrank.tables.search import KEPT, NOTHING, Task, search

CASES = {
    "nearest": (Nearest(), [1, 2, 5, 6, 20], [1, 2, 4, 5, 6, 20]),
    "padded": (Padded(False), [33, 48, 50, 64], [33, 48, 50, 64]),
    "padded and wide": (Padded(True), [8192, 8200, 16384], [8192, 8200, 8320, 16384]),
    "powers": (PowersOfTwo(), [3, 4, 5, 40000, 131072], [4, 8, 32768, 131072]),
    "bounds": (Bounds((4, 8, 64)), [1, 5, 8, 9, 100], ["M_LEQ_4", "M_LEQ_8", "M_LEQ_64", "any"]),
}


def total(task, table):
    landed = [task.lookup.find(size, sorted(table, key=task.lookup.place)) for size in task.sizes]
    if not task.present.keys() <= table.keys() or (task.lookup.must_hit and None in landed):
        return math.inf
    served = sum(row[table.get(key, NOTHING)] for row, key in zip(task.cost, landed, strict=True))
    return served + sum(task.opening(key)[column] for key, column in table.items())


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32))
def test_no_table_costs_less_than_the_one_that_is_found(name, seed):
    (lookup, sizes, keys), random = CASES[name], np.random.default_rng(seed)
    cost = random.random((len(sizes), 4))
    cost[:, :2][random.random((len(sizes), 2)) < 0.15] = np.inf
    cost[:, NOTHING] += 0.5
    present = {key: bool(random.random() < 0.5) for key in keys if random.random() < 0.2}
    keys = [key for key in keys if name != "nearest" or key in sizes or key in present]
    task = Task(lookup, sizes, [True] * len(sizes), cost, present, random.choice([0.01, 0.3]))
    options = [[KEPT] if present.get(k) else [0, 1, NOTHING if k in present else None] for k in keys]
    tables = (
        {key: column for key, column in zip(keys, columns, strict=True) if column is not None}
        for columns in itertools.product(*options)
    )
    least = min(total(task, table) for table in tables)
    assert total(task, dict.fromkeys(present, KEPT) | search(task)) == pytest.approx(least) or (
        least == math.inf and not search(task)
    )


def test_a_limit_on_keys_keeps_those_that_gain_the_most():
    cost = np.array([[0, 0.01, 0.9], [0.01, 0, 0.9], [0.9, 0.9, 0]])
    task = Task(Nearest(), [1, 2, 3], [True] * 3, np.pad(cost, ((0, 0), (0, 2)), constant_values=2), {}, 1e-6)
    assert search(task) == {1: 0, 2: 1, 3: 2}
    assert len(two := search(task, 2)) == 2 and two[3] == 2
    assert len(search(task, 1)) == 1
