"""The `ranker=` of rocKE's `CandidateRegistry.select`, which neither caches its answer nor catches its errors."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from os import PathLike
from typing import Any, TypeVar

from kernelrank.core.errors import InputError
from kernelrank.models import load
from kernelrank.models.model import Model
from kernelrank.rocke.requests import problem_of
from kernelrank.serving.client import Client, EndpointError
from kernelrank.serving.ranker import RETRY_S

Candidate = TypeVar("Candidate")

_MOST_WARNINGS = 16

log = logging.getLogger(__name__)


class Ranker:
    """Orders candidates by `endpoint`, else by `model`, else as rocKE does. A call never raises.

    A model knows a candidate by its name. `problem` turns a request into that model's problem. The last `capacity`
    answers are kept, and a failed endpoint is left alone for ten seconds.
    """

    def __init__(
        self,
        model: Model | str | PathLike[str] | None = None,
        *,
        endpoint: str | Client | None = None,
        problem: Callable[[Any], Mapping[str, Any]] = problem_of,
        timeout_s: float = 1.0,
        capacity: int = 4096,
    ) -> None:
        if isinstance(model, str) and model.startswith(("http://", "https://")) and endpoint is None:
            model, endpoint = None, model
        if model is None and endpoint is None:
            raise InputError("a ranker needs a model, an endpoint or both", "model")
        self._model = model if model is None or isinstance(model, Model) else load(model)
        self._client = Client(endpoint, timeout_s=timeout_s) if isinstance(endpoint, str) else endpoint
        self._problem, self._retry_at, self._warned = problem, 0.0, set[str]()
        self._remote, self._local = lru_cache(capacity)(self._ask), lru_cache(capacity)(self._predict)

    def __call__(self, request: Any, candidates: Sequence[Candidate]) -> tuple[Candidate, ...]:
        """All the candidates, best first. Those that the model does not rank come last, in the order given."""
        try:
            names = tuple(candidate.name for candidate in candidates)  # type: ignore[attr-defined]
            return tuple(candidates[i] for i in self._order(_Request(request), names))
        except Exception as error:
            self._warn("keeping rocKE's own order", error)
            return tuple(candidates)

    def forget(self) -> None:
        """Rank every request afresh, as is needed after the endpoint has changed its model."""
        self._remote.cache_clear()
        self._local.cache_clear()

    def _warn(self, fallback: str, error: Exception) -> None:
        if (message := f"{fallback}: {error}") not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)

    def _order(self, request: "_Request", names: tuple[str, ...]) -> Sequence[int]:
        if self._client is not None:
            try:
                if (order := self._remote(request, names)) is not None:
                    return order
            except _Waiting:
                pass
            except EndpointError as error:
                self._retry_at = time.monotonic() + RETRY_S
                self._warn("the endpoint gave no order, so a local model or else rocKE's own is used", error)
        return range(len(names)) if self._model is None else self._local(request, names)

    def _ask(self, request: "_Request", names: tuple[str, ...]) -> list[int] | None:
        """A refusal is an answer, and is kept. A failure is raised, and so is not."""
        assert self._client is not None
        if time.monotonic() < self._retry_at:
            raise _Waiting
        try:
            return _places(self._client(self._problem(request.value), names), names)
        except InputError as error:
            self._warn(
                "the endpoint refused the request, so a local model or else rocKE's own order is used", error
            )
            return None
        except (LookupError, TypeError) as error:
            raise EndpointError(
                f"{self._client.url} could not be asked, or is not kernelrank: {error!r}"
            ) from error

    def _predict(self, request: "_Request", names: tuple[str, ...]) -> Sequence[int]:
        assert self._model is not None
        try:
            if not (known := [name for name in names if name in self._model.catalog.index]):
                raise InputError(
                    f"the model knows none of the {len(names)} candidates: collect and train again"
                )
            return _places(
                [entry.instance for entry in self._model.sort(self._problem(request.value), known)], names
            )
        except InputError as error:
            self._warn("keeping rocKE's own order", error)
            return range(len(names))


class _Waiting(Exception):
    """The endpoint failed a moment ago."""


class _Request:
    """A key for the cache. A request is a frozen dataclass, but one that holds a list has no hash."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, value
        try:
            self._hash = hash(value)
        except TypeError:
            self._key = repr(value)
            self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Request) and self._key == other._key


def _places(ranked: Sequence[str], names: Sequence[str]) -> list[int]:
    rank = {name: place for place, name in enumerate(ranked)}
    return sorted(range(len(names)), key=lambda i: rank.get(names[i], len(rank)))
