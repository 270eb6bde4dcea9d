"""MLflow: a run for each training, and a registered model for each operation and device.

The store is the record that counts. If MLflow cannot be reached, a warning says so and nothing else is lost.
"""

import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kernelrank.core.store.store import Store
from kernelrank.models.alias import DATABASE, ID_TAG, configure_mlflow, first_line, sqlite_uri
from kernelrank.models.model import Model
from kernelrank.training.registry import model_store

log = logging.getLogger(__name__)

EXPERIMENT = "kernelrank"
ALIAS = "promoted"


@contextmanager
def or_warn(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("MLflow did not record %s (%s): check $MLFLOW_TRACKING_URI", what, first_line(error))


def tracking_uri(store: Store) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(store.root / DATABASE)


def _create_database(path: Path) -> None:
    """MLflow takes seconds to make its tables, and can never open a database that it left half made."""
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory(
        prefix=".mlflow-", dir=path.parent, ignore_cleanup_errors=True
    ) as folder:
        scratch = Path(folder) / path.name
        MlflowClient(sqlite_uri(scratch), sqlite_uri(scratch)).search_registered_models()
        if not path.exists():  # another command may have been quicker
            scratch.replace(path)


class Tracker:
    def __init__(self, store: Store) -> None:
        configure_mlflow()
        from mlflow import MlflowClient

        root, uri = store.root.resolve(), tracking_uri(store)
        if not os.environ.get("MLFLOW_TRACKING_URI") and not (root / DATABASE).exists():
            _create_database(root / DATABASE)
        self.client = MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
        # A server keeps artifacts itself. A bare database would put them in the working directory.
        self._artifacts = (root / "mlflow").as_uri() if uri.startswith("sqlite:") else None

    def experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        found = self.client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self.client.create_experiment(name, self._artifacts))

    def run(self, model: Model, path: Path, report: str | None = None) -> Any:
        run = self.client.create_run(self.experiment(), tags={ID_TAG: model.id}, run_name=model.id).info
        status = "FAILED"
        try:
            self._log(run.run_id, model, path, report)
            status = "FINISHED"
        finally:
            self.client.set_terminated(run.run_id, status)
        return run

    def _log(self, run_id: str, model: Model, path: Path, report: str | None) -> None:
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        settings = {k: v for k, v in model.training.items() if k not in ("importance", "curve", "runs")}
        settings |= {"op": model.catalog.op, "revisions": " ".join(model.revisions)}
        settings |= {"devices": "; ".join(map(str, model.devices))}
        figures = flat(model.evaluation)
        metrics = [Metric(name, v, now, 0) for name, v in figures.items() if isinstance(v, int | float)]
        metrics += [
            Metric("validation_regret", v, now, trees) for trees, v in model.training.get("curve", ())
        ]
        params = [Param(name, str(value)[:500]) for name, value in flat(settings).items()]
        self.client.log_batch(run_id, metrics, params)
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "model.krm").write_bytes(path.read_bytes())
            if report is not None:
                (Path(folder) / "report.html").write_text(report, encoding="utf-8")
            self.client.log_artifacts(run_id, folder)

    def find_version(self, slot: str, model: Model) -> str | None:
        found = self.client.search_model_versions(f"name = '{slot}' and tags.{ID_TAG} = '{model.id}'")
        return str(found[0].version) if found else None

    def register(self, slot: str, model: Model, run: Any) -> str:
        if not self.client.search_registered_models(f"name = '{slot}'"):
            self.client.create_registered_model(slot)
        source, tags = f"{run.artifact_uri}/model.krm", {ID_TAG: model.id}
        return str(self.client.create_model_version(slot, source, run.run_id, tags).version)


def flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested figures under dotted names, spelt with the characters that MLflow allows."""
    found: dict[str, Any] = {}
    for key, value in tree.items():
        name = prefix + "".join(c if c.isascii() and c.isalnum() else "_" for c in key)[:60]
        if key == "interval":
            value = {"low": value[0], "high": value[1]}
        found |= flat(value, name + ".") if isinstance(value, Mapping) else {name: value}
    return found


def record_run(store: Store, model: Model, path: Path, report: str | None) -> str | None:
    """Log the parameters, metrics, report and file of a trained model. Returns the run's id."""
    with or_warn("the run"):
        tracker = Tracker(store)
        run = tracker.run(model, path, report)
        for slot in (model_store.slot(store, model.catalog.op, device) for device in model.devices):
            if tracker.find_version(slot, model) is None:
                tracker.register(slot, model, run)
        return str(run.run_id)
    return None


def move_alias(store: Store, slot: str, model: Model) -> str | None:
    """Point the slot's alias at a model in the store, registering it if need be. Returns its version."""
    with or_warn("the promotion"):
        tracker = Tracker(store)
        if (version := tracker.find_version(slot, model)) is None:
            version = tracker.register(
                slot, model, tracker.run(model, model_store.model_path(store, model.id))
            )
        tracker.client.set_registered_model_alias(slot, ALIAS, version)
        return version
    return None
