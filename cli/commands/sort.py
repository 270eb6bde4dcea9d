"""Print the endpoint's reply to each request in a file, as JSON Lines, without a server."""

import argparse
import json
from pathlib import Path

EXAMPLE = "kernelrank sort model.krm requests.jsonl"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("file", metavar="FILE", type=Path)


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.files import read_bytes
    from kernelrank.models import load
    from kernelrank.serving.protocol import answer

    model = load(args.model)
    for line in read_bytes(args.file).splitlines():
        print(json.dumps(answer(model, json.loads(line))))
