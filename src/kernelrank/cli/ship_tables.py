"""`ship --to` a library's config table, or check the one that is there."""

import argparse
import logging
import re
from typing import TYPE_CHECKING

from kernelrank.cli import options
from kernelrank.core.errors import InputError, KernelrankError, counted

if TYPE_CHECKING:
    from kernelrank.tables.format import Source

TARGETS = (
    *(f"{library}-{op}" for library in ("vllm", "sglang", "aiter", "aiter-triton") for op in ("moe", "gemm")),
    "tunableop",
    "hipblaslt",
)
EXAMPLE = """kernelrank ship model.krm --to aiter-moe --out tuned_fmoe.csv --dry-run
kernelrank ship model.krm --to vllm-moe --out configs --shapes workload.jsonl --set block_shape=128x128
kernelrank ship --to vllm-moe --check configs"""

_MOST_WARNINGS = 10

log = logging.getLogger(__name__)


def configure(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--set",
        metavar="NAME=VALUE",
        type=_assignment,
        action="append",
        help="what the timings do not state, such as device_name=AMD_Instinct_MI355X, or its field, as in M=rows",
    )
    group.add_argument(
        "--replace", action="store_true", help="drop the old entries of the layers that are written"
    )
    group.add_argument(
        "--max-keys", metavar="N", type=options.positive, help="for each layer; default: no limit"
    )


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name.strip(), value.strip()


def run(args: argparse.Namespace) -> None:
    from kernelrank.tables.format import Source

    if args.out is None or not (args.model or args.check):
        raise InputError(f"use `ship MODEL --to {args.to} --out PATH`, or `ship --to {args.to} --check PATH`")
    (_ship if args.model else _check)(args, Source(args.out, args.name, dict(args.set or ())))


def _warn(messages: list[str]) -> None:
    for message in messages[:_MOST_WARNINGS]:
        log.warning("%s", message)
    if messages[_MOST_WARNINGS:]:
        log.warning("and %d more, which --json lists", len(messages) - _MOST_WARNINGS)


def _fail(faults: list[str]) -> None:
    if faults:
        _warn(faults[1:])
        raise KernelrankError(faults[0])


def _check(args: argparse.Namespace, source: "Source") -> None:
    from kernelrank.formats.shapes import read_shapes
    from kernelrank.tables import report, ship

    if args.revision:
        raise InputError("to check a table against timings, name the model too: `ship MODEL --check PATH`")
    try:
        dtype = source.stated.get("dtype", "").removesuffix("_w8a8") or None
        shapes = read_shapes([args.shapes] if args.shapes else [], dtype=dtype)
    except InputError as error:
        raise InputError(re.sub(r"pass --dtype.*", "pass --set dtype=TYPE", str(error))) from None
    shapes.report()
    check = ship.check(args.to, source, shapes.counts)
    result = report.check_json(check)
    options.emit(args, result, report.check_text(check))
    _warn(result["unused"])
    _fail(result["faults"])


def _ship(args: argparse.Namespace, source: "Source") -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.models import load
    from kernelrank.tables import report, ship
    from kernelrank.tables.timings import Timings
    from kernelrank.tables.workload import read_workload
    from kernelrank.training.registry import model_store

    store = Store(args.store)
    timings = Timings(load(model_store.find(store, args.model)), store, args.revision)
    workload = read_workload(args.shapes, timings.model, timings.cases) if args.shapes else None
    shipment = ship.prepare(args.to, source, timings, workload, args.replace, args.max_keys)
    result, diff = report.as_json(shipment), report.diff(shipment) if args.dry_run else ""
    writes = not (args.dry_run or args.check)
    if writes:
        shipment.write()
    faults = report.faults(shipment, after=not args.check)
    _warn([f"no entry for {counted(count, 'shape')}: {reason}" for reason, count in shipment.skipped.items()])
    if unproven := sum(entry["unproven"] and entry["action"] != "unchanged" for entry in result["entries"]):
        log.warning(
            "%s marked unproven: no rule or timing shows that the kernel serves every size that lands there",
            counted(unproven, "key"),
        )
    result |= {"dry_run": args.dry_run, "faults": faults} | ({"diff": diff} if args.dry_run else {})
    text = report.as_text(result, "wrote" if writes else "would write")
    options.emit(args, result, "\n\n".join(filter(None, [diff, text])))
    if args.check:
        states = {
            path: "not what this model gives" if path.exists() else "missing" for path in shipment.texts
        }
        _fail([*faults, *(f"{path} is {state}: ship it again" for path, state in states.items())])
    _warn(faults)
