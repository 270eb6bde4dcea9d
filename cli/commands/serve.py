"""Serve a model over HTTP: POST /v1/sort returns the catalog, best first."""

import argparse
import sys

from kernelrank.cli.options import add_json, emit

EXAMPLE = "kernelrank serve model.krm --port 8321"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--port", type=int, default=8321, help="0 picks a free one (default: %(default)s)")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.serving.server import serve

    def announce(url: str) -> None:
        emit(args, {"url": url}, f"serving on {url}")
        sys.stdout.flush()

    serve(args.model, args.port, announce)
