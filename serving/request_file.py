"""Files of sort requests: JSON Lines, a list, a batch, or objects one after another as `jq` prints them."""

from collections.abc import Iterator
from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.formats.documents import json_texts
from kernelrank.formats.file import open_file
from kernelrank.formats.text import parse_json
from kernelrank.hipdnn.graphs.graph import is_graph, parse_graph


def read_requests(path: Path) -> Iterator[tuple[str, object]]:
    """Each request with its place in the file. Text that is not JSON gives its InputError instead."""
    file = open_file(path)
    if file.flatbuffer:
        yield "the graph", {"graph": parse_graph(file.flatbuffer)}
        return
    text = file.text
    if not text.strip():
        raise InputError(f'{path} holds no request: write one a line, as {{"problem": {{...}}}}')
    for line, document in json_texts(text):
        try:
            value = parse_json(document)
        except InputError as error:
            yield f"line {line}", InputError(str(error), "body")
            continue
        if isinstance(value, dict) and value.keys() == {"requests"}:
            value = value["requests"]
        if isinstance(value, list):
            yield from ((f"request {number}", _wrapped(item)) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", _wrapped(value)


def _wrapped(value: object) -> object:
    """A bare problem, as `kernelrank shapes` prints, or a bare graph stands for a request."""
    if isinstance(value, dict) and "op" in value and "problem" not in value:
        return {"problem": value}
    return {"graph": value} if is_graph(value) else value
