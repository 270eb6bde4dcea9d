"""Each case's rows in order, many times faster than `Dataset.order`, which also breaks ties as serving does."""

import numpy as np

from kernelrank.core.expr.program import Floats, Indices
from kernelrank.training.data.dataset import Dataset, Singles


def best_first(data: Dataset, scores: Floats | Singles) -> Indices:
    """Row numbers, case by case. It sorts one integer for each row: its case, its rounded score and its place."""
    place_bits = int(data.sizes.max()).bit_length()
    score_bits = min(63 - len(data).bit_length() - place_bits, 31)
    behind = (np.maximum.reduceat(scores, data.starts)[data.case] - scores).astype(np.float32)
    first = data.starts[data.case]
    # Floats that are not negative are in the order of their bits.
    keys = (data.case << score_bits | behind.view(np.int32) >> (31 - score_bits)) << place_bits
    keys |= np.arange(len(keys)) - first
    keys.sort()
    return np.asarray(first + (keys & (2**place_bits - 1)))


def leading(data: Dataset, scores: Floats, count: int) -> np.typing.NDArray[np.bool_]:
    """Which rows are among their case's best `count`."""
    found = np.zeros(len(scores), bool)
    found[best_first(data, scores)] = np.arange(len(scores)) - data.starts[data.case] < count
    return found
