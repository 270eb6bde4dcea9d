"""The models, bans and pins that are in force for one client: its own files', and its endpoint's."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from typing import Any

from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.files import digest
from kernelrank.core.records.device import DeviceInfo
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy, parse_policy
from kernelrank.serving.client import Client
from kernelrank.serving.following import follow_model, follow_policy
from kernelrank.serving.winners import Winners

log = logging.getLogger(__name__)


class Updates:
    """`version` goes up after each change. One thread refreshes, and any may read.

    `model` is the local one. `policy` joins the local file's entries and the endpoint's, which so hold in a
    fallback too. `reached` says that the endpoint has given its state, which an older server cannot.
    With `op`, a model of another operation is refused. `winners` keeps the endpoint's policy across processes.
    """

    def __init__(
        self,
        model: Model | str | PathLike[str] | None,
        policy: str | PathLike[str] | None,
        client: Client | None = None,
        op: str = "",
        device: DeviceInfo | None = None,
        winners: Winners | None = None,
    ) -> None:
        def check(found: Model) -> None:
            if op and found.catalog.op != op:
                raise InputError(f"the model ranks {found.catalog.op}, but the catalog is for {op}", "model")

        self._model, self._policy = follow_model(model, check), follow_policy(policy)
        self.client, self._winners, self._query = client, winners, (op, asdict(device) if device else None)
        self.follows = client is not None or self._model.follows or self._policy.follows
        self.version, self.reached, self._down = 0, False, False
        self._state: dict[str, Any] | None = None
        self._remote_models: list[str] = []
        self._remote_policy = self._parse(winners.last_policy(client.url) if client and winners else {})
        self._publish()

    @property
    def model_id(self) -> str:
        """Of the model that ranks now. It is empty if that is not known."""
        if self.client is not None:
            return "".join(self._remote_models[:1])
        return self.model.id if self.model else ""

    def agrees(self, model_id: str, policy_id: str) -> bool:
        """Whether a reply is of the state that was last polled. Workers change over one by one."""
        return not self.reached or (model_id in self._remote_models and policy_id == self._remote_policy.id)

    def _parse(self, tables: Mapping[str, Any]) -> Policy:
        try:
            return parse_policy(tables, "the endpoint's policy", quiet=True)
        except InputError as error:
            log.warning(
                "only the endpoint can apply its bans and pins, so upgrade kernelrank here: %s", error
            )
            return Policy((), tables, digest(tables))

    def _publish(self) -> None:
        own = self._policy.value
        entries = (*(own.entries if own else ()), *self._remote_policy.entries)
        self.model, self.policy = self._model.value, Policy(entries) if entries else None
        self.version += 1

    def refresh(self) -> bool:
        """Whether anything changed. The policy file comes first, since the other two may wait for a network."""
        version = self.version
        if self._policy.refresh():
            self._publish()
        self.poll()
        if self._model.refresh():
            self._publish()
        return self.version != version

    def poll(self) -> None:
        """An endpoint that is back counts as a change, which ends the fallbacks."""
        if self.client is None:
            return
        try:
            state = self.client.state(*self._query)
        except KernelrankError as error:
            if self.reached and not self._down:
                log.warning("promotions and bans do not arrive until the endpoint is back: %s", error)
            self._down = True
            return
        back, self._down, self.reached = self._down, False, state is not None
        if state == self._state and not (back and state):
            return
        self._state, tables = state, state["policy"] if state else {}
        self._remote_models = [*map(str, state["models"])] if state else []
        if tables != self._remote_policy.tables:
            self._remote_policy = self._parse(tables)
            if self._winners is not None:
                self._winners.keep_policy(self.client.url, tables)
        self._publish()
