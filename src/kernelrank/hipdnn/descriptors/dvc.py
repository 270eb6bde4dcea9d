"""Parts of a descriptor tree that DVC keeps in place of git."""

from dataclasses import dataclass
from pathlib import Path
from shlex import quote

import yaml

from kernelrank.core.errors import InputError
from kernelrank.core.files import read_bytes

HEURISTICS = "heuristics"


@dataclass(frozen=True)
class Tracked:
    """`pointer` is the `.dvc` file that stands for `path`. `files` is how many it holds, 0 if not stated."""

    pointer: Path
    path: Path
    files: int

    @property
    def present(self) -> int:
        return sum(part.is_file() for part in self.path.rglob("*")) + self.path.is_file()


def tracked(folder: Path) -> list[Tracked]:
    """What the pointers under `folder` track, and any pointer beside or above it that tracks it whole."""
    outer = (parent.with_name(parent.name + ".dvc") for parent in folder.resolve().parents if parent.name)
    beside = folder.resolve().parent / f"{folder.resolve().name}.dvc"
    found = []
    for pointer in (p for p in [*sorted(folder.rglob("*.dvc")), beside, *outer] if p.is_file()):
        try:
            for out in yaml.safe_load(read_bytes(pointer))["outs"]:
                found.append(Tracked(pointer, pointer.parent / out["path"], int(out.get("nfiles", 0))))
        except (yaml.YAMLError, LookupError, TypeError, ValueError):
            raise InputError(f"{pointer} is not a valid DVC pointer: restore it with git") from None
    return found


def require_pulled(folder: Path, models: bool = True) -> None:
    """With files missing, kernels would go unseen, and `dvc add` would drop them for everyone."""
    for item in tracked(folder):
        needed = models or HEURISTICS not in item.path.parts
        if needed and item.present < max(item.files, 1):
            state = f"has {item.present} of its {item.files} files" if item.present else "was not pulled"
            raise InputError(
                f"{item.path} is kept in DVC and {state}: run `dvc pull {quote(str(item.pointer))}`"
            )
