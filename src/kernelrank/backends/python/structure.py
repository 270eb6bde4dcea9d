"""What a function can change in its arguments without writing into an array: entries, fields and shapes."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kernelrank.backends.python.arrays import Array, arrays, is_array, is_tensor


def _layout(array: Array) -> tuple[Any, ...]:
    return (array.shape, array.stride(), array.storage_offset()) if is_tensor(array) else (array.shape,)


class Structure:
    """Of arguments by name. An entry that is added, as to a cache, is no change."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._entries: list[tuple[str, Any, Any]] = []  # the argument, a list or a dictionary, and its copy
        self._layouts: list[tuple[str, Array, tuple[Any, ...]]] = []
        for name, value in arguments.items():
            self._record(name, value)

    def _record(self, name: str, value: Any) -> None:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = getattr(value, "__dict__", None)
        if is_array(value):
            self._layouts += [(name, part, _layout(part)) for part in arrays(value).values()]
        elif isinstance(value, dict | list | tuple):
            if not isinstance(value, tuple):
                self._entries.append((name, value, value.copy()))
            for item in value.values() if isinstance(value, dict) else value:
                self._record(name, item)

    def _undo(self, among: Collection[str] | None) -> Iterator[str]:
        for name, live, saved in self._entries:
            if among is not None and name not in among:
                continue
            if isinstance(live, dict):
                if any(key not in live or live[key] is not item for key, item in saved.items()):
                    live.update(saved)
                    yield name
            elif len(live) < len(saved) or any(a is not b for a, b in zip(live, saved, strict=False)):
                live[:] = saved
                yield name
        for name, array, layout in self._layouts:
            if (among is None or name in among) and _layout(array) != layout:
                if is_tensor(array):
                    array.as_strided_(*layout)
                else:
                    (array.shape,) = layout
                yield name

    def restore(self, among: Collection[str] | None = None) -> list[str]:
        """Put back those arguments, or all, and return the names of the ones that had changed."""
        return list(self._undo(among))
