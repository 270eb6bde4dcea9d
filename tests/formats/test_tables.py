import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelrank.core.errors import InputError
from kernelrank.formats import text
from kernelrank.formats.categorical import categorical, cells, first_rows, groups, map_cells, map_rows
from kernelrank.formats.cells import guard, parse_cells, spell, unguard
from kernelrank.formats.tables import read_csv, read_parquet


@pytest.mark.parametrize(
    ("texts", "mark", "values"),
    [
        (["1,5", "1.234", "2"], "", [1.5, 1234, 2]),
        (["1.5", "1,234"], "", [1.5, 1234]),
        (["1.234,5", "1 234,5", "1,2E+03"], "", [1234.5, 1234.5, 1200.0]),
        (["1,234"], ",", [1.234]),
        (["1,234"], ".", [1234]),
        (["4", "N/A", "", "none"], ".", [4, None, None, None]),
        (["relu", "none"], ".", ["relu", "none"]),
        (["TRUE", "false"], ".", [True, False]),
        (["1_0", "0x10", "1e"], ".", ["1_0", "0x10", "1e"]),
    ],
)
def test_cells_are_read_as_people_write_them(texts, mark, values):
    assert parse_cells(texts, mark) == values


def test_a_number_that_reads_both_ways_is_refused_by_column():
    with pytest.raises(InputError, match=r"column 'time'.*'1,234' may have a decimal comma"):
        read_csv("kernel\ttime\na\t1,234\n", "t.tsv").column("time")


@given(st.text("'=+-@1.,e tnoa", max_size=6))
def test_guarded_text_is_no_formula_and_comes_back(label):
    assert not guard(label).startswith(("=", "+", "-", "@", " "))
    assert unguard(guard(label)) == label
    (cell,) = parse_cells([spell(label)], ".")
    assert unguard(cell) == label


@given(
    st.lists(
        st.lists(st.text('ab,;|" \n', min_size=1).map(lambda s: f"x{s}x"), min_size=3, max_size=3), max_size=5
    ),
    st.sampled_from(",;\t|"),
)
def test_csv_agrees_with_the_standard_writer(rows, delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([["p", "q", "r"], *rows])
    sheet = read_csv(out.getvalue(), "t", known={"p", "q", "r"}.__contains__)
    assert sheet.frame(sheet.names).to_numpy().tolist() == rows


def test_rows_keep_their_lines_and_ragged_ones_are_reported():
    sheet = read_csv('Title\n\na,b,c\n1,"two\nlines",3\n\n4,5\na,b,c\n6,7,8\n', "t")
    assert [sheet.place(row) for row in range(len(sheet))] == ["line 4", "line 9"]
    assert list(map(str, sheet.unread)) == ["t, line 7: it has 2 cells, and the header has 3"]


CELLS = st.sampled_from([None, 0, 2**53 + 1, 10**30, 0.5, "", "0", "nan", (), (3, 3), (1, 1)])


def column_of(values):
    return categorical(np.arange(len(values)), values)


@given(st.lists(st.tuples(CELLS, CELLS, st.sampled_from([0, 1, 2**31 - 1])), min_size=1))
def test_groups_are_numbered_in_order_of_appearance(rows):
    a, b, more = zip(*rows, strict=True)
    frame = pd.DataFrame({"a": column_of(a), "b": column_of(b)})
    numbers, distinct = groups(frame, np.array(more)), list(dict.fromkeys(rows))
    assert numbers.tolist() == [distinct.index(row) for row in rows]
    assert list(first_rows(frame, numbers)) == [{"a": a, "b": b} for a, b, _ in distinct]


@given(st.lists(CELLS, min_size=1))
def test_cells_keep_their_types_beside_gaps_and_each_is_mapped_once(values):
    frame, seen = pd.DataFrame({"a": column_of(values)}), []
    assert repr(cells(map_cells(frame["a"], lambda value: seen.append(value) or value))) == repr(values)
    assert seen == list(dict.fromkeys(values))
    assert repr(cells(map_rows(frame, lambda row: row["a"]))) == repr(values)
    assert cells(map_rows(frame[[]], len)) == [0] * len(values)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PK\x03\x04....", "save the sheet as CSV"),
        (b"\x7fELF\x02\x00\x00\xff", "is not text"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress(b"m,n,k\n" * 99, mtime=0)[:-9], "damaged archive"),
        (gzip.compress(b"0" * 5000, mtime=0), "over the limit"),
        (b"0" * 5000, "over the limit"),
    ],
)
def test_what_is_not_usable_text_is_named(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(text, "MAX_BYTES", 4096)
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        text.read_text(tmp_path / "f")


def test_windows_text_is_read_with_a_warning(caplog):
    assert text.as_text("time (µs)".encode("cp1252"), "f") == "time (µs)"
    assert "Windows-1252" in caplog.text


def test_a_cut_parquet_file_is_named():
    with pytest.raises(InputError, match="damaged or incomplete"):
        read_parquet(b"PAR1 and no more", "f")
