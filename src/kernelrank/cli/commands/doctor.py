"""Check this node before GPU hours are spent on it.

It looks at the store, the runtime, the cards, who else uses them, the timer, and whether times drift.
It exits with 1 if a check failed. Warnings alone give 0.
"""

import argparse
from dataclasses import asdict

from kernelrank.cli import options

EXAMPLE = """kernelrank doctor
srun --partition mi355x --gres gpu:8 kernelrank doctor --catalog built/gfx950 --store /shared/store"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument(
        "--catalog",
        metavar="NAME|PATH",
        help="take the test kernel from this catalog; with a built folder, the node needs no compiler",
    )
    parser.add_argument(
        "--seconds",
        type=options.seconds,
        default=3.0,
        metavar="S",
        help="how long to watch for drifting times (default: 3)",
    )
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    import socket

    from kernelrank.collector.doctor.findings import FAILED, WARNING, examine
    from kernelrank.core.store.store import Store

    host, findings = socket.gethostname(), []
    for finding in examine(args.device, args.catalog, Store(args.store), args.seconds):
        findings.append(finding)
        if not args.json:
            subject = f"{finding.card}: " if finding.card else ""
            print(f"{finding.verdict:<8} {finding.check:<8} {subject}{finding.text}", flush=True)
    failed, warnings = (
        sum(finding.verdict == verdict for finding in findings) for verdict in (FAILED, WARNING)
    )
    text = (
        f"{host} is not fit to collect on"
        if failed
        else f"{host} is ready" + ", with warnings" * bool(warnings)
    )
    options.emit(
        args, {"host": host, "ok": not failed, "checks": [asdict(finding) for finding in findings]}, text
    )
    return int(failed > 0)
