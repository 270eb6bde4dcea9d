"""List the store's revisions and runs, compare two, withdraw a bad run, or merge small files.

A revision is a set of timings that can be compared: the same kernels, card, runtime and check. With no action,
the command lists each revision with its coverage and failures. The last in the list is `latest`.
"""

import argparse

from kernelrank.cli import options

EXAMPLE = """kernelrank revisions
kernelrank revisions show latest
kernelrank revisions diff 3f2a latest
kernelrank revisions withdraw 20261224-231502-9be1c0 --reason "another job shared node 4\""""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_store(parser)
    options.add_json(parser)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")

    def action(example: str, text: str) -> argparse.ArgumentParser:
        epilog = f"example: kernelrank revisions {example}"
        command = actions.add_parser(example.split()[0], help=text, description=text, epilog=epilog)
        # Without SUPPRESS, these would erase the same flags given before the action.
        command.add_argument("--store", metavar="DIR", default=argparse.SUPPRESS, help="as for `revisions`")
        command.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object"
        )
        return command

    action("list", "each revision, with its coverage and failures")
    show = action("show 3f2a", "one revision's conditions, and the instances that failed")
    show.add_argument("revision", nargs="?", default="latest", help="default: latest")
    diff = action("diff 3f2a latest", "what differs between two revisions")
    diff.add_argument("old", help="a revision's id, a unique prefix or `latest`")
    diff.add_argument("new", nargs="?", default="latest", help="default: latest")
    action("runs latest", "the runs that made a revision's rows").add_argument(
        "revision", nargs="?", help="default: all"
    )
    withdraw = action(
        "withdraw 20261224-2315 --host node4",
        "set a run's rows aside, and list the models that were trained on them",
    )
    withdraw.add_argument("run", help="the run's id, or a unique prefix of it")
    withdraw.add_argument("--reason", default="", help="a note that is kept with the withdrawal")
    withdraw.add_argument("--host", default="", help="only the rows of this node")
    withdraw.add_argument("--card", default="", metavar="ADDRESS", help="only the rows of this card")
    withdraw.add_argument("--undo", action="store_true", help="bring back what the same command withdrew")
    compact = action("compact latest", "merge small files; safe while others collect or train")
    compact.add_argument("revision", nargs="?", help="default: all")


def run(args: argparse.Namespace) -> None:
    from kernelrank.cli.revision_actions import ACTIONS
    from kernelrank.core.store.store import Store

    options.emit(args, *ACTIONS[args.action or "list"](Store(args.store), args))
