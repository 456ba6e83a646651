"""One round's exchanges: from its plan to the weighted sum of the clients' updates."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from privrec.core.errors import RunError
from privrec.core.messages import TRAIN, TRAIN_SECURE, RoundConfig, find_record
from privrec.privacy.plan import RoundPlan
from privrec.privacy.secure_sum import (
    INPUT_STAGE,
    STAGES,
    FixedPoint,
    Payload,
    TooFewSurvivorsError,
    Topology,
    secure_sum,
)
from privrec.strategies.averaging import read_update
from privrec.strategies.nodes import Node, exchange
from privrec.strategies.unmasked import UnmaskedSums


@dataclass
class Collector:
    """Gathers one round, and keeps track of who did what in it."""

    plan: RoundPlan
    config: RoundConfig
    state: ArrayRecord
    nodes: Sequence[Node]
    sums: UnmaskedSums = field(default_factory=UnmaskedSums)
    #: The clients whose updates are in the sum.
    included: list[int] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)
    devices: dict[int, tuple[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._config_record = self.config.to_record()
        self._clients = {self.nodes[client].node_id: client for client in self.plan.weights}
        self._tags: dict[int, str] = {}

    def requests(self) -> Iterator[Message]:
        """The requests of a round without masks."""
        clients = self._wanted(self.plan.weights)
        return (self._request(client, TRAIN, with_state=True) for client in clients)

    def sum_replies(self, replies: Iterable[Message]) -> np.ndarray:
        """The weighted sum of the replies to `requests`. Raises `RunError` if too few came."""
        size, is_secure = self.plan.query.size, bool(self.config.clients)
        total: np.ndarray = np.zeros(size, np.uint64 if is_secure else np.float64)
        for reply in replies:
            client = self._note(reply)
            try:
                update = read_update(reply, {"update": (size,)})["update"]
                if (update.dtype == np.uint64) != is_secure:
                    raise ValueError("its update has the wrong type")
            except ValueError as fault:
                self.faults[client] = str(fault)
                continue
            weight = 1 if is_secure else self.plan.weights[client]
            total += update if weight == 1 else np.float64(weight) * update
            self.included.append(client)
        if not is_secure:
            if not self.included:
                raise RunError("no client sent an update")
            return total
        if len(self.included) < (needed := self._topology().min_survivors):
            raise TooFewSurvivorsError(f"{len(self.included)} clients answered, of {needed} needed")
        self._admit(self.included)
        return FixedPoint(self.config.bound).decode(total)

    def sum_masked(self, grid: Grid, timeout: float) -> np.ndarray:
        """The weighted sum by secure aggregation. Raises `RunError` if it releases nothing."""
        size = self.plan.query.size

        def ask(stage: str, payloads: dict[int, Payload]) -> Iterator[tuple[int, Payload]]:
            is_input = stage == INPUT_STAGE
            clients = self._wanted(payloads) if is_input else list(payloads)
            heading = {"stage": stage}
            if stage == STAGES[-1]:
                heading["summed"] = self._admit(clients)

            def request(client: int) -> Message:
                message = self._request(client, TRAIN_SECURE, with_state=is_input)
                message.content["secure"] = ConfigRecord({**heading, **payloads[client]})
                return message

            for reply in exchange(grid, map(request, clients), 8 * size * is_input, timeout):
                client = self._note(reply)
                if reply.has_content():
                    yield client, dict(find_record(reply.content, ConfigRecord, "secure"))  # type: ignore[arg-type]

        summed = secure_sum(self._topology(), self.plan.query.name, size, ask)
        self.included = list(summed.included)
        for client in set(self.plan.weights) - set(self.included):
            self.faults.setdefault(client, "its reply was malformed")
        return FixedPoint(self.config.bound).decode(summed.total)

    def _wanted(self, clients: Iterable[int]) -> list[int]:
        """Whom to ask for an input. A sum that was opened before can only be repeated."""
        earlier, clients = self.sums.latest(self.config.server_round), list(clients)
        if earlier is None:
            return clients
        absent = (client for client in clients if client not in earlier)
        self.faults.update(dict.fromkeys(absent, "it missed this round before the run stopped"))
        return [client for client in clients if client in earlier]

    def _admit(self, clients: Iterable[int]) -> str:
        """Record the sum of these clients' inputs before it is opened. Returns its digest."""
        summed = {client: self._tags.get(client, "") for client in sorted(clients)}
        self.sums.admit(self.config.server_round, summed)
        return hashlib.sha256(json.dumps(summed).encode()).hexdigest()

    def _topology(self) -> Topology:
        allowance = self.plan.allowance
        return Topology(self.config.clients, allowance.dropouts, allowance.colluders)

    def _request(self, client: int, message_type: str, with_state: bool) -> Message:
        content = RecordDict({"config": self._config_record})
        if with_state:
            content["arrays"] = self.state
            if terms := self.plan.terms.get(client):
                content["terms"] = ConfigRecord(
                    {"scale": terms.noise_scale, "weight": terms.weight}
                )
        return Message(content, self.nodes[client].node_id, message_type)

    def _note(self, reply: Message) -> int:
        client = self._clients[reply.metadata.src_node_id]
        if reply.has_error():
            self.faults[client] = reply.error.reason or "it failed"
        elif place := find_record(reply.content, ConfigRecord, "config"):
            self.devices[client] = (str(place.get("device", "")), str(place.get("gpu", "")))
            self._tags[client] = str(place.get("tag", ""))
        return client
