"""Random problems from our H100 table, for the benchmarks that need a GPU. Given a count, it prints that many."""

import random
import sys
from pathlib import Path

from kernelrank.core.records.problem import Problem
from kernelrank.formats.shapes import read_shapes

TABLE = Path(__file__).parent / "data" / "triton_conv_dgrad_bf16_h100.parquet"


def table_shapes(count: int, skip: int = 0) -> list[Problem]:
    """The same seeded shuffle each time, so `skip` gives shapes that an earlier call did not."""
    problems = sorted(read_shapes([TABLE]).counts, key=lambda problem: problem.key)
    random.Random(0).shuffle(problems)
    return problems[skip : skip + count]


if __name__ == "__main__":
    for shape in table_shapes(int(sys.argv[1])):
        print(shape.key)
