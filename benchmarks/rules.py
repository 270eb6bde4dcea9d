"""How well inferred rules hold on held-out problems, and how long inferring them takes beside reading the table.

    python benchmarks/rules.py [--data DIR] [--only TEXT]

A pair is wrongly allowed if the rules allow it and it failed or has no row, and wrongly excluded if it ran.
"""

import argparse
import logging
import time
from pathlib import Path

import numpy as np

from kernelrank.core.store.rows import conform
from kernelrank.core.terminal import table
from kernelrank.formats.timings.read import read_timings
from kernelrank.formats.timings.record import Options
from kernelrank.training.data import splits
from kernelrank.training.data.loading import from_rows
from kernelrank.training.rules.attaching import with_inferred

ROOT = Path(__file__).resolve().parents[1]
TABLES = {
    "triton_attention_prefill_bf16_h100": None,
    "triton_attention_decode_bf16_h100": None,
    "triton_conv_dgrad_bf16_h100": None,
    "aiter_moe_gemm_fp4_gfx950": "moe",
    "aiter_moe_bf16_fp8_gfx942": "moe",
    "tensile_gemm_fp32_gfx908_resnext3d": None,
    "miopen_conv_gfx942": None,
}


def measure(path: Path, op: str | None) -> list[str]:
    start = time.process_time()
    imported = max(read_timings(path, Options(op=op)), key=lambda one: len(one.rows))
    data = from_rows([(imported.revision, conform(imported.rows))])
    read = time.process_time()
    held = splits.holdout(data, splits.HOLDOUT)
    ruled, record = with_inferred(data.cases(~held))
    seconds, test = time.process_time() - read, data.cases(held)
    allowed = ruled.catalog.presumed.serves(test.problems)
    ran = np.zeros_like(allowed)
    ran[test.case, test.instance] = test.speed > 0
    shares = (~ran).mean(), (allowed & ~ran).sum() / allowed.sum(), (ran & ~allowed).sum() / ran.sum()
    counts = len(data.case), len(data.catalog.instances), len(record["rules"])
    return [
        *map("{:,}".format, counts),
        *map("{:.1%}".format, shares),
        f"{seconds:.1f}",
        f"{read - start:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data" / "timings")
    parser.add_argument("--only", default="", help="a part of a table's name")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    shares = ["wrongly allowed without rules", "with them", "wrongly excluded"]
    lines = [["table", "rows", "instances", "rules", *shares, "CPU s to infer", "to read"]]
    for name, op in TABLES.items():
        paths = [folder / f"{name}.parquet" for folder in (ROOT / "benchmarks" / "data", args.data)]
        if args.only in name and (path := next((path for path in paths if path.exists()), None)):
            lines.append([name, *measure(path, op)])
    print(table(lines))


if __name__ == "__main__":
    main()
