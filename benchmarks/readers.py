"""How the readers of shapes and timings scale: each format at a usual size, and at ten times that.

    python benchmarks/readers.py

The files are generated, and their times are made up: only the cost of reading them is measured, as CPU time.
It fails if ten times the input costs more than 15 times as much, or if a file over a limit takes more than a
second to refuse.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

from kernelrank.core.errors import InputError
from kernelrank.core.store.store import Store
from kernelrank.formats.shapes import read_shapes
from kernelrank.formats.text import MAX_BYTES
from kernelrank.formats.timings.keep import join, keep
from kernelrank.formats.timings.read import read_timings

MAX_RATIO = 15
MAX_REFUSAL_S = 1.0
INSTANCES = 100

Writer = Callable[[Path, int], object]


def conv(i: int) -> dict[str, object]:
    sizes = {"n": i + 1, "c": 64, "k": 64, "input": [56, 56], "filter": [3, 3]}
    return {"op": "conv_dgrad", "dtype": "bf16", "layout": "NHWC", **sizes}


def lines(line: Callable[[int], str], header: str = "") -> Writer:
    return lambda path, count: path.write_text(header + "".join(line(i) + "\n" for i in range(count)))


def long_table(rows: int) -> pd.DataFrame:
    draw, index = random.Random(0), pd.RangeIndex(rows).to_series()
    problem = {"dtype": "bf16", "m": index // INSTANCES + 1, "n": 512, "k": 512, "trans": "NN"}
    instance = {"instance": "kernel_" + (index % INSTANCES).astype(str), "tile_m": index % INSTANCES}
    return pd.DataFrame(
        problem | instance | {"time_us": [round(draw.uniform(5, 900), 2) for _ in range(rows)]}
    )


def wide_table(path: Path, instances: int) -> None:
    draw = random.Random(0)
    header = ",".join(["dtype,m,n,k", *(f"kernel{i}_us" for i in range(instances))]) + "\n"
    lines(
        lambda i: f"bf16,{i + 1},8,8" + "".join(f",{draw.uniform(5, 900):.2f}" for _ in range(instances)),
        header,
    )(path, 25)


def find_db_line(i: int) -> str:
    entries = ";".join(f"Solver{s}:{0.01 * (i + s + 1):.4f},0,miopenConvolutionFwdAlgoGEMM" for s in range(4))
    return f"64-56-56-1x1-64-56-56-{i + 1}-0x0-1x1-1x1-0-NCHW-FP16-F={entries}"


# A name, the usual size, and how to write a file of a size.
SHAPES: list[tuple[str, int, Writer]] = [
    (
        "MIOpenDriver lines",
        5000,
        lines(lambda i: f"MIOpenDriver conv -n {i + 1} -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -F 2"),
    ),
    ("hipblaslt-bench lines", 5000, lines(lambda i: f"hipblaslt-bench -m {i + 1} -n 8 -k 8 --a_type bf16_r")),
    (
        "YAML entries",
        5000,
        lines(lambda i: f"- {{function: matmul, M: {i + 1}, N: 8, K: 8, a_type: bf16_r}}"),
    ),
    ("JSON Lines", 5000, lines(lambda i: json.dumps(conv(i)))),
    (
        "JSON cases",
        5000,
        lambda path, count: path.write_text(json.dumps([*map(conv, range(count))], indent=1)),
    ),
    ("CSV shapes", 5000, lines(lambda i: f"{i + 1},8,8,bf16", "M,N,K,dtype\n")),
]
TIMINGS: list[tuple[str, int, Writer]] = [
    ("parquet rows", 500_000, lambda path, rows: long_table(rows).to_parquet(path)),
    ("CSV rows", 500_000, lambda path, rows: long_table(rows).to_csv(path, index=False)),
    ("wide CSV instances", 4000, wide_table),
    ("find-db lines", 10_000, lines(find_db_line)),
]


def cpu_seconds(read: Callable[[Path], object], path: Path) -> float:
    started = time.process_time()
    read(path)
    return time.process_time() - started


def shapes(path: Path) -> None:
    if unread := read_shapes([path]).unread:
        sys.exit(f"not read: {unread[0]}")


def timings(path: Path) -> None:
    with tempfile.TemporaryDirectory() as store:
        keep(Store(store), join(read_timings(path)))


def over_limits(path: Path) -> Iterator[str]:
    """Write each file to `path`, and name it."""
    with path.open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    yield "size"
    for name, text in {
        "JSON nesting": "[" * 10**6,
        "YAML nesting": "Tests:\n" + "- " * 10**5,
        "YAML aliases": "a0:\n  &a0 []\n"
        + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(50)),
        "YAML ranges": "- {function: matmul, M: 1..999999999, N: 1..999999999, K: 8}",
        "line length": "conv -n 1 " * 10**5,
        "extents": json.dumps(conv(10**30)),
    }.items():
        path.write_text(text)
        yield name


def refuse(path: Path) -> None:
    try:
        read_shapes([path])
    except InputError:
        return
    sys.exit("a file over a limit was read")


def main() -> int:
    misses = []
    print("| Input | Usual size | CPU s | Ten times, CPU s | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input"
        for read, cases in ((shapes, SHAPES), (timings, TIMINGS)):
            for name, size, write in cases:
                write(path, size)
                read(path)  # loads the modules
                usual = cpu_seconds(read, path)
                write(path, 10 * size)
                tenfold = cpu_seconds(read, path)
                print(
                    f"| {name} | {size:,} | {usual:.2f} | {tenfold:.1f} | {tenfold / usual:.1f} |", flush=True
                )
                misses += [name] * (tenfold > MAX_RATIO * usual)
        for name in over_limits(path):
            seconds = cpu_seconds(refuse, path)
            print(f"over the limit on {name}: refused in {seconds:.2f} s")
            misses += [name] * (seconds > MAX_REFUSAL_S)
    if misses:
        print("missed:", ", ".join(misses))
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
