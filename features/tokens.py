"""The values that a hipDNN engine's matcher binds beside a graph's own. A sort request's graph lacks them."""

from collections.abc import Mapping, Sequence

from kernelrank.core.records.problem import Scalar


def needless_tokens(rows: Sequence[Mapping[str, Scalar]]) -> set[str]:
    """Those that a ranker can do without: tensor ids, and any that tell the rows apart just as a graph value does."""
    if not rows or "graph.node_count" not in rows[0]:
        return set()
    names = {name for row in rows for name in row if "." in name}
    if not (tokens := {name for name in names if not name.startswith("graph.")}):
        return set()

    def pattern(name: str) -> tuple[int, ...]:
        first: dict[object, int] = {}
        return tuple(first.setdefault(row.get(name), len(first)) for row in rows)

    # Where nearly every row has a value of its own, any two names would agree by chance.
    known = {found for found in map(pattern, names - tokens) if max(found) < len(rows) / 2}
    return {name for name in tokens if name.endswith((".uid", "_uid")) or pattern(name) in known}
