"""The in-process engine, and the nodes that it and each Ray worker serve."""

import logging
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Self

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from privrec.client.app import client_app
from privrec.client.client import Client
from privrec.client.host import Host, Placement
from privrec.core.devices import count_gpus, gpu_fault, why_no_gpu
from privrec.core.errors import StorageError
from privrec.core.messages import CANNOT_RECORD, CLIENT_FAILED
from privrec.core.threads import exact_threads
from privrec.engines.base import (
    FIRST_NODE_ID,
    RUN_ID,
    DirectGrid,
    broken_gpu,
    client_of,
    gpus_for,
    in_turn,
    named_gpus,
    parse_pins,
    raise_if_device_failed,
)
from privrec.privacy.ledger.journal import grouped_syncs
from privrec.privacy.ledger.ledger import Ledger, begin_together

logger = logging.getLogger(__name__)
#: Longer than any run, and short enough for the system's timer.
_LONGEST_SECONDS = 1e8
#: Code that swallows the interruption is interrupted again this often.
_REPEAT_SECONDS = 1.0


class _TimedOut(BaseException):
    """Not an `Exception`, which a client would take for a fault of its model."""


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `_TimedOut` inside, once the time has passed.

    Python handles signals only in the main thread, and not until a compiled call returns.
    """
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    is_armed = True

    def interrupt(*_: object) -> None:
        if is_armed:
            raise _TimedOut

    began, handler = time.monotonic(), signal.signal(signal.SIGALRM, interrupt)
    left, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_SECONDS), _REPEAT_SECONDS)
        yield
    finally:
        is_armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        if left:  # the program's own alarm goes on
            left = max(left - (time.monotonic() - began), 1e-3)
            signal.setitimer(signal.ITIMER_REAL, left, interval)


def timeout_reason(timeout: float | None) -> str:
    return f"it gave no reply in {timeout:g} s (--timeout)"


class Nodes:
    """Some clients of a federation, served by one ClientApp in this process."""

    def __init__(self, app: ClientApp, clients: Iterable[int], total: int) -> None:
        self._app = app
        self.ledgers: dict[int, Ledger] = {}
        self._contexts = {
            FIRST_NODE_ID + client: Context(
                RUN_ID,
                FIRST_NODE_ID + client,
                {"partition-id": client, "num-partitions": total},
                RecordDict(),
                {},
            )
            for client in clients
        }

    @classmethod
    def of(cls, host: Host, placements: Mapping[int, Placement], total: int) -> Self:
        located = {index: (Client(index, host), placements[index]) for index in host.shards}
        app = client_app(lambda context: located[int(context.node_config["partition-id"])])
        nodes = cls(app, host.shards, total)
        nodes.ledgers = {index: client.ledger for index, (client, _) in located.items()}
        return nodes

    def state(self, client: int) -> RecordDict:
        return self._contexts[FIRST_NODE_ID + client].state

    def ledgers_to_charge(self, messages: Iterable[Message]) -> list[Ledger]:
        asked = {client_of(each) for each in messages if "terms" in each.content}
        return [self.ledgers[client] for client in asked & self.ledgers.keys()]

    def answer(
        self, message: Message, timeout: float | None = None, threads: int | None = None
    ) -> Message:
        try:
            with exact_threads(threads), _time_limit(timeout):
                return self._app(message, self._contexts[message.metadata.dst_node_id])
        except _TimedOut:
            return Message(Error(CLIENT_FAILED, timeout_reason(timeout)), reply_to=message)
        except Exception as error:
            return Message(Error(CLIENT_FAILED, repr(error)), reply_to=message)


class LocalGrid(DirectGrid):
    """Calls the ClientApp for each message in turn."""

    #: Clients answer in turn, so all that a wave shares is one wait for their ledgers.
    wave_bytes = 16 * 2**20

    def __init__(self, nodes: Nodes, clients: int) -> None:
        super().__init__(clients)
        self._nodes = nodes

    @classmethod
    def of(cls, host: Host, gpus: str = "auto") -> Self:
        clients = len(host.shards)
        pins = pin_clients(gpus_for(host.settings, gpus), clients)
        placements = {
            client: Placement() if gpu is None else Placement(str(gpu), gpu)
            for client, gpu in enumerate(pins)
        }
        grid = cls(Nodes.of(host, placements, clients), clients)
        grid.has_gpus = any(gpu is not None for gpu in pins)
        return grid

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        messages = list(messages)
        begin_together(self._nodes.ledgers_to_charge(messages))
        with grouped_syncs():  # no reply is handed over before all of their charges are on disk
            replies = [self._nodes.answer(each, timeout, self.fixed_threads) for each in messages]
        for reply in replies:
            # All clients share one disk here, so leaving this one out would not help.
            if reply.has_error() and reply.error.code == CANNOT_RECORD:
                raise StorageError(reply.error.reason)
        raise_if_device_failed(replies)
        return replies

    def node_state(self, client: int) -> RecordDict:
        return self._nodes.state(client)


def pin_clients(spec: str, clients: int) -> list[int | None]:
    """Each client's GPU on this machine, or None for the CPU. Only `none` does not import torch."""
    pins = parse_pins(spec, clients)
    if pins is None:
        return in_turn(list(islice(_working_gpus(), clients)), clients)
    if spec != "none":
        available = count_gpus()
        for gpu in named_gpus(spec, pins, available, "" if available else why_no_gpu()):
            if fault := gpu_fault(f"cuda:{gpu}"):
                raise broken_gpu(gpu, fault)
    return pins


def _working_gpus() -> Iterator[int]:
    for gpu in range(count_gpus()):
        if fault := gpu_fault(f"cuda:{gpu}"):
            logger.warning("GPU %d is left out: %s", gpu, fault)
        else:
            yield gpu
