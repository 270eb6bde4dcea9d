"""Runs generated code on some requests, to time it and to compare its orders with `sort`'s."""

import runpy
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from kernelrank.core.errors import KernelrankError
from kernelrank.models.export.c import problem_members, quoted
from kernelrank.models.model import Model
from kernelrank.models.signature import signature_of

_DRIVER = Template(r"""
#include "model.h"
#include <stdio.h>
#include <time.h>

static const struct ${N}_problem problems[] = {$problems};
static const int candidates[] = {$candidates 0}, counts[] = {$counts};

/* What one of the three functions gives for each request in turn. */
static int call(int function, int print)
{
    static int order[${N}_count];
    const int *next = candidates;
    int total = 0;
    for (unsigned r = 0; r < sizeof counts / sizeof *counts; r++) {
        const int *own = counts[r] < 0 ? 0 : next;
        const int result = function == 0   ? ${N}_first(problems + r, own, counts[r])
                           : function == 1 ? ${N}_sort(problems + r, own, counts[r], order)
                                           : ${N}_shortlist(problems + r, own, counts[r], order);
        next += own ? counts[r] : 0, total += result;
        if (print) printf("%d", result);
        for (int n = 0; print && function && n < result; n++) printf(" %d", order[n]);
        if (print) printf("\n");
    }
    return total;
}

int main(void)
{
    volatile int sink = 0;
    for (int function = 0; function < 3; function++) call(function, 1);
    for (int function = 0; function < 2; function++) {
        const clock_t start = clock();
        double rounds = 0;
        for (; clock() - start < $seconds * CLOCKS_PER_SEC; rounds++) sink = call(function, 0);
        printf("%g\n", rounds ? (double)(clock() - start) / CLOCKS_PER_SEC / rounds : 0);
    }
    return sink & 0;
}
""")


class Request(NamedTuple):
    """`candidates` are indices into the catalog."""

    problem: Mapping[str, Any]
    candidates: Sequence[int] | None = None


class Results(NamedTuple):
    """For each request, a list of indices or the code of an error. Times are CPU µs a request."""

    firsts: list[int]
    orders: list[list[int] | int]
    shortlists: list[list[int] | int]
    first_us: float
    sort_us: float


def _initializers(model: Model, name: str, problems: Iterable[Mapping[str, Any]]) -> Iterable[str]:
    members, absent = problem_members(signature_of(model).fields), f"{name}_absent"

    def number(value: object, kind: str) -> str:
        if not isinstance(value, int | float):
            return absent
        return str(int(value)) if kind in ("whole", "flag") else repr(float(value))

    for problem in problems:
        values = [quoted(problem["op"])]
        for field, _, as_number in members:
            value = problem.get(field.name)
            if field.axes:
                padded = [*value, 0, 0][: field.axes] if value else [None] * field.axes
                values.append(f"{{{','.join(number(item, 'whole') for item in padded)}}}")
            elif field.kind in ("text", "mixed"):
                values.append(quoted(value) if isinstance(value, str) else "0")
            else:
                values.append(number(value, field.kind))
            values += [number(value, "number")] * bool(as_number)
        yield f"{{{','.join(values)}}},\n"


def run_c(
    source: str, name: str, model: Model, requests: Sequence[Request], seconds: float, compiler: Sequence[str]
) -> Results:
    """Each function is timed for about `seconds`."""
    driver = _DRIVER.substitute(
        N=name,
        problems="".join(_initializers(model, name, (request.problem for request in requests))),
        candidates="".join(f"{i}," for request in requests for i in request.candidates or ()),
        counts=",".join(str(-1 if r.candidates is None else len(r.candidates)) for r in requests),
        seconds=seconds,
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.h").write_text(source)
        Path(folder, "driver.c").write_text(driver)
        for command in ([*compiler, "driver.c", "-o", "driver"], [f"{folder}/driver"]):
            try:
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            except OSError as error:
                raise KernelrankError(f"cannot run {command[0]}: {error.strerror}") from error
            if done.returncode:
                raise KernelrankError(f"{command[0]} failed: {done.stderr.strip()[:2000]}")
    *lines, first_s, sort_s = done.stdout.splitlines()
    rows, count = [[*map(int, line.split())] for line in lines], len(requests)
    lists: list[list[int] | int] = [row[0] if row[0] < 0 else row[1:] for row in rows[count:]]
    times = (1e6 * float(spent) / count for spent in (first_s, sort_s))
    return Results([row[0] for row in rows[:count]], lists[:count], lists[count:], *times)


def load_python(source: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(source)
        return runpy.run_path(f"{folder}/model.py")


def run_python(source: str, model: Model, requests: Sequence[Request]) -> tuple[list[list[int]], float]:
    """Each request's order, and the CPU µs of one."""
    sort, catalog = load_python(source)["sort"], model.catalog
    calls = [(p, None if some is None else [catalog.labels[i] for i in some]) for p, some in requests]
    started = time.thread_time()
    orders = [sort(*call) for call in calls]
    spent_us = 1e6 * (time.thread_time() - started) / len(calls)
    return [[catalog.index[label] for label in order] for order in orders], spent_us
