"""PyTorch shows a channels-last tensor with its channels second."""

from kernelrank.core.records.problem import Problem
from kernelrank.ops.view import View


def view(problem: Problem) -> View:
    if problem.variables["channels_last"]:
        return View("with the channels second", "channels-last", place=1, leading=1, customary=True)
    return View("with the last axis second", "contiguous", place=1, leading=1)
