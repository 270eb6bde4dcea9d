"""The launches behind a revision's rows, as `_launches-<run>.jsonl` in its folder.

Only its own run appends to a file, so nodes need no lock. A line that a killed run left unfinished is never read.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelrank.backends.python.launches import Launch
from kernelrank.core.errors import InputError
from kernelrank.core.files import canonical_json, check_format

FORMAT = "kernelrank-launches"
VERSION = 1


class LaunchLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, int] = {}

    def append(self, run: str, problem: str, launches: Mapping[str, Sequence[Launch]]) -> None:
        """`problem` is its key, and `launches` has what one call launched, by the instance's label."""
        if stated := {label: list(map(vars, some)) for label, some in launches.items() if some}:
            record = {"format": FORMAT, "version": VERSION, "problem": problem, "launches": stated}
            with (self._folder / f"_launches-{run}.jsonl").open("a") as file:
                file.write(canonical_json(record) + "\n")

    def files(self) -> list[Path]:
        return sorted(self._folder.glob("_launches-*.jsonl"))

    def read_new(self) -> dict[tuple[str, str], list[Launch]]:
        """By problem key and label, those that this object has not read before."""
        found = {}
        for path in self.files():
            if path.stat().st_size == (start := self._read.get(path, 0)):
                continue
            with path.open("rb") as file:
                file.seek(start)
                *lines, unfinished = file.read().split(b"\n")
                self._read[path] = file.tell() - len(unfinished)
            try:
                for record in map(json.loads, lines):
                    check_format(record, FORMAT, VERSION, path)
                    for label, some in record["launches"].items():
                        found[record["problem"], label] = [
                            Launch(**{**launch, "grid": tuple(launch["grid"])}) for launch in some
                        ]
            except InputError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise InputError(f"{path} is damaged: delete it, which loses no timing") from error
        return found
