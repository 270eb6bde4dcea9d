from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

BATCH: int
CHUNK: int
TRACKED: int
OPS: tuple[str, ...]
PATHS: tuple[str, ...]

class Machine:
    def __init__(self, path: str, **tables: object) -> None: ...
    def sort(
        self,
        variables: Mapping[str, object],
        device: Mapping[str, object],
        candidates: list[int] | None,
        workspace_limit: float,
        limit: int,
        gap: float,
        /,
    ) -> tuple[list[Any], int, int, bool] | None: ...
    def score(
        self,
        variables: Mapping[str, object],
        device: Mapping[str, object],
        instances: NDArray[np.int32],
        scores: NDArray[np.float64],
        /,
    ) -> bool: ...
