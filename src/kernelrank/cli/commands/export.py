"""Write a revision's rows as one flat parquet or CSV table, which `import` reads back.

A CSV file gets a companion, NAME.csv.revision.json, with what no column holds: rules and digests.
"""

import argparse
from pathlib import Path

from kernelrank.cli import options
from kernelrank.core.errors import counted

EXAMPLE = "kernelrank export --revision latest --out timings.parquet"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--revision", metavar="R", default="latest", help="an id, a prefix or `latest` (default)"
    )
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="ends in .parquet or .csv")
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.formats.timings.export import write_export

    store = Store(args.store)
    revision = store.revision(args.revision)
    rows = store.read(revision.id)
    keys = rows["problem"].unique().to_pylist()
    write_export(args.out, revision, rows, store.names(revision.id), store.graphs.packed(keys))
    problems = len(keys)
    options.emit(
        args,
        {"revision": revision.id, "problems": problems, "rows": len(rows), "out": str(args.out)},
        f"wrote {counted(len(rows), 'row')} on {counted(problems, 'problem')} "
        f"of revision {revision.id} to {args.out}",
    )
