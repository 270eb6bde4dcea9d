"""Make a model the one that `serve STORE` uses, unless it is worse than the current one.

Both are tested on the same problems, which neither trained on. A worse mean or a worse tail is refused.
"""

import argparse

from kernelrank.cli import options
from kernelrank.cli.commands.evaluate import add_test_options, read_inputs
from kernelrank.core.errors import InputError, KernelrankError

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
    action.add_argument("--list", action="store_true", help="show what is promoted, and what came before")
    add_test_options(parser)
    parser.add_argument("--force", action="store_true", help="promote whatever the comparison says")
    parser.add_argument("--dry-run", action="store_true", help="compare, and change nothing")
    parser.add_argument("--no-mlflow", action="store_true", help="do not move the alias in MLflow's registry")
    options.add_store(parser)
    options.add_json(parser)


def _list(args: argparse.Namespace) -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.training.registry import promotion

    store = Store(args.store)
    histories = {slot: promotion.history(store, slot) for slot in promotion.slots(store)}
    lines = []
    for slot, entries in histories.items():
        lines.append(slot)
        for age, entry in enumerate(reversed(entries)):
            marks = [entry.get("at", ""), "forced" if entry.get("forced") else "", "" if age else "current"]
            lines.append("  ".join(["", entry["model"], *filter(None, marks)]))
    options.emit(args, {"promoted": histories}, "\n".join(lines) or f"nothing is promoted in {store.root}")


def _roll_back(args: argparse.Namespace) -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.training.registry import promotion, tracking

    store = Store(args.store)
    slot = promotion.choose_slot(store, args.rollback)
    with promotion.exclusive(store):
        model, replaced = promotion.roll_back(store, slot, args.dry_run)
        if not (args.dry_run or args.no_mlflow):
            tracking.move_alias(store, slot, model)
    result = {"promoted": not args.dry_run, "name": slot, "model": model.id, "replaced": replaced}
    options.emit(
        args, result, f"{slot} {'would go' if args.dry_run else 'is'} back to {model.id}, from {replaced}"
    )


def _promote(args: argparse.Namespace) -> None:
    from kernelrank.core.files import digest, read_bytes
    from kernelrank.training.evaluation import text
    from kernelrank.training.registry import model_store, promotion, tracking

    inputs = read_inputs(args)
    store, model, content = inputs.store, inputs.model, read_bytes(inputs.path)
    if digest(content) != model.id:
        raise InputError(f"{inputs.path} changed while it was being read: run the command again")
    with promotion.exclusive(store):
        outcomes = promotion.gate_all(inputs, args.against)
        objections = [objection for outcome in outcomes.values() for objection in outcome["objections"]]
        goes_ahead = (args.force or not objections) and not args.dry_run
        slots = list(outcomes) if goes_ahead else []
        for slot in slots:
            promotion.install(store, slot, content, forced=bool(objections))
        if not args.no_mlflow:  # last, because it is slow and the files are what `serve` follows
            for slot in slots:
                tracking.move_alias(store, slot, model)
    files = [str(model_store.promoted_path(store, slot)) for slot in slots]
    lines = [text.gate_result(slot, outcome) for slot, outcome in outcomes.items()]
    lines += [f"overruled by --force: {objection}" for objection in objections if args.force]
    lines += [f"promoted {model.id} to {file}" for file in files]
    if args.dry_run and (args.force or not objections):
        lines.append(f"{model.id} would be promoted")
    result = {"promoted": goes_ahead, "model": model.id, "files": files, "objections": objections}
    options.emit(args, result | {"comparisons": outcomes}, "\n".join(lines))
    if objections and not args.force:
        raise KernelrankError(f"not promoted: {'; '.join(objections)}. --force promotes it all the same")


def run(args: argparse.Namespace) -> None:
    if args.list:
        _list(args)
    elif args.rollback is not None:
        _roll_back(args)
    else:
        _promote(args)
