"""Work on pandas' categorical columns once for each distinct cell or row, since timing tables repeat a few.

The categories are Python objects, so a column can mix text and numbers, and hold problems or integers of any
size. pandas' own `map` and `tolist` would turn those into floats beside a gap. Here a gap is None.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

Codes = NDArray[np.integer[Any]]
Column: TypeAlias = pd.Series | pd.Categorical


def categorical(codes: Codes, values: Iterable[Any]) -> pd.Categorical:
    """Row `i` holds `values[codes[i]]`. Equal values, such as 1 and 1.0, all become the first of them."""
    places: dict[Any, int] = {None: -1}
    renumbered = np.array([places.setdefault(value, len(places) - 1) for value in values], np.int32)
    categories = pd.Index(np.fromiter(places, object)[1:], dtype=object)
    return pd.Categorical.from_codes(renumbered[codes], categories, validate=False)


def cells(column: Column) -> list[Any]:
    return list(column.to_numpy(object, na_value=None))


def distinct(column: Column) -> list[Any]:
    return cells(column.unique())


def factorized(column: Column) -> tuple[Codes, list[Any]]:
    codes, values = column.factorize(use_na_sentinel=False)
    return codes, cells(values)


def map_cells(column: Column, function: Callable[[Any], Any]) -> pd.Categorical:
    codes, values = factorized(column)
    return categorical(codes, map(function, values))


def as_floats(column: Column) -> NDArray[np.float64]:
    """NaN stands for whatever is not a number."""
    codes, values = factorized(column)
    return np.array([v if type(v) in (int, float) else np.nan for v in values], float)[codes]


def as_text(column: Column) -> pa.Array:
    """In the store's form for text, where a gap is empty."""
    texts = map_cells(column, lambda value: "" if value is None else str(value))
    return pa.DictionaryArray.from_arrays(
        texts.codes.astype(np.int32), pa.array([*texts.categories], pa.string())
    )


def groups(frame: pd.DataFrame, *more: Codes) -> Codes:
    """Each row's number among the distinct rows, in order of appearance. `more` tell rows apart too."""
    keys = [*more, *(column.array.codes for _, column in frame.items())]
    return np.asarray(frame.groupby(keys or np.zeros(len(frame), np.int8), sort=False).ngroup())


def constant_within(column: Column, numbers: Codes) -> bool:
    codes = pd.Series(column, copy=False).array.codes
    one_of_each = np.empty(numbers.max() + 1, codes.dtype)
    one_of_each[numbers] = codes
    return bool((codes == one_of_each[numbers]).all())


def first_rows(frame: pd.DataFrame, numbers: Codes) -> Iterator[dict[str, Any]]:
    """The first row of each of the `groups`."""
    firsts = frame.iloc[np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))]
    names, columns = list(firsts), [cells(column) for _, column in firsts.items()]
    return (dict(zip(names, row, strict=True)) for _, *row in zip(firsts.index, *columns, strict=True))


def map_rows(frame: pd.DataFrame, function: Callable[[dict[str, Any]], Any]) -> pd.Categorical:
    numbers = groups(frame)
    return categorical(numbers, map(function, first_rows(frame, numbers)))
