"""Say why an instance won for a problem, and which instances were filtered out."""

import argparse
import logging
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from kernelrank.cli import options
from kernelrank.core.errors import InputError, brief

if TYPE_CHECKING:
    from kernelrank.core.records.problem import Problem

EXAMPLE = """kernelrank explain model.krm '{"op": "rmsnorm", "dtype": "bf16", "rows": 512, "columns": 4096}'
kernelrank explain model.krm shape.json --revision latest --versus LABEL"""

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, a model's id in the store, or `latest`")
    parser.add_argument("problem", metavar="PROBLEM", help="JSON, or a shape list that holds one problem")
    parser.add_argument(
        "--versus", metavar="LABEL", help="compare the first instance with this one (default: the second)"
    )
    parser.add_argument("--revision", metavar="R", help="show this revision's times for the problem")
    parser.add_argument("--candidates", nargs="+", metavar="LABEL", help="rank only these instances")
    parser.add_argument(
        "--workspace-limit",
        type=int,
        metavar="BYTES",
        help="leave out instances that need more workspace than this",
    )
    parser.add_argument(
        "--deterministic", action="store_true", help="leave out instances whose results vary from run to run"
    )
    parser.add_argument(
        "--device", metavar="D", help="the card that the problem is for, as in a sort request"
    )
    parser.add_argument("--policy", type=Path, metavar="FILE", help="apply these bans and pins")
    parser.add_argument(
        "--limit", type=options.positive, default=5, metavar="K", help="instances to list (default: 5)"
    )
    options.add_store(parser)
    options.add_json(parser)


def _problem(text: str, op: str, fields: Collection[str]) -> "Problem":
    from kernelrank.formats.shapes import read_shapes
    from kernelrank.formats.text import parse_json
    from kernelrank.ops.parse import parse_problem

    if text.lstrip().startswith("{"):
        try:
            raw = parse_json(text)
        except InputError as error:
            raise InputError(f"the problem is not valid JSON ({error}): check its quoting") from None
        if "problem" in raw and (others := sorted(raw.keys() - {"problem"})):
            log.warning("only the request's problem is read, not %s: use the flags", brief(", ".join(others)))
        return parse_problem(raw.get("problem", raw))
    shapes = read_shapes([text], op, fields=fields)
    shapes.report()
    if len(problems := [problem for problem in shapes.counts if problem.op == op]) != 1:
        raise InputError(
            f"{text} holds {len(problems)} {op} problems: give one, as `kernelrank shapes` prints it"
        )
    return problems[0]


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.models import load
    from kernelrank.models.policy import load_policy
    from kernelrank.training.data.loading import load_dataset
    from kernelrank.training.evaluation import text
    from kernelrank.training.evaluation.explanation import explain
    from kernelrank.training.registry import model_store

    store = Store(args.store)
    model = load(model_store.find(store, args.model))
    problem = _problem(args.problem, model.catalog.op, [*model.ranges])
    data = load_dataset(store, [args.revision]) if args.revision else None
    if data is not None and problem not in data.problems:
        log.warning("revision %s has no times for this problem", data.revisions[0])
    result = explain(
        model,
        problem,
        versus=args.versus,
        candidates=args.candidates,
        workspace_limit=args.workspace_limit,
        deterministic=args.deterministic,
        device=args.device,
        policy=load_policy(args.policy) if args.policy else None,
        data=data,
    )
    options.emit(args, result, text.explanation(result, args.limit))
