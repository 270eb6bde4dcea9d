import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import evaluate, references, substitute, validate
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.operators import OPERATORS
from kernelrank.core.expr.program import Program
from kernelrank.core.expr.simplify import simplified, term_count
from kernelrank.hipdnn.descriptors.uhd import features_hash


@pytest.mark.parametrize(
    ("expr", "value"),
    [
        ({"/": [7, 2]}, 3.5),
        ({"/": [1, 0]}, None),
        ({"%": [-7, 2]}, -1),
        ({"ceil_div": [-7, 2]}, -3),
        ({"divisible": [4, 0]}, None),
        ({"+": []}, 0),
        ({"+": [True, True]}, 2),
        ({"+": [1, "$unbound"]}, None),
        ({"-": 3}, -3),
        ({"log2": 0}, None),
        ({"rsqrt": -1}, None),
        ({"pow": [10, 400]}, None),
        ({"<": [1, 2, 2]}, False),
        ({"<=": [1, 2, 2]}, True),
        ({">": ["b", "a"]}, True),
        ({"==": [1, 1.0]}, True),
        ({"==": [True, 1]}, False),
        ({"!": ""}, True),
        ({"in": [2, [1, 2]]}, True),
        ({"in": ["em", "mem"]}, True),
        ({"in": [2, [2, "$unbound"]]}, None),
        ({"in": [16, "x16"]}, True),
        ({"value_or_default": [["$unbound"], 3]}, 3),
        ({"+": [" 16 ", "", "0x10", "1e1", [2], []]}, 44),
        ({"+": ["1_000"]}, None),
        ({"max": [1, "mem"]}, None),
        ({"<": ["10", "9", 10]}, True),
        ({"==": ["16", 16]}, False),
        ({"?:": ["$unbound", 1, 2]}, None),
        ({"if": [False, 1]}, None),
        ({"if": [False, 1, True, 2, {"/": [1, 0]}]}, 2),
        ({"and": ["$unbound", 0]}, 0),
        ({"and": ["$unbound", 1]}, None),
        ({"or": ["$unbound", 5]}, 5),
        ({"value_or_default": [{"/": [1, 0]}, -1]}, -1),
        ({"present": ["$t.rank", "$unbound"]}, False),
        ({"not_present": "$unbound"}, True),
        ({"shape": ["$t", 1]}, 9),
        ({"rank": "$t"}, 4),
        ("$$t", "$t"),
    ],
)
def test_operators_mean_what_they_do_in_hipdnn(expr, value):
    validate(expr)
    result = evaluate(expr, {"t.dims[1]": 9, "t.rank": 4})
    assert result == value
    assert isinstance(result, bool) == isinstance(value, bool)


def test_values_equal_those_of_hipdnns_own_evaluator(shared):
    golden = json.loads((shared / "hipdnn/golden/expressions.json").read_text())
    cases, row, first = golden["numbers"] + golden["text"], golden["row"], np.zeros(1, np.intp)
    exprs, wanted = [case["expression"] for case in cases], [case["value"] for case in cases]
    values = [evaluate(expr, row) for expr in exprs]
    assert [value if isinstance(value, int | float) else None for value in values] == wanted
    np.testing.assert_array_equal(Program(exprs).run([row], [row], first, first)[0], np.array(wanted, float))
    assert [features_hash([expr]) for expr in exprs] == [case["features_hash"] for case in cases]


scalars = st.one_of(
    st.integers(-9, 9), st.booleans(), st.sampled_from([0.5, 1e14, 2**24 + 1, "", "a", "ab", "2"])
)


def calls(children):
    def call(op):
        most = min(OPERATORS[op].most, 5)
        return st.lists(children, min_size=OPERATORS[op].fewest, max_size=most).map(lambda args: {op: args})

    return st.sampled_from(sorted(OPERATORS)).flatmap(call) | st.lists(children, max_size=2)


names = st.sampled_from(["$p", "$q", "$kernel.a", "$kernel.b"])
expressions = st.recursive(names | names | scalars, calls, max_leaves=8)


def rows(*keys):
    kinds = st.sampled_from([st.integers(-4, 4), st.booleans(), scalars])
    return kinds.flatmap(
        lambda kind: st.lists(st.dictionaries(st.sampled_from(keys), kind), min_size=1, max_size=3)
    )


@settings(max_examples=500)
@given(st.lists(expressions, min_size=1, max_size=3), rows("p", "q"), rows("kernel.a", "kernel.b"))
def test_many_pairs_at_once_equal_one_at_a_time(exprs, problems, knobs):
    first, second = np.divmod(np.arange(len(problems) * len(knobs)), len(knobs))
    values = [[evaluate(expr, problem | knob) for expr in exprs] for problem in problems for knob in knobs]
    wanted = [[float(v) if isinstance(v, int | float) else math.nan for v in row] for row in values]
    np.testing.assert_array_equal(Program(exprs).run(problems, knobs, first, second), wanted)


def simplifiable(children):
    neutral = st.tuples(
        st.sampled_from("+-*/"), children | st.sampled_from([0, 1]), children | st.sampled_from([0, 1])
    )
    return calls(children) | neutral.map(lambda call: {call[0]: list(call[1:])})


@settings(max_examples=500)
@given(
    st.recursive(names | names | scalars, simplifiable, max_leaves=10),
    st.fixed_dictionaries({}, optional={"p": st.integers(-4, 4), "q": scalars}),
    rows("kernel.a", "kernel.b"),
)
def test_simplifying_keeps_every_value_and_adds_no_term_but_for_null(expr, problem, knobs):
    (short,) = simplified([expr], knobs, "p".__eq__)
    validate(short)
    for knob in knobs:
        ours, wanted = evaluate(short, problem | knob), evaluate(expr, problem | knob)
        assert (ours, isinstance(ours, bool)) == (wanted, isinstance(wanted, bool))
    assert term_count(short) <= term_count(expr) + 2 * json.dumps(short).count("[1, 0]")


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("p * 1 * kernel.tile * kernel.same / 1 + 0", {"*": ["$p", "$kernel.tile", 4]}),
        ("ceil_div(p, max(value_or_default(kernel.tile, -1), 1))", "ceil_div(p, kernel.tile)"),
        ("p if kernel.tile > 0 else 1 / p", "p"),
        ("max(kernel.zero, 1)", "max(kernel.zero, 1)"),
        ("kernel.unknown + 2", "kernel.unknown + 2"),
    ],
)
def test_what_the_catalog_fixes_is_folded(text, short):
    knobs = [{"kernel.tile": 32 * i, "kernel.same": 4, "kernel.zero": 8 * (i - 1)} for i in (1, 2)]
    wanted = parse(short) if isinstance(short, str) else short
    assert simplified([parse(text)], knobs, "p".__eq__) == [wanted]


@given(expressions, scalars)
def test_substituting_a_value_equals_binding_it(expr, value):
    replaced = substitute(expr, {"p": value})
    assert "p" not in references(replaced)
    assert evaluate(replaced, {"q": 2}) == evaluate(expr, {"p": value, "q": 2})


def python_terms(children):
    binary = st.tuples(children, st.sampled_from(["+", "-", "*"]), children).map(" ".join)
    return st.one_of(
        binary,
        children.map("({})".format),
        children.map("-({})".format),
        st.tuples(children, st.integers(1, 9)).map(lambda t: f"({t[0]}) // {t[1]}"),
        st.tuples(children, children).map(lambda t: f"max({t[0]}, {t[1]})"),
        st.tuples(children, children, children).map(
            lambda t: f"({t[0]} if 0 < {t[1]} <= 9 or not a else {t[2]})"
        ),
    )


@given(st.recursive(st.sampled_from(["a", "b", "3", "0.25"]), python_terms, max_leaves=8), st.integers(-5, 5))
def test_infix_reads_as_python_does(text, a):
    expr = parse(text)
    assert evaluate(expr, {"a": a, "b": 7}) == eval(text, {"a": a, "b": 7})
    assert "." not in json.dumps(expr)


@given(st.text("abc01 +-*/()[],.<=!'\"_\n\0é", max_size=20))
def test_any_text_parses_or_is_refused(text):
    try:
        validate(parse(text))
    except InputError as error:
        assert "in the expression" in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').system('x')", "not part of the expression language"),
        ("floor(a)", "unknown operator 'floor'"),
        ("ceil_div(a)", "ceil_div cannot take 1 argument"),
        ("a is b", "not with `is`"),
        ("1e300", "below 1e15"),
        ("-(" * 80 + "a" + ")" * 80, "nest 64 deep"),
        ("a+" * 4000 + "a", "nest"),
        ("a +", "invalid syntax"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


def test_names_may_hold_dots_and_indices():
    assert parse("graph.nodes[0].w.dims[1]") == "$graph.nodes[0].w.dims[1]"
