"""Which problems are held out from training. A problem falls on one side on every device."""

from collections.abc import Iterable, Iterator

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import Expr, evaluator
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.program import Floats
from kernelrank.core.files import digest
from kernelrank.core.records.problem import Problem
from kernelrank.training.data.dataset import Dataset, Mask

HOLDOUT = 0.2


def draw(problem: Problem, purpose: str) -> float:
    """A number from 0 to 1 that depends on nothing else."""
    return int(digest(f"{purpose}:{problem.id}".encode()), 16) / 2**64


def draws(problems: Iterable[Problem], purpose: str) -> Floats:
    return np.array([draw(problem, purpose) for problem in problems])


def holdout(data: Dataset, share: float) -> Mask:
    """About `share` of the problems. One that is held out stays so as the data grows."""
    return draws(data.problems, "holdout") < share


def sample(data: Dataset, count: int, purpose: str, among: Mask | None = None) -> Mask:
    """`count` cases, or all if there are fewer, and their problems' cases on other devices."""
    numbers = draws(data.problems, purpose)
    return np.isin(numbers, np.sort(numbers if among is None else numbers[among])[:count])


def region(data: Dataset, condition: str, strict: bool = True) -> Mask:
    """The cases whose problem satisfies an infix `condition`, such as `n >= 128`."""
    names = {name for problem in data.problems for name in problem.variables}

    def resolve(name: str) -> Expr:
        if strict and name not in names:
            raise InputError(f"problems have no {brief(name)}: use {', '.join(sorted(names))}")
        return f"${name}"

    holds = evaluator(parse(condition, resolve))
    return np.array([bool(holds(problem.variables)) for problem in data.problems])


def folds(data: Dataset, count: int) -> Iterator[Mask]:
    """The test cases of each fold."""
    from sklearn.model_selection import GroupKFold

    if (problems := len(set(data.ids))) < count:
        raise InputError(f"{count} folds need as many problems, and there are {problems}: collect more")
    for _, test in GroupKFold(count, shuffle=True, random_state=0).split(data.ids, groups=data.ids):
        yield np.isin(np.arange(len(data)), test)
