"""The ClientApp: Flower messages in and out of a `Client`."""

import json
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from privrec.client.client import Client
from privrec.client.host import Host, Placement
from privrec.client.trials import try_model, try_query
from privrec.core.devices import CPU, full_precision
from privrec.core.errors import BudgetExceededError, DeviceError, InvalidStateError, StorageError
from privrec.core.messages import (
    BUDGET_REFUSED,
    CANNOT_RECORD,
    CLIENT_FAILED,
    DEVICE_FAILED,
    KEPT,
    STATE_REFUSED,
    RoundConfig,
    find_record,
    from_record,
    to_record,
)
from privrec.models.registry import build_model, model_options
from privrec.models.user_count import COUNT_QUERIES
from privrec.privacy.accounting.events import Event
from privrec.privacy.mechanisms import Terms
from privrec.privacy.queries import Tensors
from privrec.privacy.secure_sum.client import respond
from privrec.privacy.secure_sum.protocol import INPUT_STAGE, UNMASK_STAGE, ProtocolError

logger = logging.getLogger(__name__)

#: Finds the client that a node stands for, and its place.
Locate = Callable[[Context], tuple[Client, Placement]]
Handler = Callable[[Client, Placement, RecordDict, Context], RecordDict]
_SECURE_STATE = "secure-sum"


def client_app(locate: Locate) -> ClientApp:
    app = ClientApp()
    logged: set[type[Exception]] = set()

    def serve(handler: Handler) -> Callable[[Message, Context], Message]:
        def answer(message: Message, context: Context) -> Message:
            client, placement = locate(context)
            try:
                return Message(
                    handler(client, placement, message.content, context), reply_to=message
                )
            except BudgetExceededError as refusal:
                return Message(Error(BUDGET_REFUSED, str(refusal)), reply_to=message)
            except InvalidStateError as refusal:
                return Message(Error(STATE_REFUSED, str(refusal)), reply_to=message)
            except StorageError as error:
                return Message(Error(CANNOT_RECORD, str(error)), reply_to=message)
            except DeviceError as error:
                return Message(Error(DEVICE_FAILED, str(error)), reply_to=message)
            except Exception as error:
                # The text of an error may quote private data, so it stays in the client's log.
                if type(error) not in logged:
                    logged.add(type(error))
                    logger.error("client %d failed: %r", client.index, error, exc_info=True)
                reason = f"it raised {type(error).__name__}; its own log has the details"
                return Message(Error(CLIENT_FAILED, reason), reply_to=message)

        return answer

    app.query("profile")(serve(_profile))
    app.query("items")(serve(_choose_items))
    app.query("gpu")(serve(_try_gpu))
    app.train()(serve(_train))
    app.train("secure")(serve(_train_secure))
    return app


def _profile(client: Client, _place: Placement, _request: RecordDict, node: Context) -> RecordDict:
    profile = {
        "partition-id": client.index,
        "num-partitions": int(node.node_config["num-partitions"]),
        **({} if client.profile.users is None else {"num-examples": client.profile.users}),
        "epsilon": client.profile.epsilon,
        **({"num-records": client.profile.records} if client.profile.records else {}),
    }
    return RecordDict({"metrics": MetricRecord(dict(profile))})


def _choose_items(client: Client, _place: Placement, request: RecordDict, _: Context) -> RecordDict:
    asked: Any = request.get("terms")
    event = None if asked is None else Event("item_selection", asked["scale"], delta=asked["delta"])
    chosen = json.dumps(client.choose_items(event))
    return RecordDict({"config": ConfigRecord({"item-ids": chosen})})


def _try_gpu(client: Client, placement: Placement, request: RecordDict, _: Context) -> RecordDict:
    host, settings = client.host, client.settings
    if (device := placement.device(host)) != CPU and device not in host.tried_on:
        context = host.context(RoundConfig.from_record(request["config"]), host.catalogue)
        model = build_model(settings.model, model_options(settings), context)
        try_model(model, device, f"GPU {placement.gpu}")
        host.tried_on.add(device)
    return RecordDict()


def _train(client: Client, placement: Placement, request: RecordDict, node: Context) -> RecordDict:
    if client.settings.mechanism.uses_secure_sum and client.settings.masks:
        raise PermissionError("a share of the noise protects nobody without masks")
    reply = RecordDict()
    reply["arrays"] = to_record({"update": _update(client, placement, request, reply, node)})
    return reply


def _train_secure(
    client: Client, placement: Placement, request: RecordDict, node: Context
) -> RecordDict:
    if not client.settings.mechanism.uses_secure_sum:
        raise PermissionError("this client was not set up for secure sums")
    config, reply = RoundConfig.from_record(request["config"]), RecordDict()
    payload: dict[str, Any] = dict(request["secure"])
    stage, summed = payload.pop("stage"), payload.pop("summed", "")
    saved: Any = node.state.get(_SECURE_STATE, ConfigRecord())
    answer, state = respond(
        stage,
        client.index,
        client.topology(config),
        config.query,
        payload,
        saved.get("state"),
        lambda: _update(client, placement, request, reply, node),
        client.host.shared_work if client.host.is_simulated else None,
    )
    # Two sums that share some of their noise would expose the clients in which they differ.
    if stage == UNMASK_STAGE and not client.ledger.bind(saved["tag"], (payload["alive"], summed)):
        raise ProtocolError("This client's noise was unmasked before, in another sum.")
    tag = client.ledger.latest_tag if stage == INPUT_STAGE else saved.get("tag", "")
    node.state[_SECURE_STATE] = ConfigRecord({} if state is None else {"state": state, "tag": tag})
    reply["secure"] = ConfigRecord(dict(answer))
    return reply


def _update(
    client: Client, placement: Placement, request: RecordDict, reply: RecordDict, node: Context
) -> np.ndarray:
    """The client's update. The device that it used is noted in `reply`."""
    config = RoundConfig.from_record(request["config"])
    built = client.host.model_for(config)
    asked: Any = request.get("terms")
    terms = None if asked is None else Terms(asked["scale"], asked["weight"])
    state = from_record(find_record(request, ArrayRecord, "arrays"))
    device, gpu = tried_device(client.host, placement, config, state)
    reply["config"] = ConfigRecord({"device": f"cuda:{gpu}" if gpu else CPU, "gpu": gpu})
    with full_precision(device):
        if not built.queries[config.query].local_steps:
            update = client.update(config, state, terms, device)
            if client.settings.mechanism.uses_secure_sum:
                reply["config"]["tag"] = client.ledger.latest_tag  # type: ignore[assignment]
            return update
        kept = from_record(find_record(node.state, ArrayRecord, KEPT))
        change, kept = client.train_locally(config, state, terms, device, kept)
    if np.isfinite(change).all():  # else the server drops it, and the next round starts sound
        node.state[KEPT] = to_record(kept)
    return change


def tried_device(
    host: Host, placement: Placement, config: RoundConfig, state: Tensors
) -> tuple[str, str]:
    """The device for this round, and the GPU to name. Both follow from public values alone."""
    if config.query in COUNT_QUERIES or (device := placement.device(host)) == CPU:
        return CPU, ""
    built = host.model_for(config)
    query, key = built.queries[config.query], (config.query, device)
    if key not in built.tried_on:
        built.states.check(query, state)
        built.tried_on[key] = try_query(built.model, query, state, device, f"GPU {placement.gpu}")
    # A lost GPU passes every trial, so once named it stays named. A real node outlives its runs,
    # and so always names it.
    has_computed = any(used for (_, where), used in built.tried_on.items() if where == device)
    is_named = has_computed or not host.is_simulated
    return device, placement.gpu if is_named else ""
