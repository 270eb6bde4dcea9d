"""The entry point: finds the commands, and turns errors into one line and an exit code."""

import argparse
import importlib
import logging
import os
import pkgutil
import shutil
import sys
import textwrap
from collections.abc import Callable, Sequence

from kernelrank import __version__
from kernelrank.cli import commands
from kernelrank.core.errors import KernelrankError
from kernelrank.core.terminal import escaped_output

# The pipeline's order, for --help.
_ORDER = (
    "demo", "doctor", "shapes", "corpus", "build", "collect", "import", "export", "revisions", "train",
    "rules", "evaluate", "report", "explain", "promote", "prune", "sort", "serve", "traffic", "maintain", "ship", "run",
)  # fmt: skip


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _wrapped(text: str) -> str:
    """argparse wraps both a description and an epilog or neither, and an example must keep its lines."""
    width = max(shutil.get_terminal_size().columns - 2, 20)
    return "\n\n".join(textwrap.fill(part, width, break_on_hyphens=False) for part in text.split("\n\n"))


def build_parser() -> argparse.ArgumentParser:
    """Each module in `commands` has a docstring, an `EXAMPLE`, `configure(parser)` and `run(args)`."""
    parser = argparse.ArgumentParser(
        prog="kernelrank",
        description="Time GPU kernels, learn to rank them, and launch the best one for each shape.",
        epilog="Start with `kernelrank demo`. Every command has --help.",
    )
    parser.add_argument("--version", action="version", version=f"kernelrank {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    modules = {found.name.rstrip("_"): found.name for found in pkgutil.iter_modules(commands.__path__)}
    for name in [*(n for n in _ORDER if n in modules), *(n for n in modules if n not in _ORDER)]:
        module = importlib.import_module(f"{commands.__name__}.{modules[name]}")
        command = subparsers.add_parser(
            name,
            help=(module.__doc__ or "").partition("\n")[0],
            description=_wrapped(module.__doc__ or ""),
            epilog="example:\n  " + module.EXAMPLE.replace("\n", "\n  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.configure(command)
        command.set_defaults(handler=module.run)
    return parser


def _run(argv: Sequence[str]) -> int:
    parser = build_parser()
    if not argv:
        parser.print_help(sys.stderr)
        return 2
    args = parser.parse_args(argv)
    code: int | None = args.handler(args)
    sys.stdout.flush()
    return code or 0


def exit_status(work: Callable[[], int]) -> int:
    try:
        return work()
    except KernelrankError as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("interrupted: what was finished is kept", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


@escaped_output()
def main(argv: Sequence[str] | None = None) -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("kernelrank")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))
    finally:
        log.removeHandler(handler)
