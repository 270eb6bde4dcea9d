"""What a reader of timings returns, and what the user may tell it."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Revision
from kernelrank.formats.text import Unread, report_unread

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Imported:
    """The timings of one operation on one device, from one file.

    `rows` has columns of `core.rows.SCHEMA`: at least `problem`, `instance`, `status` and `time_us`.
    `name` is the source's own name for the revision, if it has one. `columns` says how each of the file's
    columns was taken, and `notes` what was assumed. `unread` lists the rows of the file that were left out.
    """

    revision: Revision
    rows: pa.Table
    source: str = ""
    name: str = ""
    columns: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    unread: Sequence[Unread] = ()
    graphs: str = ""  # an export's hipDNN graph files, as the store packs them


@dataclass(frozen=True)
class Options:
    """`device`, `op`, `dtype` and `layout` fill in what a file leaves out.

    `columns` maps a column's name to how it must be taken, and `unit` is that of times whose heading has none.
    A row whose error is over `max_error_pct` is wrong. `fields` are those that the operation is known to have.
    `own` says that rules may compare the problems' values, so that a type must keep its spelling.
    `winners` says that each row is the best instance of its problem, and may have no time.
    `stored` gives the revision of an id, if the store has it.
    """

    device: DeviceInfo | None = None
    op: str | None = None
    dtype: str | None = None
    layout: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    unit: str | None = None
    max_error_pct: float = 5.0
    fields: Collection[str] = ()
    own: bool = False
    winners: bool = False
    stored: Callable[[str], Revision | None] = field(default=lambda name: None, compare=False)


def report(imports: Sequence[Imported]) -> list[Unread]:
    """Warn of what was assumed and of the rows that were not read, and return those."""
    unread = [entry for imported in imports for entry in imported.unread]
    report_unread(unread, limit=5)
    for note in dict.fromkeys(f"{one.source}: {note}" for one in imports for note in one.notes):
        log.warning("%s", note)
    return unread
