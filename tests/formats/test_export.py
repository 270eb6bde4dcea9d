import csv
from datetime import UTC, datetime

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.formats import convolutions
from helpers.interrupts import ctrl_c_after_each_rename
from kernelrank.api.columns import Columns, read_frame
from kernelrank.api.frames import to_sheet
from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Catalog, Instance, Rule
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store import rows as row_format
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.export import write_export
from kernelrank.formats.timings.keep import join, keep
from kernelrank.formats.timings.read import read_timings
from kernelrank.formats.timings.record import Options
from kernelrank.ops.parse import parse_problem

LABELS = [
    "=HYPERLINK(1)",
    "-2+3",
    "@x",
    "'quoted",
    "007",
    "<b>a,b;</b>",
    '$(touch "x")',
    "two\nlines",
    "nan",
    "~1",
]
GEMMS = [parse_problem({"op": "gemm", "dtype": "bf16", "m": m, "n": 2, "k": 3, "lda": 64}) for m in (1, 2)]
SUFFIXES = pytest.mark.parametrize("suffix", ["csv", "parquet"])


def collected(problems):
    """A revision as `collect` makes it, with every status and with knobs named like other columns."""
    rule = Rule({">": ["$n", 0]}, "n must be positive")
    instances = [
        Instance(label, {"tile": i, "k": i % 2, "samples": 1.5, "mode": str(i)}, (rule,), digest=f"d{i}")
        for i, label in enumerate([*LABELS, "never timed"])
    ]
    device = DeviceInfo("Test GPU, rev 2", "gfx950", 256, "SPX", warp_size=64)
    revision = Revision(
        Catalog("test", problems[0].op, tuple(instances), checked=True, roles={"tile_m": "tile"}),
        Conditions(device, "triton 3.6.0", "7.1", "gate-1", "cold", "normal"),
    )
    measurements = [
        Measurement(problem.key, label, status, 1 / 3, 12, 0.01, True, 9, "", "slow-device")
        if status == Status.OK
        else Measurement(problem.key, label, status, reason=f"=it was {status}")
        for problem in problems
        for label, status in zip(LABELS, Status, strict=True)
    ]
    when = datetime(2026, 5, 3, 12, 0, 1, 5000, UTC)
    return revision, row_format.to_table(measurements, run="0123", host="n1", cache="cold", measured_at=when)


def round_trip(path, revision, rows):
    write_export(path, revision, rows, ["their name"])
    (imported,) = read_timings(path)
    assert row_format.conform(imported.rows).to_pylist() == rows.to_pylist()
    assert (imported.revision, imported.name, imported.unread) == (revision, "their name", [])


@SUFFIXES
def test_a_collected_revision_comes_back_whole(tmp_path, suffix):
    round_trip(tmp_path / f"out.{suffix}", *collected(GEMMS))


@SUFFIXES
@settings(max_examples=20)
@given(problems=st.lists(convolutions(), min_size=1, max_size=4))
def test_any_convolutions_come_back(tmp_path_factory, suffix, problems):
    problems = [parse_problem(problem.to_json() | {"op": "conv_dgrad"}) for problem in problems]
    round_trip(tmp_path_factory.getbasetemp() / f"conv.{suffix}", *collected(problems))


@SUFFIXES
@settings(max_examples=40)
@given(
    op=st.sampled_from(["attention", "matmul"]),
    fields=st.lists(
        st.dictionaries(
            st.sampled_from(
                ["seq", "tile", "status", "time_ms", "q.M", "calls", "dtype", "=x", "m", "cache"]
            ),
            st.sampled_from([2, 1024, 0.125, "a", "1", "1,5", "none", "", "-x", "True"]),
            min_size=1,
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_any_named_scalars_come_back(tmp_path_factory, suffix, op, fields):
    problems = [parse_problem({"op": op} | values) for values in fields]
    round_trip(tmp_path_factory.getbasetemp() / f"scalars.{suffix}", *collected(problems))


def test_no_cell_of_a_csv_starts_a_formula(tmp_path):
    write_export(tmp_path / "out.csv", *collected(GEMMS))
    with (tmp_path / "out.csv").open() as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=HYPERLINK(1)" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_a_csv_without_its_companion_keeps_rows_and_knobs_and_says_what_it_lost(tmp_path):
    revision, rows = collected(GEMMS)
    write_export(tmp_path / "out.csv", revision, rows)
    (tmp_path / "out.csv.revision.json").unlink()
    (imported,) = read_timings(tmp_path / "out.csv")
    assert row_format.conform(imported.rows).to_pylist() == rows.to_pylist()
    assert imported.revision.catalog["007"].knobs == revision.catalog["007"].knobs
    assert not imported.revision.catalog.checked and "is missing" in imported.notes[0]


def test_an_edited_device_is_not_passed_off_as_the_old_revision(tmp_path):
    revision, rows = collected(GEMMS)
    write_export(path := tmp_path / "out.csv", revision, rows)
    path.write_text(path.read_text().replace("Test GPU", "Other GPU"))
    (imported,) = read_timings(path)
    assert imported.revision.id != revision.id and "edited" in imported.notes[0]


def test_a_newer_export_is_refused(tmp_path):
    write_export(tmp_path / "out.csv", *collected(GEMMS))
    (tmp_path / "out.csv.revision.json").write_text('{"format": "kernelrank-export", "version": 2}')
    with pytest.raises(InputError, match="upgrade"):
        read_timings(tmp_path / "out.csv")


def test_exports_of_a_growing_store_add_only_their_new_rows(tmp_path):
    revision, rows = collected(GEMMS)
    store, added = Store(tmp_path / "store"), []
    for part, name in ((rows.slice(0, 10), "first.parquet"), (rows, "second.csv"), (rows, "third.parquet")):
        write_export(tmp_path / name, revision, part)
        added.append(keep(store, join(read_timings(tmp_path / name)))[0].added)
    assert added == [10, 10, 0]


def test_the_commands(kernelrank, tmp_path):
    revision, rows = collected(GEMMS)
    store = Store(tmp_path / "kernelrank-store")
    store.add(revision)
    store.append(revision.id, rows)
    assert kernelrank.json("export", "--revision", revision.id[:6], "--out", "o.parquet")["rows"] == 20
    assert {"instance", "status", "time_us", "samples", "m", "tile"} <= set(
        pq.read_schema(tmp_path / "o.parquet").names
    )
    back = kernelrank.json("import", "o.parquet")
    assert (back["revision"], back["added"]) == (revision.id, 0)
    assert ".parquet or .csv" in kernelrank.error("export", "--out", "o.xlsx")


def test_ctrl_c_never_parts_a_csv_from_its_companion(tmp_path):
    with ctrl_c_after_each_rename():
        write_export(tmp_path / "t.csv", *collected(GEMMS))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.csv", "t.csv.revision.json"]


def test_an_export_keeps_its_rules_and_digests_through_pandas(tmp_path):
    revision, rows = collected(GEMMS)
    write_export(tmp_path / "out.parquet", revision, rows)
    frame = pd.read_parquet(tmp_path / "out.parquet").query("m == 1")
    data = read_frame(to_sheet(frame, "frame"), Columns(), Options())
    assert data.catalog[LABELS[0]] == revision.catalog[LABELS[0]]
    frame.to_parquet(tmp_path / "again.parquet", index=False)
    assert read_timings(tmp_path / "again.parquet")[0].revision == revision


def test_a_field_of_both_text_and_numbers_comes_back_through_pandas(tmp_path):
    problems = [parse_problem({"op": "scan", "n": 1, "window": window}) for window in (4, "4", "none")]
    write_export(tmp_path / "out.parquet", *collected(problems))
    frame = pd.read_parquet(tmp_path / "out.parquet")
    assert set(read_frame(to_sheet(frame, "frame"), Columns(), Options()).problems) == set(problems)
    frame.to_parquet(tmp_path / "again.parquet")
    (imported,) = read_timings(tmp_path / "again.parquet")
    assert set(imported.rows["problem"].to_pylist()) == {problem.key for problem in problems}
