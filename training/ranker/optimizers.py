"""How a network's gradients become steps. Each optimizer serves one array, and gives steps of about unit size."""

import numpy as np

from kernelrank.training.data.dataset import Singles

_MEAN_RATE, _SQUARE_RATE, _COVARIANCE_RATE = 0.1, 0.01, 0.02
_STEPS_PER_BASIS, _EARLY_STEPS = 20, 200
_TINY = np.float32(1e-12)  # keeps denormal numbers, which are slow, out of the averages


class Adam:
    def __init__(self, like: Singles) -> None:
        self._mean, self._square, self._steps = np.zeros_like(like), np.zeros_like(like), 0

    def step(self, gradient: Singles) -> Singles:
        self._steps += 1
        rate, change = max(_SQUARE_RATE, 1 / self._steps), gradient + _TINY
        self._mean *= 1 - _MEAN_RATE
        self._mean += _MEAN_RATE * change
        change *= change
        change *= rate
        self._square *= 1 - rate
        self._square += change
        np.sqrt(self._square, out=change)
        change += np.float32(1e-7)
        np.divide(self._mean, change, out=change)
        return change


class Soap(Adam):
    """Adam for a matrix, in the eigenbases of its gradients' rows and columns (SOAP, Vyas and others, 2024).

    Cross features are strongly correlated, which slows plain Adam. This fits better in a third of the time.
    """

    def __init__(self, like: Singles) -> None:
        super().__init__(like)
        self._covariances = [np.zeros((side, side), np.float32) for side in like.shape]
        self._bases = [np.eye(side, dtype=np.float32) for side in like.shape]

    def _turn(self) -> None:
        """One step of power iteration on each basis. The mean, which is kept in the bases, turns with them."""
        mean = self._bases[0] @ self._mean @ self._bases[1].T
        for axis, (covariance, basis) in enumerate(zip(self._covariances, self._bases, strict=True)):
            image = covariance @ basis
            order = np.argsort(-(image * basis).sum(axis=0))
            self._square = self._square.take(order, axis)
            self._bases[axis] = np.linalg.qr((image + _TINY * basis)[:, order])[0].astype(np.float32)
        self._mean = self._bases[0].T @ mean @ self._bases[1]

    def step(self, gradient: Singles) -> Singles:
        # The bases settle, so later steps need to follow them less often.
        every = 1 if self._steps < _EARLY_STEPS else 2
        if self._steps % (2 * every) == 1:
            for covariance, side in zip(self._covariances, (gradient, gradient.T), strict=True):
                covariance += every * _COVARIANCE_RATE * (side @ side.T - covariance)
        if self._steps in (3, 9) or (self._steps + 1) % (every * _STEPS_PER_BASIS) == 0:
            self._turn()
        left, right = self._bases
        return np.asarray(left @ super().step(left.T @ gradient @ right) @ right.T, np.float32)
