"""Files that released versions wrote still open, whole. Never regenerate them: add a folder for a new version."""

import json
import shutil
from pathlib import Path

import pytest

from helpers.faults import stored_rows
from kernelrank.backends.compiled.built import load_built
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.backends.python.launches import Launch
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.rules.attaching import with_file


@pytest.fixture
def v1(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "stored" / "v1", tmp_path / "v1"))


def outcomes(store):
    return sorted(
        (r["problem"], r["instance"], r["status"], r["time_us"], r["samples"]) for r in stored_rows(store)
    )


def test_a_store_with_merged_parts_and_a_withdrawn_run(v1, kernelrank):
    assert Store(v1 / "store").revision("latest").id == "c9b0dd6ae064ab2c"
    assert len(outcomes(v1 / "store")) == 105
    kernelrank("revisions", "withdraw", "20261225-070931-e27bd3", "--undo", "--store", v1 / "store")
    assert len(outcomes(v1 / "store")) == 109
    assert "dfe87c3dfa527460" in kernelrank("promote", "--list", "--store", v1 / "store").stdout


def test_an_export(v1, kernelrank):
    assert kernelrank.json("import", v1 / "export.csv", "--store", "new")["revision"] == "c9b0dd6ae064ab2c"
    assert outcomes(kernelrank.folder / "new") == outcomes(v1 / "store")


def test_a_model(v1):
    model = load(v1 / "store" / "models" / "dfe87c3dfa527460.krm")
    ranked = model.sort({"op": "softmax", "dtype": "fp32", "rows": 50, "columns": 64})
    wanted = json.loads((v1 / "reply.json").read_text())["ranked"]
    assert [(r.instance, r.score) for r in ranked] == [
        (r["instance"], pytest.approx(r["score"])) for r in wanted
    ]


def test_a_catalog_file_and_its_build(v1):
    file, built = read_catalog_file(v1 / "softmax.toml"), load_built(v1 / "built")
    assert (
        file.catalog.labels == built.catalog.labels == Store(v1 / "store").revision("latest").catalog.labels
    )
    assert [step.args for step in file.plans["l8_keep1"]] == [step.args for step in built.plans["l8_keep1"]]


def test_the_launches_of_a_decorated_kernel():
    store = Store(Path(__file__).parent / "stored" / "v2" / "autotune")
    revision = store.revision("latest")
    launches = LaunchLog(store.folder(revision.id)).read_new()
    rows = store.read(revision.id).to_pandas().astype(str).sort_values("instance").to_dict("records")
    assert revision.id == "5e22f90b1a500913"
    assert [launches[row["problem"], row["instance"]] for row in rows] == [
        [Launch("twice", (blocks,))] for blocks in (7, 4, 2)
    ]


def test_winners_their_model_and_its_inferred_rules():
    folder = Path(__file__).parent / "stored" / "v2" / "winners"
    data = load_dataset(Store(folder / "store"), ["latest"], winners=True)
    assert (len(data), len(data.winners)) == (0, 64)
    model = load(folder / "store" / "models" / "f70d204d4735c020.krm")
    ranked = model.sort({"op": "ffn", "tokens": 200, "quant": "fp8"})
    assert [entry.instance for entry in ranked] == ["fp8_m64", "fp8_m16"]
    assert with_file(data, folder / "rules.toml")[0].catalog.inferred == model.catalog.inferred


def test_the_names_that_a_build_bound_for_a_graph():
    files = Store(Path(__file__).parent / "stored" / "v2").graphs
    revision = Revision(Catalog("example:Norm", "graph", (Instance("a"),)), Conditions(DeviceInfo("MI355X")))
    assert files.names(revision, b"{}") == {"graph.node_count": 1, "example.class": 2}
