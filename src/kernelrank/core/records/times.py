"""The times that a kernel can have."""

import numpy as np
from numpy.typing import NDArray

# A picosecond and eleven days: wide enough for a table whose unit is stated wrongly by a factor of a thousand.
LEAST_US, MOST_US = 1e-6, 1e12


def is_possible(time_us: NDArray[np.floating]) -> NDArray[np.bool_]:
    return (time_us >= LEAST_US) & (time_us <= MOST_US)
