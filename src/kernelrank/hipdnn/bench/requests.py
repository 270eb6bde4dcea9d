"""From the shapes that a user names to the problems that an engine is timed on."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from kernelrank.core.errors import InputError
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.graphs import GraphFiles
from kernelrank.hipdnn.graphs.graph import DW_TYPE, as_ranked, passed_through, with_fp32_dw
from kernelrank.hipdnn.graphs.schema import OPERATIONS

log = logging.getLogger(__name__)


def in_form(problem: Problem, revision: Revision, files: GraphFiles) -> Problem:
    """As a graph of the revision's operation and with its file, where the revision is of graphs and it is one."""
    if revision.catalog.op not in OPERATIONS:
        with suppress(InputError):  # the runner reports a shape that cannot be written as a graph
            return as_ranked(files.attached(problem), revision.catalog)
    return problem


def timed_problems(given: Iterable[Problem], revision: Revision, files: GraphFiles) -> dict[Problem, Problem]:
    """Each problem to time, with the given one that it comes from. It needs no GPU once the revision is known.

    A graph takes the names that the build binds for it. A wgrad is also timed with an fp32 dW, if that
    reaches other kernels.
    """
    catalog, timed, added = revision.catalog, dict[Problem, Problem](), 0
    both_types = catalog.operation is not None and DW_TYPE in catalog.operation.fields
    for problem in given:
        form = in_form(problem, revision, files)
        if form.is_graph and form.op == catalog.op and (names := files.names(revision, form.graph)):
            form = replace(passed_through(names, catalog.op), graph=form.graph)
        timed[form] = problem
        if both_types and (twin := with_fp32_dw(problem)):
            added += twin not in timed
            timed.setdefault(twin, problem)
    files.keep(timed)
    if added:
        log.info(
            "some kernels serve only an fp32 dW, so %s more problems are tried, which may not all be served",
            f"{added:,}",
        )
    return timed
