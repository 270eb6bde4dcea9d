"""Show the rules that training inferred, which say which instances serve which problems.

The output is a rules file. Correct it and pass it to `train --rules`, or to `import --rules` if it is certain.
"""

import argparse
from pathlib import Path

from kernelrank.cli import options

EXAMPLE = """kernelrank rules model.krm --out rules.toml
kernelrank train --revision latest --rules rules.toml"""

_COMMENT = """Which instances serve which problems. A rule without `instances` binds them all.
These were inferred from timings and may be wrong. Correct them, then run `kernelrank train --rules FILE`."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file, or an id in the store, or latest")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the rules here")
    options.add_store(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from kernelrank.core.errors import InputError
    from kernelrank.core.files import write_bytes
    from kernelrank.core.store.store import Store
    from kernelrank.core.terminal import printable
    from kernelrank.formats.timings.rules import rules_text
    from kernelrank.models import load
    from kernelrank.training.registry import model_store
    from kernelrank.training.rules.attaching import document_of

    model = load(path := model_store.find(Store(args.store), args.model))
    if model.catalog.checked:
        raise InputError(f"nothing was inferred, because catalog {model.catalog.name} states its own rules")
    document = document_of(model)
    shown = text = rules_text(document, _COMMENT)
    if args.out:
        if args.out.is_dir() or args.out.resolve() == path.resolve():
            raise InputError(
                f"--out {args.out} is a folder or the model itself: name a file such as rules.toml"
            )
        write_bytes(args.out, text.encode())
        shown = f"wrote {len(document['rules']):,} rules to {args.out}"
    options.emit(args, {"model": model.id, **document}, "\n".join(map(printable, shown.strip().split("\n"))))
