"""Compile a catalog for one architecture. No GPU is needed.

The folder that it writes serves as --catalog DIR on nodes without Triton. Compiled kernels are cached in
$KERNELRANK_CACHE, else ~/.cache/kernelrank, so a second build compiles only what changed.
"""

import argparse
from pathlib import Path

from kernelrank.cli import options
from kernelrank.core.errors import InputError
from kernelrank.ops import EXAMPLE_OP

EXAMPLE = f"kernelrank build {EXAMPLE_OP} --arch gfx950 --out built/gfx950"

_DROPS_SHOWN = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("catalog", metavar="CATALOG", help="a built-in name, or a catalog file")
    parser.add_argument(
        "--arch", required=True, help="gfx950, gfx942, sm_90, or cpu for this machine's processor"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--jobs",
        type=options.positive,
        metavar="N",
        help="how many compilers to run at once (default: one for each core)",
    )
    parser.add_argument(
        "--exclude", type=Path, metavar="FILE", help="instances to leave out, as `prune` lists them"
    )
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from kernelrank.backends.compiled.build import build
    from kernelrank.backends.compiled.lookup import catalog_file
    from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
    from kernelrank.backends.compiled.spec.exclusions import read_exclusions
    from kernelrank.backends.compiled.targets import find_target
    from kernelrank.backends.lookup import split

    if len(names := split(args.catalog)) > 1 or ".py:" in names[0]:
        raise InputError(
            "a Python or a joined catalog needs no build: give it to --catalog, and build only compiled ones"
        )
    target = find_target(args.arch)
    exclude = read_exclusions(args.exclude) if args.exclude else None
    file = read_catalog_file(catalog_file(args.catalog, args.arch), exclude)
    built, compiled, failed = build(file, target, args.out, args.jobs)
    count = len(built.catalog.instances)
    lines = [
        f"{args.out}: {count:,} instances for {built.arch}, by {built.compiler} ({compiled:,} kernels compiled)"
    ]
    if built.dropped:
        lines.append(f"{len(built.dropped)} left out (--json lists them all):")
        lines += [f"  {label}: {why}" for label, why in list(built.dropped.items())[:_DROPS_SHOWN]]
    result = {"catalog": str(args.out), "arch": built.arch, "instances": count, "compiled": compiled}
    options.emit(args, result | {"failed": failed, "dropped": built.dropped}, "\n".join(lines))
    return 1 if failed else 0
