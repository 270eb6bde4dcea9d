"""Generate shapes to train on, which a catalog's kernels can run, as JSON Lines.

Your own files come first, with their counts; the endpoint's log of served shapes is such a file. The rest are
layers of real networks, variations of those and of yours, and random shapes. The same seed gives the same file.
"""

import argparse
import json
import logging
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from kernelrank.cli import bench_options, options
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.files import write_bytes
from kernelrank.ops import EXAMPLE_OP

if TYPE_CHECKING:
    from kernelrank.collector.corpus import Corpus, Serves
    from kernelrank.core.records.catalog import Catalog

EXAMPLE = f"""kernelrank corpus --catalog {EXAMPLE_OP} --count 2000 --out shapes.jsonl
kernelrank corpus served.jsonl --catalog {EXAMPLE_OP} --held-out test.jsonl --revision latest --out next.jsonl
kernelrank corpus --op attention_decode --count 500 --out shapes.jsonl
kernelrank corpus --engine NAME --count 500 --out shapes.jsonl"""

_CPU_BYTES = 2**23

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="*",
        type=Path,
        help="your own shapes, in any format that `kernelrank shapes` reads",
    )
    parser.add_argument(
        "--catalog", metavar="NAME|PATH", help="keep to shapes that some kernel of this catalog can run"
    )
    parser.add_argument(
        "--arch", default="gfx950", help="the catalog's architecture: gfx950 (default), gfx942, sm_90 or cpu"
    )
    options.add_defaults(parser)
    parser.add_argument(
        "--count",
        type=options.positive,
        default=1000,
        metavar="N",
        help="how many shapes to write (default: 1000)",
    )
    parser.add_argument("--seed", type=options.seed, default=0, metavar="N", help="default: 0")
    parser.add_argument(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="the limit on the total size of a shape's tensors (default: 1GiB, or 8MiB for cpu)",
    )
    parser.add_argument(
        "--held-out",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="leave out the shapes of this file, such as a test set (repeatable)",
    )
    parser.add_argument("--revision", metavar="R", help="leave out the problems that this revision has timed")
    parser.add_argument("--out", metavar="FILE", type=Path, help="default: stdout")
    options.add_store(parser)
    options.add_json(parser)
    bench_options.configure(parser)


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"expected a size such as 256MiB or 2GB, not {text!r}")
    power = " kmgt".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def _rules(catalog: "Catalog | None") -> "Serves":
    if catalog is None or not catalog.checked:
        log.warning(
            "no catalog with rules was named, so some of these shapes may have no kernel that can run them"
        )
        return lambda problems: [True] * len(problems)
    return lambda problems: [bool(row.any()) for row in catalog.serves(problems)]


def run(args: argparse.Namespace) -> None:
    from kernelrank.backends.compiled.built import load_built
    from kernelrank.backends.compiled.lookup import is_built
    from kernelrank.backends.lookup import read_catalog
    from kernelrank.collector.corpus import Recipe, generate
    from kernelrank.core.store.store import Store
    from kernelrank.devices.cpu import CPU_ARCHES
    from kernelrank.formats.shapes import read_shapes
    from kernelrank.hipdnn.bench.corpus import for_engine
    from kernelrank.ops import lookup
    from kernelrank.ops.parse import problem_from_key

    if args.catalog and (args.engine or args.descriptors):
        raise InputError(
            "a hipDNN engine brings its own kernels: use --engine and --descriptors in place of --catalog"
        )
    bench, engine = bench_options.find(args) if args.engine or args.descriptors else (None, None)
    catalog, known = read_catalog(args.catalog, args.arch) if args.catalog else None, []
    arch = load_built(Path(args.catalog)).arch if args.catalog and is_built(args.catalog) else args.arch
    if args.revision:
        store = Store(args.store)
        revision = store.revision(args.revision)
        if catalog is None:
            catalog, arch = revision.catalog, revision.conditions.device.arch
        known = [*map(problem_from_key, store.read(revision.id, ["problem"])["problem"].unique().to_pylist())]
    op = catalog.op if catalog else args.op or (engine.op if engine else None)
    if args.op not in (None, op):
        raise InputError(f"the catalog is for {op}, not {args.op}: leave --op out", "op")
    stated = catalog.operation if catalog else None
    own, held_out = (
        read_shapes(paths, op, args.dtype, args.layout, fields=stated.fields if stated else ())
        for paths in (args.files, args.held_out)
    )
    own.report()
    held_out.report()
    if own.counts and all(problem.is_graph for problem in own.counts):
        raise InputError(
            "graphs with these nodes cannot be varied: give the files to `collect --shapes` as they are"
        )
    if op is None:
        if len(ops := {problem.op for problem in own.counts}) != 1:
            raise InputError(
                "name the operation: pass --catalog, --revision or --op, such as --op " + EXAMPLE_OP
            )
        (op,) = ops

    usual = _CPU_BYTES if arch in ("cpu", *CPU_ARCHES) else Recipe.max_bytes
    memory = usual if args.memory is None else args.memory
    dtypes, layouts = ([flag] if flag else [] for flag in (args.dtype, args.layout))
    examples = [problem for problem in [*own.counts, *known] if problem.op == op]
    if stated is None or stated.only_names:
        stated = lookup.settle(op, stated, examples)
    recipe = Recipe(lookup.describe(op, stated), args.count, args.seed, memory, dtypes, layouts)
    recipe = for_engine(recipe, engine, args.arch) if engine else recipe
    serves = bench.serves if bench else _rules(catalog)
    _write(args, op, generate(recipe, serves, own.counts, held_out.counts, known))


def _write(args: argparse.Namespace, op: str, corpus: "Corpus") -> None:
    left_out = Counter(corpus.left_out.values())
    for reason, count in left_out.items():
        log.warning("%s of your problems were left out: %s", f"{count:,}", reason)
    if not corpus.counts:
        raise KernelrankError(
            "no shape fits the catalog's rules and the limits: check --dtype, --layout and --memory, "
            "or name a file of shapes that it serves"
        )
    if len(corpus.counts) < args.count:
        log.warning("only %s shapes fit the catalog's rules and the limits", f"{len(corpus.counts):,}")

    lines = [problem.listed(count) for problem, count in corpus.counts.items()]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    result = {"op": op, "problems": len(lines), "sources": corpus.sources, "left_out": left_out}
    summary = f"{len(lines):,} {op} shapes: " + ", ".join(
        f"{n:,} {source}" for source, n in corpus.sources.items()
    )
    if args.out:
        write_bytes(args.out, text.encode())
        options.emit(args, result | {"out": str(args.out)}, f"wrote {args.out}, {summary}")
    else:
        options.emit(args, result | {"shapes": lines}, text.removesuffix("\n"))
        log.info("%s", summary)
