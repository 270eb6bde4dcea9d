"""Write a model's evaluation as one HTML page, with plots.

If dispatchers have reported to the store, the page also shows the regret in production.
"""

import argparse
from pathlib import Path

from kernelrank.cli import options
from kernelrank.cli.commands.evaluate import add_comparing, read_inputs

EXAMPLE = "kernelrank report model.krm --revision latest --out report.html"


def configure(parser: argparse.ArgumentParser) -> None:
    add_comparing(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html"
    )
    parser.add_argument(
        "--no-refits",
        action="store_true",
        help="skip the extra training runs behind the learning curve and the tests on held-out regions",
    )
    parser.add_argument(
        "--metrics", type=Path, metavar="FILE", help="also write the headline figures as JSON"
    )
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.errors import InputError
    from kernelrank.core.files import write_bytes, write_json
    from kernelrank.serving.traffic import text
    from kernelrank.serving.traffic.journal import DAYS, Journal
    from kernelrank.serving.traffic.production import Monitor
    from kernelrank.training.evaluation import studies
    from kernelrank.training.evaluation.evaluation import headline, results
    from kernelrank.training.evaluation.report import page

    inputs = read_inputs(args)
    if args.out.is_dir() or args.out.resolve() == inputs.path.resolve():
        raise InputError(f"--out {args.out} is a folder or the model itself: name a file such as report.html")
    workload = inputs.workload(args.shapes)
    comparison = inputs.compare(args.against, args.policy, not args.no_baseline)
    result = results(comparison, workload)
    if not args.no_refits:
        result |= studies.refits(inputs.store, comparison)
    live = [one for one in Monitor(Journal(inputs.store.root)).figures() if one.op == inputs.model.catalog.op]
    live.sort(key=lambda one: one.model != inputs.model.id)
    result["production"] = [one.to_json() for one in live]
    write_bytes(args.out, page(inputs.model, comparison, result, text.tables(live, DAYS)).encode())
    if args.metrics:
        write_json(args.metrics, headline(result))
    options.emit(args, {"report": str(args.out), "model": inputs.model.id, **result}, f"wrote {args.out}")
