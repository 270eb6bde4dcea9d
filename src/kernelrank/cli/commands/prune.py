"""Find the smallest catalog that loses no more than a limit, and write the list of instances to exclude.

The loss is the speed that is given up, measured on held-out problems by 5-fold cross-validation. No problem is
left without an instance, and the fp16 and bf16 forms of a kernel stay or go together. It needs no GPU.
"""

import argparse
import re
from pathlib import Path
from typing import Any

from kernelrank.cli import options
from kernelrank.core.errors import InputError
from kernelrank.core.terminal import printable, table

EXAMPLE = """kernelrank prune --revision latest --loss 0.3% --out exclude.json
kernelrank prune --revision latest --worst 20% --keep 'direct_*' --keep-each geometry --apply"""

_PROBLEMS_SHOWN = 5


def _share(text: str) -> float:
    if match := re.fullmatch(r"(\d{1,3}(?:\.\d*)?|\.\d+) ?(%?)", text):
        share = float(match[1]) / (100 if match[2] else 1)
        if share < 1 or (match[2] and share == 1):
            return share
    raise argparse.ArgumentTypeError(f"expected a share, such as 0.3% or 0.003, not {text!r}")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--revision",
        nargs="+",
        action="extend",
        metavar="R",
        help="the timings to prune by (default: latest)",
    )
    parser.add_argument("--pool", action="store_true", help="combine revisions of different devices")
    options.add_store(parser)
    options.add_json(parser)

    limits = parser.add_argument_group("how much to prune")
    limits.add_argument(
        "--loss",
        type=_share,
        metavar="SHARE",
        help="the most that the mean loss of speed may be (default: 0.3%%)",
    )
    limits.add_argument(
        "--worst", type=_share, metavar="SHARE", help="the most that any one problem may lose"
    )
    limits.add_argument(
        "--size", type=options.positive, metavar="N", help="keep at most N instances, whatever the loss"
    )
    limits.add_argument(
        "--exclude",
        type=Path,
        metavar="FILE",
        help="do not search, but measure the loss of this list of excluded instances",
    )

    stay = parser.add_argument_group("what must stay")
    stay.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="LABEL",
        help="keep this instance, or those that match a glob (repeatable)",
    )
    stay.add_argument(
        "--keep-list",
        type=Path,
        metavar="FILE",
        help="keep the labels or globs in this file, one a line or in JSON",
    )
    stay.add_argument(
        "--keep-each",
        action="append",
        default=[],
        metavar="KNOBS",
        help="keep an instance for each value of a knob (tile_m) or of several (tile_m,tile_n); `knob` means "
        "every knob, and `geometry` every filter geometry that kernels are compiled for",
    )
    stay.add_argument("--drop-untimed", action="store_true", help="also drop instances that were never timed")

    out = parser.add_argument_group("results")
    out.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="where to write the list of excluded instances (default: in the store)",
    )
    out.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="plot the loss against the catalog's size, as .png, .svg or .pdf",
    )
    out.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="a JSON object or a table that gives the label to write for each instance",
    )
    out.add_argument(
        "--apply",
        action="store_true",
        help="also store the smaller catalog and its timings as a revision, for `train`",
    )
    out.add_argument(
        "--roofline",
        type=_share,
        default=0.2,
        metavar="SHARE",
        help="list the problems whose best instance reaches less than this share of the roofline (default: 20%%)",
    )
    for flag in ("--peak-tflops", "--peak-gbps"):
        out.add_argument(
            flag,
            type=options.above_zero,
            metavar="X",
            help="the card's peak, for --roofline (default: the best that any problem reached)",
        )


def _refuse_conflicts(args: argparse.Namespace) -> None:
    searching = ("loss", "worst", "size", "keep", "keep_list", "keep_each", "drop_untimed", "out", "plot")
    for flag, others in (("exclude", searching), ("size", ("loss", "worst"))):
        for other in others if getattr(args, flag) else ():
            if (value := getattr(args, other)) or isinstance(value, float):
                raise InputError(f"--{flag} takes the place of --{other.replace('_', '-')}: leave one out")


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.store.store import Store
    from kernelrank.training.pruning.files import read_patterns
    from kernelrank.training.pruning.roofline import far_from_roofline
    from kernelrank.training.pruning.run import Pruner
    from kernelrank.training.pruning.selection import Requirements

    _refuse_conflicts(args)
    pruner = Pruner(Store(args.store), args.revision or ["latest"], args.pool, args.labels)
    if args.exclude:
        kept, search = pruner.kept_by(args.exclude), None
    else:
        asked = Requirements(
            mean=Requirements.mean if args.loss is None else args.loss,
            worst=Requirements.worst if args.worst is None else args.worst,
            size=args.size,
            keep=args.keep + (read_patterns(args.keep_list) if args.keep_list else []),
            keep_each=args.keep_each,
            drop_untimed=args.drop_untimed,
        )
        kept, search = pruner.search(asked, args.out, args.plot)
    loss, applied = pruner.loss(kept), pruner.apply(kept) if args.apply else []
    result = {
        "revisions": list(pruner.revisions),
        "instances": len(kept),
        "kept": int(kept.sum()),
        "excluded": pruner.excluded(kept),
        "loss": loss,
        "loss_on_all": loss,
        **(vars(search) if search else {}),
        "revision": applied[-1] if applied else None,
        "applied": applied,
        "far_from_roofline": far_from_roofline(
            pruner.speeds, args.roofline, args.peak_tflops, args.peak_gbps
        ),
    }
    options.emit(args, result, _text(result, args.roofline))


def _text(result: dict[str, Any], roofline: float) -> str:
    from kernelrank.ops.parse import parse_problem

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
            f"\non {len(far):,} problems even the best instance is below {roofline:.0%} of the roofline:"
        )
        lines += [
            f"  {entry['share']:5.1%}  {entry['best_us']:9,.1f} µs  {printable(str(parse_problem(entry['problem'])))}"
            for entry in far[:_PROBLEMS_SHOWN]
        ]
        lines += ["  --json lists them all"] * (len(far) > _PROBLEMS_SHOWN)
    return "\n".join(lines)
