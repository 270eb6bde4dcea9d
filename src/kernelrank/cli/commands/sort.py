"""Print the endpoint's reply to each request in a file, as JSON Lines, without a server.

A bad request gets the endpoint's refusal on its line, the rest are still answered, and the exit code is 2.
"""

import argparse
import json
from pathlib import Path

from kernelrank.cli.options import positive

EXAMPLE = """kernelrank sort model.krm requests.jsonl
kernelrank shapes miopen.log | kernelrank sort model.krm - --limit 3"""


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--catalog", metavar="NAME|PATH", help="rank this catalog's instances, under its rules"
    )
    parser.add_argument("--policy", metavar="FILE", type=Path, help="a TOML file of instances to ban or pin")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=Path,
        help="a model file, a folder of them, or a folder of hipDNN descriptors",
    )
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="requests or bare problems as JSON; - is stdin"
    )
    parser.add_argument(
        "--limit",
        metavar="K",
        type=positive,
        help="list only the best K instances, for requests that state no limit",
    )
    add_model_options(parser)
    parser.add_argument("--json", action="store_true", help="accepted, but the output is always JSON Lines")


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.errors import InputError
    from kernelrank.serving.protocol import answer, refusal
    from kernelrank.serving.registry import Registry
    from kernelrank.serving.request_file import read_requests

    registry = Registry([args.model], args.catalog, args.policy)
    refused = []
    for place, request in read_requests(args.file):
        try:
            if isinstance(request, InputError):
                raise request
            if isinstance(request, dict) and request.get("limit") is None:
                request["limit"] = args.limit
            print(json.dumps(answer(registry.models, request, registry.policy).reply))
        except InputError as error:
            refused.append(f"{args.file}, {place}: {error}")
            print(json.dumps(refusal(error)))
    if refused:
        raise InputError(refused[0] + (f" ({len(refused) - 1} more were refused)" if refused[1:] else ""))
