"""Where the dispatcher's ranking comes from: the endpoint, else a local model, else the catalog."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelrank.core.errors import InputError, KernelrankError, brief
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.model import Model
from kernelrank.models.ranking import WIDE_SHORTLIST
from kernelrank.serving.client import Client, EndpointError
from kernelrank.serving.updates import Updates

Source = Literal["endpoint", "model", "declared", "cache"]

RETRY_S = 10  # how long a failed endpoint is left alone, so that each new shape does not wait for it
_CHANGEOVER_S = 10  # twice the longest that a worker waits between two looks at its files
_UNCALIBRATED_SHORTLIST = 3
_DECLARED_SHORTLIST = 8
_MAX_LOGGED = 256
_FIRST_FEW = WIDE_SHORTLIST  # a launch seldom needs more, and a short ranking is quicker to make and to send

log = logging.getLogger(__name__)


class Allowed(NamedTuple):
    """What may launch, in declared order, under the bans and pins of this `version` of the updates."""

    labels: list[str]
    pinned: Sequence[str]
    version: int


class RankedLabels(NamedTuple):
    """Every label passed the built catalog's rules. `model` is empty where no model decided.

    `provisional` says that there is an endpoint, and that its current model did not give this ranking.
    `version` is that of the updates which it reflects, or -1. A `partial` ranking holds only the first few labels.
    """

    labels: Sequence[str]
    source: Source
    shortlist: int = 1
    model: str = ""
    warnings: tuple[str, ...] = ()
    provisional: bool = False
    version: int = -1
    partial: bool = False
    out_of_range: bool = False


class _Prediction(NamedTuple):
    """What a model said: labels with the digests it was trained on, and the candidates that it lacks."""

    ranked: list[tuple[str, str]]
    unknown: Sequence[str]
    shortlist: int | None
    model: str
    warnings: Sequence[tuple[str, str]]
    reason: str
    policy: str = ""


class Ranker:
    """`epoch` goes up when a reply shows that the endpoint has changed its model."""

    def __init__(
        self,
        catalog: Catalog,
        device: DeviceInfo,
        updates: Updates,
        constraints: dict[str, Any],
    ) -> None:
        if not catalog.checked:
            raise InputError(
                f"catalog {catalog.name} does not say which problems each instance serves: add rules"
            )
        self._catalog, self._device, self._updates, self._client = catalog, device, updates, updates.client
        self._constraints, model = constraints, updates.model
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

    def launchable(self, problem: Problem, among: list[str] | None = None) -> Allowed:
        """The instances that serve `problem` within the constraints and the policy, in declared order."""
        if problem.op != self._catalog.op:
            raise InputError(f"the catalog is for {self._catalog.op}, not {brief(problem.op)}", "op")
        if among == []:
            raise InputError(
                f"cannot launch {problem}: the catalog's serves function accepts no config", "problem"
            )
        version = self._updates.version  # before the policy, which another thread may replace
        allowed = self._rules.sort(problem, among, policy=self._updates.policy, **self._constraints)
        if not allowed:
            raise InputError(f"cannot launch {problem}: {allowed.reason}", "problem")
        return Allowed([entry.instance for entry in allowed], allowed.pinned, version)

    def banned(self, problem: Problem) -> list[str]:
        policy = self._updates.policy
        indices = policy.effects(self._catalog, problem, self._device).banned if policy else ()
        return [self._catalog.labels[index] for index in indices]

    def overrules(self, problem: Problem, labels: Sequence[str]) -> bool:
        """Whether the policy bans one of `labels`, or pins any instance."""
        if (policy := self._updates.policy) is None:
            return False
        banned, pinned = policy.effects(self._catalog, problem, self._device)
        return bool(pinned) or any(self._catalog.index[label] in banned for label in labels)

    def rank(
        self,
        problem: Problem,
        allowed: Allowed,
        whole: bool = False,
        *,
        ask: bool = True,
        quiet: bool = False,
    ) -> RankedLabels:
        """Without `ask`, the endpoint is left out. Unless it is to be `whole`, the ranking may be partial.

        A `quiet` ranking does not log its fallback, since it may never be launched.
        """
        warn = str if quiet else self.warn
        labels, model, version = list(allowed.labels), self._updates.model, allowed.version
        warnings: list[str] = []
        ranking = None
        if self._client is not None and not ask:
            version = -1
        elif self._client is not None:
            try:
                prediction, cut = self._first_few(partial(self._ask, self._client, problem, labels), whole)
            except KernelrankError as error:
                fallback = "the local model" if model else "the catalog's declared order"
                warnings.append(warn(f"using {fallback}, because the endpoint gave no order: {error}"))
            else:
                if not self._updates.agrees(prediction.model, prediction.policy):
                    version = -1
                ranking = self._launchable_part(problem, prediction, "endpoint", labels, warnings)
        if ranking is None and model is not None:
            prediction, cut = self._first_few(partial(_predict, model, problem, labels, self._device), whole)
            ranking = self._launchable_part(problem, prediction, "model", labels, warnings)
        if ranking is None:
            warnings.append(warn("no model ranks these kernels, so they go in the catalog's declared order"))
            ranking, cut = RankedLabels(labels, "declared", _DECLARED_SHORTLIST), False
        if cut:  # the instances that the model lacks do not follow its first few, but all that it ranks
            ranking = ranking._replace(labels=ranking.labels[:_FIRST_FEW])
        known = self._updates.reached or ranking.model == self._remote_model
        return within(ranking, allowed)._replace(
            warnings=tuple(dict.fromkeys(warnings)),
            provisional=self._client is not None and not (ranking.source == "endpoint" and known),
            version=version,
            partial=cut,
        )

    def _first_few(
        self, predict: Callable[[int | None], _Prediction], whole: bool
    ) -> tuple[_Prediction, bool]:
        """The prediction, and whether it is cut short. It is whole where the first few cannot stand for it."""
        prediction = predict(None if whole else _FIRST_FEW)
        if whole or len(prediction.ranked) < _FIRST_FEW:
            return prediction, False
        built = {
            (label, self._catalog[label].digest)
            for label, _ in prediction.ranked
            if label in self._catalog.index
        }
        sound = all(pair in built or not pair[1] for pair in prediction.ranked)
        if sound and (prediction.shortlist or 0) <= _FIRST_FEW:
            return prediction, True
        return predict(None), False

    def stop_waiting(self) -> None:
        self._retry_at = 0.0

    @property
    def waiting(self) -> bool:
        """Whether the endpoint failed so lately that it is not asked."""
        return time.monotonic() < self._retry_at

    def _ask(self, client: Client, problem: Problem, labels: list[str], limit: int | None) -> _Prediction:
        if self.waiting:
            raise EndpointError(self._failure)
        try:
            reply = client.sort(problem.fields, labels, limit, device=asdict(self._device), digests=True)
            prediction = _Prediction(
                [(entry["instance"], str(entry.get("digest", ""))) for entry in reply["ranked"]],
                [*map(str, reply.get("unknown", ()))],
                reply.get("shortlist") and max(int(reply["shortlist"]), 1),
                str(reply["model"]),
                [(str(w["code"]), str(w["message"])) for w in reply.get("warnings", ())],
                str(reply.get("reason", "")),
                str(reply.get("policy", "")),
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
        shortlist = prediction.shortlist or _UNCALIBRATED_SHORTLIST
        outside = any(code == "out_of_range" for code, _ in prediction.warnings)
        return RankedLabels(ordered, source, shortlist, prediction.model, out_of_range=outside)


def within(ranking: RankedLabels, allowed: Allowed) -> RankedLabels:
    """The ranking without what may not launch, and with the pinned instances first."""
    labels = dict.fromkeys([*allowed.pinned, *filter(set(allowed.labels).__contains__, ranking.labels)])
    return ranking._replace(labels=list(labels), shortlist=1 if allowed.pinned else ranking.shortlist)


def _predict(
    model: Model, problem: Problem, labels: list[str], device: DeviceInfo, limit: int | None
) -> _Prediction:
    known = model.catalog.index
    ranking = model.sort(problem, [label for label in labels if label in known], limit, device=device)
    ranked = [(label, model.catalog[label].digest) for label, _ in ranking]
    seen = known if len(ranked) == limit else {label for label, _ in ranked}
    return _Prediction(
        ranked, [x for x in labels if x not in seen], ranking.shortlist, model.id, ranking.warnings, ""
    )


def _some(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - 2} more" if labels[2:] else ""
    return f"{', '.join(map(brief, labels[:2]))}{more} {'is' if len(labels) == 1 else 'are'}"
