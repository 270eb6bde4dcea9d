"""How many pairs a second `collect` checks and times on the example Triton kernels, where those are short.

The rate runs from the first problem's rows to the last's. What comes before is reported apart: starting the processes,
and compiling every config or loading it from Triton's cache.
"""

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path

import kernelrank as kr
from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.core.store.store import Store

FOLDER = Path(__file__).parents[1] / "examples" / "triton"
TARGET = 1500
EXAMPLES = {
    "gemm": ("block_scale_gemm", lambda p: p["m"] * p["n"] * p["k"] < 2**31 and p["k"] <= 4096),
    "moe": (
        "fused_moe",
        lambda p: p["tokens"] * p["topk"] <= 512 and p["experts"] * p["hidden"] * p["width"] < 2**23,
    ),
    "prefill": (
        "attention",
        lambda p: p["batch"] * p["heads"] * p["seq_q"] * p["seq_k"] < 2**22 and p["seq_k"] < 1024,
    ),
}


def measure(name: str, count: int) -> None:
    module, is_short = EXAMPLES[name]
    problems = [p for p in importlib.import_module(module).problems(2000) if is_short(p)][:count]
    with tempfile.TemporaryDirectory() as folder:
        started, store = time.time(), Store(folder)
        frame = kr.collect(f"{FOLDER}/catalogs.py:{name}", problems, store=folder)
        launches = LaunchLog(store.folder(store.ids()[0])).read_new()
    first, last = frame["measured_at"].min(), frame["measured_at"].max()
    statuses = frame["status"].value_counts().to_dict()
    print(f"{module} on {frame['device'][0]}, {frame['protocol'][0]}: {len(problems)} problems, {statuses}")
    print(f"  {frame['instance'].nunique()} configs, first rows after {first.timestamp() - started:.1f} s")
    print(f"  {len(launches):,} pairs have their launches, such as {next(iter(launches.values()), None)}")
    for reason in frame.loc[frame["status"] != "ok", "reason"].unique()[:3]:
        print(f"  {reason}")
    if last > first:
        rate = (frame["measured_at"] > first).sum() / (last - first).total_seconds()
        kernels = f"median kernel {frame['time_us'].median():.1f} us, fastest {frame['time_us'].min():.1f} us"
        print(
            f"  {rate:,.0f} pairs a second (target {TARGET:,}), {kernels}, {frame['samples'].mean():.1f} samples a pair"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", help=f"of {', '.join(EXAMPLES)} (all)")
    parser.add_argument("--problems", type=int, default=40)
    args = parser.parse_args()
    sys.path.insert(0, str(FOLDER))
    for name in args.examples or EXAMPLES:
        measure(name, args.problems)


if __name__ == "__main__":
    main()
