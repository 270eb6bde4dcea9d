"""`ship --to c` and `--to python`: write a model as source code, or check the file that is there."""

import argparse
import difflib
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelrank.cli import options
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.terminal import table

if TYPE_CHECKING:
    from kernelrank.models.model import Model

TARGETS = ("c", "python")
EXAMPLE = """kernelrank ship model.krm --to c --name pick --out pick.h --small
kernelrank ship model.krm --to python --out pick.py
kernelrank ship model.krm --to c --check pick.h"""

_DIFF_LINES = 60

log = logging.getLogger(__name__)


def configure(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--small", action="store_true", help="train a far smaller and faster form on the model's timings"
    )


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.models import load
    from kernelrank.training.registry import model_store

    if not args.out or not (args.model or args.check):
        raise InputError(
            f"use `ship MODEL --to {args.to} --out FILE`, or `ship [MODEL] --to {args.to} --check FILE`"
        )
    if args.out.is_dir():
        raise InputError(f"{args.out} is a folder: name a file")
    if args.name and args.to == "python":
        log.warning("a Python file is named by --out, so --name is not used")
    path = args.model and model_store.find(Store(args.store), args.model)
    if path and args.out.exists() and args.out.samefile(path):
        raise InputError(f"{args.out} is the model itself: name another file")
    if args.check:
        _check(args, load(path) if path else None)
    else:
        _ship(args, load(path))


def _read(path: Path) -> str:
    from kernelrank.core.files import read_bytes

    return (
        read_bytes(path).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    )  # as git may check it out


def _check(args: argparse.Namespace, model: "Model | None") -> None:
    from kernelrank.api.generated_code import source
    from kernelrank.models.export.template import read_stamp

    text = _read(args.out)
    if (stamp := read_stamp(text)) is None or text.startswith("/*") != (args.to == "c"):
        raise InputError(
            f"{args.out} is not a file that `ship --to {args.to}` wrote: check the path and --to"
        )
    named = re.search(r"^struct (\w+)_problem ", text, re.MULTILINE)
    name, form = named[1] if named else "", "small" if stamp.small else "full"
    faults = {
        "was edited after it was generated": not stamp.intact,
        f"is of model {stamp.model}, not {model and model.id}": model and model.id != stamp.model,
        "is the full form": args.small and not stamp.small,
        f"is named {name}, not {args.name}": name and args.name and name != args.name,
    }
    fault = next((what for what, found in faults.items() if found), "")
    # The small form is trained, which takes time and need not give the same bits on another machine.
    if model and not fault and not stamp.small and source(model, args.to, name) != text:
        fault = "is not what this release of kernelrank generates"
    result = {
        "file": str(args.out),
        "model": stamp.model,
        "form": form,
        "ok": not fault,
        "fault": fault or None,
    }
    options.emit(
        args, result, f"{args.out} is the {form} form of model {stamp.model}" + ", unedited" * stamp.intact
    )
    if fault:
        raise KernelrankError(f"{args.out} {fault}: ship it again")


def _ship(args: argparse.Namespace, model: "Model") -> None:
    from kernelrank.api import generated_code
    from kernelrank.core.files import write_bytes
    from kernelrank.core.store.store import Store
    from kernelrank.tables.workload import read_workload

    name = args.name or re.sub(r"[\W_]+", "_", args.out.stem, flags=re.ASCII).strip("_")
    forms = {"full": (model, generated_code.source(model, args.to, name))}
    try:
        timings = generated_code.load_timings(Store(args.store), args.revision or model.revisions, model)
    except InputError as error:
        if args.revision or args.small:
            raise InputError(f"{'--small learns from timings, but ' * args.small}{error}") from None
        timings = None
        log.warning(
            "regret was not measured%s: %s", "" if args.shapes else ", nor speed without --shapes", error
        )
    timed = timings.learned.problems if timings else ()
    problems = list(read_workload(args.shapes, model, timed)) if args.shapes else []
    if args.small and timings:
        small = generated_code.make_small(model, timings)
        forms = {"small": (small, generated_code.source(small, args.to, name))} | forms
    figures = {
        form: generated_code.measure(*both, args.to, name, timings, problems) for form, both in forms.items()
    }
    if timings is None:
        figures["full"]["regret"] = model.evaluation.get("regret")

    form, (_, text) = next(iter(forms.items()))
    before = _read(args.out) if args.out.is_file() else ""
    if text != before and not args.dry_run:
        write_bytes(args.out, text.encode())
    held_out = timings is None or timings.held_out
    tested = len(timings.test) if timings else model.evaluation.get("problems", 0)
    result: dict[str, Any] = {
        "files": [str(args.out)],
        "changed": [str(args.out)] * (text != before),
        "dry_run": args.dry_run,
        "model": model.id,
        "form": form,
        **figures[form],
        "full": figures["full"],
        "problems": tested,
        "held_out": held_out,
    }
    verb = "unchanged" if text == before else "would write" if args.dry_run else "wrote"
    sections = [
        f"{verb} {args.out}: the {form} form of model {model.id}, for {model.devices[0]}",
        _table(figures),
    ]
    notes = []
    if figures[form]["regret"]:
        unseen = (
            "that the model never saw" if held_out else "that were learned from, so expect more on new ones"
        )
        notes.append(f"Regret is on {tested:,} problems {unseen}.")
    if compared := figures[form].get("compared"):
        notes.append(f"Times are of this machine's CPU, on {compared} problems. On each the order is sort's.")
    if figures[form]["bytes"] > figures["full"]["bytes"]:
        notes.append("This model's full form is the smaller one, so leave --small out.")
    if not model.catalog.checked:
        known = "only rules that were inferred from timings" if model.catalog.inferred else "no rules"
        notes.append(f"The model has {known}, so pass the candidates that can launch.")
    if args.dry_run:
        lines = [
            *difflib.unified_diff(
                before.splitlines(), text.splitlines(), str(args.out), str(args.out), lineterm=""
            )
        ]
        more = [f"... and {len(lines) - _DIFF_LINES:,} more lines"] * (len(lines) > _DIFF_LINES)
        result["diff"] = "\n".join(lines)
        sections.insert(0, "\n".join(lines[:_DIFF_LINES] + more))
    options.emit(args, result, "\n\n".join(filter(None, [*sections, "\n".join(notes)])))


def _table(figures: dict[str, dict[str, Any]]) -> str:
    rows = [["form", "source, KB", "first pick, µs", "whole order, µs", "mean regret", "p95"]]
    for form, own in figures.items():
        times = ("-" if own[key] is None else f"{own[key]:,.1f}" for key in ("first_us", "sort_us"))
        regrets = (f"{own['regret'][key]:.4f}" if own["regret"] else "-" for key in ("mean", "p95"))
        rows.append([form, f"{own['bytes'] / 1000:,.0f}", *times, *regrets])
    return table(rows)
