"""Following a real MLflow registry, kept in SQLite."""

import pytest

from helpers.serving import ensemble, eventually, gemm, serving, tile_model
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.store.store import Store
from kernelrank.models import load
from kernelrank.models.file import save, with_id
from kernelrank.serving.following import follow_model
from kernelrank.training.registry import model_store, tracking

NAME = "models:/tiles@promoted"
FIRST, SECOND = with_id(tile_model()), with_id(tile_model(trees=ensemble([1.0])))


@pytest.fixture
def store(tmp_path, monkeypatch):
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KERNELRANK_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("KERNELRANK_CACHE", str(tmp_path / "cache"))
    return Store()


def promote(store, model):
    save(model, model_store.model_path(store, model.id))
    assert tracking.move_alias(store, "tiles", model)


def test_a_name_or_a_registry_that_is_not_there_is_named(store):
    with pytest.raises(InputError, match="write models:/NAME@promoted"):
        load("models:/tiles")
    with pytest.raises(KernelrankError, match="set MLFLOW_TRACKING_URI"):
        load(NAME)
    assert not store.root.exists()


def test_load_follows_the_alias_and_keeps_the_last_good_model(store, caplog):
    promote(store, FIRST)
    followed = follow_model(NAME)
    assert load(NAME).id == followed.value.id == FIRST.id
    for absent in ("models:/tile@promoted", "models:/tiles@best"):
        with pytest.raises(InputError, match="has no models:/"):
            load(absent)
    promote(store, SECOND)
    eventually(followed.refresh)
    assert followed.value.id == load(NAME).id == SECOND.id and load("models:/tiles/1").id == FIRST.id
    for artifact in store.root.glob("mlflow/**/model.krm"):
        artifact.write_text("damaged")
    promote(store, FIRST)
    assert load(NAME).id == SECOND.id and "cannot use version 1" in caplog.text
    (store.root / "mlflow.db").unlink()
    assert load(NAME).id == SECOND.id


@pytest.mark.exhaustive
@pytest.mark.parametrize("workers", [1, 2])
def test_serve_follows_the_alias_and_outlives_the_registry(store, workers):
    def settles(server, model):
        eventually(lambda: {server.sort(gemm())["model"] for _ in range(10)} == {model.id})

    promote(store, FIRST)
    with serving(NAME, "--workers", workers) as server:
        assert server.call("/v1/models")[1]["models"][0]["file"] == NAME
        for model in (SECOND, FIRST):
            promote(store, model)
            settles(server, model)
        (store.root / "mlflow.db").unlink()
        eventually(lambda: server.metric("kernelrank_alias_age_seconds") > 5)
        settles(server, FIRST)
    assert server.log.count("last fetched") == 1
    with serving(NAME) as server:
        settles(server, FIRST)
