import runpy
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest


@pytest.mark.exhaustive
def test_shipped_files_rank_real_timings_as_sort_does(tmp_path):
    """The benchmark on a part of its table, with every instance in the tree. A null feature would raise."""
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks/shipping.py")
    table = pq.read_table(benchmark["TABLE"])
    pq.write_table(table.filter(pc.equal(table["n"], 8)), tmp_path / "part.parquet")
    result = benchmark["measure"](tmp_path, "", 60, tmp_path / "part.parquet")
    assert (result["problems"], result["differing"]) == (60, 0)
    assert result["regret"] < 0.05 < result["evidence"]["shipped_regret"]["mean"]
