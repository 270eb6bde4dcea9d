"""Keep the promoted model right for the shapes that are really served.

When enough of the served time has moved to shapes that the model does not know, it times those, trains a model,
and promotes it if the gate agrees. Otherwise it does nothing. A round that is interrupted continues on the next run.
"""

import argparse
from pathlib import Path

from kernelrank.cli import budget_options, options, runner_options, slurm_options
from kernelrank.cli.commands.train import add_recipe_options, share
from kernelrank.ops import EXAMPLE_OP

EXAMPLE = f"""kernelrank maintain --served served.jsonl --catalog {EXAMPLE_OP} --budget 10m --once
kernelrank maintain --served served.jsonl --catalog built/gfx950 --budget 1h --slurm cluster.toml --every 6h"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--served", type=Path, required=True, metavar="FILE", help="the file of `serve --log-shapes`")
    add("--once", action="store_true", help="check once and exit, with status 1 if a round promotes nothing")
    add("--every", type=budget_options.duration, default=900, metavar="TIME", help="between checks (15m)")
    add("--drift", type=share, metavar="SHARE", help="of the served time, from which a round starts (10%%)")
    add("--dry-run", action="store_true", help="say whether a round is due, and change nothing")
    add_recipe_options(parser)
    options.add_defaults(parser)
    runner_options.configure(parser)
    budget_options.configure(parser)
    slurm_options.configure(parser, detachable=False)
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from kernelrank.cli import maintaining

    return maintaining.run(args)
