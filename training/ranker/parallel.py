"""Work on a dataset, spread over the cores. It is cut up alike on any number of them, so the result is the same."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kernelrank.training.data.dataset import Dataset

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK_ROWS = 32_000


def cores() -> int:
    """The cores that this process may use, or fewer if `OMP_NUM_THREADS` says so."""
    available, stated = len(os.sched_getaffinity(0)), os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(available, int(stated))) if stated.isdecimal() else available


def each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    pool = ThreadPoolExecutor(cores())
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def by_chunk(work: Callable[[Dataset], NDArray[Any]], data: Dataset) -> NDArray[Any]:
    """`work` gives something for each row."""
    if len(data.case) <= _CHUNK_ROWS:
        return work(data)
    return np.concatenate(each(work, data.chunks(max(_CHUNK_ROWS, len(data.case) // 16))))


def ahead(make: Callable[[], Result], count: int) -> Iterator[Result]:
    """`count` results in turn. With a second core, each is made while the caller works on the one before."""
    if cores() == 1:
        yield from (make() for _ in range(count))
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(make)
        for left in reversed(range(count)):
            result = coming.result()
            coming = pool.submit(make) if left else coming
            yield result
