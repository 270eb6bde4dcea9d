"""Models in MLflow's registry, named `models:/NAME@ALIAS` or `models:/NAME/VERSION`. MLflow loads on first use."""

import logging
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.files import cache_dir, digest, write_bytes
from kernelrank.models import file

ID_TAG = "kernelrank_model"
DATABASE = "mlflow.db"

_NAME = re.compile(r"models:/+(?P<name>[^/@]+)(@(?P<alias>[\w-]+)|/(?P<version>\d+))")
_ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # MLflow's codes for a name and for an alias

log = logging.getLogger(__name__)


def is_alias(name: object) -> bool:
    return str(name).startswith("models:")


def sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path.resolve()))}"


def configure_mlflow() -> None:
    """Call this before MLflow is imported."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # By default a server that is down is retried for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # stdout is for results
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")


def first_line(error: BaseException) -> str:
    """MLflow passes on whatever its database driver or HTTP library raises."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def _root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


class Alias:
    """`path` is this machine's copy of the model that was last fetched, which processes share."""

    def __init__(self, name: object) -> None:
        self.name = str(name)
        if not (parts := _NAME.fullmatch(self.name)):
            raise InputError(f"{brief(self.name)} names no model: write models:/NAME@promoted", "model")
        self._parts = parts
        stated = os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("MLFLOW_REGISTRY_URI")
        store = Path(os.environ.get("KERNELRANK_STORE") or "kernelrank-store")
        self._database = None if stated else (store / DATABASE).resolve()
        self._tracking = stated or sqlite_uri(store / DATABASE)
        self._registry = os.environ.get("MLFLOW_REGISTRY_URI") or self._tracking
        self.path = (
            cache_dir().absolute() / "registry" / f"{digest([self._registry, *parts.groups()])}{file.SUFFIX}"
        )
        self._mark = self.path.with_suffix(".checked")
        self._ids: dict[object, str] = {}  # of the versions that this process has downloaded
        self._failure = ""

    @property
    def age_s(self) -> float:
        """Since the registry last confirmed the copy."""
        with suppress(OSError):
            return max(time.time() - self._mark.stat().st_mtime, 0.0)
        return float("inf")

    def open(self) -> Path:
        """The model's file. If the registry is down, it is the last copy, with a warning."""
        try:
            self._fetch()
        except KernelrankError as error:
            if isinstance(error, InputError) or not self.path.exists():
                raise
            self._warn(error)
        return self.path

    def refresh(self) -> None:
        """Bring `path` up to date. Whatever goes wrong, the last copy stays."""
        try:
            self._fetch()
        except KernelrankError as error:
            self._warn(error)
        else:
            if self._failure:
                log.info("%s is followed again", self.name)
            self._failure = ""

    def _warn(self, error: KernelrankError) -> None:
        if not self._failure:
            log.warning("%s%s", error, ". The model that was last fetched is used" * self.path.exists())
        self._failure = str(error)

    def _fetch(self) -> None:
        if self._database and not self._database.exists():  # MLflow would create it
            raise KernelrankError(
                f"{self.name} needs a registry, and there is no {self._database}: set MLFLOW_TRACKING_URI"
            )
        try:
            version = self._version()
            identity = version.version, version.source
            wanted = self._ids.get(identity) or version.tags.get(ID_TAG)
            if not (self.path.exists() and digest(self.path.read_bytes()) == wanted):
                self._ids[identity] = self._download(version)
            self._mark.touch()
        except KernelrankError:
            raise
        except Exception as error:
            where = urlsplit(self._registry)  # without a password
            place = where.netloc.rpartition("@")[2] or where.path[1:]
            if getattr(error, "error_code", None) in _ABSENT:
                raise InputError(
                    f"the registry at {place} has no {self.name}: `kernelrank promote --list` shows the names",
                    "model",
                ) from error
            raise KernelrankError(
                f"cannot fetch {self.name} from {place} ({first_line(_root_cause(error))}): check MLFLOW_TRACKING_URI"
            ) from error

    def _version(self) -> Any:
        configure_mlflow()
        from mlflow import MlflowClient

        client, name = MlflowClient(self._tracking, self._registry), self._parts["name"]
        if self._parts["alias"]:
            return client.get_model_version_by_alias(name, self._parts["alias"])
        return client.get_model_version(name, self._parts["version"])

    def _download(self, version: Any) -> str:
        """Only a whole model replaces the copy. Returns its id."""
        from mlflow.artifacts import download_artifacts

        with tempfile.TemporaryDirectory() as folder:
            try:
                path = Path(download_artifacts(version.source, dst_path=folder, tracking_uri=self._tracking))
                model_id = file.read(path).id
                if version.tags.get(ID_TAG, model_id) != model_id:
                    raise ValueError("it is not the file that was registered")
            except Exception as error:
                cause = first_line(error).replace(f"{folder}/", "")
                raise KernelrankError(
                    f"cannot use version {version.version} of {self.name} ({cause}): "
                    "check that this machine can reach its artifacts, or promote another"
                ) from error
            write_bytes(self.path, path.read_bytes())
        return model_id
