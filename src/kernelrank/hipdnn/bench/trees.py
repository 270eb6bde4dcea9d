"""The descriptor tree that a build loads, and private copies of it for hipdnn_bench to run on."""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelrank.core.errors import KernelrankError
from kernelrank.hipdnn.descriptors.catalog import source_kind
from kernelrank.hipdnn.descriptors.engine import Engine
from kernelrank.hipdnn.descriptors.tree import Descriptor, Tree

TREE_VARIABLE = "HIPDNN_DESCRIPTOR_DIR"

_NEEDS_PACKAGING = {"rocke", "hip", "hsaco"}


def loaded_tree(executable: str, plugin_dirs: Sequence[Path]) -> Path | None:
    """The tree that the bench reads if it is left alone."""
    if named := os.environ.get(TREE_VARIABLE):
        return Path(named)
    installed = plugin_dirs or [Path(executable).resolve().parent.parent / "lib" / "hipdnn_plugins"]
    return next((folder for folder in installed if any(folder.rglob("*.ued.json"))), None)


def runnable_tree(engine: Engine, loaded: Path | None) -> tuple[Path, bool]:
    """The tree in which the engine's kernels can run, and whether that is in doubt.

    A source tree has no code, so its kernels run in the `loaded` one. If that is unknown, it can only be tried.
    """
    root = engine.tree.root.resolve()
    if any(source_kind(kernel) in _NEEDS_PACKAGING for kernel in engine.kernels):
        return loaded or root, not loaded
    if loaded and root.is_relative_to(loaded.resolve()):
        return loaded, False
    # hipDNN refuses code from outside its tree, and engines may share a folder of code beside their own.
    named = {
        (k.path.parent, str(s["library"]))
        for k in engine.kernels
        for s in k.sources.values()
        if "library" in s
    }
    libraries = [os.path.normpath(folder.resolve() / name) for folder, name in named if name.startswith("..")]
    return Path(os.path.commonpath([root, *filter(os.path.isfile, libraries)])), False


def only(root: Path) -> dict[str, str | None]:
    """The environment in which hipDNN reads this tree and no other."""
    return {
        TREE_VARIABLE: str(root.absolute()),
        "HIPDNN_DESCRIPTOR_RUNTIME_DIR": None,
        "HIPDNN_DESCRIPTOR_PATH": None,
    }


class Copy:
    """A temporary copy of a tree, which goes when this object does. hipDNN refuses symbolic links out of a tree."""

    def __init__(self, original: Path) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="kernelrank-descriptors-"))
        weakref.finalize(self, _remove, self.root, os.getpid())
        try:
            for folder, _, names in os.walk(original, followlinks=True):
                (target := self.root / Path(folder).relative_to(original)).mkdir(exist_ok=True)
                for name in names:
                    _link_or_copy(Path(folder, name).resolve(), target / name)
        except OSError as error:
            raise KernelrankError(
                f"cannot copy {original} to {self.root} ({error}): set TMPDIR to a folder with room for it"
            ) from error

    def write(self, path: Path, data: bytes) -> None:
        path.unlink(missing_ok=True)  # it may be a hard link to the user's file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def _link_or_copy(source: Path, target: Path) -> None:
    if source.is_file():
        try:
            target.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, target)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker
        shutil.rmtree(folder, ignore_errors=True)


def with_every_knob(root: Path, engine_name: str) -> Copy | None:
    """A copy in which each field of the engine's kernels is a knob, or None if each is one already.

    The bench selects a kernel by its knobs, and lists none at all for a graph on which two share theirs.
    """
    tree = Tree(root)
    exposed = {
        ued.path: _exposed(tree, ued) for ued in tree.all("ued") if ued.name == engine_name and not ued.fault
    }
    if all(exposed.get(ued.path, ued.data) == ued.data for ued in tree.all("ued")):
        return None
    copy = Copy(root)
    for path, document in exposed.items():
        copy.write(copy.root / path.relative_to(root), json.dumps(document).encode())
    return copy


def _exposed(tree: Tree, ued: Descriptor) -> dict[str, Any]:
    def widened(holder: Any) -> dict[str, Any]:
        fields = [field["name"] for field in tree.find("kmd", holder["metadata"], ued).data["fields"]]
        return {**holder, "knobs": list(dict.fromkeys([*holder.get("knobs", ()), *fields]))}

    return (
        {**ued.data, "slots": [*map(widened, ued.data["slots"])]}
        if "slots" in ued.data
        else widened(ued.data)
    )
