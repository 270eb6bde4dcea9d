"""Serve models over HTTP: POST /v1/sort returns the catalog, best first.

The files are followed: a model that is replaced, as `promote` does, is served within a second. With --log-shapes or
--reports it starts even before the first model is promoted.
"""

import argparse
import os
import sys
from pathlib import Path

from kernelrank.cli.commands.sort import add_model_options
from kernelrank.cli.options import add_json, emit, positive

EXAMPLE = """kernelrank serve model.krm
kernelrank serve kernelrank-store/promoted --workers 4 --host 0.0.0.0 --token-file token.txt
kernelrank serve models:/softmax.amd-instinct-mi355x-256cu@promoted --reports kernelrank-store"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        metavar="MODEL",
        nargs="+",
        type=Path,
        help="a model file, a folder of them, descriptors, or MLflow's models:/NAME@promoted",
    )
    parser.add_argument(
        "--port", type=int, default=8321, help="the port, or 0 for any free one (default: %(default)s)"
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; any but loopback needs a token (default: %(default)s)",
    )
    parser.add_argument(
        "--token-file",
        metavar="FILE",
        type=Path,
        help="a file with the token that clients must send (default: the token in $KERNELRANK_TOKEN)",
    )
    parser.add_argument(
        "--workers",
        metavar="N",
        type=positive,
        default=1,
        help="how many server processes to run (default: 1)",
    )
    parser.add_argument(
        "--log-shapes",
        metavar="FILE",
        type=Path,
        help="count the shapes that are asked for in this file, which `collect` can read",
    )
    parser.add_argument(
        "--reports", metavar="STORE", type=Path, help="keep the launch counts and times that clients report"
    )
    add_model_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.formats.text import read_text
    from kernelrank.serving.client import TOKEN_VARIABLE, check_token
    from kernelrank.serving.registry import Registry
    from kernelrank.serving.server import listen, serve
    from kernelrank.serving.shape_log import ShapeLog
    from kernelrank.serving.traffic.journal import Journal

    token = read_text(args.token_file) if args.token_file else os.environ.get(TOKEN_VARIABLE) or None
    token = None if token is None else check_token(token)
    registry = Registry(args.models, args.catalog, args.policy, waits=bool(args.log_shapes or args.reports))

    def announce(url: str) -> None:
        lines = [f"serving on {url} (routes: {url}/docs)"]
        lines += [
            f"  model {m.id}: {m.catalog.op} on {m.devices[0]}, {m.scorer} scorer" for m in registry.models
        ]
        emit(args, {"url": url, "models": [model.id for model in registry.models]}, "\n".join(lines))
        sys.stdout.flush()

    with listen(args.host, args.port, token) as listener:
        shapes = ShapeLog(args.log_shapes) if args.log_shapes else None
        if journal := args.reports and Journal(args.reports):
            journal.create()
        serve(
            registry,
            listener,
            token=token,
            workers=args.workers,
            shapes=shapes,
            journal=journal,
            announce=announce,
        )
