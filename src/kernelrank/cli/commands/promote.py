"""Make a model the one that `serve STORE` uses, unless it is worse than the current one.

Both are tested on the same problems, which neither trained on. A model that is worse beyond chance is refused.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from kernelrank.cli import options
from kernelrank.cli.commands.evaluate import add_test_options, read_inputs
from kernelrank.core.errors import KernelrankError

EXAMPLE = """kernelrank promote model.krm --revision latest
kernelrank promote --rollback"""


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("model", nargs="?", metavar="MODEL", help="a file, or an id in the store, or latest")
    action.add_argument(
        "--rollback",
        nargs="?",
        const="",
        metavar="NAME",
        help="put the previous model back; if several are promoted, part of the name of one",
    )
    action.add_argument(
        "--list", action="store_true", help="show promotions, rollbacks and rounds, newest first"
    )
    add_test_options(parser)
    parser.add_argument(
        "--served", type=Path, metavar="FILE", help="also compare on these shapes, by their time"
    )
    parser.add_argument("--force", action="store_true", help="promote whatever the comparison says")
    parser.add_argument("--dry-run", action="store_true", help="compare, and change nothing")
    parser.add_argument("--no-mlflow", action="store_true", help="do not move the alias in MLflow's registry")
    options.add_store(parser)
    options.add_json(parser)


def _list(args: argparse.Namespace) -> None:
    from kernelrank.cli.maintaining import round_text
    from kernelrank.core.store.store import Store
    from kernelrank.training.maintenance import records
    from kernelrank.training.registry import promotion

    store = Store(args.store)
    histories = {slot: promotion.history(store, slot) for slot in promotion.slots(store)}
    lines = []
    for slot, past in histories.items():
        lines.append(slot)
        for age, event in enumerate(reversed(past.events)):
            what = event["event"].replace("_", " ") + (
                f" from {event['replaced']}" if "replaced" in event else ""
            )
            marks = [event.get("at"), what, "forced" if event.get("forced") else "", "" if age else "current"]
            lines.append("  ".join(["", event["model"], *filter(None, marks)]))
    rounds = records.rounds(store)
    lines += ["rounds of maintain"] * bool(rounds)
    for done in reversed(rounds):
        lines += [f"  {done.name}  {round_text(done)}", *(f"    {reason}" for reason in done.objections)]
    result = {
        "rounds": [asdict(done) for done in rounds],
        "promoted": {slot: past.models for slot, past in histories.items()},
        "history": {slot: past.events for slot, past in histories.items()},
    }
    options.emit(args, result, "\n".join(lines) or f"nothing is promoted in {store.root}")


def _roll_back(args: argparse.Namespace) -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.training.registry import promotion

    store = Store(args.store)
    slot = promotion.choose_slot(store, args.rollback)
    model, replaced = promotion.roll_back(store, slot, args.dry_run, not args.no_mlflow)
    result = {"promoted": not args.dry_run, "name": slot, "model": model.id, "replaced": replaced}
    options.emit(
        args, result, f"{slot} {'would go' if args.dry_run else 'is'} back to {model.id}, from {replaced}"
    )


def _promote(args: argparse.Namespace) -> None:
    from kernelrank.training.registry import gate, promotion

    inputs = read_inputs(args)
    traffic = gate.Traffic.of(inputs.workload(args.served) or {}, inputs.data)
    done = promotion.promote(inputs, args.against, args.force, args.dry_run, not args.no_mlflow, traffic)
    objections = done.objections
    lines = [gate.describe(slot, outcome) for slot, outcome in done.comparisons.items()]
    lines += [f"overruled by --force: {objection}" for objection in objections if args.force]
    lines += [f"promoted {done.model} to {file}" for file in done.files]
    if args.dry_run and (args.force or not objections):
        lines.append(f"{done.model} would be promoted")
    options.emit(args, vars(done), "\n".join(lines))
    if objections and not args.force:
        raise KernelrankError(f"not promoted: {'; '.join(objections)}. --force promotes it all the same")


def run(args: argparse.Namespace) -> None:
    if args.list:
        _list(args)
    elif args.rollback is not None:
        _roll_back(args)
    else:
        _promote(args)
