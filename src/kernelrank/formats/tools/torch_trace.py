"""The Chrome trace of PyTorch's profiler. Operators call one another, and each kernel's call counts once."""

import json
import re
from collections import Counter
from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.formats.file import File
from kernelrank.formats.reading import Reading, expecting
from kernelrank.formats.tools.torch_calls import RECORDED, matters, problems_of, runs_kernel

NAME = "a PyTorch profiler trace"


def recognises(file: File) -> bool:
    return file.is_json and ('"traceEvents"' in file.text or bool(re.search(r'"ph": ?"[XM]"', file.head)))


def _events(text: str) -> list[dict[str, Any]]:
    """The others are dropped while the text is parsed, since a trace can hold millions."""
    events = []

    def keep(node: dict[str, Any]) -> dict[str, Any] | None:
        if "ph" not in node:
            return node
        if node["ph"] == "X" and node.get("cat") != "user_annotation" and matters(str(node.get("name"))):
            events.append(node)
        return None

    try:
        json.loads(text, object_hook=keep, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the trace is damaged or cut short ({error}): export it again") from None
    return events


def _calls(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`linear` gives way to the `addmm` inside it, and `convolution` hides the calls that it makes.

    Under autocast an operator calls itself with other types, and the inner call is the one that ran.
    """
    spans = [
        ((str(e.get("pid")), str(e.get("tid"))), float(e.get("ts", 0)), float(e.get("dur", 0)))
        for e in events
    ]
    kept: set[int] = set()
    around: list[int] = []
    for index in sorted(range(len(events)), key=lambda i: (*spans[i][:2], -spans[i][2])):
        thread, start, length = spans[index]
        while around and (spans[around[-1]][0] != thread or sum(spans[around[-1]][1:]) <= start + length / 2):
            around.pop()
        outer = events[around[-1]]["name"] if around else ""
        if not runs_kernel(outer) or outer == events[index]["name"]:
            kept.difference_update(around[-1:])
            kept.add(index)
            around.append(index)
    return [events[index] for index in sorted(kept)]


def read(file: File, reading: Reading) -> None:
    calls: Counter[tuple[str, str]] = Counter()
    with expecting("events as PyTorch's profiler writes them"):
        for event in _calls(_events(file.text)):
            stated = {name.lower(): value for name, value in event.get("args", {}).items()}
            calls[event["name"], json.dumps([stated.get(name.lower()) for name in RECORDED])] += 1
    if not calls:
        raise InputError(
            "the trace has no convolution or GEMM: profile the CPU's activity, with record_shapes=True"
        )
    for (name, recorded), times in calls.items():
        with reading.at(f"operator {name}"):
            reading.count(problems_of(name, json.loads(recorded), reading.defaults), times)
