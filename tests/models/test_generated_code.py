"""Generated C and Python are compiled and run, and must give exactly the order and shortlist of `sort`."""

import json
import math
import random
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from helpers.serving import MI355X, ensemble, gemm, labels, tile_model
from kernelrank.cli.main import main
from kernelrank.core.errors import InputError
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.operators import OPERATORS
from kernelrank.core.records.catalog import Catalog, Instance, Rule
from kernelrank.core.records.dtypes import CANONICAL
from kernelrank.core.records.operation import Operation
from kernelrank.models import load
from kernelrank.models.export import c, python, running
from kernelrank.models.export.running import Request
from kernelrank.models.export.small import KEPT, Screen, SmallModel
from kernelrank.models.model import Model
from kernelrank.models.native.scorer import PATH_VARIABLE
from kernelrank.models.ranking import UNCALIBRATED_SHORTLIST
from kernelrank.ops.parse import parse_problem

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
C99 = ["cc", "-std=c99", *STRICT]
FUSING = [*C99, "-O2", "-march=native", "-ffp-contract=fast"]

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def make_model(instances, features=(), trees=(), op="any", operation=None, checked=True, kind=Model, **more):
    catalog = Catalog("random", op, tuple(instances), checked=checked, operation=operation)
    return kind(
        catalog,
        {f"f{n}": e for n, e in enumerate(features)},
        ensemble(trees, 0.25),
        ("r",),
        (MI355X,),
        **more,
    )


def ruled(rules, **knobs):
    return [Instance(f"i{n:04}{knobs}", knobs, (Rule(rule, "no"),)) for n, rule in enumerate(rules)]


def check(model, requests, compiler=C99):
    """Returns the orders. A problem that `sort` refuses must be refused, and the native scorer must agree too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PATH_VARIABLE, "numpy")
        oracle = replace(model)
        assert oracle.scorer == "numpy"
    module, names = running.load_python(python.module(model)), model.catalog.labels
    results = running.run_c(c.header(model, "pick"), "pick", model, requests, 0, compiler)
    for (problem, indices), first, order, shortlist in zip(requests, *results[:3], strict=True):
        candidates = indices and [names[i] if 0 <= i < len(names) else "unknown" for i in indices]
        try:
            ranking = oracle.sort(problem, candidates)
        except InputError:
            assert (first, order, shortlist) == (-1, -1, -1), problem
            for sort in (module["sort"], model.sort):
                with pytest.raises(ValueError):
                    sort(problem, candidates)
            continue
        wanted, native = labels(ranking), model.sort(problem, candidates)
        assert (native, native.shortlist, native.warnings) == (ranking, ranking.shortlist, ranking.warnings)
        leading = wanted[: UNCALIBRATED_SHORTLIST if ranking.shortlist is None else ranking.shortlist]
        assert module["sort"](problem, candidates) == wanted, problem
        assert module["shortlist"](problem, candidates) == leading, problem
        assert order != -2 and [names[i] for i in order] == wanted, problem
        assert [names[i] for i in shortlist] == leading, problem
        assert first == (order[0] if order else -3)
    return results.orders


NUMBERS = [0, 1, 2, 3, -3, 7, 0.5, -0.5, 2**24 + 1, 10**14]
TEXTS = ["", "a", "ab", "16", "-2.5"]


def random_expression(rng, depth):
    """Without the two cases on which generated code gives up: text in a power, and a number sought in text."""
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["$p", "$q", "$kernel.u", "$kernel.v"] * 4 + ["$unbound", True, *NUMBERS, *TEXTS])
    op = rng.choice(sorted(OPERATORS))
    args = [random_expression(rng, depth - 1) for _ in range(min(OPERATORS[op].most, rng.randint(2, 4)))]
    if op == "in":
        args[1] = [random_expression(rng, 0) for _ in range(rng.randint(0, 3))]
    return {op: [{"+": [arg]} for arg in args] if op == "pow" else args}


@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(1, 12))])
def test_random_expressions(seed):
    rng, values = random.Random(seed), [*NUMBERS, *TEXTS, 1e200, "unseen", None]
    exprs = [random_expression(rng, 3) for _ in range(60)]
    probes = [p for e in exprs for p in (e, {"present": [e]}, {"<": [1, {"+": [e]}]}, {"==": [e, "$q"]})]
    knobs = [{"u": rng.choice([*values[:-1], True]), "v": rng.choice(NUMBERS)} for _ in range(3)] + [{}]
    model = make_model(
        [instance for own in knobs for instance in ruled(probes, **own)],
        ranges={"p": (0, 9), "q": (0, 9)},
        choices={"p": ["a"], "q": ["a"]},
    )
    problems = [{"op": "any", "p": rng.choice(values), "q": rng.choice(values)} for _ in range(12)]
    problems = [{name: value for name, value in problem.items() if value is not None} for problem in problems]
    orders = running.run_c(c.header(model, "n"), "n", model, [*map(Request, problems)], 0, C99).orders
    sort, instances = running.load_python(python.module(model))["sort"], model.catalog.instances
    for problem, order in zip(map(parse_problem, problems), orders, strict=True):
        wanted = [instance.label for instance in instances if instance.refusal(problem) is None]
        assert [instances[i].label for i in order] == sort(problem.fields) == wanted, problem
    assert len(set(map(tuple, orders))) > 8


def test_arithmetic_has_the_bits_of_pythons_without_libm_and_where_the_compiler_fuses():
    rng, requests = random.Random(0), []
    functions = {
        "log2(a)": lambda a, b: math.log2(a),
        "a ** b": math.pow,
        "rsqrt(a)": lambda a, b: 1 / math.sqrt(a),
        "a % b": math.fmod,
        "ceil_div(a, b)": lambda a, b: float(math.ceil(a / b)),
        "a * b + a * a - b * b": lambda a, b: a * b + a * a - b * b,
    }
    for _ in range(150):
        a = rng.choice([rng.randint(-9, 5000), 2.0 ** rng.randint(-40, 70), rng.lognormvariate(0, 30)])
        b = rng.choice([rng.randint(-4, 9), rng.uniform(-3, 3), 0.5, 1e18])
        problem = {"op": "any", "a": a, "b": b}
        for n, function in enumerate(functions.values()):
            try:
                problem |= {f"r{n}": value} if abs(value := function(a, b)) < 1e300 else {}
            except (ArithmeticError, ValueError):
                continue
        requests.append(Request(problem))
    rules = [parse(f"({text}) == r{n}") for n, text in enumerate(functions)]
    rules += [parse(f"present({text})") for text in functions]
    orders = check(make_model(ruled(rules)), requests, FUSING)
    assert sum(len(order) == len(rules) for order in orders) > 50


def test_text_is_ordered_searched_and_respelled_and_flags_are_flags():
    texts = ["name < kernel.t", "other >= name", "name in kernel.t", "'é' in name", "name == other"]
    texts += [
        "dtype == 'fp8'",
        "dtype == 'half'",
        "dtype == 'fp32'",
        "causal == true",
        "one == 1",
        "rows > 2",
    ]
    instances = [i for t in ("b", "aé,c") for i in ruled(map(parse, texts), t=t)]
    operation = Operation(
        "any", {"name": "text", "other": "text", "causal": "flag", "one": "flag", "rows": "size"}
    )
    model = make_model(instances, operation=operation, choices={"dtype": ["fp16", "fp8", "half"]})
    rng, words = random.Random(0), ["", "a", "aé", "b", "c", "é", "ü"]
    types = ["fp16", "half", "Half", " torch.float16 ", "f p16", "float32", "fp32", "fp8_fnuz", "f8", "other"]
    options = {
        "name": words,
        "other": words,
        "dtype": types,
        "causal": [True, False],
        "one": [0, 1],
        "rows": [0, 3],
    }
    problems = [{k: rng.choice(v) for k, v in options.items() if rng.random() < 0.85} for _ in range(80)]
    check(model, [Request({"op": "any", **problem}) for problem in problems])


def test_text_that_it_cannot_read_as_a_number_is_refused():
    model = make_model(ruled([parse("size + 1 > 2")]), choices={"size": ["8"]})
    requests = [Request({"op": "any", "size": text}) for text in ("8", "1e3", "inf", "fp16", "1x128")]
    assert running.run_c(c.header(model, "n"), "n", model, requests, 0, C99).orders == [[0], -2, -2, [], []]
    with pytest.raises(ValueError, match="only kernelrank"):
        running.load_python(python.module(model))["sort"]({"size": "inf"})


def random_convolution(rng, op):
    rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 3])
    axes = lambda *some: [rng.choice(some) for _ in range(rank)]  # noqa: E731
    problem = {
        "op": op,
        "n": rng.choice([1, 7, 2**31 - 1]),
        "c": groups * rng.choice([3, 64]),
        "k": 6 * groups,
    }
    problem |= {"input": axes(5, 14, 56, 56, 4000), "filter": axes(1, 3, 3, 7)}
    problem["dtype"] = rng.choice(["bf16", "fp4", "fp8_fnuz", "torch.Half", rng.choice(list(CANONICAL))])
    problem["layout"] = rng.choice(["NHWC", "nchw", "NDHWC", ["CWN", "CHWN", "CDHWN"][rank - 1]])
    optional = {"groups": groups, "stride": axes(1, 2, 3), "pad": axes(0, 1), "pad_end": axes(0, 2)}
    optional |= {"dilation": axes(1, 2), **({"dtype_dw": "float32"} if op == "conv_wgrad" else {})}
    faults = [{"groups": 5}, {"n": -1}, {"c": 2**31}, {"layout": "XYZ"}, {"dtype": "fp7"}, {"op": "other"}]
    faults += [
        {"pad": axes(-1)},
        {"input": [5, 5], "filter": [3]},
        {"input": [5, 5], "stride": [1]},
        {"k": None},
    ]
    faults += [{"dtype_dw": "int8", "dtype": "fp16"}] * (op == "conv_wgrad")
    return problem, optional, faults


def random_gemm(rng, op):
    problem = {"op": op, **{name: rng.choice([1, 3, 48, 4096, 2**31 - 1]) for name in "mnk"}}
    types = ["bf16", "fp8", "fp8_fnuz", "fp4", "torch.float32"]
    problem[rng.choice(["dtype", "dtype", "dtype_a"])] = rng.choice(types)
    optional = {"batch": rng.choice([1, 5]), "trans": rng.choice(["NT", "tn", "TT"]), "lda": 4096}
    if rng.random() < 0.6:
        optional |= {name: rng.choice(types) for name in ("dtype", "dtype_b", "dtype_c")}
        optional |= {"bias": rng.random() < 0.5, "activation": rng.choice(["none", "ReLU", "swish"])}
        optional["scaling"] = rng.choice(["none", "Row", "row/row", "1x128 / 128x128", "1x32/1x32"])
    faults = [
        {"trans": "XX"},
        {"m": -4},
        {"activation": "elu"},
        {"dtype_b": "fp7"},
        {"n": None},
        {"batch": 2**31},
    ]
    return problem, optional, faults


@pytest.mark.parametrize("op", ["conv_dgrad", "conv_wgrad", "gemm"])
def test_built_in_problems_are_read_as_the_parser_reads_them(op):
    """Each variable has an instance for each value that it takes, which serves only where it takes it."""
    rng, problems, seen = random.Random(0), [], {}
    for _ in range(70):
        problem, optional, faults = (random_gemm if op == "gemm" else random_convolution)(rng, op)
        problem |= {name: value for name, value in optional.items() if rng.random() < 0.5}
        problem |= rng.choice(faults) if rng.random() < 0.3 else {}
        problems.append({name: value for name, value in problem.items() if value is not None})
        try:
            for name, value in parse_problem(problems[-1]).variables.items():
                seen.setdefault(name, set()).add(float(value) if type(value) is int else value)
        except InputError:
            continue
    instances = [
        Instance(f"{name}={value}", {name: value}, (Rule({"==": [f"${name}", f"$kernel.{name}"]}, "no"),))
        for name, values in seen.items()
        for value in values
    ]
    known = Operation(op, ["dtype_b", "dtype_c", "scaling", "bias"])
    choices = {"dtype": ["bf16", "fp4", "fp8"], "dtype_b": ["fp8"]} if op == "gemm" else {}
    model = make_model(instances, op=op, operation=known, checked=op != "conv_wgrad", choices=choices)
    if op == "gemm":  # as rules that do not name the FNUZ type, so that the OCP one stands in for it
        assert model.stand_ins
    orders = check(model, [*map(Request, problems)])
    assert sum(order == -1 for order in orders) > 10 < sum(order != -1 and len(order) > 9 for order in orders)


def random_tree(rng, leaves, cuts):
    if leaves == 1:
        return rng.choice([0.1, 0.25, rng.gauss(0, 1), rng.gauss(0, 1e-17)])
    left, feature = rng.randint(1, leaves - 1), rng.randrange(len(cuts))
    return (
        feature,
        rng.choice(cuts[feature]),
        random_tree(rng, left, cuts),
        random_tree(rng, leaves - left, cuts),
    )


def random_requests(rng, count):
    for _ in range(25):
        problem = {"op": "any", "x": rng.randint(0, 40), "y": rng.choice([1, 2, 0.3])}
        some = rng.choices(range(-2, count + 2), k=rng.choice([0, 1, 3, 2 * count]))
        yield Request(problem, rng.choice([None, some]))


def tree_instances(rng, count):
    stated, inferred = Rule(parse("x % 7 != kernel.b"), "no"), Rule(parse("x * kernel.a < 9000"), "seldom")
    knobs = [{"a": rng.randint(1, 900), "b": rng.choice([1, 2, 3])} for _ in range(count)]
    return [
        Instance(f"i{n}", own, (stated,) * (n % 2), priority=n % 3, inferred=(inferred,) * (n % 5 > 0))
        for n, own in enumerate(knobs)
    ]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(2, 12))]
)
def test_trees_ties_nulls_candidates_and_shortlists(seed):
    rng, count = random.Random(seed), [37, 3, 1, 300][seed % 4]
    texts = ["x", "y / x", "kernel.a", "kernel.b / 3", "x + kernel.a / y", "device.cu_count % (x + kernel.b)"]
    model = make_model(tree_instances(rng, count), map(parse, texts), checked=False, ranges={"x": (5, 30)})
    requests = list(random_requests(rng, count))
    problems = [parse_problem(request.problem) for request in requests]
    rows = model.feature_rows(problems, *np.divmod(np.arange(len(problems) * count), count))
    cuts = [[*column, *np.nextafter(column, -np.inf)] for column in np.nan_to_num(rows).T]
    trees = ensemble([random_tree(rng, n, cuts) for n in [1, 2, 5, 30, 300][: 5 - seed % 3]], 0.3)
    requests.append(Request({"op": "any", "x": 0, "y": 1}))  # y / x is null
    check(replace(model, trees=trees, shortlist_gap=[0.4, None][seed % 2]), requests)


def test_the_small_form():
    rng, numbers = random.Random(0), np.random.default_rng(0)
    cuts = [np.arange(0.0, 40, 3), np.array([0.5, 1.5]), np.arange(0.0, 900, 50), np.arange(0.0, 2000, 70)]
    layers = [numbers.integers(-999, 999, shape) for shape in ((8, 3), (5, 9), (30, 6))]
    layers[2][::3] = layers[2][0]  # so that the screen has ties
    trees = [random_tree(rng, 12, cuts) for _ in range(6)]
    features = map(parse, ["x", "y", "kernel.a", "x + kernel.a / y"])
    screen = Screen(cuts[:2], layers, [1, 9, 22])
    model = make_model(
        tree_instances(rng, 30), features, trees, "any", None, False, SmallModel, screen=screen
    )
    orders = check(replace(model, shortlist_gap=0.5), list(random_requests(rng, 30)))
    assert max(map(len, orders)) > 2 * KEPT


HOSTILE = [
    'a"b',
    "*/ int x; /*",
    "??/",
    "back\\",
    "é\u2028😀",
    "new\nline",
    "'''\"\"\"",
    "N_count @count@",
    "%s\x7f1",
]
KEYWORDS = ["int", "class", "int_", "lambda", "two words", "2d", "é", "*/", "linux", "default", "NULL"]


@pytest.mark.parametrize("compiler", ["gcc", "clang-22"])
def test_hostile_text_stays_text_and_two_headers_share_a_file(tmp_path, compiler):
    if not shutil.which(compiler) or not shutil.which("g++"):
        pytest.skip(f"needs {compiler} and g++")
    instances = [
        Instance(text, {"class": text, "a b": n / 2, "int": 2**40} if n else {}, kernel_id=text[::-1] + "id")
        for n, text in enumerate(HOSTILE)
    ]
    instances[1] = replace(instances[1], rules=(Rule({"!=": ["$int", "$kernel.class"]}, "*/"),))
    features = [{"value_or_default": [{"*": [f"${name}", "$kernel.a b"]}, -1]} for name in KEYWORDS[1:]]
    trees = [(n, n, 0.0, n + 1.0) for n in range(len(features))]
    model = make_model(instances, features, trees, op='*/ "op"', choices={"int": [HOSTILE[1]]})
    problem = {"op": '*/ "op"', "int": HOSTILE[1], **{name: n for n, name in enumerate(KEYWORDS) if n}}
    check(
        model,
        [Request(problem), Request(problem | {"int": "x", "class": 9})],
        [compiler, "-std=c99", *STRICT],
    )
    module = running.load_python(python.module(model))
    assert module["KNOBS"] == {instance.label: instance.knobs for instance in model.catalog.instances}
    assert module["sort"](problem, [instances[2].kernel_id]) == [HOSTILE[2]]

    every = [parse(f"present({text})") for text in ("log2(m) ** n", "rsqrt(m) - abs(n % k)", "dtype < trans")]
    (tmp_path / "a.h").write_text(c.header(model, "a"))
    (tmp_path / "b.h").write_text(c.header(tile_model(), "a_b"))
    (tmp_path / "c.h").write_text(c.header(make_model(ruled(every), op="gemm"), "c"))
    (tmp_path / "other.c").write_text('#include "b.h"\nint other(void) { return a_b_count; }\n')
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "a.h"\n#include "b.h"\n#include "a.h"\n#include "c.h"\nint main(void) {\n'
        "for (int i = 0; i < a_count; i++)\n"
        'printf("%s%c%s%c", a_labels[i], 0, a_knobs[i].class_ ? a_knobs[i].class_ : "", 0);\n'
        "return a_sort(0, 0, 0, 0) + 1; }\n"
    )
    arguments = [
        compiler,
        "-x",
        "c++",
        "-std=c++11" if compiler == "gcc" else "-std=c++20",
        "-O2",
        *STRICT,
        "main.c",
        "other.c",
    ]
    subprocess.run(arguments, cwd=tmp_path, check=True)
    printed = subprocess.check_output(tmp_path / "a.out").decode().split("\0")[:-1]
    assert printed == [text for i in model.catalog.instances for text in (i.label, i.knobs.get("class", ""))]


@pytest.fixture
def ship(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main([*arguments, "--store", "store", "--json"])
        out, err = capsys.readouterr()
        return code, out and json.loads(out), err

    return run


@pytest.mark.parametrize("target", ["c", "python"])
def test_ship_writes_checks_and_dry_runs(ship, tmp_path, target):
    tile_model().save("a.krm")
    tile_model(shortlist_gap=2).save("b.krm")
    (tmp_path / "shapes.jsonl").write_text(json.dumps(gemm()))
    out, to = tmp_path / "my-pick.txt", ["--to", target]
    _, result, _ = ship("ship", "a.krm", *to, "--out", out.name, "--dry-run")
    assert result["changed"] == [out.name] and load("a.krm").id in result["diff"] and not out.exists()
    code, result, err = ship("ship", "a.krm", *to, "--out", out.name, "--shapes", "shapes.jsonl")
    assert (code, result["bytes"], result["compared"]) == (0, out.stat().st_size, 1) and result[
        "first_us"
    ] > 0
    assert "regret was not measured" in err
    assert ship("ship", "a.krm", *to, "--out", out.name)[1]["changed"] == []

    out.write_bytes(out.read_bytes().replace(b"\n", b"\r\n"))
    assert (
        ship("ship", "a.krm", *to, "--check", out.name)[0] == ship("ship", *to, "--check", out.name)[0] == 0
    )
    code, _, err = ship("ship", "b.krm", *to, "--check", out.name)
    assert code == 1 and f"not {load('b.krm').id}" in err
    out.write_text(out.read_text().replace("t128", "t256"))
    code, _, err = ship("ship", *to, "--check", out.name)
    assert code == 1 and "edited" in err
    for arguments, message in {
        ("--out", "a.krm"): "the model itself",
        ("--out", "."): "is a folder",
        ("--check", "shapes.jsonl"): "is not a file that",
        ("--out", "x", "--small"): "learns from timings",
        **({("--out", "x", "--name", "a-b"): "--name"} if target == "c" else {}),
    }.items():
        code, _, err = ship("ship", "a.krm", *to, *arguments)
        assert code == 2 and message in err


def test_ship_trains_a_small_form_that_ranks_well(ship, tmp_path):
    """The times are made up: a tile is best where it is near the root of the rows, and wastes what it pads."""
    sizes, tiles = random.Random(0).sample(range(16, 20_000), 40), (4, 8, 12, 16, 24, 32, 48, 64, 96, 128)
    lines = [f"{rows},t{tile},{tile},{math.ceil(rows / tile) + tile}" for rows in sizes for tile in tiles]
    (tmp_path / "times.csv").write_text("\n".join(["rows,instance,tile,time_us", *lines]))
    revision = ship("import", "times.csv", "--op", "scan")[1]["revision"]
    model = make_model(
        [Instance(f"t{tile}", {"tile": tile}) for tile in tiles],
        map(parse, ["rows", "kernel.tile", "ceil_div(rows, kernel.tile) + kernel.tile"]),
        [(2, 10 * 1.002**step, 0.0, -0.002) for step in range(3000)],
        op="scan",
        trained_on=frozenset(parse_problem({"op": "scan", "rows": rows}).id for rows in sizes[:30]),
    )
    replace(model, revisions=(revision,)).save("m.krm")
    code, result, _ = ship("ship", "m.krm", "--to", "c", "--out", "pick.h", "--small")
    assert (code, result["form"], result["held_out"]) == (0, "small", True)
    assert result["compared"] == result["problems"] == 10 and result["regret"]["mean"] < 0.01
    assert result["bytes"] == (tmp_path / "pick.h").stat().st_size < result["full"]["bytes"]
    assert ship("ship", "m.krm", "--to", "c", "--check", "pick.h", "--small")[0] == 0
