"""The client's side of a secure sum: one function from a request and a state to a reply."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from privrec.privacy.secure_sum import sharing
from privrec.privacy.secure_sum.client_state import ClientState
from privrec.privacy.secure_sum.errors import ProtocolError
from privrec.privacy.secure_sum.keys import CHANNEL, KEY_BYTES, MASKING, SECRET_BYTES, RoundKeys
from privrec.privacy.secure_sum.masks import WORD, apply_masks
from privrec.privacy.secure_sum.messages import (
    INPUT_STAGE,
    KEYS_STAGE,
    SHARES_STAGE,
    UNMASK_STAGE,
    Payload,
    Seats,
    read_records,
)
from privrec.privacy.secure_sum.topology import Topology

_SEED = "seed"


def respond(
    stage: str,
    client: int,
    topology: Topology,
    round_id: str,
    request: Payload,
    state: bytes | None,
    vector: Callable[[], np.ndarray],
) -> tuple[Payload, bytes | None]:
    """Answer one request. Returns the reply and the new state, which is None after the last stage.

    `vector` gives the encoded update. It is called only in `INPUT_STAGE`, after every check.
    The new state must replace the old before the reply leaves, as the old one would answer the
    same stage again. Raises `ProtocolError` rather than answer a request that is not safe.
    """
    if client not in topology.ring:
        raise ProtocolError(f"Client {client} is not in this round.")
    seat = topology.ring.index(client)
    keys = RoundKeys.of(topology, round_id)
    if stage == KEYS_STAGE:
        reply, after = _advertise_keys(topology, keys, seat, request)
        return reply, after.to_bytes()

    before = _resume(state, stage, keys, seat)
    before = replace(before, alive=_read_alive(topology, before, request))
    if stage == SHARES_STAGE:
        reply, after = _share_secrets(topology, keys, before, request)
    elif stage == INPUT_STAGE:
        reply, after = _mask_input(keys, before, request, vector)
    else:
        return _unmask(topology, before), None
    return reply, after.to_bytes()


def _resume(saved: bytes | None, stage: str, keys: RoundKeys, seat: int) -> ClientState:
    if saved is None:
        raise ProtocolError(f"Refusing the stage '{stage}': no round is open.")
    state = ClientState.from_bytes(saved)
    if (state.round_digest, state.seat) != (keys.digest, seat):
        raise ProtocolError(
            f"Refusing the stage '{stage}': the round began with another id, topology or client."
        )
    if stage != state.next_stage:
        raise ProtocolError(f"Refusing the stage '{stage}': the next is '{state.next_stage}'.")
    return state


def _read_alive(topology: Topology, state: ClientState, request: Payload) -> Seats:
    """Who is still in the round. Capping all dropouts also caps this client's lost neighbours."""
    alive = Seats.read(request, "alive", len(topology.clients))
    if not alive <= state.alive:
        raise ProtocolError("The survivors include a client that had dropped out or never joined.")
    if state.seat not in alive:
        raise ProtocolError("This client is counted as a dropout, so it must not answer.")
    if len(alive) < topology.min_survivors:
        raise ProtocolError(
            f"Only {len(alive)} clients remain, and the round needs {topology.min_survivors}."
        )
    return alive


def _advertise_keys(
    topology: Topology, keys: RoundKeys, seat: int, request: Payload
) -> tuple[Payload, ClientState]:
    if request.get("round") != keys.digest:
        raise ProtocolError("The server and this client disagree on the round's id or topology.")
    own = {name: sharing.new_secret() for name in (CHANNEL, MASKING, _SEED)}
    public = b"".join(
        keys.private_key(purpose, seat, own[purpose]).public_key().public_bytes_raw()
        for purpose in (CHANNEL, MASKING)
    )
    everyone = Seats((1 << len(topology.clients)) - 1)
    reply = {"keys": public, "commitment": keys.commitment(seat, own[_SEED])}
    return reply, ClientState(keys.digest, seat, SHARES_STAGE, everyone, own, {})


def _share_secrets(
    topology: Topology, keys: RoundKeys, state: ClientState, request: Payload
) -> tuple[Payload, ClientState]:
    seat, own = state.seat, state.own
    peers = [peer for peer in topology.adjacent(seat) if peer in state.alive]
    advertised = read_records(request, "keys", peers, 2 * KEY_BYTES)
    channel = keys.private_key(CHANNEL, seat, own[CHANNEL])
    masking = keys.private_key(MASKING, seat, own[MASKING])
    pair_keys = {
        peer: (
            keys.pair_key(CHANNEL, seat, channel, peer, public[:KEY_BYTES]),
            keys.pair_key(MASKING, seat, masking, peer, public[KEY_BYTES:]),
        )
        for peer, public in advertised.items()
    }
    masking_shares = sharing.split(topology, seat, own[MASKING])
    seed_shares = sharing.split(topology, seat, own[_SEED])
    boxes = b"".join(
        sharing.seal(channel_key, seat, masking_shares[peer] + seed_shares[peer])
        for peer, (channel_key, _) in pair_keys.items()
    )
    after = replace(state, next_stage=INPUT_STAGE, own={_SEED: own[_SEED]}, peers=pair_keys)
    return {"boxes": boxes}, after


def _mask_input(
    keys: RoundKeys, state: ClientState, request: Payload, vector: Callable[[], np.ndarray]
) -> tuple[Payload, ClientState]:
    peers = [peer for peer in state.peers if peer in state.alive]
    add, subtract = [keys.self_mask_key(state.seat, state.own[_SEED])], list[bytes]()
    held = {}
    for peer, box in read_records(request, "boxes", peers, sharing.BOX_BYTES).items():
        channel_key, mask_key = state.peers[peer]
        (add if state.seat < peer else subtract).append(mask_key)
        # A damaged box costs one share. Refusing would let one client knock out its neighbours.
        if shares := sharing.unseal(channel_key, peer, box):
            held[peer] = (shares[:SECRET_BYTES], shares[SECRET_BYTES:])

    update = vector()
    if update.dtype != np.uint64:
        raise TypeError(f"The update must be encoded as uint64, not {update.dtype}.")
    masked = update.astype(WORD, order="C").reshape(-1)
    apply_masks(masked, add, subtract)
    return {"masked": masked.tobytes()}, replace(state, next_stage=UNMASK_STAGE, peers=held)


def _unmask(topology: Topology, state: ClientState) -> Payload:
    """One share for each neighbour: of its seed if it survived, else of its masking secret.

    The server is about to learn every survivor's seed from these shares anyway. Handing over
    this client's own tells it nothing more, and saves it the slow combining.
    """
    shares = b"".join(
        seed_share if peer in state.alive else masking_share
        for peer, (masking_share, seed_share) in state.peers.items()
    )
    owners = Seats.of(state.peers).to_bytes(len(topology.clients))
    return {"seed": state.own[_SEED], "owners": owners, "shares": shares}
