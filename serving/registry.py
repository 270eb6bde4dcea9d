"""The models and the policy being served, kept in step with their files and with MLflow's aliases."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.records.catalog import Catalog
from kernelrank.models import load
from kernelrank.models.alias import Alias, is_alias
from kernelrank.models.file import SUFFIX
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy, load_policy
from kernelrank.serving.following import stamp

# A file that is removed and then copied in again must not leave a gap in service.
_MISSING_GRACE_S = 5

log = logging.getLogger(__name__)


class Served(NamedTuple):
    model: Model
    path: Path
    name: str
    loaded_at: float


def _model_paths(source: Path) -> list[Path]:
    """A folder's model files, newest first. A folder that has none may be a tree of descriptors."""
    if not source.is_dir():
        return [source]
    folder = source / "promoted" if (source / "promoted").is_dir() else source
    files = [path for path in folder.glob(f"*{SUFFIX}") if path.is_file() and not path.name.startswith(".")]
    if not files and any(source.rglob("*.ued.json")):
        return [source]
    return sorted(files, key=lambda path: (-path.stat().st_mtime_ns, path))


class Registry:
    """Readers take `models` and `policy` without a lock: `refresh` replaces each in one step.

    `errors` says, for each file that could not be loaded, why. Its last good version is still served.
    `catalog` names a catalog whose instances and rules replace those of the models for its operation.
    `aliases` are followed through their local copies, by path, which `refresh_aliases` keeps up to date.
    If it `waits`, it may start with no model, and a folder or an alias need not exist yet.
    """

    def __init__(
        self,
        sources: Sequence[Path],
        catalog: str | None = None,
        policy: Path | None = None,
        waits: bool = False,
    ) -> None:
        self.served: tuple[Served, ...] = ()
        self.models: tuple[Model, ...] = ()
        self.policy: Policy | None = None
        self.errors: dict[Path, str] = {}
        self.aliases = {alias.path: alias for alias in map(Alias, filter(is_alias, sources))}
        for alias in self.aliases.values():
            (alias.refresh if waits else alias.open)()
        sources = [Alias(source).path if is_alias(source) else source for source in sources]
        self._awaited = {
            path for path in sources if waits and (path in self.aliases or path.suffix != SUFFIX)
        }
        self._sources, self._catalog, self._policy_path = sources, catalog, policy
        self._stamps: dict[Path, object] = {}
        self._missing_since: dict[Path, float] = {}
        self.refresh(quiet=True)
        named = [self.errors[path] for path in (*sources, policy) if path in self.errors]
        if named or not (self.models or waits):
            empty = f"{sources[0]} holds no model: name a {SUFFIX} file, or run `kernelrank promote` first"
            raise InputError(next(iter(named or self.errors.values()), empty))
        for message in self.errors.values():
            log.warning("%s", message)
        if not self.models:
            log.warning("there is no model yet, so sorts are refused and logged until one is promoted")
        elif catalog and not any(self._catalog_for(model) for model in self.models):
            raise InputError(f"catalog {catalog} is for another operation than any model here: name theirs")

    def _catalog_for(self, model: Model) -> Catalog | None:
        if self._catalog is None:
            return None
        from kernelrank.backends.lookup import read_catalog

        catalog = read_catalog(self._catalog, model.devices[0].arch)
        return catalog if catalog.op == model.catalog.op else None

    def _open(self, path: Path) -> Model:
        model = load(path)
        if catalog := self._catalog_for(model):
            model = model.with_catalog(catalog)
        log.debug("%s is scored on the %s path", path, model.scorer)  # prepared before its first request
        return model

    def refresh_aliases(self) -> None:
        """This waits for the network, so it has a thread of its own, and in one process only."""
        for alias in self.aliases.values():
            alias.refresh()

    def refresh(self, quiet: bool = False) -> None:
        """Load whatever changed on disk."""
        served = {entry.path: entry for entry in self.served}
        try:
            present = [source for source in self._sources if source not in self._awaited or source.exists()]
            paths = list(dict.fromkeys(path for source in present for path in _model_paths(source)))
        except OSError:  # a file went away while its folder was listed: look again next time
            return
        watched = [*paths, *filter(None, [self._policy_path])]
        errors = {path: message for path, message in self.errors.items() if path in watched}
        stamps = {path: stamp(path) for path in watched}
        for path in watched:
            alias = self.aliases.get(path)
            if path in self._stamps and stamps[path] == self._stamps[path]:
                continue
            try:
                if path == self._policy_path:
                    self.policy = load_policy(path)
                else:
                    served[path] = Served(
                        self._open(path), path, alias.name if alias else path.name, time.time()
                    )
            except Exception as error:  # whatever is wrong with a new file, the old one must go on serving
                errors[path] = str(error) if isinstance(error, KernelrankError) else f"{path}: {error!r}"
                if not quiet:
                    log.warning("%s. What was loaded before is still served", errors[path])
            else:
                errors.pop(path, None)
                if not quiet:
                    log.info(
                        "loaded %s%s",
                        alias.name if alias else path,
                        f" (model {served[path].model.id})" if path in served else "",
                    )

        now = time.monotonic()
        self._missing_since = {
            path: self._missing_since.get(path, now) for path in served if path not in paths
        }
        lingering = [path for path, since in self._missing_since.items() if now - since < _MISSING_GRACE_S]
        self._stamps, self.errors = stamps, errors
        self.served = tuple(served[path] for path in [*paths, *lingering] if path in served)
        self.models = tuple(entry.model for entry in self.served)
        if self.policy is not None:
            for model in self.models:
                self.policy.matches(model.catalog)
