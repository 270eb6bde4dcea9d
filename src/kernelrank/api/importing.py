"""An import: files of timings are read, bound to descriptors or rules, and put into the store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelrank.core.errors import InputError, brief
from kernelrank.core.store.store import Store
from kernelrank.formats.cells import squash
from kernelrank.formats.text import Unread
from kernelrank.formats.timings.keep import Kept, join, keep
from kernelrank.formats.timings.read import read_timings
from kernelrank.formats.timings.record import Options, report
from kernelrank.formats.timings.rules import attach_rules, declared_fields
from kernelrank.hipdnn.timings.binding import Binder


@dataclass(frozen=True)
class ImportResult:
    """`columns` says, for each file, how each of its columns was taken."""

    kept: list[Kept]
    columns: dict[str, dict[str, str]]
    unread: list[Unread]


def import_files(
    store: Store,
    paths: Sequence[Path],
    options: Options,
    rules: Path | None = None,
    descriptors: Path | None = None,
    engine: str | None = None,
) -> ImportResult:
    options = replace(options, stored=lambda name: store.revision(name) if name in store.ids() else None)
    if rules:
        options = replace(options, fields=declared_fields(rules, options.op), own=True)
    imports = [imported for path in paths for imported in read_timings(path, options)]
    columns: dict[str, dict[str, str]] = {}
    for imported in imports:
        taken = columns.setdefault(imported.source, {})
        taken |= {
            n: how for n, how in imported.columns.items() if taken.get(n, "ignore").startswith("ignore")
        }
    present = {squash(name) for taken in columns.values() for name in taken}
    for name in options.columns:
        if squash(name) not in present:
            raise InputError(
                f"--column names {brief(name)}, but no file has such a column: check its spelling"
            )
    if descriptors:
        imports = list(map(Binder(descriptors, engine), imports))
    groups = join(imports)
    if rules:
        groups = [(attach_rules(rules, revision, members), members) for revision, members in groups]
    unread = report(imports)
    return ImportResult(keep(store, groups), columns, unread)
