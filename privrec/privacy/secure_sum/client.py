"""The client's side of a secure sum: one function from a request and a state to a reply.

It raises `ProtocolError`, before it computes its update or reveals a share, if a request is out of
order, repeated or from another round, revives a dropout, or lists too few clients. The state is
secret, and the new one must replace the old before the reply leaves. It is `None` after `unmask`,
so a round is unmasked for one set of survivors only.
"""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import numpy as np

from privrec.privacy.secure_sum import crypto
from privrec.privacy.secure_sum.crypto import (
    CHANNEL,
    KEY_BYTES,
    MASKING,
    SECRET_BYTES,
    Masks,
    RoundKeys,
)
from privrec.privacy.secure_sum.protocol import (
    INPUT_STAGE,
    KEYS_STAGE,
    SHARES_STAGE,
    UNMASK_STAGE,
    IndexSet,
    Payload,
    ProtocolError,
    Topology,
    read_records,
)
from privrec.privacy.secure_sum.simulation import SharedWork

_SEED, _PUBLIC = "seed", "public keys"


@dataclass(frozen=True)
class ClientState:
    """What a client remembers between two messages: only the secrets that later stages need."""

    round_digest: bytes
    index: int
    next_stage: str
    alive: IndexSet
    own: dict[str, bytes] = field(repr=False)
    # By index: the two pair keys after the shares stage, the two shares after the input stage.
    peers: dict[int, tuple[bytes, bytes]] = field(repr=False)

    def to_bytes(self) -> bytes:
        own = {name: secret.hex() for name, secret in self.own.items()}
        held = b"".join(chain.from_iterable(self.peers.values())).hex()
        public = [self.round_digest.hex(), self.index, self.next_stage, hex(self.alive.bits)]
        return json.dumps([*public, own, list(self.peers), held]).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        digest, index, next_stage, alive, own, peers, held = json.loads(data)
        size = KEY_BYTES if next_stage == INPUT_STAGE else SECRET_BYTES
        parts = struct.iter_unpack(f"{size}s{size}s", bytes.fromhex(held))
        return cls(
            bytes.fromhex(digest),
            index,
            next_stage,
            IndexSet(int(alive, 16)),
            {name: bytes.fromhex(secret) for name, secret in own.items()},
            dict(zip(peers, parts, strict=True)),
        )


def respond(
    stage: str,
    client: int,
    topology: Topology,
    round_id: str,
    request: Payload,
    state: bytes | None,
    vector: Callable[[], np.ndarray],
    shared: SharedWork | None = None,
) -> tuple[Payload, bytes | None]:
    """Answer one request. Returns the reply and the new state, which is None after the last stage.

    The new state must replace the old before the reply leaves, as the old one would answer the
    same stage again. Raises `ProtocolError` rather than answer a request that is not safe.

    Args:
        stage: One of `STAGES`.
        client: This client's id in the topology.
        topology: The round's clients, with this client's own allowance for dropouts and colluders.
        round_id: Names the round. Every key is bound to it.
        request: The server's message.
        state: What the previous stage returned.
        vector: Gives the encoded update. It is called only in `INPUT_STAGE`, after every check.
        shared: Only for a simulation's clients.
    """
    shared = shared or SharedWork()
    if client not in topology.ring:
        raise ProtocolError(f"Client {client} is not in this round.")
    index = topology.ring.index(client)
    keys = RoundKeys.of(topology, round_id)
    if stage == KEYS_STAGE:
        shared.clear()
        reply, after = _advertise_keys(topology, keys, index, request)
        return reply, after.to_bytes()

    before = _resume(state, stage, keys, index)
    before = replace(before, alive=_read_alive(topology, before, request))
    if stage == SHARES_STAGE:
        reply, after = _share_secrets(topology, keys, before, request, shared)
    elif stage == INPUT_STAGE:
        reply, after = _mask_input(keys, before, request, vector, shared)
    else:
        shared.clear()
        return _unmask(topology, before), None
    return reply, after.to_bytes()


def _resume(saved: bytes | None, stage: str, keys: RoundKeys, index: int) -> ClientState:
    if saved is None:
        raise ProtocolError(f"Refusing the stage '{stage}': no round is open.")
    state = ClientState.from_bytes(saved)
    if (state.round_digest, state.index) != (keys.digest, index):
        raise ProtocolError(
            f"Refusing the stage '{stage}': the round began with another id, topology or client."
        )
    if stage != state.next_stage:
        raise ProtocolError(f"Refusing the stage '{stage}': the next is '{state.next_stage}'.")
    return state


def _read_alive(topology: Topology, state: ClientState, request: Payload) -> IndexSet:
    """Who is still in the round. Capping all dropouts also caps this client's lost neighbours."""
    alive = IndexSet.read(request, "alive", len(topology.clients))
    if not alive <= state.alive:
        raise ProtocolError("The survivors include a client that had dropped out or never joined.")
    if state.index not in alive:
        raise ProtocolError("This client is counted as a dropout, so it must not answer.")
    if len(alive) < topology.min_survivors:
        raise ProtocolError(
            f"Only {len(alive)} clients remain, and the round needs {topology.min_survivors}."
        )
    return alive


def _advertise_keys(
    topology: Topology, keys: RoundKeys, index: int, request: Payload
) -> tuple[Payload, ClientState]:
    if request.get("round") != keys.digest:
        raise ProtocolError("The server and this client disagree on the round's id or topology.")
    own = {name: crypto.new_secret() for name in (CHANNEL, MASKING, _SEED)}
    private = (keys.private_key(use, index, own[use]) for use in (CHANNEL, MASKING))
    own[_PUBLIC] = b"".join(map(crypto.public_key, private))
    everyone = IndexSet((1 << len(topology.clients)) - 1)
    reply = {"keys": own[_PUBLIC], "commitment": keys.commitment(index, own[_SEED])}
    return reply, ClientState(keys.digest, index, SHARES_STAGE, everyone, own, {})


def _pair_keys(
    keys: RoundKeys, state: ClientState, advertised: dict[int, bytes], shared: SharedWork
) -> dict[int, tuple[bytes, bytes]]:
    """For each neighbour, the key of the channel and that of the mask."""
    index, agreed = state.index, shared.agreed
    private = {use: keys.private_key(use, index, state.own[use]) for use in (CHANNEL, MASKING)}
    mine = index, state.own[_PUBLIC]
    pairs = {peer: (keys.digest, frozenset({mine, (peer, k)})) for peer, k in advertised.items()}
    new = [peer for peer, pair in pairs.items() if pair not in agreed]

    def agree(use: str, part: slice) -> list[bytes]:
        return [keys.pair_key(use, index, private[use], p, advertised[p][part]) for p in new]

    channels = shared.meanwhile(lambda: agree(CHANNEL, slice(KEY_BYTES)))
    masks = agree(MASKING, slice(KEY_BYTES, None))
    found = dict(zip(new, zip(channels(), masks, strict=True), strict=True))
    agreed.update({pairs[peer]: both for peer, both in found.items()})
    return {peer: found.get(peer) or agreed.pop(pair) for peer, pair in pairs.items()}


def _share_secrets(
    topology: Topology, keys: RoundKeys, state: ClientState, request: Payload, shared: SharedWork
) -> tuple[Payload, ClientState]:
    index, own = state.index, state.own
    peers = [peer for peer in topology.adjacent(index) if peer in state.alive]
    pair_keys = _pair_keys(keys, state, read_records(request, "keys", peers, 2 * KEY_BYTES), shared)
    masking_shares = crypto.split_secret(topology, index, own[MASKING])
    seed_shares = crypto.split_secret(topology, index, own[_SEED])
    ciphertexts = b"".join(
        crypto.encrypt_shares(channel_key, index, masking_shares[peer] + seed_shares[peer])
        for peer, (channel_key, _) in pair_keys.items()
    )
    after = replace(state, next_stage=INPUT_STAGE, own={_SEED: own[_SEED]}, peers=pair_keys)
    shared.expect(_masks(keys, after))
    return {"boxes": ciphertexts}, after


def _masks(keys: RoundKeys, state: ClientState) -> Masks:
    """The self-mask, and one for each neighbour that is still in the round."""
    pairs = [(peer, key) for peer, (_, key) in state.peers.items() if peer in state.alive]
    own = keys.self_mask_key(state.index, state.own[_SEED])
    return Masks(
        (own, *(key for peer, key in pairs if state.index < peer)),
        tuple(key for peer, key in pairs if peer < state.index),
    )


def _mask_input(
    keys: RoundKeys,
    state: ClientState,
    request: Payload,
    vector: Callable[[], np.ndarray],
    shared: SharedWork,
) -> tuple[Payload, ClientState]:
    peers = [peer for peer in state.peers if peer in state.alive]
    held = {}
    for peer, ciphertext in read_records(request, "boxes", peers, crypto.CIPHERTEXT_BYTES).items():
        # A damaged ciphertext costs one share. To refuse would let a client evict its neighbours.
        if shares := crypto.decrypt_shares(state.peers[peer][0], peer, ciphertext):
            held[peer] = (shares[:SECRET_BYTES], shares[SECRET_BYTES:])

    masked = shared.masked(_words(vector()), _masks(keys, state))
    return {"masked": masked.tobytes()}, replace(state, next_stage=UNMASK_STAGE, peers=held)


def _words(update: np.ndarray) -> np.ndarray:
    if update.dtype != np.uint64:
        raise TypeError(f"The update must be encoded as uint64, not {update.dtype}.")
    return update.astype(crypto.WORD, order="C", copy=False).reshape(-1)


def _unmask(topology: Topology, state: ClientState) -> Payload:
    """One share for each neighbour: of its seed if it survived, else of its masking secret.

    The server is about to learn every survivor's seed from these shares anyway. Handing over
    this client's own tells it nothing more, and saves it the slow combining.
    """
    shares = b"".join(
        seed_share if peer in state.alive else masking_share
        for peer, (masking_share, seed_share) in state.peers.items()
    )
    owners = IndexSet.of(state.peers).to_bytes(len(topology.clients))
    return {"seed": state.own[_SEED], "owners": owners, "shares": shares}
