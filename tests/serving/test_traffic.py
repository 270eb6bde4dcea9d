"""Reports on disk, and what is read from them."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from helpers.serving import H100, MI355X, tile_catalog
from helpers.traffic import batch, shape
from kernelrank.core.errors import InputError
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store.store import Store
from kernelrank.serving.traffic import journal as journals
from kernelrank.serving.traffic.journal import Journal
from kernelrank.serving.traffic.production import Monitor, estimate
from kernelrank.serving.traffic.rows import trusted_rows
from kernelrank.serving.traffic.served import read_served, sources
from kernelrank.training.data.loading import from_rows


def launches(store, **options):
    return {entry.problem.fields["m"]: entry.launches for entry in read_served(store=store, **options)}


def test_a_batch_is_stored_once_across_writers_merges_and_midnight(tmp_path, monkeypatch):
    monkeypatch.setattr(journals, "_MERGE_ABOVE_BYTES", 3000)
    sent = [batch(shape(128, 2), shape(256, 1, {"t16": 2.0, "t32": 1.0})) for _ in range(40)]
    writers, monitor = [Journal(tmp_path) for _ in range(3)], Monitor(Journal(tmp_path))
    assert writers[0].append(sent[0]) and monitor.figures()[0].launches == 3
    with ThreadPoolExecutor(3) as pool:
        stored = list(pool.map(lambda writer: sum(map(writer.append, sent)), writers))
    assert (
        sum(stored) == 39 and sum(s["launches"] == 2 for one in writers[0].read() for s in one["shapes"]) < 30
    )
    real = journals._day
    monkeypatch.setattr(journals, "_day", lambda days_ago=0: real(days_ago - 3))
    assert not any(writers[0].append(one) or Journal(tmp_path).append(one) for one in sent)
    assert launches(tmp_path) == {128: 80, 256: 40} and launches(tmp_path, days=2) == {}
    assert sum(len(s.get("timings", ())) for one in writers[0].read() for s in one["shapes"]) == 80
    assert monitor.figures()[0].launches == 120


def test_a_killed_writer_leaves_nothing_that_counts(tmp_path):
    Journal(tmp_path).append(batch(shape(128)))
    (path,), second = Journal(tmp_path).files("node1"), batch(shape(256))
    with path.open("a") as file:
        file.write(json.dumps(second, separators=(",", ":"))[:-9])
    assert launches(tmp_path) == {128: 1}
    assert Journal(tmp_path).append(second) and launches(tmp_path) == {128: 1, 256: 1}
    path.write_text(path.read_text().replace('"version":1', '"version":99'))
    with pytest.raises(InputError, match="upgrade kernelrank"):
        launches(tmp_path)


def test_served_problems_have_their_launches_and_cost(tmp_path):
    journal = Journal(tmp_path)
    assert read_served(tmp_path) == []
    journal.append(batch(shape(512, 7)))
    for source, time_us in (("a", 10.0), ("b", 11.0), ("bad", 900.0)):
        journal.append(batch(shape(128, 100, {"t16": time_us, "t32": 5.5}), source=source))
    journal.append(batch(shape(64, 5), device=H100))
    first, second = read_served(tmp_path, op="gemm", device=MI355X)
    assert first[1:] == (300, 11.0, {"m1": 0.5}) and second[1:] == (7, None, {})
    assert len(read_served(tmp_path)) == 3 and read_served(tmp_path, op="softmax") == []
    journal.withdraw("bad", "another job shared it")
    assert launches(tmp_path) == {128: 200, 512: 7, 64: 5}
    journal.restore("bad")
    assert launches(tmp_path)[128] == 300 and Store(tmp_path).ids() == []


def test_only_times_that_sources_agree_on_are_trusted(tmp_path):
    journal = Journal(tmp_path)
    revision = Revision(tile_catalog(), Conditions(MI355X, protocol="collect"))
    honest, reversed_ = {"t16": 10.0, "t32": 20.0}, {"t16": 30.0, "t32": 1.0}
    for _ in range(5):  # repeating itself gives a node no more votes
        journal.append(batch(*(shape(m, 1, reversed_) for m in (128, 256, 512)), source="bad"))
    assert trusted_rows(tmp_path, revision) == []
    journal.append(batch(shape(128, 1, honest), shape(256, 1, honest), source="a"))
    journal.append(batch(shape(128, 1, {"t16": 10.5, "t32": 21.0}), source="b"))
    for source in "ab":
        journal.append(batch(shape(1024, 1, honest), source=source, digests={"t16": "rebuilt", "t32": "too"}))
    journal.append(batch(shape(256, 1, honest), source="c", device=H100))
    ((own, rows),) = trusted_rows(tmp_path, revision)
    assert own.conditions.protocol == "reported-dispatcher-1"
    data = from_rows([(own, rows)])
    assert [p.fields["m"] for p in data.problems] == [128] and sorted(data.time_us) == [10.25, 20.5]
    assert data.runs == ("reported-a", "reported-b")
    journal.withdraw("b")
    assert trusted_rows(tmp_path, revision) == []


def test_production_figures_weigh_launches_and_outvote_one_node(tmp_path):
    journal = Journal(tmp_path)
    for source, slow_us in (("a", 20.0), ("b", 20.0), ("bad", 1000.0)):
        hot, fine = shape(128, 30, {"t16": slow_us, "t32": 10.0}), shape(256, 10, {"t16": 5.0, "t32": 9.0})
        journal.append(batch(hot, fine, shape(8192, 10, out_of_range=True), source=source))
    journal.append(batch(shape(128, 1, model="m2")))
    first, second = Monitor(journal).figures()
    assert (first.launches, first.shapes, first.audited_shapes, first.sources) == (150, 3, 2, 3)
    assert (
        first.regret == 0.375 and first.interval[0] < 0.375 < first.interval[1] and first.out_of_range == 0.2
    )
    assert [loss[1:] for loss in first.worst] == [(90, 0.5, 900.0, "t16", "t32")]
    assert (second.model, second.regret, second.interval) == ("m2", None, None)


def test_of_two_nodes_a_loss_names_the_kernel_that_was_faster_on_one(tmp_path):
    journal = Journal(tmp_path)
    for source, other_us in (("a", 11.0), ("b", 5.0)):
        journal.append(batch(shape(128, 1, {"t16": 10.0, "t32": other_us}), source=source))
    (figures,) = Monitor(journal).figures()
    assert [(loss.regret, loss.instance, loss.best) for loss in figures.worst] == [(0.25, "t16", "t32")]


@pytest.mark.parametrize("skew", [0, 1, 2])
@pytest.mark.parametrize("share", [0.01, 0.1])
def test_the_interval_holds_the_true_regret(skew, share):
    rng, hits, widths = np.random.default_rng(0), [], []
    for _ in range(150):
        counts = np.ceil(rng.lognormal(3, skew, 1000)).astype(int)
        regrets = rng.beta(0.3, 3, 1000)
        chosen = np.arange(1000) < 1000 * share
        _, (low, high) = estimate(list(zip(counts[chosen], regrets[chosen], strict=True)), counts)
        hits.append(low <= np.average(regrets, weights=counts) <= high)
        widths.append(high - low)
    assert np.mean(hits) >= 0.92 and np.mean(widths) < (0.4 if share < 0.1 else 0.2)


def test_stored_reports_of_version_1_open_whole():
    store = Path(__file__).parents[1] / "pipeline" / "stored" / "v2" / "reports"
    served = [(entry.problem.fields["m"], *entry[1:]) for entry in read_served(store, days=None)]
    assert served == [(128, 6, 20.0, {"m1": 0.5}), (256, 2, None, {}), (8192, 2, None, {})]
    assert [one[3:] for one in sources(Journal(store), None)] == [
        (10, 4, None),
        (9, 0, "its card was throttled"),
    ]
