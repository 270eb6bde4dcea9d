"""Write a model's evaluation as one HTML page, with plots."""

import argparse
import logging
from pathlib import Path

from kernelrank.cli import options
from kernelrank.cli.commands.evaluate import add_comparing, inquiry

EXAMPLE = "kernelrank report model.krm --revision latest --out report.html"

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add_comparing(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html"
    )
    parser.add_argument(
        "--no-refits", action="store_true", help="skip the learning curve and held-out regions"
    )
    parser.add_argument(
        "--metrics", type=Path, metavar="FILE", help="also write the headline figures as JSON"
    )
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.errors import InputError
    from kernelrank.core.files import write_bytes, write_json
    from kernelrank.training.evaluation import rivals, studies
    from kernelrank.training.evaluation.evaluation import headline, results
    from kernelrank.training.evaluation.report import page

    asked = inquiry(args)
    if args.out.is_dir() or args.out.resolve() == asked.path.resolve():
        raise InputError(f"--out {args.out} is a folder or the model itself: name a file such as report.html")
    workload = asked.workload(args.shapes)
    contest = asked.contest(args.against, args.policy, not args.no_baseline)
    result = results(contest, workload)
    if not args.no_refits:
        if (learned := rivals.training_data(asked.store, asked.model, asked.data)) is None:
            message = "no learning curve or held-out regions: the model's training timings are not in %s"
            log.warning(message, asked.store.root)
        else:
            log.info("fitting the learning curve and the held-out regions; --no-refits skips them")
            result["learning_curve"] = studies.learning_curve(learned, contest.test)
            result["held_out_regions"] = studies.held_out_regions(learned, contest.test)
    write_bytes(args.out, page(asked.model, contest, result).encode())
    if args.metrics:
        write_json(args.metrics, headline(result))
    options.emit(args, {"report": str(args.out), "model": asked.model.id, **result}, f"wrote {args.out}")
