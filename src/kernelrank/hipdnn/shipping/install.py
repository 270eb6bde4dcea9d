"""Put models into a descriptor tree, as upstream's promoter does: two files for each, and one id in the UED."""

import hashlib
import os
import secrets
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.expr.expressions import Expr
from kernelrank.core.files import canonical_json, uninterrupted
from kernelrank.core.records.trees import Ensemble
from kernelrank.hipdnn.descriptors import uhd
from kernelrank.hipdnn.descriptors.dvc import HEURISTICS
from kernelrank.hipdnn.descriptors.editing import set_in_list, sort_list
from kernelrank.hipdnn.descriptors.engine import Engine
from kernelrank.hipdnn.descriptors.tree import RANKER_ROLE, ROLES, Descriptor, Tree
from kernelrank.hipdnn.rankers import gbdt
from kernelrank.hipdnn.rankers.runtime import TIME, trained_against

UHD_FILE, MODEL_FILE = "heuristic.uhd.json", "model.bin"

_NAMESPACE = uuid.uuid5(uuid.NAMESPACE_OID, "kernelrank.uhd")


@dataclass(frozen=True)
class Entry:
    """One model, for the UED's list of `role` under the key `arch`. A slot's ranker has no `metric`."""

    role: str
    arch: str
    metric: str
    signature: Sequence[Expr]
    trees: Ensemble
    calibrated: bool
    provenance: Mapping[str, Any]
    also_against: Mapping[str, str] = field(default_factory=dict)


class Form(NamedTuple):
    """How every model of one shipment is written."""

    semantics: int
    compact: bool
    trained_on_arches: Sequence[str]


@dataclass(frozen=True)
class Promotion:
    """`ids` maps each new UHD to the one that it replaces. `files` holds the new models, UHDs and UED."""

    ids: Mapping[str, str | None]
    files: Mapping[Path, bytes]

    @property
    def id(self) -> str:
        """Of the first ranker."""
        return next(iter(self.ids))

    @property
    def replaces(self) -> str | None:
        return self.ids[self.id]


def prepare(engine: Engine, entries: Sequence[Entry], form: Form) -> Promotion:
    """Nothing is written. A UHD's id is a hash of its content, so one model always gives the same files."""
    ids: dict[str, str | None] = {}
    files: dict[Path, bytes] = {}
    text = engine.tree.read(engine.ued.path).decode()
    metrics = {descriptor.id: uhd.stated_metric(descriptor) for descriptor in engine.tree.all("uhd")}
    for entry in entries:
        artifact, content = _documents(engine, entry, form)
        new, old = str(uuid.uuid5(_NAMESPACE, canonical_json(content))), _replaced(engine, entry)
        folder = (
            engine.ued.path.parent
            / HEURISTICS
            / engine.ued.id
            / engine.slot
            / entry.role
            / entry.arch
            / entry.metric
        )
        _refuse_sharing(engine, entry, folder, old)
        ids[new], metrics[new] = old, entry.metric
        files[folder / MODEL_FILE] = artifact
        files[folder / UHD_FILE] = uhd.render(
            {"version": "1.1" if engine.slot else "1.0", "id": new, **content}
        )
        # Upstream's generators compare their output with the UED, and they list no metric first, then by name.
        path = (*engine.list_path(entry.role), entry.arch)
        text = sort_list(set_in_list(text, path, new, old), path, lambda listed: metrics[listed.lower()])
    return Promotion(ids, files | {engine.ued.path: text.encode()})


def _documents(engine: Engine, entry: Entry, form: Form) -> tuple[bytes, dict[str, Any]]:
    """`model.bin`, and the UHD without its version and id."""
    features_hash = uhd.features_hash(entry.signature)
    artifact = gbdt.encode(
        entry.trees, len(entry.signature), features_hash, form.trained_on_arches, form.compact
    )
    kind = f"{entry.role}, " * (entry.role != RANKER_ROLE) + f"{engine.slot}, " * bool(engine.slot)
    metric = {"metric": entry.metric} if entry.metric else {}
    return artifact, {
        "name": f"{engine.name} ({kind}{entry.arch}, kernelrank)",
        "adapter": "tree_data",
        "features_signature": entry.signature,
        "features_hash": features_hash,
        "trained_against": {**trained_against(engine, entry.arch, form.semantics), **entry.also_against},
        "objective": "min" if entry.metric == TIME else "max",
        # Always the logarithm: under `identity`, every score of 0 or less would tie for last.
        "score": {**metric, "calibrated": entry.calibrated, "transform": "log"},
        "tree_data": {"artifact": MODEL_FILE, "hash": hashlib.sha256(artifact).hexdigest()},
        "provenance": entry.provenance,
    }


def _replaced(engine: Engine, entry: Entry) -> str | None:
    listed = [engine.tree.find("uhd", i, engine.ued) for i in engine.bindings(entry.role).get(entry.arch, [])]
    same = [descriptor.id for descriptor in listed if uhd.stated_metric(descriptor) == entry.metric]
    if len(same) > 1:
        raise InputError(
            f"{engine.ued.path} lists {len(same)} models of one metric under {entry.role}.{entry.arch}, "
            "which hipDNN then disables: leave one"
        )
    return same[0] if same else None


def _uses(descriptor: Descriptor, folder: Path) -> bool:
    body = descriptor.data.get("tree_data")
    artifact = descriptor.path.parent / str(body.get("artifact")) if isinstance(body, dict) else None
    return descriptor.path == folder / UHD_FILE or artifact == folder / MODEL_FILE


def _refuse_sharing(engine: Engine, entry: Entry, folder: Path, old: str | None) -> None:
    """One id is one model, so the files that are overwritten must serve nothing else."""
    copies = [ued.path for ued in engine.tree.all("ued") if ued.id == engine.ued.id]
    if len(copies) > 1:
        raise InputError(
            f"{copies[0]} and {copies[1]} are one engine, and hipDNN drops it if they come to differ: "
            "ship into the source tree, and package that again"
        )
    overwritten = {descriptor.id for descriptor in engine.tree.all("uhd") if _uses(descriptor, folder)}
    for ued in engine.tree.all("ued"):
        for slot, role, key, bound in _lists(ued):
            ours = (ued.id, slot, role, key) == (engine.ued.id, engine.slot, entry.role, entry.arch)
            if shared := sorted((bound & overwritten) - ({old} if ours else set())):
                raise InputError(
                    f"the files in {folder} are ranker {shared[0]}, which {ued.path} also lists under "
                    f"{role}.{key}: give that entry files and an id of its own, or unlist it"
                )


def _lists(ued: Descriptor) -> Iterator[tuple[str, str, str, set[str]]]:
    """Each slot, role, arch key and the ids there. It may be another engine's, so nothing is taken for granted."""
    slots = ued.data.get("slots")
    for holder in (
        [ued.data, *(slot for slot in slots if isinstance(slot, dict))]
        if isinstance(slots, list)
        else [ued.data]
    ):
        for role in ROLES:
            lists = holder.get(role)
            for key, ids in lists.items() if isinstance(lists, dict) else ():
                bound = {str(item).lower() for item in (ids if isinstance(ids, list) else [ids])}
                yield "" if holder is ued.data else str(holder.get("name")), role, key, bound


def changes(tree: Tree, files: Mapping[Path, bytes]) -> dict[Path, bytes]:
    return {path: data for path, data in files.items() if not path.is_file() or tree.read(path) != data}


def write_all(files: Mapping[Path, bytes]) -> None:
    """All or none: every file is staged beside its place first, and a failure puts the old ones back."""
    token = secrets.token_hex(6)
    places = {
        path.resolve() if path.name.endswith(".ued.json") else path: data for path, data in files.items()
    }
    staged, kept = ({p: p.with_name(f".{p.name}.{token}.{end}") for p in places} for end in ("new", "old"))
    try:
        with uninterrupted(), ExitStack() as undo:
            for path, data in places.items():
                for folder in reversed([parent for parent in path.parents if not parent.exists()]):
                    folder.mkdir()
                    undo.callback(folder.rmdir)
                undo.callback(staged[path].unlink, missing_ok=True)
                with staged[path].open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                if path.is_file() and not path.is_symlink():  # DVC's links lead to its read-only cache
                    shutil.copymode(path, staged[path])
                if os.path.lexists(path):
                    undo.callback(kept[path].unlink, missing_ok=True)
                    shutil.copy2(path, kept[path], follow_symlinks=False)
            for path in places:
                staged[path].replace(path)
                undo.callback(
                    partial(kept[path].replace, path) if os.path.lexists(kept[path]) else path.unlink
                )
            undo.pop_all()
            for old in kept.values():
                with suppress(OSError):
                    old.unlink()
    except OSError as error:
        raise KernelrankError(
            f"cannot write {path}: {error.strerror}. Nothing was changed; make the tree writable, "
            "or free some space, and ship again"
        ) from error
