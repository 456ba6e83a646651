"""The Ray engine. Each client lives on one worker, so it keeps its shard and its GPU."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ray
from flwr.app import Error, Message
from ray.exceptions import GetTimeoutError, RayError

from privrec.client.host import Host
from privrec.core.cores import limited_cores
from privrec.core.errors import RunError
from privrec.core.messages import CLIENT_FAILED
from privrec.engines.base import FIRST_NODE_ID, DirectGrid, Nodes
from privrec.engines.placement import pin_clients
from privrec.engines.ray_session import worker_placement

_START_SECONDS = 180


class _Worker:
    def gpu(self) -> tuple[str, int, str]:
        """A key that orders the cluster's GPUs: by machine, then by number."""
        gpu = worker_placement().gpu
        return ray.get_runtime_context().get_node_id(), len(gpu), gpu

    def load(self, host: Host, clients: int, threads: int | None) -> None:
        self._for_life = ExitStack()
        self._for_life.enter_context(limited_cores(threads))
        self._nodes = Nodes.of(host, dict.fromkeys(host.shards, worker_placement()), clients)

    def answer(self, messages: list[Message]) -> list[Message]:
        return [self._nodes.answer(message) for message in messages]


class RayGrid(DirectGrid):
    """Sends each worker all of its clients' messages in one call. Ray must be running."""

    wave_bytes = 64 * 2**20

    def __init__(self, host: Host) -> None:
        super().__init__(len(host.shards))
        self._workers: list[Any] = []
        self._worker_of: dict[int, Any] = {}
        try:
            self._start(host)
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> int:
        return len(set(self._worker_of.values()))

    def close(self) -> None:
        while self._workers:
            ray.kill(self._workers.pop())

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        messages = list(messages)
        batches = defaultdict(list)
        for position, message in enumerate(messages):
            batches[self._worker_of[message.metadata.dst_node_id - FIRST_NODE_ID]].append(position)
        calls = [
            worker.answer.remote([messages[p] for p in batch]) for worker, batch in batches.items()
        ]
        ray.wait(calls, num_returns=len(calls), timeout=timeout)
        replies: dict[int, Message] = {}
        for call, batch in zip(calls, batches.values(), strict=True):
            try:
                answers = ray.get(call, timeout=0)
            except RayError as error:
                lost = Error(
                    CLIENT_FAILED, f"its Ray worker gave no reply ({type(error).__name__})"
                )
                answers = [Message(lost, reply_to=messages[position]) for position in batch]
            replies.update(zip(batch, answers, strict=True))
        return [replies[position] for position in range(len(messages))]

    def _start(self, host: Host) -> None:
        settings, clients = host.settings, len(host.shards)
        free = ray.cluster_resources()
        gpu_count = int(free.get("GPU", 0))
        pins = pin_clients(settings.gpus, clients, lambda: gpu_count)
        pools: dict[int | None, list[Any]] = {}
        if any(gpu is not None for gpu in pins):
            pools.update(enumerate(self._fill_gpus(gpu_count, settings.gpu_fraction)))
        # Each device needs one worker, even where that is more than --cores.
        most = max(1, settings.cores // len(set(pins))) if settings.cores else clients
        pools = {gpu: pool[:most] for gpu, pool in pools.items()}
        if None in pins:
            count = min(pins.count(None), max(1, int(free.get("CPU", 1))), most)
            pools[None] = [self._spawn(num_cpus=1) for _ in range(count)]
        for gpu, pool in pools.items():
            pinned = [client for client in range(clients) if pins[client] == gpu]
            self._worker_of.update({c: pool[i % len(pool)] for i, c in enumerate(pinned)})
        loads, threads = [], settings.cores and max(1, settings.cores // self.workers)
        for worker in self._workers:
            shards = {c: host.shards[c] for c, own in self._worker_of.items() if own is worker}
            if shards:
                loads.append(worker.load.remote(replace(host, shards=shards), clients, threads))
            else:
                ray.kill(worker)
        self._wait_for(loads)

    def _fill_gpus(self, gpu_count: int, fraction: float) -> list[list[Any]]:
        """The workers on each GPU. Ray chooses a worker's GPU, so fill them all, and then ask."""
        per_gpu = int(1 / fraction + 1e-9)
        workers = [self._spawn(num_cpus=0, num_gpus=fraction) for _ in range(gpu_count * per_gpu)]
        pools = defaultdict(list)
        for worker, key in zip(
            workers, self._wait_for([w.gpu.remote() for w in workers]), strict=True
        ):
            pools[key].append(worker)
        return [pools[key] for key in sorted(pools)]

    def _spawn(self, **resources: float) -> Any:
        self._workers.append(ray.remote(_Worker).options(**resources).remote())
        return self._workers[-1]

    @staticmethod
    def _wait_for(calls: list[Any]) -> list[Any]:
        try:
            return ray.get(calls, timeout=_START_SECONDS)
        except GetTimeoutError:
            raise RunError(
                f"Ray's workers did not start in {_START_SECONDS} s: free the cluster's CPUs and "
                "GPUs, or use --gpus none"
            ) from None
        except RayError as error:
            raise RunError(f"a Ray worker could not start: {error}") from None
