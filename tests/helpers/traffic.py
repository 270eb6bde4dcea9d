"""Batches of reports for the tile model."""

import itertools
from dataclasses import asdict

from helpers.serving import MI355X, gemm
from kernelrank.ops.parse import parse_problem

_ids = itertools.count()


def shape(m, launches=1, times=None, **more):
    """With `times`, by label, the first was launched and the shape was audited."""
    entry = {"problem": parse_problem(gemm(m)).key, "launches": launches, "model": "m1"}
    if times:
        launched, best = next(iter(times)), min(times, key=times.get)
        entry |= {"instance": launched, "time_us": times[launched], "timings": times}
        entry |= {"best": best, "best_us": times[best]}
    return entry | more


def batch(*shapes, source="node1", device=MI355X, **more):
    head = {"batch": f"b{next(_ids)}", "source": source, "op": "gemm", "device": asdict(device)}
    return (
        head
        | {"protocol": "dispatcher-1", "digests": {"t16": "d16", "t32": "d32"}, "shapes": list(shapes)}
        | more
    )
