"""The store under concurrent writers, readers and compactors, and with files that are damaged."""

import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store import parts
from kernelrank.core.store.store import Store
from kernelrank.core.store.withdrawal import Withdrawal

REVISION = Revision(Catalog("c", "op", (Instance("k"),)), Conditions(DeviceInfo("card")))
ID = REVISION.id


def new_store(root):
    store = Store(root)
    store.add(REVISION)
    return store


@pytest.fixture
def store(tmp_path):
    return new_store(tmp_path)


def rows(*times, **shared):
    columns = {"problem": [f"p{t}" for t in times], "time_us": pa.array(times, pa.float64())}
    return pa.table(columns | {name: [value] * len(times) for name, value in shared.items()})


def times(store):
    return sorted(store.read(ID, ["time_us"])["time_us"].to_pylist())


def everything(store):
    return sorted(store.read(ID).to_pylist(), key=lambda row: row["row_id"])


def files(store):
    return sorted(store.folder(ID).glob("part-*"))


def test_compaction_keeps_every_row_and_its_id_and_stays_plain_parquet(store):
    for i in range(10):
        store.append(ID, rows(i, i + 0.5, host=f"node{i}"), f"named{i}" if i % 2 else None)
    before = everything(store)
    assert store.compact(ID) == parts.Compaction(files_before=10, files_after=1, leftovers=0)
    assert everything(store) == before
    assert len(pq.read_table(store.folder(ID))) == 20
    assert store.row(before[7]["row_id"]) == (ID, before[7])


def test_a_named_part_is_written_once_however_often_it_is_merged(store):
    assert store.append(ID, rows(1), "a")
    for other in (2, 3):
        store.append(ID, rows(other))
        store.compact(ID)
        assert not store.append(ID, rows(1), "a")
    assert times(store) == [1, 2, 3]


def test_merged_files_are_bounded_and_full_ones_are_left_alone(store):
    for i in range(12):
        store.append(ID, rows(i, i + 0.5))
    assert parts.compact(store.folder(ID), most_rows=8).files_after == 3
    written = {path: path.stat().st_ino for path in files(store)}
    parts.compact(store.folder(ID), most_rows=8)
    assert {path: path.stat().st_ino for path in files(store)} == written


@settings(max_examples=15)
@given(st.lists(st.sets(st.integers(0, 5), min_size=1), min_size=1, max_size=4), st.integers(1, 12))
def test_any_overlap_that_rival_or_killed_compactors_leave_counts_once(tmp_path_factory, merges, most_rows):
    store = new_store(tmp_path_factory.mktemp("store"))
    for merged in merges:
        rival = new_store(tmp_path_factory.mktemp("rival"))
        for i in merged:
            rival.append(ID, rows(*[i] * (i % 3)), f"part{i}")
        rival.compact(ID)
        for path in files(rival):
            path.rename(store.folder(ID) / path.name)
    expected = [i for i in sorted(set().union(*merges)) for _ in range(i % 3)]
    assert times(store) == expected
    parts.compact(store.folder(ID), most_rows)
    assert times(store) == expected
    store.compact(ID)
    assert sorted(pq.read_table(files(store))["time_us"].to_pylist()) == expected


@pytest.mark.parametrize("listed", ["the old files", "neither"])
def test_a_reader_whose_listing_a_compaction_overtakes_misses_nothing(store, monkeypatch, listed):
    for i in range(4):
        store.append(ID, rows(i))
    listdir = os.listdir

    def overtaken(folder):
        monkeypatch.setattr(os, "listdir", listdir)
        names = listdir(folder)
        store.compact(ID)
        return names if listed == "the old files" else []

    monkeypatch.setattr(os, "listdir", overtaken)
    assert times(store) == [0, 1, 2, 3]
    assert len(files(store)) == 1


def test_writers_readers_and_compactors_need_no_lock(store):
    written, finished = [], threading.Event()

    def write(first):
        for i in range(first, 120, 2):
            store.append(ID, rows(i))
            written.append(i)

    def read():
        while not finished.is_set():
            known = set(written)
            found = times(store)
            assert len(found) == len(set(found)) and known <= set(found)

    def compact(seed):
        choose = random.Random(seed)
        while not finished.is_set():
            parts.compact(store.folder(ID), choose.randint(2, 40))

    with ThreadPoolExecutor(5) as pool:
        others = [pool.submit(read), pool.submit(compact, 0), pool.submit(compact, 1)]
        try:
            list(pool.map(write, (0, 1)))
        finally:
            finished.set()
        for other in others:
            other.result()
    assert times(store) == list(range(120))


def test_half_written_files_are_never_read_and_old_ones_are_cleared(store):
    store.append(ID, rows(1))
    old, recent = (store.folder(ID) / f".part-{name}.parquet.0.tmp" for name in "ab")
    for path in (old, recent):
        path.write_bytes(files(store)[0].read_bytes()[:100])
    os.utime(old, (0, time.time() - 7200))
    assert times(store) == [1]
    assert store.compact(ID).leftovers == 1
    assert (old.exists(), recent.exists()) == (False, True)


def test_withdrawals_cover_a_run_a_card_or_a_span_and_outlast_compaction(store):
    store.append(ID, rows(1, run="bad"))
    for at in (2, 3, 4):
        store.append(ID, rows(at, run="good", host="a", card="0", measured_at=at))
    store.append(ID, rows(5, run="good", host="b", card="0", measured_at=3))
    whole = Withdrawal("bad", "a typo")
    store.withdraw(whole)
    store.withdraw(Withdrawal("good", "a probe failed", "a", "0", since_ms=3, until_ms=3))
    store.withdraw(Withdrawal("good", "no such host", "c"))
    assert times(store) == [2, 4, 5]
    store.compact(ID)
    assert times(store) == [2, 4, 5]
    store.restore(whole)
    assert times(store) == [1, 2, 4, 5]


def flip_a_time(path):
    column = pq.read_metadata(path).row_group(0).column(4)
    data = bytearray(path.read_bytes())
    data[column.data_page_offset - 3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-20]),
        lambda path: path.write_bytes(b""),
        lambda path: pq.write_table(pq.read_table(path).drop_columns("time_us"), path),
        flip_a_time,
    ],
)
def test_a_damaged_part_is_named_and_never_merged_away(store, damage):
    store.append(ID, rows(1.25, 2.5), "a")
    store.append(ID, rows(3), "b")
    damage(files(store)[0])
    for action in (store.read, store.compact):
        with pytest.raises(InputError, match=r"part-a\.parquet is damaged"):
            action(ID)
    assert len(files(store)) == 2


@pytest.mark.parametrize("merged", [False, True])
def test_no_damaged_byte_gives_another_error_or_other_rows(store, merged):
    store.append(ID, rows(1.25, 2.5), "a")
    if merged:
        store.append(ID, rows(3), "b")
        store.compact(ID)
    (path,), intact, draw = files(store), store.read(ID).to_pylist(), random.Random(0)
    data = path.read_bytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    # A dictionary page's header holds its number of values, and no checksum covers it.
    columns = pq.read_metadata(path).row_group(0)
    headers = [columns.column(i).dictionary_page_offset for i in range(1, 4)]
    flips = [(start + i, 128) for start in headers for i in range(24)]
    flips += [(draw.randrange(end), 1 << draw.randrange(8)) for end in [footer, len(data)] * 75]
    refused = 0
    for place, bit in flips:
        path.write_bytes(data[:place] + bytes([data[place] ^ bit]) + data[place + 1 :])
        try:
            assert store.read(ID).to_pylist() == intact
        except InputError as error:
            assert f"{path.name} is damaged" in str(error) or "upgrade kernelrank" in str(error)
            refused += 1
    assert refused > len(flips) / 2


def test_a_link_to_nowhere_is_no_empty_part(store):
    (store.folder(ID) / "part-a.parquet").symlink_to("gone")
    with pytest.raises(KernelrankError, match=r"part-a\.parquet is listed but cannot be opened"):
        store.read(ID)


def test_newer_formats_ask_for_an_upgrade(store):
    store.append(ID, rows(1))
    (path,) = files(store)
    pq.write_table(
        pq.read_table(path).replace_schema_metadata({"format": "kernelrank-rows", "version": "99"}), path
    )
    with pytest.raises(InputError, match="upgrade kernelrank"):
        store.read(ID)


def test_an_edited_withdrawal_is_refused(store):
    store.withdraw(Withdrawal("run", "why"))
    (path,) = Path(store.root).glob("datasets/_withdrawn-*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rows": 1}))
    with pytest.raises(InputError, match="was altered"):
        store.read(ID)
