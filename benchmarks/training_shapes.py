"""The shapes behind the tables of the built-in catalogs, as JSON Lines in a seeded random order.

None is a layer that vendor.py tests on, at any batch size or token count.
"""

import argparse
import random

from real_layers import LAYERS, OPERATIONS, depthwise_7x7, fits, layer_of, real_layers, regime
from table_shapes import table_shapes

from kernelrank.backends.compiled.lookup import read_catalog
from kernelrank.collector.corpus import Recipe, generate
from kernelrank.ops.lookup import describe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op", choices=OPERATIONS)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument(
        "--regime", help="keep only the shapes of this row of vendor.py, such as '1-D and 3-D'"
    )
    args = parser.parse_args()
    catalog = read_catalog(args.op, "sm_90")
    tested = {layer_of(p) for p in real_layers(args.op, LAYERS)}
    if args.op != "gemm":
        tested.add(layer_of(depthwise_7x7(args.op)))
    problems = []
    if args.op == "conv_dgrad":
        problems = [p for p in table_shapes(args.count) if layer_of(p) not in tested][: args.count // 3]
    recipe = Recipe(
        describe(args.op, None),
        args.count - len(problems),
        dtypes=["bf16"],
        layouts=["NHWC"],
        plausible=lambda p: fits(p, max_flops=5e11) and layer_of(p) not in tested,
    )
    problems += generate(recipe, lambda batch: catalog.serves(batch).any(1), known=problems).counts
    random.Random(0).shuffle(problems)
    print("\n".join(problem.key for problem in problems if args.regime in (None, regime(problem))))


if __name__ == "__main__":
    main()
