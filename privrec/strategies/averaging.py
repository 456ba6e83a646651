"""Federated averaging for clients with unequal privacy budgets. It suits any Flower app."""

import logging
from collections.abc import Callable, Iterable
from typing import ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from privrec.core.errors import InputError
from privrec.core.messages import TRAIN, find_record, from_record, to_record
from privrec.core.seeds import public_rng
from privrec.models.contract import ServerRate
from privrec.privacy.queries import Tensors
from privrec.strategies.nodes import Node, exchange, find_nodes
from privrec.strategies.sampling import Sampler, clients_per_round, draw_clients, load_sampler
from privrec.strategies.weighting import Weighting, load_weighting, mean_weights

logger = logging.getLogger(__name__)


class PrivateFedAvg(Strategy):
    """Samples clients by their ε, averages by inverse variance, and steps with momentum.

    Each client answers `query.profile` with a MetricRecord of `partition-id`, `num-examples`,
    `epsilon` and `noise-std`, and `train` with its new arrays, as for Flower's FedAvg. Clipping,
    noise and accounting are the clients' job: this strategy trusts what they state.
    """

    #: The attributes that a resumed run gets back. A subclass lists only those that it adds.
    checkpointed: ClassVar[tuple[str, ...]] = ("_momentum", "_steps", "_converged")

    def __init__(
        self,
        *,
        fraction: float = 1.0,
        sampler: str | Sampler = "softmax",
        weighting: str | Weighting = "inverse-variance",
        rate: float = 1.0,
        decay: float = 1.0,
        momentum: float = 0.0,
        tolerance: float = 0.0,
        min_nodes: int = 1,
        seed: int = 0,
    ) -> None:
        if not (0 < fraction <= 1 and rate > 0 and 0 < decay <= 1 and 0 <= momentum < 1):
            raise InputError("need 0 < fraction ≤ 1, rate > 0, 0 < decay ≤ 1 and 0 ≤ momentum < 1")
        self.fraction, self.tolerance, self.min_nodes = fraction, tolerance, min_nodes
        self.sampler = load_sampler(sampler) if isinstance(sampler, str) else sampler
        self.weighting = load_weighting(weighting) if isinstance(weighting, str) else weighting
        self.server_rate = ServerRate(rate, decay, momentum)
        self.seed = seed
        #: The clients, in order of partition. Found at the first round.
        self.nodes: list[Node] = []
        #: `start` goes on after this round.
        self.rounds_done = 0
        self._momentum: Tensors = {}
        self._steps: dict[str, int] = {}
        self._converged = False

    def summary(self) -> None:
        names = type(self.sampler).__name__, type(self.weighting).__name__
        logger.info("fraction %g, %s, %s, %s", self.fraction, *names, self.server_rate)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Flower's round loop, with replies streamed into the sum and a stop on convergence."""
        self.summary()
        self.nodes = self.nodes or find_nodes(grid, self.min_nodes, timeout)
        result = Result(arrays=initial_arrays)
        for server_round in range(self.rounds_done, num_rounds + 1):
            if server_round > self.rounds_done:
                if not self.is_needed(server_round):
                    continue
                config = train_config or ConfigRecord()
                arrays, metrics = self.run_round(server_round, result.arrays, config, grid, timeout)
                result.arrays = result.arrays if arrays is None else arrays
                if metrics is not None:
                    result.train_metrics_clientapp[server_round] = metrics
            if evaluate_fn and (figures := evaluate_fn(server_round, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[server_round] = figures
        return result

    def is_needed(self, server_round: int) -> bool:
        return not self._converged

    def run_round(
        self,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        timeout: float,
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        messages = self.configure_train(server_round, arrays, config, grid)
        replies = exchange(grid, messages, arrays.count_bytes(), timeout)
        return self.aggregate_train(server_round, replies)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.nodes = self.nodes or find_nodes(grid, self.min_nodes, timeout=3600)
        epsilons = np.array([node.epsilon for node in self.nodes])
        count = clients_per_round(self.fraction, len(self.nodes))
        rng = public_rng(self.seed, "sampling", server_round)
        chosen = [self.nodes[i] for i in draw_clients(self.sampler, epsilons, count, rng)]
        users, noise_std = np.array([(node.users, node.noise_std) for node in chosen]).T
        weights = mean_weights(self.weighting, users, noise_std)
        self._weights = {node.node_id: w for node, w in zip(chosen, weights, strict=True)}
        self._state = from_record(arrays)
        config = ConfigRecord({**config, "server-round": server_round})
        content = RecordDict({"arrays": arrays, "config": config})
        return [Message(content, node.node_id, TRAIN) for node in chosen]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        state = self._state
        total = {name: np.zeros(tensor.shape) for name, tensor in state.items()}
        weights = []
        for reply in replies:
            try:
                tensors = read_update(reply, {name: t.shape for name, t in state.items()})
            except ValueError as fault:
                logger.warning("node %s is left out: %s", reply.metadata.src_node_id, fault)
                continue
            weights.append(self._weights[reply.metadata.src_node_id])
            for name, tensor in tensors.items():
                total[name] += weights[-1] * tensor
        if not weights:
            return None, None
        change = {name: total[name] / sum(weights) - state[name] for name in state}
        step = self.server_step(change, self.server_rate)
        moved = {name: (state[name] + step[name]).astype(state[name].dtype) for name in state}
        self._converged = self.has_converged(state, moved)
        return to_record(moved), MetricRecord({"clients": len(weights)})

    def server_step(self, change: Tensors, rate: ServerRate) -> Tensors:
        """The step to take for the clients' mean change. Override it for another optimiser."""
        step = {}
        for name, mean in change.items():
            self._momentum[name] = rate.momentum * self._momentum.get(name, 0.0) + mean
            taken = self._steps.get(name, 0)
            step[name] = rate.rate * rate.decay**taken * self._momentum[name]
            self._steps[name] = taken + 1
        return step

    def has_converged(self, before: Tensors, after: Tensors) -> bool:
        """Whether the tensors moved by less than `tolerance` times their norm."""
        if not self.tolerance:
            return False
        moved = sum(np.sum(np.square(after[name] - before[name])) for name in before)
        size = sum(np.sum(np.square(after[name])) for name in before)
        return bool(moved <= self.tolerance**2 * size)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """No client is asked to evaluate: its figures would leave without noise."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None


def read_update(reply: Message, shapes: dict[str, tuple[int, ...]]) -> Tensors:
    """A reply's arrays. Raises `ValueError` with the reason if they cannot be used."""
    if reply.has_error():
        raise ValueError(reply.error.reason)
    try:
        tensors = from_record(find_record(reply.content, ArrayRecord))
    except (TypeError, EOFError):
        raise ValueError("its update cannot be read") from None
    if {name: tensor.shape for name, tensor in tensors.items()} != shapes:
        raise ValueError("its update has the wrong names or shapes")
    if not all(t.dtype.kind in "fiub" and np.isfinite(t).all() for t in tensors.values()):
        raise ValueError("its update is not finite")
    return tensors
