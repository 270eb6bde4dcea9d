"""The store: plain parquet under `datasets/revision=<id>/`.

Files appear by rename and parts never change, so many nodes can write to one shared folder without locks.
Names that start with `_` are manifests, which parquet readers pass over.
"""

import math
import os
import secrets
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kernelrank.core import revision as revision_format
from kernelrank.core import rows as row_format
from kernelrank.core import withdrawal
from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import atomic_path, check_format, digest, read_json, write_json
from kernelrank.core.revision import Revision
from kernelrank.core.withdrawal import Withdrawal

_NAME_FORMAT = "kernelrank-revision-name"
_PROBE_FORMAT = "kernelrank-probe"


class Store:
    def __init__(self, root: str | Path | None = None) -> None:
        self.root = Path(root or os.environ.get("KERNELRANK_STORE") or "kernelrank-store")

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
        part = part or secrets.token_hex(8)
        if part in self._parts(revision_id):
            return False
        numbers = pa.array(np.arange(len(rows))).cast(pa.string())
        ids = pc.binary_join_element_wise(digest([revision_id, part]), numbers, "-")
        with atomic_path(self.folder(revision_id) / f"part-{part}.parquet") as scratch:
            pq.write_table(row_format.conform(rows).set_column(0, "row_id", ids), scratch, compression="zstd")
        return True

    def _parts(self, revision_id: str) -> dict[str, Path]:
        paths = sorted(self.folder(revision_id).glob("part-*.parquet"))
        return {path.stem.removeprefix("part-"): path for path in paths}

    def read(self, revision_id: str, columns: Sequence[str] | None = None) -> pa.Table:
        """The revision's rows that are not withdrawn, in no set order, with columns of `rows.SCHEMA`."""
        wanted, withdrawals = list(columns or row_format.SCHEMA.names), self.withdrawals()
        names = list(dict.fromkeys([*wanted, *(withdrawal.COLUMNS if withdrawals else ())]))
        tables = [_read_part(path, names) for path in self._parts(revision_id).values()]
        table = pa.concat_tables(tables or [row_format.SCHEMA.empty_table().select(names)]).combine_chunks()
        if withdrawals:
            table = table.filter(pc.invert(withdrawal.withdrawn(table, withdrawals)))
        return table.select(wanted)

    def withdraw(self, what: Withdrawal) -> None:
        record = {"format": withdrawal.FORMAT, "version": withdrawal.VERSION, "rows": asdict(what)}
        write_json(self.root / "datasets" / f"_withdrawn-{digest(record)}.json", record)

    def withdrawals(self) -> list[Withdrawal]:
        paths = sorted(self.root.glob("datasets/_withdrawn-*.json"))
        return [
            Withdrawal(**read_json(path, withdrawal.FORMAT, withdrawal.VERSION)["rows"]) for path in paths
        ]

    def record_probe(self, revision_id: str, probe_us: float) -> None:
        """Keep a time of the probe kernel, for later runs to tell a slow card by."""
        record = {"format": _PROBE_FORMAT, "version": 1, "probe_us": probe_us}
        write_json(self.folder(revision_id) / f"_probe-{digest(record)}.json", record)

    def best_probe_us(self, revision_id: str) -> float:
        paths = self.folder(revision_id).glob("_probe-*.json")
        return min((float(read_json(path, _PROBE_FORMAT, 1)["probe_us"]) for path in paths), default=math.inf)


def _read_part(path: Path, columns: list[str]) -> pa.Table:
    try:
        with pq.ParquetFile(path) as part:
            stated = part.schema_arrow.metadata or {}
            header = {
                "format": stated.get(b"format", b"").decode(),
                "version": int(stated.get(b"version", 0)),
            }
            check_format(header, row_format.FORMAT, row_format.VERSION, path)
            return part.read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is damaged: restore it, or move it away and collect its rows again"
        ) from error
