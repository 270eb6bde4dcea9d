"""The `ranker=` of rocKE's `CandidateRegistry.select`, which neither caches its answer nor catches its errors."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from os import PathLike
from typing import Any, TypeVar

from kernelrank.core.errors import InputError
from kernelrank.models.model import Model
from kernelrank.rocke.requests import problem_of
from kernelrank.serving import forks
from kernelrank.serving.client import Client, EndpointError
from kernelrank.serving.following import REFRESH_S, Periodic, check_seconds
from kernelrank.serving.ranker import RETRY_S
from kernelrank.serving.updates import Updates

Candidate = TypeVar("Candidate")

_MOST_WARNINGS = 16

log = logging.getLogger(__name__)


class Ranker:
    """Orders candidates by `endpoint`, else by `model`, else as rocKE does. A call never raises.

    A model knows a candidate by its name. `problem` turns a request into that model's problem. The last `capacity`
    answers are kept, and a failed endpoint is left alone for ten seconds. Every `refresh_s`, a thread looks for a
    new model or policy, and asks the endpoint again for the answers that are kept.
    """

    def __init__(
        self,
        model: Model | str | PathLike[str] | None = None,
        *,
        endpoint: str | Client | None = None,
        problem: Callable[[Any], Mapping[str, Any]] = problem_of,
        timeout_s: float = 1.0,
        capacity: int = 4096,
        refresh_s: float | None = REFRESH_S,
    ) -> None:
        if isinstance(model, str) and model.startswith(("http://", "https://")) and endpoint is None:
            model, endpoint = None, model
        if model is None and endpoint is None:
            raise InputError("a ranker needs a model, an endpoint or both", "model")
        self._client = Client(endpoint, timeout_s=timeout_s) if isinstance(endpoint, str) else endpoint
        self._updates, self._capacity = Updates(model, None, self._client), capacity
        self._problem, self._retry_at, self._warned = problem, 0.0, set[str]()
        self._remote: dict[_Key, list[int] | None] = {}
        self._local = lru_cache(capacity)(self._predict)
        self._changed, self._follower = False, None
        if refresh_s is not None and self._updates.follows:
            self._follower = Periodic(self._follow, check_seconds(refresh_s, "refresh_s"))
            self._updates.poll()
            self._after_fork()
            forks.watch(self, uses_gpu=False)

    def _after_fork(self) -> None:
        assert self._follower is not None
        self._follower.start()

    def __call__(self, request: Any, candidates: Sequence[Candidate]) -> tuple[Candidate, ...]:
        """All the candidates, best first. Those that the model does not rank come last, in the order given."""
        try:
            names = tuple(candidate.name for candidate in candidates)  # type: ignore[attr-defined]
            return tuple(candidates[i] for i in self._order(_Request(request), names))
        except Exception as error:
            self._warn("keeping rocKE's own order", error)
            return tuple(candidates)

    def forget(self) -> None:
        """Rank every request afresh."""
        self._remote.clear()
        self._local.cache_clear()

    def _follow(self) -> None:
        """After a change it asks twice, since the endpoint's workers change over one by one."""
        again, self._changed = self._changed, self._updates.refresh()
        if self._changed:
            self._retry_at = 0.0
        if self._changed or again:
            try:
                for key in reversed(list(self._remote)):
                    self._keep(key, self._ask(*key))
            except (_Waiting, EndpointError):
                self._changed = True

    def _keep(self, key: "_Key", order: list[int] | None) -> None:
        self._remote[key] = order
        if len(self._remote) > self._capacity:
            with suppress(RuntimeError, StopIteration):  # another thread is doing the same
                self._remote.pop(next(iter(self._remote)), None)

    def _warn(self, fallback: str, error: Exception) -> None:
        if (message := f"{fallback}: {error}") not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)

    def _order(self, request: "_Request", names: tuple[str, ...]) -> Sequence[int]:
        if self._client is not None:
            try:
                try:
                    order = self._remote[request, names]
                except KeyError:
                    self._keep((request, names), order := self._ask(request, names))
                if order is not None:
                    return order
            except _Waiting:
                pass
            except EndpointError as error:
                self._retry_at = time.monotonic() + RETRY_S
                self._warn("the endpoint gave no order, so a local model or else rocKE's own is used", error)
        if self._updates.model is None:
            return range(len(names))
        return self._local(request, names, self._updates.version)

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

    def _predict(self, request: "_Request", names: tuple[str, ...], version: int) -> Sequence[int]:
        """`version` keeps the cache from answering for an earlier model. What the endpoint has banned comes last."""
        model = self._updates.model
        assert model is not None
        try:
            if not (known := [name for name in names if name in model.catalog.index]):
                raise InputError(
                    f"the model knows none of the {len(names)} candidates: collect and train again"
                )
            ranked = model.sort(self._problem(request.value), known, policy=self._updates.policy)
            unknown = [name for name in names if name not in model.catalog.index]
            return _places([*(entry.instance for entry in ranked), *unknown], names)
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


_Key = tuple[_Request, tuple[str, ...]]


def _places(ranked: Sequence[str], names: Sequence[str]) -> list[int]:
    rank = {name: place for place, name in enumerate(ranked)}
    return sorted(range(len(names)), key=lambda i: rank.get(names[i], len(rank)))
