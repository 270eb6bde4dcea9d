"""Batches of reports for the tile model."""

import itertools
from dataclasses import asdict

from helpers.serving import MI355X, gemm
from kernelrank.ops.parse import parse_problem

_ids = itertools.count()


def timing(label, time_us):
    return {"instance": label, "time_us": time_us, "digest": "d" + label[1:]}


def shape(m, launches=1, times=None, **more):
    """With `times`, by label, the first was launched and the shape was audited."""
    entry = {"problem": parse_problem(gemm(m)).key, "launches": launches, "model": "m1"}
    if times:
        timings = [timing(*pair) for pair in times.items()]
        best = min(timings, key=lambda one: one["time_us"])
        entry |= {"instance": timings[0]["instance"], "time_us": timings[0]["time_us"]}
        entry |= {"best": best, "timings": timings}
    return entry | more


def batch(*shapes, source="node1", device=MI355X, **more):
    head = {"batch": f"b{next(_ids)}", "source": source, "op": "gemm", "device": asdict(device)}
    return head | {"protocol": "dispatcher-1", "shapes": list(shapes)} | more
