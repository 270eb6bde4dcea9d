"""Cases in JSON and YAML: flat lists, suites nested by model, sort requests and hipDNN graphs."""

from collections.abc import Callable, Mapping
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.formats import spellings
from kernelrank.formats.cells import unquoted
from kernelrank.formats.documents import MAX_DEPTH, Undefined
from kernelrank.formats.problems import family_of, problems_from_record, stated
from kernelrank.formats.reading import Reading
from kernelrank.formats.tools import blas
from kernelrank.formats.tools.commands import read_line
from kernelrank.hipdnn.graphs.graph import graph_to_problem, is_graph

MAX_REPEATS = 100_000  # visits to what YAML aliases have already shown

_SHARED_KEYS = ("defaults", "default", "common")


class Suite:
    """Walks one document. A mapping's fields, such as `dtype`, hold for the cases nested below it."""

    def __init__(self, reading: Reading, line_of: Callable[[Any], int | None], first_line: int = 1) -> None:
        self._reading, self._defaults = reading, reading.defaults
        self._line_of, self._first_line = line_of, first_line
        self._seen: set[int] = set()
        self._repeats = 0

    def read(
        self, node: Any, shared: Mapping[str, Any] | None = None, depth: int = 0, near: Any = None
    ) -> None:
        if isinstance(node, dict | list):
            self._repeats += (1 + len(node)) * (id(node) in self._seen)
            self._seen.add(id(node))
        if depth > MAX_DEPTH or self._repeats > MAX_REPEATS:
            raise InputError(
                f"it nests over {MAX_DEPTH} deep, or its aliases repeat over {MAX_REPEATS:,} values"
            )
        near = node if isinstance(node, dict) else near
        try:
            children = self._visit(node, shared or {})
        except InputError as error:
            self._reading.refuse(f"line {self._line_of(near) or self._first_line}", error)
            return
        for child, inherited in children:
            self.read(child, inherited, depth + 1, near)

    def _visit(self, node: Any, shared: Mapping[str, Any]) -> list[tuple[Any, Mapping[str, Any]]]:
        """Count `node` if it is a case, else give what it holds."""
        if isinstance(node, list):
            if len(node) == 3 and not _nests(node) and all(str(item).isdecimal() for item in node):
                self._defaults.notes["three numbers without names were taken as a GEMM's m, n and k"] += 1
                self._case({"op": "gemm", **dict(zip("mnk", node, strict=True))}, shared)
                return []
            return [(item, shared) for item in node]
        if isinstance(node, str) and (found := read_line(node, self._defaults)):
            self._reading.count(*found)
        elif not isinstance(node, dict):
            raise InputError(f"{brief(node)} is not a problem")
        elif is_graph(node):
            self._reading.count(
                [graph_to_problem(node, op=self._defaults.op)], node.get("count", shared.get("count"))
            )
        elif blas.is_entry(node):
            for problem, count in list(blas.expand(node, self._defaults)):
                self._reading.count([problem], count)
        elif not _is_case(node) and (children := self._children(node, shared)):
            return children
        else:
            self._case(node, shared)
        return []

    def _children(
        self, node: Mapping[str, Any], shared: Mapping[str, Any]
    ) -> list[tuple[Any, Mapping[str, Any]]]:
        nested = {
            key: value for key, value in node.items() if _holds_cases(key, value) and key != "Definitions"
        }
        common = [nested.pop(key) for key in _SHARED_KEYS if _only_settings(nested.get(key))]
        own = {
            k: v
            for part in (*common, node)
            for k, v in part.items()
            if k not in nested and (spellings.is_field(k) or spellings.is_option(k))
        }
        # Beside a list of cases, `count` is their number; beside one case, it is that case's weight.
        if not (len(nested) == 1 and all(isinstance(value, dict | str) for value in nested.values())):
            own.pop("count", None)
        return [(value, _under(key, {**shared, **own})) for key, value in nested.items()]

    def _case(self, node: Mapping[str, Any], shared: Mapping[str, Any]) -> None:
        if aliases := [value.name for value in node.values() if isinstance(value, Undefined)]:
            raise InputError(
                f"{brief('*' + aliases[0])} is defined in another file: paste the definition here"
            )
        record = {name: unquoted(value) for name, value in node.items()}
        if shared:
            merged = {**shared, **node}
            family = family_of(tuple(merged), stated(merged, "op"), self._defaults)
            taken = set(spellings.fields_of(tuple(node), family).values())
            fields = spellings.fields_of(tuple(shared), family)
            record |= {name: shared[name] for name, field in fields.items() if field not in taken}
        self._reading.add(record, problems_from_record(record, self._defaults))


def _is_case(node: Mapping[str, Any]) -> bool:
    """Whether a mapping has sizes of its own, whatever else it holds."""
    if spellings.family_of_names(tuple(node)):
        return True
    op = stated(node, "op")
    sized = any(type(value) in (int, float) and not spellings.is_field(name) for name, value in node.items())
    return isinstance(op, str) and not spellings.parse_op(op)[0] and sized and "problem" not in node


def _only_settings(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and not _is_case(node)
        and not any(_holds_cases(*item) for item in node.items())
    )


def _under(key: str, shared: dict[str, Any]) -> dict[str, Any]:
    """Cases may be grouped under the name of their type, operation or direction."""
    family, direction, _ = spellings.parse_op(key)
    if spellings.parse_dtype(key):
        return shared | {"dtype": key}
    if len(key) > 1 and direction and not key.lower().startswith("conv"):
        return shared | {"direction": key}
    return shared | {"op": key} if len(key) > 1 and family and "op" not in shared else shared


def _nests(items: list[Any]) -> bool:
    return any(isinstance(item, dict | list) for item in items)


def _holds_cases(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return _nests(value) or any(isinstance(item, str) and " -" in item for item in value)
    return isinstance(value, dict) or (spellings.names_commands(key) and isinstance(value, str))
