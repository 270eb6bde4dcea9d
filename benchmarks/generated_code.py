"""Generated C, in its small and full forms, beside one decision tree over the problem.

python benchmarks/generated_code.py MODEL

MODEL is a model of the H100 table. Each ranker learns from the problems that the model did, and is compiled and
run on the others, with the instances that were timed as candidates. The tree is what AutoHeuristic and Helion
write: a classifier of the winner, printed as nested ifs. It exits with 1 if the small form misses a target.
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from kernelrank.api import generated_code
from kernelrank.backends.compiled.compilers.compile_c import compiler
from kernelrank.cli.main import main as command
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.models.export import c, running
from kernelrank.training.evaluation.metrics import summary

TABLE = Path(__file__).parent / "data" / "triton_conv_dgrad_bf16_h100.parquet"
TARGETS = {"kb": 200, "first_us": 10, "regret": 0.010}
DEPTHS = (4, 6, 8, 10, 14)
CHOICES = 8  # that a leaf lists. If none of them is a candidate, the best fixed order decides
# What the tree may split on: the extents, and what a kernel engineer would derive. Each is both C and Python.
FEATURES = (
    "n", "c", "k", "groups", "h", "w", "y", "x", "stride", "pad", "dilation", "c / groups", "k / groups", "y * x",
    "n * h * w", "n * h * w / (stride * stride)", "n * h * w * c", "k / groups * y * x",
    "n * h * w * c * k / groups * y * x / (stride * stride)", "(C / GROUPS) % 8", "(C / GROUPS) % 32",
    "(K / GROUPS) % 8", "(K / GROUPS) % 32",
)  # fmt: skip
MEMBERS = {
    "n": "n",
    "c": "c",
    "k": "k",
    "groups": "groups",
    "h": "input[0]",
    "w": "input[1]",
    "y": "filter[0]",
}
MEMBERS |= {"x": "filter[1]", "stride": "stride[0]", "pad": "pad[0]", "dilation": "dilation[0]"}
TREE = """
static const short fixed[] = {%(fixed)s};
static const short *choices(const struct pick_problem *p)
{
    const double %(names)s;
    const long long C = p->c, K = p->k, GROUPS = p->groups;
    const double f[] = {%(features)s};
%(body)s
}
static int pick_first(const struct pick_problem *p, const int *candidates, int count)
{
    unsigned char offered[pick_count] = {0};
    for (int n = 0; n < count; n++) offered[candidates[n]] = 1;
    for (const short *own = choices(p); *own >= 0; own++)
        if (offered[*own]) return *own;
    for (int n = 0;; n++)
        if (offered[fixed[n]]) return fixed[n];
}
#define pick_sort(p, candidates, count, order) (*(order) = pick_first(p, candidates, count), 1)
#define pick_shortlist pick_sort
#endif
"""


def feature_row(problem) -> list[float]:
    values = {name: eval(member, {}, dict(problem.fields)) for name, member in MEMBERS.items()}
    return [eval(text.lower(), {}, values) for text in FEATURES]


def tree_header(declarations: str, data, depth: int) -> str:
    """A leaf lists the instances by their mean speed on its problems, which beats listing its winners."""
    rows = np.array([*map(feature_row, data.problems)], dtype=np.float32)
    fitted = DecisionTreeClassifier(max_depth=depth, min_samples_leaf=3, random_state=0)
    tree, leaves = fitted.fit(rows, data.instance[data.picks(data.speed)]).tree_, fitted.apply(rows)
    speeds = np.zeros((len(data), len(data.catalog.labels)))
    speeds[data.case, data.instance] = data.speed

    def order(cases) -> list[int]:
        return np.argsort(-speeds[cases].sum(axis=0) / ((speeds[cases] > 0).sum(axis=0) + 0.1)).tolist()

    def body(node: int) -> str:
        if tree.children_left[node] < 0:
            listed = ",".join(map(str, order(leaves == node)[:CHOICES]))
            return f"{{ static const short own[] = {{{listed},-1}}; return own; }}"
        left, right = body(tree.children_left[node]), body(tree.children_right[node])
        return f"if (f[{tree.feature[node]}] <= {tree.threshold[node]:.9g})\n{left}\nelse\n{right}"

    return declarations + TREE % {
        "fixed": ",".join(map(str, order(slice(None)))),
        "names": ", ".join(f"{name} = p->{member}" for name, member in MEMBERS.items()),
        "features": ", ".join(FEATURES),
        "body": body(0),
    }


def measure(source: str, model, timings) -> dict:
    """Regret is that of the compiled code's own picks."""
    test = timings.test
    asked = generated_code.requests(model, timings, (), len(test))
    results = running.run_c(source, "pick", model, asked, 0.3, [*compiler(), "-O2"])
    regret = summary(test.regret((test.instance == np.array(results.firsts)[test.case]).astype(float)))
    return {
        "kb": round(len(source) / 1000),
        "first_us": round(results.first_us, 2),
        "regret": round(regret["mean"], 4),
        "interval": [round(end, 4) for end in regret["interval"]],
        "p95": round(regret["p95"], 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    model = load(parser.parse_args().model)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        command(["import", str(TABLE), "--store", folder])
        timings = generated_code.load_timings(Store(Path(folder)), ["latest"], model)
    if not timings.held_out:
        sys.exit("the model has seen every problem of the table: train it with a holdout")
    small = generated_code.make_small(model, timings)
    sources = {"small": c.header(small, "pick"), "full": c.header(model, "pick")}
    declarations = sources["small"].partition("/* Nothing from here")[
        0
    ]  # the problem, the labels and the knobs
    sources |= {
        f"tree of depth {depth}": tree_header(declarations, timings.learned, depth) for depth in DEPTHS
    }
    results = {name: measure(source, model, timings) for name, source in sources.items()}
    print(json.dumps({"problems": len(timings.test), "targets": TARGETS, **results}, indent=1))
    if missed := [name for name, most in TARGETS.items() if results["small"][name] > most]:
        sys.exit(f"the small form is over the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
