import ctypes
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelrank.backends.compiled.launcher import PackedStep
from kernelrank.core.errors import InputError
from kernelrank.core.records.plan import Argument, Step, Values, layout

C_TYPES = {"pointer": ctypes.c_void_p, "i32": ctypes.c_int32, "u32": ctypes.c_uint32, "i64": ctypes.c_int64}
C_TYPES |= {"u64": ctypes.c_uint64, "f32": ctypes.c_float, "f64": ctypes.c_double}


def packed(arguments, grid=()):
    args = tuple(Argument(kind, json.dumps(value)) for kind, value in arguments)
    return PackedStep(Step("k", args, tuple(map(json.dumps, grid))), Values({}), None, {})


@given(st.lists(st.tuples(st.sampled_from(sorted(C_TYPES)), st.integers(1, 2**24)), min_size=1, max_size=12))
def test_arguments_lie_where_a_c_struct_puts_them(arguments):
    class Struct(ctypes.Structure):
        _fields_ = tuple((f"a{i}", C_TYPES[kind]) for i, (kind, _) in enumerate(arguments))

    fields = [getattr(Struct, name) for name, _ in Struct._fields_]
    assert layout([kind for kind, _ in arguments]) == [(field.offset, field.size) for field in fields]
    step = packed(arguments)
    pointers = (ctypes.c_void_p * len(arguments)).from_address(step.arguments.params)
    assert [
        (k, C_TYPES[k].from_address(p).value) for (k, _), p in zip(arguments, pointers, strict=True)
    ] == arguments


@pytest.mark.parametrize(("kind", "value"), [("i32", 2**31), ("u32", -1), ("i64", 0.5), ("f32", "$unbound")])
def test_a_value_that_does_not_fit_its_type_is_refused(kind, value):
    with pytest.raises(InputError, match=f"argument 2 is .*, which does not fit {kind}"):
        packed([("i32", 1), (kind, value)])


def test_a_grid_over_the_limit_is_refused():
    with pytest.raises(InputError, match="over the limit"):
        packed([("i32", 1)], grid=(1, 65_536))
