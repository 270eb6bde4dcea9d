"""A Gaussian process over (problem, config) pairs: the cost model that chooses what to time next.

It has no training run. Each new problem conditions it on a bounded number of rows, and moves its scales a step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.linalg.lapack import dpotri

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.training.data.dataset import Singles


class Kind(IntEnum):
    KNOB = 0
    PROBLEM = 1
    PAIR = 2


# The covariance is a sum of three terms: what holds for a config anywhere, what holds on similar problems, and
# what holds on one problem alone. These are each term's first inverse length scales for the three kinds of input.
_SCALES = np.array([[0.25, 0.01, 0.12], [0.25, 0.15, 0.12], [0.3, 0.0, 0.15]])
# The variances of the three terms, of a problem's level, and of a reading's noise.
_VARIANCES = np.array([0.4, 0.15, 0.03, 0.1, 0.002])
_LEAST_NOISE = 2e-4
_RATE, _PRIOR = 0.1, 0.5


class Inputs(NamedTuple):
    """A row for each pair. `problem` numbers its problem."""

    values: Singles
    problem: Indices


@dataclass(frozen=True)
class Belief:
    """A normal distribution over the candidates of one problem. `noise` is the variance of a reading."""

    mean: Floats
    covariance: Floats
    noise: float

    def given(self, seen: Indices, values: Floats) -> "Belief":
        across = self.covariance[seen]
        gain = np.linalg.solve(across[:, seen] + self.noise * np.eye(len(seen)), across)
        return Belief(
            self.mean + (values - self.mean[seen]) @ gain, self.covariance - across.T @ gain, self.noise
        )


class Process:
    def __init__(self) -> None:
        # For each input by name, and under "" for the variances: logarithms of factors on the first values, and
        # the running mean and mean square of their gradients.
        self._learned: dict[str, Floats] = {"": np.zeros((3, len(_VARIANCES)))}
        self._names: Sequence[str] = ()
        self._first = np.zeros((len(_SCALES), 0))

    def use(self, names: Sequence[str], kinds: Sequence[Kind]) -> None:
        """Name the columns of the inputs. Those that were used before keep what was learned about them."""
        self._names, self._first = names, _SCALES[:, list(kinds)]
        for name in names:
            self._learned.setdefault(name, np.zeros((3, len(_SCALES))))

    @property
    def scales(self) -> Floats:
        """A row for each term."""
        factors = np.array([self._learned[name][0] for name in self._names]).reshape(-1, len(_SCALES)).T
        return np.asarray(self._first * np.exp(factors))

    @property
    def _variances(self) -> Floats:
        return np.asarray(_VARIANCES * np.exp(self._learned[""][0]))

    def _terms(self, first: Inputs, second: Inputs) -> tuple[list[Singles], list[Singles]]:
        """Each Matérn 3/2 term and then the level's, and each term's slope by half the squared distance."""
        same = (first.problem[:, None] == second.problem).astype(np.float32)
        terms, slopes, variances = [], [], self._variances.tolist()
        for number, scale in enumerate((self.scales * math.sqrt(3)).astype(np.float32)):
            a, b = first.values * scale, second.values * scale
            distance = a @ (-2 * b.T)
            distance += (a * a).sum(axis=1)[:, None]
            distance += (b * b).sum(axis=1)
            np.sqrt(np.clip(distance, 0, 900, out=distance), out=distance)
            slope = np.exp(math.log(variances[number]) - distance)
            if number == 2:
                slope *= same
            distance += 1
            distance *= slope
            terms.append(distance)
            slopes.append(slope)
        return [*terms, same * variances[3]], slopes

    def _covariance(self, first: Inputs, second: Inputs) -> Floats:
        return np.asarray(sum(self._terms(first, second)[0]), np.float64)

    def predict(self, known: Inputs, values: Floats, asked: Inputs, learn: bool) -> Belief:
        """With `learn`, the scales then take a step up the marginal likelihood of the `known` rows."""
        noise, prior = self._variances[4] + _LEAST_NOISE, self._covariance(asked, asked)
        if not len(values):
            return Belief(np.ones(len(prior)), prior, noise)
        terms, slopes = self._terms(known, known)
        covariance = np.asarray(sum(terms), np.float64)
        covariance[np.diag_indices(len(values))] += noise
        lower = cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
        weights = cho_solve((lower, True), values - 1, check_finite=False)
        across = self._covariance(asked, known)
        explained = solve_triangular(lower, across.T, lower=True, check_finite=False)
        belief = Belief(1 + across @ weights, prior - explained.T @ explained, noise)
        if learn:
            self._step(known.values, terms, slopes, lower, weights)
        return belief

    def _step(
        self, inputs: Singles, terms: list[Singles], slopes: list[Singles], lower: Floats, weights: Floats
    ) -> None:
        inverse = dpotri(lower, lower=True, overwrite_c=True)[0].astype(np.float32)
        pull = np.outer(*[weights.astype(np.float32)] * 2) - inverse - inverse.T
        pull[np.diag_indices(len(pull))] += inverse.diagonal()
        of_scales = []
        for slope, scale in zip(slopes, self.scales, strict=True):
            slope *= pull
            spread = slope.sum(axis=1) @ inputs**2 - (inputs * (slope @ inputs)).sum(axis=0)
            of_scales.append(-3 * scale**2 * spread)
        of_variances = [*(np.vdot(pull, term) for term in terms), pull.trace() * self._variances[4]]
        gradients = dict(zip(self._names, np.transpose(of_scales), strict=True)) | {
            "": np.divide(of_variances, 2)
        }
        for name, gradient in gradients.items():
            factor, mean, square = self._learned[name]
            gradient = gradient - _PRIOR * factor
            mean += 0.3 * (gradient - mean)
            square += 0.1 * (gradient**2 - square)
            factor[:] = np.clip(factor + _RATE * mean / np.sqrt(square + 1), -4, 2.5)
