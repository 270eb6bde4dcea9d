"""Add timings that other tools recorded to the store.

The format is told from the content: a long or wide table in CSV, Excel, parquet or JSON, or the output of a tool
such as AITER, ckProfiler, hipblaslt-bench or Triton's autotuner. It prints how it took each column. Importing a
file twice adds nothing.
"""

import argparse
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kernelrank.cli import options
from kernelrank.core.errors import counted
from kernelrank.core.terminal import printable

if TYPE_CHECKING:
    from kernelrank.formats.timings.keep import Kept

EXAMPLE = """kernelrank import sweep.parquet --device MI355X
kernelrank import sweep.csv --column elapsed=ms --column bias=ignore --rules rules.toml"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path)
    parser.add_argument("--device", metavar="D", help="if the file states none: MI355X, gfx950 or gfx942,304")
    options.add_defaults(parser)
    parser.add_argument(
        "--column",
        metavar="NAME=AS",
        type=_choice,
        action="append",
        default=[],
        help="take a column as instance, knob, problem, ignore, a unit (us, ms, gflops, ...) or a field (m, hi, ...)",
    )
    parser.add_argument(
        "--unit",
        choices=("ns", "us", "ms", "s", "gflops", "tflops"),
        help="of times whose heading states none",
    )
    parser.add_argument(
        "--max-error",
        metavar="PCT",
        type=float,
        default=5.0,
        help="a larger error is a wrong result (default: 5)",
    )
    parser.add_argument(
        "--winners",
        action="store_true",
        help="each row is the best instance of its problem, and may have no time",
    )
    parser.add_argument(
        "--rules", metavar="FILE", type=Path, help="TOML that says which problems instances serve"
    )
    parser.add_argument("--descriptors", metavar="DIR", type=Path, help="the hipDNN engine that was timed")
    parser.add_argument("--engine", metavar="NAME", help="where the descriptors hold several")
    options.add_store(parser)
    options.add_json(parser)


def _choice(text: str) -> tuple[str, str]:
    name, _, role = text.rpartition("=")
    if not name or not role:
        raise argparse.ArgumentTypeError(f"expected NAME=AS, such as elapsed=ms, not {text!r}")
    return name, role.strip().lower()


def run(args: argparse.Namespace) -> None:
    from kernelrank.api.importing import import_files
    from kernelrank.core.store.store import Store
    from kernelrank.formats.timings.devices import parse_device
    from kernelrank.formats.timings.record import Options

    device = parse_device(args.device) if args.device else None
    given = Options(
        device,
        args.op,
        args.dtype,
        args.layout,
        dict(args.column),
        args.unit,
        args.max_error,
        winners=args.winners,
    )
    done = import_files(Store(args.store), args.files, given, args.rules, args.descriptors, args.engine)
    kept, columns, unread = done.kept, done.columns, done.unread
    result = {
        "revision": kept[-1].revision.id,
        **{total: sum(getattr(one, total) for one in kept) for total in ("problems", "rows", "added")},
        "revisions": [_summary(one) for one in kept],
        "columns": columns,
        "unread": [vars(entry) for entry in unread],
    }
    lines = [_columns_text(source, taken) for source, taken in columns.items() if taken]
    lines += [_revision_text(one) for one in kept]
    lines += [f"not read: {counted(len(unread), 'row')}, which --json lists"] * bool(unread)
    options.emit(args, result, "\n".join(lines))


def _summary(kept: "Kept") -> dict[str, object]:
    catalog = kept.revision.catalog
    return vars(kept) | {
        "revision": kept.revision.id,
        "op": catalog.op,
        "device": str(kept.revision.conditions.device),
        "instances": len(catalog.instances),
        "knobs": catalog.knob_names,
    }


def _columns_text(source: str, taken: Mapping[str, str]) -> str:
    by_role: dict[str, list[str]] = {}
    for name, how in taken.items():
        role, _, detail = how.partition(" ")
        role = "as named" if role == name and role != "instance" and not role.startswith("time") else role
        by_role.setdefault(role, []).append(f"{printable(name)} {detail}".strip())
    lines = [source]
    for role, names in by_role.items():
        shown = (
            names
            if len(names) <= (4 if role == "timed" else 40)
            else [*names[:2], f"... {len(names):,} in all"]
        )
        lines += textwrap.wrap(
            ", ".join(shown), 110, initial_indent=f"  {role:<12} ", subsequent_indent=" " * 15
        )
    return "\n".join(lines)


def _revision_text(kept: "Kept") -> str:
    catalog = kept.revision.catalog
    statuses = ", ".join(f"{count:,} {status}" for status, count in kept.statuses.items())
    added = {kept.rows: "all new", 0: "all in the store already"}.get(kept.added, f"{kept.added:,} new")
    return (
        f"revision {kept.revision.id}: {catalog.op} on {kept.revision.conditions.device}\n"
        f"  {counted(kept.problems, 'problem')}, {counted(len(catalog.instances), 'instance')}, "
        f"{counted(kept.rows, 'row')} ({statuses}), {added}"
    )
