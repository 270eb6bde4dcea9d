"""A shape list, read as the problems of one model."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError, counted
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.formats.shapes import read_shapes
from kernelrank.models.model import Model
from kernelrank.ops.parse import parse_problem

log = logging.getLogger(__name__)

_WITH_THE_TYPE = ("dtype_b", "dtype_c", "scaling")


def read_workload(path: Path, model: Model, timed: Iterable[Problem] = ()) -> dict[Problem, int]:
    """A list may leave out what all the `timed` problems share, as AITER's `M,N,K` leaves out the types."""
    op, known = model.catalog.op, [problem.fields for problem in timed]
    usual: dict[str, Any] = {name: seen[0] for name, seen in model.choices.items() if len(seen) == 1}
    for name, value in known[0].items() if known else ():
        if all(fields.get(name) == value for fields in known):
            usual[name] = value
    names = {name for fields in known for name in fields} or model.field_names
    shapes = read_shapes([path], op, usual.get("dtype"), fields=names, own=True)
    assumed = [note for note in shapes.notes if "no transposes are stated" in note and "trans" in usual]
    replace(shapes, notes=[note for note in shapes.notes if note not in assumed]).report()
    spellings = {(name, canonical_dtype(text)): text for name, seen in model.choices.items() for text in seen}
    counts: Counter[Problem] = Counter()
    for problem, count in shapes.counts.items():
        if problem.op != op:
            continue
        stated = {
            name: value
            for name, value in problem.fields.items()
            if name in names or name == "op" or op == "gemm"
        }
        for name, value in stated.items():
            if dtype := canonical_dtype(str(value)):
                stated[name] = spellings.get((name, dtype), value)
        # A GEMM that leaves an option out has its default, except for what goes with its type.
        same_type = stated.get("dtype") == usual.get("dtype")
        lacking = usual if op != "gemm" else {n: usual[n] for n in _WITH_THE_TYPE if n in usual and same_type}
        counts[parse_problem(lacking | stated | ({"trans": usual["trans"]} if assumed else {}))] += count
    if others := [problem for problem in shapes.counts if problem.op != op]:
        if not counts:
            raise InputError(f"the model ranks {op}, and {path} lists {others[0].op}: name another list")
        log.warning("left out %s of other operations than %s", counted(len(others), "shape"), op)
    return counts
