"""Where the dispatcher's ranking comes from: the endpoint, else a local model, else the catalog."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy
from kernelrank.models.ranking import Ranking
from kernelrank.serving.client import Client, EndpointError

Source = Literal["endpoint", "model", "declared", "cache"]

RETRY_S = 10  # how long a failed endpoint is left alone, so that each new shape does not wait for it
_CHANGEOVER_S = 10  # twice the longest that a worker waits between two looks at its files
_UNCALIBRATED_SHORTLIST = 3
_DECLARED_SHORTLIST = 8
_MAX_LOGGED = 256

log = logging.getLogger(__name__)


class RankedLabels(NamedTuple):
    """Every label passed the built catalog's rules. `model` is empty where no model decided.

    `provisional` says that there is an endpoint, and that its current model did not give this ranking.
    """

    labels: Sequence[str]
    source: Source
    shortlist: int = 1
    model: str = ""
    warnings: tuple[str, ...] = ()
    provisional: bool = False


class _Prediction(NamedTuple):
    """What a model said: labels with the digests it was trained on, and the candidates that it lacks."""

    ranked: list[tuple[str, str]]
    unknown: Sequence[str]
    shortlist: int | None
    model: str
    warnings: Sequence[tuple[str, str]]
    reason: str


class Ranker:
    """One thread calls `rank` at a time. `epoch` goes up when earlier rankings may no longer be the best."""

    def __init__(
        self,
        catalog: Catalog,
        device: DeviceInfo,
        model: Model | None,
        client: Client | None,
        policy: Policy | None,
        constraints: dict[str, Any],
    ) -> None:
        if not catalog.checked:
            raise InputError(
                f"catalog {catalog.name} does not say which problems each instance serves: add rules"
            )
        if model is not None and model.catalog.op != catalog.op:
            raise InputError(
                f"the model ranks {model.catalog.op}, but the catalog is for {catalog.op}", "model"
            )
        self._catalog, self._device, self._model, self._client = catalog, device, model, client
        self._policy, self._constraints = policy, constraints
        # A model without trees applies the rules as fast as any other, and leaves the declared order.
        none = np.zeros(0, dtype=np.int32)
        self._rules = Model(catalog, {}, Ensemble(none, none, np.zeros(0), none, none), ("",), (device,))
        self.epoch = 0
        self._retry_at, self._failure = 0.0, ""
        self._remote_model, self._remote_since = "", 0.0
        self._remote_models: set[str] = set()
        self._logged: set[str] = set()
        if model is not None and (gone := [x for x in model.catalog.labels if x not in catalog.index]):
            self.warn(f"{_some(gone)} in the model but not in the built catalog, and will be skipped")

    def warn(self, message: str, kind: str = "") -> str:
        """Log `message`, unless it or another of its `kind` was logged before."""
        if (kind or message) not in self._logged and len(self._logged) < _MAX_LOGGED:
            self._logged.add(kind or message)
            log.warning("%s", message)
        return message

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def launchable(self, problem: Problem, among: list[str] | None = None) -> Ranking:
        """The instances that serve `problem` within the constraints and the policy, in declared order."""
        if problem.op != self._catalog.op:
            raise InputError(f"the catalog is for {self._catalog.op}, not {brief(problem.op)}", "op")
        if among == []:
            raise InputError(
                f"cannot launch {problem}: the catalog's serves function accepts no config", "problem"
            )
        allowed = self._rules.sort(problem, among, policy=self._policy, **self._constraints)
        if not allowed:
            raise InputError(f"cannot launch {problem}: {allowed.reason}", "problem")
        return allowed

    def rank(self, problem: Problem, allowed: Ranking) -> RankedLabels:
        labels = [entry.instance for entry in allowed]
        warnings: list[str] = []
        ranking = None
        if self._client is not None:
            try:
                prediction = self._ask(self._client, problem, labels)
            except KernelrankError as error:
                fallback = "the local model" if self._model else "the catalog's declared order"
                warnings.append(self.warn(f"using {fallback}, because the endpoint gave no order: {error}"))
            else:
                ranking = self._launchable_part(problem, prediction, "endpoint", labels, warnings)
        if ranking is None and self._model is not None:
            ranking = self._launchable_part(
                problem, _predict(self._model, problem, labels, self._device), "model", labels, warnings
            )
        if ranking is None:
            warnings.append(
                self.warn("no model ranks these kernels, so they go in the catalog's declared order")
            )
            ranking = RankedLabels(labels, "declared", _DECLARED_SHORTLIST)
        if allowed.pinned:
            ranking = ranking._replace(
                labels=list(dict.fromkeys([*allowed.pinned, *ranking.labels])), shortlist=1
            )
        current = ranking.source == "endpoint" and ranking.model == self._remote_model
        provisional = self._client is not None and not current
        return ranking._replace(warnings=tuple(dict.fromkeys(warnings)), provisional=provisional)

    @property
    def waiting(self) -> bool:
        """Whether the endpoint failed so lately that it is not asked."""
        return time.monotonic() < self._retry_at

    def _ask(self, client: Client, problem: Problem, labels: list[str]) -> _Prediction:
        if self.waiting:
            raise EndpointError(self._failure)
        try:
            reply = client.sort(problem.fields, labels, device=asdict(self._device), digests=True)
            prediction = _Prediction(
                [(entry["instance"], str(entry.get("digest", ""))) for entry in reply["ranked"]],
                [*map(str, reply.get("unknown", ()))],
                reply.get("shortlist") and max(int(reply["shortlist"]), 1),
                str(reply["model"]),
                [(str(w["code"]), str(w["message"])) for w in reply.get("warnings", ())],
                str(reply.get("reason", "")),
            )
        except InputError:
            raise
        except (EndpointError, LookupError, TypeError, ValueError) as error:
            known = isinstance(error, EndpointError)
            self._failure = str(error) if known else f"{client.url} sent a reply that is not kernelrank's"
            self._retry_at = time.monotonic() + RETRY_S
            raise EndpointError(self._failure) from error
        if self._model_changed(prediction.model):
            self.epoch += 1
        return prediction

    def _model_changed(self, model: str) -> bool:
        """Workers change over one by one, so a return to an earlier model is a rollback only after a while."""
        before, now = self._remote_model, time.monotonic()
        if model == before or (model in self._remote_models and now < self._remote_since + _CHANGEOVER_S):
            return False
        self._remote_model, self._remote_since = model, now
        self._remote_models.add(model)
        return bool(before)

    def _launchable_part(
        self,
        problem: Problem,
        prediction: _Prediction,
        source: Source,
        labels: list[str],
        warnings: list[str],
    ) -> RankedLabels | None:
        """Keep what the model ranked of the very kernels that are built. Others follow, in declared order."""
        offered, trusted, rebuilt, stale = set(labels), [], [], []
        for label, digest in prediction.ranked:
            if label not in offered:
                stale.append(label)
            elif digest and digest != self._catalog[label].digest:
                rebuilt.append(label)
            else:
                trusted.append(label)
        if stale:
            warnings.append(self.warn(f"{_some(stale)} ranked but cannot be launched here, and skipped"))
        unranked = {*rebuilt, *prediction.unknown}
        if unranked:
            message = (
                f"{_some(sorted(unranked))} new or rebuilt since model {prediction.model} was trained, "
                "and put last: collect and train again"
            )
            warnings.append(self.warn(message, kind=prediction.model))
        if not trusted:
            if not prediction.ranked and not prediction.unknown:
                raise InputError(f"cannot launch {problem}: {prediction.reason}", "problem")
            if unranked:
                labels[:] = [label for label in labels if label in unranked] or labels  # its bans still hold
            return None
        for code, message in prediction.warnings:
            if code == "unknown_candidates":
                continue
            warnings.append(message)
            if source == "endpoint":  # a local model logs its own
                self.warn(message, kind=code)
        ordered = list(dict.fromkeys([*trusted, *(label for label in labels if label in unranked)]))
        return RankedLabels(
            ordered, source, prediction.shortlist or _UNCALIBRATED_SHORTLIST, prediction.model
        )


def _predict(model: Model, problem: Problem, labels: list[str], device: DeviceInfo) -> _Prediction:
    known = model.catalog.index
    ranking = model.sort(problem, [label for label in labels if label in known], device=device)
    ranked = [(label, model.catalog[label].digest) for label, _ in ranking]
    seen = {label for label, _ in ranked}
    return _Prediction(
        ranked, [x for x in labels if x not in seen], ranking.shortlist, model.id, ranking.warnings, ""
    )


def _some(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - 2} more" if labels[2:] else ""
    return f"{', '.join(map(brief, labels[:2]))}{more} {'is' if len(labels) == 1 else 'are'}"
