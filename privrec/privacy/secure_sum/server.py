"""The server's side of a secure sum: relay keys and shares, add up, and remove the masks.

If fewer than m − dropouts clients remain before `unmask`, it raises `TooFewSurvivorsError` and asks
for no unmasking. Clients that drop out during `unmask` stay in the sum, and beyond the allowed
dropouts it raises that error if too few shares arrive. A rebuilt secret that does not match its
public key or commitment raises `ProtocolError`, rather than give a wrong sum.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import numpy as np

from privrec.core.threads import has_spare_core, meanwhile
from privrec.privacy.secure_sum import crypto
from privrec.privacy.secure_sum.crypto import KEY_BYTES, MASKING, SECRET_BYTES, Masks, RoundKeys
from privrec.privacy.secure_sum.protocol import (
    INPUT_STAGE,
    KEYS_STAGE,
    SHARES_STAGE,
    UNMASK_STAGE,
    IndexSet,
    Payload,
    ProtocolError,
    TooFewSurvivorsError,
    Topology,
    read_field,
    read_records,
)

# Sends one stage's requests, by client id, and yields the replies of the clients that answer.
Exchange = Callable[[str, dict[int, Payload]], Iterable[tuple[int, Payload]]]
# Takes in the reply of the client at an index, or raises `ProtocolError`.
_Accept = Callable[[int, Payload], None]


class SecureSum:
    """The sum modulo 2^64 of the clients' vectors of `size` entries, in four exchanges.

    Call `request_inputs`, then `add_input` for each reply to those requests, then `unmask`. A
    missing or malformed reply is a dropout, and too many raise `TooFewSurvivorsError`. The private
    methods name clients by their index in the ring.
    """

    def __init__(self, topology: Topology, round_id: str, size: int, exchange: Exchange) -> None:
        self.topology = topology
        self.exchange = exchange
        self.keys = RoundKeys.of(topology, round_id)
        self.count = len(topology.clients)
        self.total = np.zeros(size, np.uint64)
        self.public_keys: dict[int, bytes] = {}
        self.commitments: dict[int, bytes] = {}
        self.ciphertexts: dict[int, dict[int, bytes]] = {}  # by owner, then by holder
        self.seeds: dict[int, bytes] = {}
        self.shares: dict[int, dict[int, bytes]] = defaultdict(dict)  # by owner, then by holder

    def request_inputs(self) -> dict[int, Payload]:
        """Exchange keys and shares. Returns a request for each remaining client's masked input."""
        self.sent_shares = alive = self._collect_shares(self._collect_keys())
        requests = self._survivor_requests(alive)
        for index, request in requests.items():
            peers = self._peers(index, alive)
            request["boxes"] = b"".join(self.ciphertexts[peer][index] for peer in peers)
        self.inputs = _Stage(INPUT_STAGE, self.topology, requests, self._accept_input)
        return self.inputs.requests

    def add_input(self, client: int, reply: Payload) -> bool:
        """Whether the reply went into the sum."""
        return self.inputs.receive(client, reply)

    def unmask(self) -> tuple[np.ndarray, list[int]]:
        """The sum, and the clients in it, in ascending order."""
        included = self.inputs.survivors(self.topology.min_survivors)
        self._collect_unmasking(included)
        self._remove_masks(included, dropped=self.sent_shares - included)
        total, self.total = self.total, np.zeros(0, np.uint64)  # not kept alive from here
        return total, [self.topology.ring[index] for index in sorted(included)]

    def _accept_input(self, index: int, reply: Payload) -> None:
        self.total += np.frombuffer(read_field(reply, "masked", self.total.nbytes), crypto.WORD)

    def _collect_keys(self) -> set[int]:
        throwaway_key = os.urandom(KEY_BYTES)

        def accept(index: int, reply: Payload) -> None:
            public = read_field(reply, "keys", 2 * KEY_BYTES)
            # Relayed, a bad key would make all of this client's neighbours refuse.
            crypto.agree(throwaway_key, public[:KEY_BYTES])
            crypto.agree(throwaway_key, public[KEY_BYTES:])
            self.commitments[index] = read_field(reply, "commitment", KEY_BYTES)
            self.public_keys[index] = public

        requests = {index: {"round": self.keys.digest} for index in range(self.count)}
        return self._ask(KEYS_STAGE, requests, accept, self.topology.min_survivors)

    def _collect_shares(self, alive: set[int]) -> set[int]:
        def accept(index: int, reply: Payload) -> None:
            holders = self._peers(index, alive)
            self.ciphertexts[index] = read_records(reply, "boxes", holders, crypto.CIPHERTEXT_BYTES)

        requests = self._survivor_requests(alive)
        for index, request in requests.items():
            request["keys"] = b"".join(self.public_keys[peer] for peer in self._peers(index, alive))
        return self._ask(SHARES_STAGE, requests, accept, self.topology.min_survivors)

    def _collect_unmasking(self, included: set[int]) -> None:
        def accept(index: int, reply: Payload) -> None:
            seed = read_field(reply, "seed", SECRET_BYTES)
            if self.keys.commitment(index, seed) != self.commitments[index]:
                raise ProtocolError("A self-mask seed does not match its commitment.")
            owners = self._peers(index, IndexSet.read(reply, "owners", self.count))
            for owner, share in read_records(reply, "shares", owners, SECRET_BYTES).items():
                self.shares[owner][index] = share
            self.seeds[index] = seed

        # The inputs are fixed by now, so any number of replies will do if their shares suffice.
        self._ask(UNMASK_STAGE, self._survivor_requests(included), accept, needed=0)

    def _remove_masks(self, included: set[int], dropped: set[int]) -> None:
        add: list[bytes] = []
        subtract = [self.keys.self_mask_key(index, self._seed(index)) for index in included]
        for index in dropped:
            # Apply the pairwise masks that the dropout would have, and they cancel.
            for peer, key in self._pair_keys(index, self._peers(index, included)).items():
                (add if index < peer else subtract).append(key)
        size = len(self.total)
        if size * len(subtract) < crypto.WORTH_A_THREAD or not has_spare_core():
            crypto.apply_masks(self.total, Masks(tuple(add), tuple(subtract)))
            return
        own, other = (Masks(tuple(add[half::2]), tuple(subtract[half::2])) for half in (0, 1))
        with meanwhile(lambda: other.total(size)) as others:
            self.total += own.total(size)
            self.total += others()

    def _seed(self, index: int) -> bytes:
        if index in self.seeds:
            return self.seeds[index]
        seed = self._recover(index)
        if self.keys.commitment(index, seed) != self.commitments[index]:
            raise self._damaged(index)
        return seed

    def _pair_keys(self, index: int, peers: list[int]) -> dict[int, bytes]:
        if not peers:
            return {}
        private = self.keys.private_key(MASKING, index, self._recover(index))
        if crypto.public_key(private) != self.public_keys[index][KEY_BYTES:]:
            raise self._damaged(index)
        public = {peer: self.public_keys[peer][KEY_BYTES:] for peer in peers}
        return {p: self.keys.pair_key(MASKING, index, private, p, public[p]) for p in peers}

    def _recover(self, index: int) -> bytes:
        shares = self.shares[index]
        if len(shares) < self.topology.threshold:
            raise TooFewSurvivorsError(
                f"The secure sum released nothing: {len(self.seeds)} of {self.count} clients "
                f"answered its last stage, and gave {len(shares)} of the {self.topology.threshold} "
                f"shares needed to remove the masks of client {self.topology.ring[index]}. "
                f"Allow more dropouts than {self.topology.dropouts}."
            )
        return crypto.combine_shares(self.topology, index, shares)

    def _damaged(self, index: int) -> ProtocolError:
        return ProtocolError(
            "The secure sum released nothing: a share of the secret of client "
            f"{self.topology.ring[index]} was damaged."
        )

    def _peers(self, index: int, among: Collection[int] | IndexSet) -> list[int]:
        return [peer for peer in self.topology.adjacent(index) if peer in among]

    def _survivor_requests(self, alive: set[int]) -> dict[int, Payload]:
        """A request for each remaining client that says who remains."""
        bitmap = IndexSet.of(alive).to_bytes(self.count)
        return {index: {"alive": bitmap} for index in sorted(alive)}

    def _ask(
        self, stage: str, requests: dict[int, Payload], accept: _Accept, needed: int
    ) -> set[int]:
        """Run one exchange, and return the indices whose replies `accept` took."""
        asked = _Stage(stage, self.topology, requests, accept)
        for client, reply in self.exchange(stage, asked.requests):
            asked.receive(client, reply)
        return asked.survivors(needed)


class _Stage:
    """One exchange: who was asked, and whose replies were accepted."""

    def __init__(
        self, name: str, topology: Topology, requests: dict[int, Payload], accept: _Accept
    ) -> None:
        self.name, self.topology, self.accept = name, topology, accept
        self.waiting = {topology.ring[index]: index for index in requests}
        self.requests = {client: requests[index] for client, index in self.waiting.items()}
        self.answered: set[int] = set()
        self.fault = ""

    def receive(self, client: int, reply: Payload) -> bool:
        if client not in self.waiting:  # Never asked, or a second reply.
            return False
        index = self.waiting.pop(client)
        try:
            self.accept(index, reply)
        except ProtocolError as error:
            self.fault = f" The reply of client {client} was malformed. {error}"
            return False
        self.answered.add(index)
        return True

    def survivors(self, needed: int) -> set[int]:
        if len(self.answered) < needed:
            raise TooFewSurvivorsError(
                f"The secure sum released nothing: {len(self.answered)} of "
                f"{len(self.topology.clients)} clients answered the stage '{self.name}', and it "
                f"needs {needed}. Allow more dropouts than {self.topology.dropouts}.{self.fault}"
            )
        return self.answered
