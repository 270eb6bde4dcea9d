"""Write a model in the form that a library reads, or check the one that is there.

--to names the form. The default is hipdnn: a ranker in the descriptor tree of one of hipDNN's engines.
"""

import argparse
import importlib
import pkgutil
from pathlib import Path

from kernelrank import cli
from kernelrank.cli import options
from kernelrank.core.errors import InputError

# Each `cli/ship_*.py` serves a family of targets. It has `TARGETS`, an `EXAMPLE`, `configure(group)` for the
# flags that only it takes, and `run(args)`.
_FAMILIES = [
    importlib.import_module(f"{cli.__name__}.{found.name}")
    for found in pkgutil.iter_modules(cli.__path__)
    if found.name.startswith("ship_")
]
_BY_TARGET = {target: family for family in _FAMILIES for target in family.TARGETS}

EXAMPLE = "\n".join(family.EXAMPLE for family in _FAMILIES)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="a file, or an id in the store, or latest")
    add("--to", type=str.lower, choices=_BY_TARGET, default="hipdnn", metavar="TARGET", help="%(choices)s")
    add("--out", metavar="PATH", type=Path, help="the file or folder to write")
    add("--name", help="what to call the result, where the target names it")
    add("--dry-run", action="store_true", help="show the diff and write nothing")
    add(
        "--check",
        metavar="PATH",
        type=Path,
        nargs="?",
        const=True,
        default=False,
        help="check what is at PATH, or at --out, and write nothing",
    )
    add("--shapes", metavar="FILE", type=Path, help="the problems that matter, as a shape list")
    add(
        "--revision",
        metavar="R",
        nargs="+",
        action="extend",
        help="timings to measure regret on; default: the model's",
    )
    options.add_store(parser)
    options.add_json(parser)
    own_flags = []
    for family in _FAMILIES:
        group = parser.add_argument_group("--to " + ", ".join(family.TARGETS))
        family.configure(group)
        own_flags += [(family, action) for action in group._group_actions]
    parser.set_defaults(own_flags=own_flags)


def run(args: argparse.Namespace) -> int | None:
    """A family finds `args.check` true or false, and its path in `args.out`."""
    chosen = _BY_TARGET[args.to]
    for family, action in args.own_flags:
        if family is not chosen and getattr(args, action.dest) != action.default:
            raise InputError(f"{action.option_strings[0]} goes with --to {' or '.join(family.TARGETS)}")
    if isinstance(args.check, Path):
        if args.out:
            raise InputError("--check and --out both name a path: give one, and put MODEL before --check")
        args.out, args.check = args.check, True
    code: int | None = chosen.run(args)
    return code
