"""Find the smallest catalog that loses no more than a limit, and write the list of instances to exclude.

The loss is measured on held-out problems, 5-fold. No problem is left without an instance, and fp16 and bf16
twins stay or go together. It needs no GPU.
"""

import argparse
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelrank.cli import options
from kernelrank.core.errors import InputError, KernelrankError

if TYPE_CHECKING:
    from kernelrank.training.data.dataset import Mask
    from kernelrank.training.pruning.speeds import Speeds

EXAMPLE = """kernelrank prune --revision latest --loss 0.3% --out exclude.json
kernelrank prune --revision latest --worst 20% --keep 'direct_*' --keep-each geometry --apply"""

_PROBLEMS_SHOWN = 5

log = logging.getLogger(__name__)


def _share(text: str) -> float:
    if match := re.fullmatch(r"(\d{1,3}(?:\.\d*)?|\.\d+) ?(%?)", text):
        share = float(match[1]) / (100 if match[2] else 1)
        if share < 1 or (match[2] and share == 1):
            return share
    raise argparse.ArgumentTypeError(f"expected a share, such as 0.3% or 0.003, not {text!r}")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", nargs="+", action="extend", metavar="R", help="default: latest")
    parser.add_argument("--pool", action="store_true", help="combine revisions of different devices")
    options.add_store(parser)
    options.add_json(parser)

    limits = parser.add_argument_group("how far")
    limits.add_argument("--loss", type=_share, metavar="SHARE", help="the limit on the mean loss (0.3%%)")
    limits.add_argument("--worst", type=_share, metavar="SHARE", help="a limit on the worst loss")
    limits.add_argument(
        "--size", type=options.positive, metavar="N", help="instead of limits: keep N at most"
    )
    limits.add_argument(
        "--exclude", type=Path, metavar="FILE", help="instead of searching: measure this list"
    )

    stay = parser.add_argument_group("what must stay")
    stay.add_argument("--keep", action="append", default=[], metavar="LABEL", help="or a glob (repeatable)")
    stay.add_argument("--keep-list", type=Path, metavar="FILE", help="labels or globs, one a line or in JSON")
    stay.add_argument(
        "--keep-each",
        action="append",
        default=[],
        metavar="KNOBS",
        help="an instance for each value of tile_m, or of tile_m,tile_n, or of every `knob`, or each baked `geometry`",
    )
    stay.add_argument("--drop-untimed", action="store_true", help="also drop instances that were never timed")

    out = parser.add_argument_group("results")
    out.add_argument("--out", type=Path, metavar="FILE", help="the exclude list; default: in the store")
    out.add_argument("--plot", type=Path, metavar="FILE", help="size against loss: .png, .svg or .pdf")
    out.add_argument(
        "--labels", type=Path, metavar="FILE", help="a map from instance ids to the list's labels"
    )
    out.add_argument(
        "--apply", action="store_true", help="also make the smaller catalog's revision, for `train`"
    )
    out.add_argument(
        "--roofline",
        type=_share,
        default=0.2,
        metavar="SHARE",
        help="name problems below this much of it (20%%)",
    )
    for flag in ("--peak-tflops", "--peak-gbps"):
        out.add_argument(
            flag, type=options.above_zero, metavar="X", help="default: the best that any problem reached"
        )


def _refuse_conflicts(args: argparse.Namespace) -> None:
    from kernelrank.training.pruning.files import PLOT_SUFFIXES

    searching = ("loss", "worst", "size", "keep", "keep_list", "keep_each", "drop_untimed", "out", "plot")
    for flag, others in (("exclude", searching), ("size", ("loss", "worst"))):
        for other in others if getattr(args, flag) else ():
            if (value := getattr(args, other)) or isinstance(value, float):
                raise InputError(f"--{flag} takes the place of --{other.replace('_', '-')}: leave one out")
    if args.plot and args.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"cannot draw {args.plot}: end its name in {', '.join(PLOT_SUFFIXES)}")


def _search(
    args: argparse.Namespace, speeds: "Speeds", names: dict[str, str], folder: Path
) -> "tuple[Mask, dict[str, Any]]":
    from kernelrank.training.pruning import files, selection

    keep = args.keep + (files.read_patterns(args.keep_list) if args.keep_list else [])
    mean = selection.Requirements.mean if args.loss is None else args.loss
    worst = selection.Requirements.worst if args.worst is None else args.worst
    found = selection.prune(
        speeds, selection.Requirements(mean, worst, args.size, keep, args.keep_each, args.drop_untimed, names)
    )
    if found.untimed:
        log.warning("kept %d instances that were never timed: --drop-untimed drops them", found.untimed)
    out, plot = args.out or folder / "exclude.json", args.plot or folder / "loss.png"
    reasons = {names.get(label, label): why for label, why in selection.reasons(speeds, found.kept).items()}
    considered = {names.get(label, label) for label in speeds.catalog.labels}
    if earlier := files.write_exclusions(out, reasons, considered):
        log.info("%s also keeps its %d entries for instances that this catalog lacks", out, earlier)
    files.write_plot(plot, found.curve, int(found.kept.sum()), None if args.size else mean)
    return found.kept, {
        "loss": selection.figures(found.held_out),
        "limits": None if args.size else {"mean": mean, "worst": worst},
        "curve": found.curve,
        "out": str(out),
        "plot": str(plot),
    }


def _listed(path: Path, speeds: "Speeds", names: dict[str, str]) -> "Mask":
    import numpy as np

    from kernelrank.backends.compiled.spec.exclusions import read_exclusions

    listed = read_exclusions(path).keys()
    known = [{i.label, i.kernel_id, names.get(i.label)} for i in speeds.catalog.instances]
    if unknown := sorted(listed - set().union(*known)):
        log.warning("%d labels of %s are not in the catalog, such as %r", len(unknown), path, unknown[0])
    return np.array([listed.isdisjoint(each) for each in known])


def run(args: argparse.Namespace) -> None:
    from kernelrank.collector import carry_over
    from kernelrank.core.store.store import Store
    from kernelrank.training.pruning import selection
    from kernelrank.training.pruning.files import read_names
    from kernelrank.training.pruning.roofline import far_from_roofline
    from kernelrank.training.pruning.speeds import load_speeds

    _refuse_conflicts(args)
    store = Store(args.store)
    revisions = {revision.id: revision for revision in map(store.revision, args.revision or ["latest"])}
    speeds = load_speeds(store, list(revisions), args.pool)
    labels, names = speeds.catalog.labels, read_names(args.labels, speeds.catalog) if args.labels else {}
    if partial := int((~speeds.complete).sum()):
        log.warning(
            "%d problems are timed only in part: they keep an instance, but cannot measure the loss", partial
        )
    if args.exclude:
        kept, found = _listed(args.exclude, speeds, names), dict[str, Any]()
    else:
        kept, found = _search(args, speeds, names, store.root / "prunings" / "+".join(revisions))
    loss = selection.losses(speeds, kept)
    if uncovered := [problem for problem, lost in zip(speeds.problems, loss, strict=True) if lost == 1]:
        raise KernelrankError(
            f"{args.exclude} leaves {len(uncovered):,} problems without an instance, such as {uncovered[0]}: "
            "take one that serves them off the list"
        )
    fitted = selection.figures(loss[speeds.complete]) if speeds.complete.any() else None
    excluded = [label for label, stays in zip(labels, kept, strict=True) if not stays]
    applied = [carry_over.without(store, old, set(excluded)).id for old in revisions.values() if args.apply]
    result = {
        "revisions": list(revisions),
        "instances": len(labels),
        "kept": int(kept.sum()),
        "excluded": excluded,
        "loss": fitted,
        "loss_on_all": fitted,
        **found,
        "revision": applied[-1] if applied else None,
        "applied": applied,
        "far_from_roofline": far_from_roofline(speeds, args.roofline, args.peak_tflops, args.peak_gbps),
    }
    options.emit(args, result, _text(result, args))


def _text(result: dict[str, Any], args: argparse.Namespace) -> str:
    from kernelrank.ops.parse import parse_problem
    from kernelrank.training.evaluation.text import printable, table

    shown = ("mean", "median", "p90", "worst")
    losses = {"held out": "curve" in result and result["loss"], "on all": result["loss_on_all"]}
    rows = [
        [title, f"{loss['problems']:,}", *(f"{loss[name]:.2%}" for name in shown), f"{loss['uncovered']:,}"]
        for title, loss in losses.items()
        if loss
    ]
    lines = [f"keeps {result['kept']:,} of {result['instances']:,} instances"]
    if limits := result.get("limits"):  # said back, since a bare 0.3 is 30%
        lines[0] += f", for a mean loss of {100 * limits['mean']:g}% at most"
        lines[0] += f" and a worst of {100 * limits['worst']:g}%" if limits["worst"] < 1 else ""
    lines += [table([["loss", "problems", *shown, "uncovered"], *rows])] if rows else []
    lines += [f"wrote {result[file]}" for file in ("out", "plot") if file in result]
    lines += [
        f"revision {revision} holds the smaller catalog and its timings" for revision in result["applied"]
    ]
    if far := result["far_from_roofline"]:
        lines.append(
            f"\non {len(far):,} problems even the best instance is below {args.roofline:.0%} of the roofline:"
        )
        lines += [
            f"  {entry['share']:5.1%}  {entry['best_us']:9,.1f} µs  {printable(str(parse_problem(entry['problem'])))}"
            for entry in far[:_PROBLEMS_SHOWN]
        ]
        lines += ["  --json lists them all"] * (len(far) > _PROBLEMS_SHOWN)
    return "\n".join(lines)
