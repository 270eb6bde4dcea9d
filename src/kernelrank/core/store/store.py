"""The store: plain parquet under `datasets/revision=<id>/`.

Files appear by rename and parts never change, so many nodes can write to one shared folder without locks.
Names that start with `_` are manifests, which parquet readers pass over.
"""

import math
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import digest, read_json, write_json
from kernelrank.core.records import revision as revision_format
from kernelrank.core.records.revision import Revision
from kernelrank.core.store import parts, withdrawal
from kernelrank.core.store import rows as row_format
from kernelrank.core.store.graphs import GraphFiles
from kernelrank.core.store.withdrawal import Withdrawal

_NAME_FORMAT = "kernelrank-revision-name"
_PROBE_FORMAT = "kernelrank-probe"
_RUN_FORMAT = "kernelrank-run"


class Store:
    def __init__(self, root: str | Path | None = None) -> None:
        self.root = Path(root or os.environ.get("KERNELRANK_STORE") or "kernelrank-store")

    @property
    def graphs(self) -> GraphFiles:
        return GraphFiles(self.root.absolute() / "graphs")

    def folder(self, revision_id: str) -> Path:
        return self.root / "datasets" / f"revision={revision_id}"

    def _manifest(self, revision_id: str) -> Path:
        return self.folder(revision_id) / "_revision.json"

    def add(self, revision: Revision, name: str = "") -> None:
        """Create the revision if it is new, and make it the latest. `name` is another tool's name for it."""
        write_json(self._manifest(revision.id), revision.to_json())
        if name:
            record = {"format": _NAME_FORMAT, "version": 1, "name": name}
            write_json(self.folder(revision.id) / f"_name-{digest(name)}.json", record)

    def ids(self) -> list[str]:
        """Every revision's id. The last is the one that was collected or imported into most recently."""
        manifests = sorted(
            self.root.glob("datasets/revision=*/_revision.json"), key=lambda p: (p.stat().st_mtime_ns, p)
        )
        return [path.parent.name.removeprefix("revision=") for path in manifests]

    def names(self, revision_id: str) -> list[str]:
        paths = sorted(self.folder(revision_id).glob("_name-*.json"))
        return [read_json(path, _NAME_FORMAT, 1)["name"] for path in paths]

    def revision(self, name: str) -> Revision:
        """The revision with this id, unique id prefix or imported name, or `latest`."""
        ids = self.ids()
        if not ids:
            raise InputError(
                f"unknown revision {brief(name)}: the store {self.root} is empty. "
                "Run `kernelrank collect` or `kernelrank import`, or name another with --store"
            )
        found = ids[-1:] if name == "latest" else [i for i in ids if name in self.names(i)]
        found = found or [i for i in ids if name and i.startswith(name)]
        if len(found) != 1:
            cause = "ambiguous" if found else "unknown"
            choices = ", ".join((found or ids)[-5:])
            raise InputError(
                f"{cause} revision {brief(name)} in {self.root}: use `latest` or one of {choices}"
            )
        path = self._manifest(found[0])
        stored = read_json(path, revision_format.FORMAT, revision_format.VERSION)
        try:
            revision = Revision.from_json(stored)
            intact = revision.id == found[0]
        except (LookupError, TypeError, ValueError):
            intact = False
        if not intact:
            raise InputError(f"{path} was altered: restore it, or repeat the collect or import that made it")
        return revision

    def append(self, revision_id: str, rows: pa.Table, part: str | None = None) -> bool:
        """Write `rows` as a new part, and give each an id that is unique in the store.

        Naming the `part`, by a hash of its content, makes this repeatable: False says it was already there.
        """
        if part is not None and part in parts.locate(self.folder(revision_id)):
            return False
        part = part or secrets.token_hex(8)
        numbers = pa.array(np.arange(len(rows))).cast(pa.string())
        ids = pc.binary_join_element_wise(digest([revision_id, part]), numbers, "-")
        parts.write(self.folder(revision_id), part, row_format.conform(rows).set_column(0, "row_id", ids))
        return True

    def read(
        self, revision_id: str, columns: Sequence[str] | None = None, withdrawn: bool = False
    ) -> pa.Table:
        """The revision's rows, in no set order, with columns of `rows.SCHEMA`. `withdrawn` keeps those too."""
        wanted = list(columns or row_format.SCHEMA.names)
        withdrawals = [] if withdrawn else self.withdrawals()
        names = list(dict.fromkeys([*wanted, *(withdrawal.COLUMNS if withdrawals else ())]))
        table = parts.read(self.folder(revision_id), names)
        if withdrawals and (covered := withdrawal.withdrawn(table, withdrawals)).any():
            return table.select(wanted).filter(~covered)
        return table.select(wanted)

    def row(self, row_id: str) -> tuple[str, dict[str, Any]]:
        """The id of the revision that has this row, and the row, withdrawn or not."""
        stem = row_id.partition("-")[0]
        for revision_id in reversed(self.ids()):
            folder = self.folder(revision_id)
            part = next((p for p in parts.locate(folder) if digest([revision_id, p]) == stem), None)
            rows = parts.read_part(folder, part) if part else None
            if rows is not None and (found := rows.filter(pc.equal(rows["row_id"], row_id)).to_pylist()):
                return revision_id, found[0]
        raise InputError(
            f"there is no row {brief(row_id)} in {self.root}: take a row_id from `revisions show` or `export`"
        )

    def compact(self, revision_id: str) -> parts.Compaction:
        return parts.compact(self.folder(revision_id))

    def withdraw(self, what: Withdrawal) -> None:
        record = {"format": withdrawal.FORMAT, "version": withdrawal.VERSION, "rows": asdict(what)}
        write_json(self.root / "datasets" / f"_withdrawn-{digest(record)}.json", record)

    def restore(self, what: Withdrawal) -> None:
        for path, stored in self._withdrawals().items():
            if stored == what:
                path.unlink(missing_ok=True)

    def withdrawals(self) -> list[Withdrawal]:
        return list(self._withdrawals().values())

    def _withdrawals(self) -> dict[Path, Withdrawal]:
        found = {}
        for path in sorted(self.root.glob("datasets/_withdrawn-*.json")):
            stored = read_json(path, withdrawal.FORMAT, withdrawal.VERSION)
            if path.name != f"_withdrawn-{digest(stored)}.json":
                raise InputError(f"{path} was altered: delete it, and withdraw the run again")
            found[path] = Withdrawal(**stored["rows"])
        return found

    def record_run(self, revision_id: str, run: str, options: Mapping[str, Any]) -> None:
        """Keep how a run was made, such as its catalog and its seed, so that its rows can be run again."""
        record = {"format": _RUN_FORMAT, "version": 1, "options": options}
        write_json(self.folder(revision_id) / f"_run-{run}.json", record)

    def run_options(self, revision_id: str) -> dict[str, dict[str, Any]]:
        """What `record_run` kept, by run, oldest first."""
        paths = sorted(self.folder(revision_id).glob("_run-*.json"))
        return {path.stem.removeprefix("_run-"): read_json(path, _RUN_FORMAT, 1)["options"] for path in paths}

    def record_probe(self, revision_id: str, probe_us: float) -> None:
        """Keep a time of the probe kernel, for later runs to tell a slow card by."""
        record = {"format": _PROBE_FORMAT, "version": 1, "probe_us": probe_us}
        write_json(self.folder(revision_id) / f"_probe-{digest(record)}.json", record)

    def best_probe_us(self, revision_id: str) -> float:
        paths = self.folder(revision_id).glob("_probe-*.json")
        return min((float(read_json(path, _PROBE_FORMAT, 1)["probe_us"]) for path in paths), default=math.inf)
