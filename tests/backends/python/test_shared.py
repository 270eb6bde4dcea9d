"""What Python catalogs and the autotuner share."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

from kernelrank.backends.python import arrays
from kernelrank.backends.python.arrays import Snapshot
from kernelrank.backends.python.comparison import Tolerance, disagreement, working_tolerance
from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.backends.python.launches import Launch
from kernelrank.backends.python.source import source_digest
from kernelrank.backends.python.structure import Structure
from kernelrank.core.errors import InputError

SOURCE = """
import functools
import numpy as np
WIDTH = 4
TABLE = {"a": 1}
calls, counts, total = [], {}, 0
class Scale:
    def apply(self, x): return x * 3
@functools.cache
def helper(x, bias=5):
    return Scale().apply(x) + WIDTH + bias + TABLE["a"] + len(calls)
def unused(): return 100
def make(step):
    def work(x):
        'A docstring.'
        global total
        total += 1
        calls.append(x)
        counts[x] = 1
        return np.sum([helper(v) + step for v in range(x)])
    return work
work = make(7)
"""


def defined(source):
    scope = {"__name__": "kernels"}
    exec(source, scope)
    return scope["work"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("WIDTH = 4", "WIDTH = 8"),
        ('"a": 1', '"a": 2'),
        ("x * 3", "x * 2"),
        ("bias=5", "bias=6"),
        ("make(7)", "make(9)"),
        ("np.sum", "np.max"),
        ("+ step", "- step"),
    ],
)
def test_an_edit_to_anything_that_a_function_reaches_changes_its_digest(old, new):
    assert source_digest(defined(SOURCE)) != source_digest(defined(SOURCE.replace(old, new)))


def test_comments_moves_other_functions_and_state_leave_the_digest():
    work = defined("\n\n# moved\n" + SOURCE.replace("100", "200").replace("A docstring", "Another"))
    work(3)
    assert source_digest(work) == source_digest(defined(SOURCE))


@dataclass
class Pair:
    values: object
    name: str = "a"


@pytest.fixture(params=["numpy", "torch"])
def make(request):
    return (
        np.array if request.param == "numpy" else lambda a: pytest.importorskip("torch").tensor(np.array(a))
    )


def test_nested_outputs_are_compared_within_their_types_rounding(make):
    values = np.float32([[1, 2, math.nan], [math.inf, 0, -3]])

    def nest(array, name="a", count=3):
        return {"out": [Pair(make(array), name), count]}

    assert disagreement(nest(values * np.float32(1 + 1e-6)), nest(values)) is None
    assert "['out'][0].values: 3 of 6" in disagreement(nest(values * np.float32(1.01)), nest(values))
    assert disagreement(nest(values * np.float32(1.01)), nest(values), stated=Tolerance(0.02, 0)) is None
    assert disagreement(nest(np.nan_to_num(values, posinf=math.inf)), nest(values))
    assert disagreement(nest(values), nest(np.nan_to_num(values, nan=math.nan)))
    assert "shape" in disagreement(nest(values[0]), nest(values))
    assert disagreement(nest(values, name="b"), nest(values))
    assert disagreement(nest(values, count=4), nest(values))
    assert disagreement(make([10**6]), make([10**6 + 1]))
    assert disagreement(None, make(values))


def test_a_wide_output_has_the_errors_of_the_narrowest_input(make):
    got, wanted = make(np.float32([1.001])), make(np.float32([1]))
    assert disagreement(got, wanted, working_tolerance([wanted]))
    assert disagreement(got, wanted, working_tolerance([wanted, make(np.float16([1]))])) is None


def test_a_snapshot_finds_and_undoes_changes_in_views(make, monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK", 4)
    whole = make(np.float32([[math.nan, 1, 2, 3, 4, 5]] * 3))
    snapshot = Snapshot({"even": whole[:, ::2], "odd": whole[:, 1::2], "one": whole[0, 1, ...]})
    assert snapshot.changed() == []
    whole[2, 4] = 9
    assert snapshot.changed() == ["even"]
    snapshot.restore()
    assert whole[2, 4] == 4 == snapshot.saved("even")[2, 2]


def test_autograd_does_not_see_a_restore():
    torch = pytest.importorskip("torch")
    weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    loss = (weight * weight).sum()
    with torch.inference_mode():
        frozen = torch.ones(2).to(torch.float8_e4m3fn)
    Snapshot({"weight": weight.expand(5), "frozen": frozen}).restore(["weight", "frozen"])
    loss.backward()
    assert weight.grad == 2


def test_the_launch_log_gives_each_whole_line_once(tmp_path):
    launches, reader = [Launch("add", (4, 2), 32, 1024, 8)], LaunchLog(tmp_path)
    LaunchLog(tmp_path).append("run", "problem", {"a": launches})
    (path,) = tmp_path.iterdir()
    path.write_text(path.read_text() + '{"form')
    assert reader.read_new() == {("problem", "a"): launches}
    assert reader.read_new() == {}
    path.write_text(path.read_text() + "\n")
    with pytest.raises(InputError, match="damaged"):
        reader.read_new()


@pytest.mark.parametrize(
    "source",
    [
        "class K:\n def __init__(s, a): s._a = a\n def __call__(s): return s._a\nwork = K(?)",
        "class K:\n __slots__ = ('a',)\n def __init__(s, a): s.a = a\n def __call__(s): return s.a\nwork = K(?)",
        "class K:\n _A = ?\n def f(s): return s._A\nwork = K().f",
        "class K:\n @classmethod\n def _g(c): return ?\n def f(s): return s._g()\nwork = K().f",
        "class K:\n @functools.cached_property\n def g(s): return ?\ndef work(): return K().g",
        "class K:\n calls = 0\n def g(s): return ?\ndef work():\n K.calls += 1\n return K().g()",
        "def h():\n h.calls += 1\n return ?\nh.calls = 0\ndef work(): return h()",
        "h = np.vectorize(lambda x: x * ?)\ndef work(): return h(1)",
        "@functools.singledispatch\ndef h(x): pass\nh.register(int, lambda x: ?)\ndef work(): return h(1)",
        "m = type(np)('m'); exec('def f(): return ?', vars(m))\ndef work(): return getattr(m, 'f')()",
        "PART = slice(?)\ndef work(): return PART",
    ],
)
def test_a_digest_follows_edits_behind_objects_and_counters(source):
    first, second = (defined("import functools, numpy as np\n" + source.replace("?", n)) for n in "23")
    before = source_digest(first)
    first()
    assert before == source_digest(first) != source_digest(second)


def test_the_structure_of_arguments_is_put_back(make):
    x = make(np.zeros((2, 3)))
    arguments = {"x": x, "table": {"pair": Pair([x])}, "cache": {}}
    structure = Structure(arguments)
    arguments["cache"]["new"] = arguments["table"]["pair"].values[0] = 1
    x.t_() if hasattr(x, "t_") else x.resize(3, 2)
    assert structure.restore() == ["table", "x"]
    assert x.shape == (2, 3) and arguments["table"]["pair"].values[0] is x
    assert structure.restore() == []


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
def test_a_sparse_tensor_is_saved_and_restored(convert):
    matrix = getattr(pytest.importorskip("torch").eye(3), convert)()
    snapshot, structure = Snapshot(arrays.arrays(matrix)), Structure({"matrix": matrix})
    matrix.values().mul_(2)
    assert len(snapshot.changed()) == 1 and structure.restore() == []
    snapshot.restore()
    assert matrix.to_dense().sum() == 3
