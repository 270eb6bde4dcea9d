"""A problem: one graph shape, validated and in one canonical form."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kernelrank.core.files import digest

Scalar = bool | int | float | str

MAX_EXTENT = 2**31 - 1
MAX_ELEMENTS = 2**53  # expressions compute in float64, which counts exactly up to here
MAX_FIELDS = 1024
MAX_TEXT = 256
OWN_COUNT = "problem.count"  # how a shape list spells a field named count
GRAPH_FILE = "graph_file"  # under which a shape list holds a hipDNN graph, in base64


@dataclass(frozen=True)
class Problem:
    """Made by `parse_problem`. `key` is the canonical JSON text: equal problems have equal keys.

    `options` names the fields that change what a kernel must compute, and that most problems leave out.
    `graph` is the hipDNN graph that it was read from, as JSON or a FlatBuffer, if it was.
    """

    key: str
    fields: Mapping[str, Any] = field(compare=False, repr=False)
    derive: Callable[[Mapping[str, Any]], Mapping[str, Scalar]] | None = field(
        default=None, compare=False, repr=False
    )
    options: tuple[str, ...] = field(default=(), compare=False, repr=False)
    graph: bytes = field(default=b"", compare=False, repr=False)

    @property
    def op(self) -> str:
        return str(self.fields["op"])

    @property
    def is_graph(self) -> bool:
        """Whether its values are the names that hipDNN binds for a graph."""
        return "graph.node_count" in self.fields

    @cached_property
    def id(self) -> str:
        """A stable hash of the problem, for splits and for naming it in short."""
        return digest(self.key.encode())

    def to_json(self) -> dict[str, Any]:
        return {name: list(v) if isinstance(v, list) else v for name, v in self.fields.items()}

    def listed(self, count: int) -> dict[str, Any]:
        """As a line of a shape list, in which `count` says how often it occurs."""
        line = {OWN_COUNT if name == "count" else name: v for name, v in self.to_json().items()}
        file = {GRAPH_FILE: b64encode(self.graph).decode()} if self.graph and self.is_graph else {}
        return line | file | {"count": count}

    @cached_property
    def variables(self) -> Mapping[str, Scalar]:
        """The names that expressions may read. `flops` and `bytes` are there where they are known."""
        return self.derive(self.fields) if self.derive else self.fields

    def __str__(self) -> str:
        if self.is_graph:  # it has hundreds of values
            dims: dict[str, list[str]] = {}
            for name, extent in sorted(self.fields.items()):
                if name.startswith("graph.tensors[") and ".dims[" in name:
                    dims.setdefault(name.partition("]")[0], []).append(str(extent))
            return f"{self.op} {self.id[:8]} of {', '.join(dict.fromkeys(map('x'.join, dims.values())))}"
        shown = {
            name: "x".join(map(str, v)) if isinstance(v, list) else v
            for name, v in self.fields.items()
            if name != "op" and not (name == "pad_end" and v == self.fields.get("pad"))
        }
        return " ".join([self.op, *(f"{name}={v}" for name, v in shown.items())])
