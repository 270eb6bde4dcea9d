"""Held-out regret of the default recipe beside uhd_gen's, on the table of each built-in GPU catalog.

It needs no GPU. A fifth of the problems are held out. The exit status is 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent / "data"
SHARE, FLOOR = 1 / 3, 0.01


def kernelrank(store: str, *args: object) -> Any:
    command = [sys.executable, "-P", "-m", "kernelrank.cli", *map(str, args), "--store", store, "--json"]
    return json.loads(subprocess.check_output(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, default=sorted(DATA.glob("builtin_*.parquet")))
    missed = False
    tables = parser.parse_args().tables
    print(f"{'table':34}{'problems':>9}{'rows':>9}{'ours':>8}{'uhd_gen':>9}{'target':>8}")
    for table in tables:
        with tempfile.TemporaryDirectory() as store:
            size = kernelrank(store, "import", table)
            train = ("train", "--revision", "latest", "--no-mlflow", "--recipe")
            ours, theirs = (
                kernelrank(store, *train, name)["regret"]["mean"] for name in ("default", "uhd_gen")
            )
        target = max(SHARE * theirs, FLOOR)
        missed |= ours > target
        figures = f"{size['problems']:9,}{size['rows']:9,}{ours:8.4f}{theirs:9.4f}{target:8.4f}"
        print(f"{table.stem:34}{figures}{'  missed' * (ours > target)}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
