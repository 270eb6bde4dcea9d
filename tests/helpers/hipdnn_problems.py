"""Generated problems of the operations that hipDNN graphs can hold."""

from hypothesis import assume
from hypothesis import strategies as st

from kernelrank.core.errors import InputError
from kernelrank.core.records.dtypes import PACKED
from kernelrank.hipdnn.graphs.schema import DTYPE_CODES
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

DTYPES = st.sampled_from(list(DTYPE_CODES))


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 4))

    def axes(least, most):
        return draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank))

    fields = {
        "op": draw(st.sampled_from(CONV_OPS)),
        "dtype": draw(DTYPES),
        "layout": draw(st.sampled_from(["NHWC", "NCHW"])),
        "n": draw(st.integers(1, 3)),
        "c": groups * draw(st.integers(1, 5)),
        "k": groups * draw(st.integers(1, 5)),
        "groups": groups,
        "input": axes(1, 20),
        "filter": axes(1, 3),
        "stride": axes(1, 3),
        "pad": axes(0, 2),
        "pad_end": axes(0, 2),
        "dilation": axes(1, 2),
    }
    if fields["dtype"] in PACKED:  # so that each tensor has whole bytes
        fields |= {name: 2 * fields[name] for name in "nk"}
    if fields["op"] == "conv_wgrad" and draw(st.booleans()):
        fields["dtype_dw"] = "fp32"
    assume(fields["c"] * fields["k"] > 1)  # with one channel, strides may not tell the layouts apart
    try:
        return parse_problem(fields)
    except InputError:
        assume(False)


@st.composite
def gemms(draw):
    fields = {"op": "gemm", "dtype": draw(DTYPES), "trans": draw(st.sampled_from(["NN", "NT", "TN", "TT"]))}
    fields |= {name: draw(st.integers(2, 40)) for name in "mnk"} | {"batch": draw(st.integers(1, 3))}
    fields |= {name: draw(DTYPES) for name in draw(st.sets(st.sampled_from(["dtype_b", "dtype_c"])))}
    fields["batch"] *= 1 + any(value in PACKED for value in fields.values())
    return parse_problem(fields | dict.fromkeys(draw(st.sets(st.sampled_from(["lda", "ldb", "ldc"]))), 64))
