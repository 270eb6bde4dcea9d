from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelrank.models.ranking import Ranking

BATCH: int
BUCKETS: int
SLOTS: int
OPS: tuple[str, ...]
PATHS: tuple[str, ...]

class Machine:
    def __init__(self, path: str, **tables: object) -> None: ...
    def sort(
        self,
        variables: Mapping[str, object],
        device: Mapping[str, object],
        candidates: list[int] | None,
        presume: bool,
        workspace_limit: float,
        limit: int,
        /,
    ) -> tuple[list[Any], int, int, bool] | None: ...
    def sort_usual(self, problem: object, candidates: object, limit: object, /) -> Ranking | None:
        """`Model.sort`, but for the warnings that no request escapes. None unless the request is valid and plain."""
    def score(
        self,
        variables: Mapping[str, object],
        device: Mapping[str, object],
        instances: NDArray[np.int32],
        scores: NDArray[np.float64],
        /,
    ) -> bool: ...
