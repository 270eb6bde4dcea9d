"""What hipDNN's descriptor loader refuses in an engine that we can still read, time and rank."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernelrank.core.errors import brief
from kernelrank.hipdnn.descriptors.engine import Engine
from kernelrank.hipdnn.descriptors.tree import Descriptor, text_list, unknown_keys

# The loader's two kinds of kernel source, each with the keys that every version of it requires.
_LOADED = {"embedded_source": ("source_file", "entry_point"), "kpack": ("library", "toc_key", "symbol")}
_LOADED_KEYS = ("kind", "sha256", "signature", *(key for keys in _LOADED.values() for key in keys))
# Packaging compiles these kinds into `kpack`.
_AUTHORED = ("hip", "rocke", "hsaco")
_AUTHORED_KEYS = (*_LOADED_KEYS, "source", "entry", "build", "builder", "spec", "file")


def engine_faults(engine: Engine) -> list[str]:
    """Each drops the engine or one of its packs."""
    found = [(engine.ued, cause) for cause in _ued(engine)]
    found += [(engine.kmd, cause) for cause in _kmd(engine.kmd.data["fields"])]
    for pack in engine.packs:
        found += [(pack.descriptor, cause) for cause in _arches(text_list(pack.descriptor, "arch"))]
        found += [(matcher, cause) for matcher in pack.matchers for cause in _umd(matcher)]
        launcher = engine.tree.find("udd", pack.descriptor.data["dispatch"], pack.descriptor)
        found += [(launcher, cause) for cause in _blank(launcher.data, ["dispatch_symbol"])]
    faults = [f"hipDNN refuses {descriptor.path}: {cause}" for descriptor, cause in found]
    for kernel in (kernel for kernel in engine.kernels if kernel.arches != kernel.pack.arches):
        causes = [*_arches(sorted(kernel.targets))]
        if kernel.pack.arches and (beyond := sorted(kernel.arches - kernel.pack.arches)):
            causes.append(f"its arch {brief(beyond[0])} is not among its pack's: add it there")
        faults += [f"hipDNN refuses kernel {brief(kernel.name, 100)} in {kernel.path}: {c}" for c in causes]
    return list(dict.fromkeys(faults))


def source_faults(engine: Engine) -> list[str]:
    """One for each file and cause, since a pack's kernels are usually all written the same way."""
    first: dict[tuple[object, str], str] = {}
    for kernel in engine.kernels:
        for cause in (cause for source in kernel.sources.values() for cause in _source(source)):
            text = f"hipDNN refuses the kernel_source of {brief(kernel.name, 100)} in {kernel.path}: {cause}"
            first.setdefault((kernel.path, cause), text)
    return list(first.values())


def _repeats(what: str, values: Sequence[str]) -> Iterator[str]:
    return (f"it repeats the {what} {brief(v)}: list it once" for v, n in Counter(values).items() if n > 1)


def _blank(data: Mapping[str, Any], keys: Sequence[str]) -> Iterator[str]:
    lacking = (key for key in keys if not isinstance(data.get(key), str) or not data[key])
    return (f"its {key} must be text that is not empty" for key in lacking)


def _ued(engine: Engine) -> Iterator[str]:
    if not re.fullmatch(r"[\w.-]+:[\w.-]+", engine.name, re.ASCII):
        yield f"its name {brief(engine.name)} must have the form namespace:local"
    yield from _repeats("knob", engine.knobs)
    for key in ("behavior_notes", "numerical_notes"):
        yield from _repeats("note", text_list(engine.ued, key))
    if "graph_match" in engine.ued.data:
        match = engine.ued.data["graph_match"]
        if not isinstance(match, dict) or unknown_keys(match, ()) not in (["native"], ["nodes"]):
            yield "its graph_match must hold either native or nodes, and nothing else"


def _kmd(fields: Any) -> Iterator[str]:
    if not isinstance(fields, list):
        yield "its fields must be a list"
        return
    for field in fields:
        for key in unknown_keys(field, ("name", "type", "default_value")):
            yield f"the field {brief(field['name'])} has the unknown key {brief(key)}: remove it"


def _umd(matcher: Descriptor) -> Iterator[str]:
    if matcher.data.get("scope") not in ("graph", "kernel"):
        yield f"its scope must be graph or kernel, not {brief(matcher.data.get('scope'))}"
    yield from _blank(matcher.data, ["match_symbol"])


def _arches(arches: Sequence[str]) -> Iterator[str]:
    yield from _repeats("arch", arches)
    for arch in arches:
        if not re.fullmatch(r"gfx[a-z0-9_-]+", arch):
            yield f"its arch {brief(arch)} must be a bare target such as gfx950, with no feature suffix"


def _source(source: Mapping[str, Any]) -> Iterator[str]:
    kind = str(source.get("kind"))
    if kind not in (*_LOADED, *_AUTHORED):
        yield f"its kind {brief(kind)} is unknown: use one of {', '.join([*_LOADED, *_AUTHORED])}"
        return
    for key in unknown_keys(source, _LOADED_KEYS if kind in _LOADED else _AUTHORED_KEYS):
        yield f"it has the unknown key {brief(key)}: remove it"
    yield from _blank(source, _LOADED.get(kind, ()))
    if kind == "kpack" and not re.fullmatch("[0-9a-f]{64}", str(source.get("sha256", "0" * 64))):
        yield "its sha256 must be 64 lowercase hex digits"
