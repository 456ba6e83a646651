"""The server's side of a secure sum: relay keys and shares, add up, and remove the masks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from privrec.privacy.secure_sum import sharing
from privrec.privacy.secure_sum.errors import ProtocolError, TooFewSurvivorsError
from privrec.privacy.secure_sum.keys import KEY_BYTES, MASKING, SECRET_BYTES, RoundKeys, agree
from privrec.privacy.secure_sum.masks import WORD, apply_masks
from privrec.privacy.secure_sum.messages import (
    INPUT_STAGE,
    KEYS_STAGE,
    SHARES_STAGE,
    UNMASK_STAGE,
    Payload,
    Seats,
    read_field,
    read_records,
)
from privrec.privacy.secure_sum.topology import Topology

# Sends one stage's requests, by client id, and yields the replies of the clients that answer.
Exchange = Callable[[str, dict[int, Payload]], Iterable[tuple[int, Payload]]]


@dataclass(frozen=True, eq=False)
class SecureSum:
    """The sum modulo 2^64 of the inputs of the `included` clients, whose ids ascend."""

    total: np.ndarray
    included: tuple[int, ...]


def secure_sum(topology: Topology, round_id: str, size: int, exchange: Exchange) -> SecureSum:
    """Sum the clients' vectors of `size` entries in four exchanges.

    A missing or malformed reply is a dropout. Raises `TooFewSurvivorsError` if too many drop out.
    """
    round_ = _Round(topology, round_id, size, exchange)
    advertised = round_.collect_keys()
    shared = round_.collect_shares(advertised)
    included = round_.collect_inputs(shared)
    round_.collect_unmasking(included)
    round_.remove_masks(included, dropped=shared - included)
    return SecureSum(round_.total, tuple(topology.ring[seat] for seat in sorted(included)))


class _Round:
    """What the server has learnt so far. Clients are named by seat throughout."""

    def __init__(self, topology: Topology, round_id: str, size: int, exchange: Exchange) -> None:
        self.topology = topology
        self.exchange = exchange
        self.keys = RoundKeys.of(topology, round_id)
        self.count = len(topology.clients)
        self.total = np.zeros(size, np.uint64)
        self.public_keys: dict[int, bytes] = {}
        self.commitments: dict[int, bytes] = {}
        self.boxes: dict[int, dict[int, bytes]] = {}  # by owner, then by holder
        self.seeds: dict[int, bytes] = {}
        self.shares: dict[int, dict[int, bytes]] = defaultdict(dict)  # by owner, then by holder

    def collect_keys(self) -> set[int]:
        probe = X25519PrivateKey.generate()

        def accept(seat: int, reply: Payload) -> None:
            public = read_field(reply, "keys", 2 * KEY_BYTES)
            # Relayed, a bad key would make all of this client's neighbours refuse.
            agree(probe, public[:KEY_BYTES])
            agree(probe, public[KEY_BYTES:])
            self.commitments[seat] = read_field(reply, "commitment", KEY_BYTES)
            self.public_keys[seat] = public

        requests = {seat: {"round": self.keys.digest} for seat in range(self.count)}
        return self._ask(KEYS_STAGE, requests, accept, self.topology.min_survivors)

    def collect_shares(self, alive: set[int]) -> set[int]:
        def accept(seat: int, reply: Payload) -> None:
            holders = self._peers(seat, alive)
            self.boxes[seat] = read_records(reply, "boxes", holders, sharing.BOX_BYTES)

        requests = self._announce(alive)
        for seat, request in requests.items():
            request["keys"] = b"".join(self.public_keys[peer] for peer in self._peers(seat, alive))
        return self._ask(SHARES_STAGE, requests, accept, self.topology.min_survivors)

    def collect_inputs(self, alive: set[int]) -> set[int]:
        def accept(seat: int, reply: Payload) -> None:
            self.total += np.frombuffer(read_field(reply, "masked", self.total.nbytes), WORD)

        requests = self._announce(alive)
        for seat, request in requests.items():
            request["boxes"] = b"".join(self.boxes[peer][seat] for peer in self._peers(seat, alive))
        return self._ask(INPUT_STAGE, requests, accept, self.topology.min_survivors)

    def collect_unmasking(self, included: set[int]) -> None:
        def accept(seat: int, reply: Payload) -> None:
            seed = read_field(reply, "seed", SECRET_BYTES)
            if self.keys.commitment(seat, seed) != self.commitments[seat]:
                raise ProtocolError("A self-mask seed does not match its commitment.")
            owners = self._peers(seat, Seats.read(reply, "owners", self.count))
            for owner, share in read_records(reply, "shares", owners, SECRET_BYTES).items():
                self.shares[owner][seat] = share
            self.seeds[seat] = seed

        # The inputs are fixed by now, so any number of replies will do if their shares suffice.
        self._ask(UNMASK_STAGE, self._announce(included), accept, needed=0)

    def remove_masks(self, included: set[int], dropped: set[int]) -> None:
        add: list[bytes] = []
        subtract = [self.keys.self_mask_key(seat, self._seed(seat)) for seat in included]
        for seat in dropped:
            # Apply the pairwise masks that the dropout would have, and they cancel.
            for peer, key in self._pair_keys(seat, self._peers(seat, included)).items():
                (add if seat < peer else subtract).append(key)
        apply_masks(self.total, add, subtract)

    def _seed(self, seat: int) -> bytes:
        if seat in self.seeds:
            return self.seeds[seat]
        seed = self._recover(seat)
        if self.keys.commitment(seat, seed) != self.commitments[seat]:
            raise self._damaged(seat)
        return seed

    def _pair_keys(self, seat: int, peers: list[int]) -> dict[int, bytes]:
        if not peers:
            return {}
        private = self.keys.private_key(MASKING, seat, self._recover(seat))
        if private.public_key().public_bytes_raw() != self.public_keys[seat][KEY_BYTES:]:
            raise self._damaged(seat)
        public = {peer: self.public_keys[peer][KEY_BYTES:] for peer in peers}
        return {p: self.keys.pair_key(MASKING, seat, private, p, public[p]) for p in peers}

    def _recover(self, seat: int) -> bytes:
        shares = self.shares[seat]
        if len(shares) < self.topology.threshold:
            raise TooFewSurvivorsError(
                f"The secure sum released nothing: {len(self.seeds)} of {self.count} clients "
                f"answered its last stage, and gave {len(shares)} of the {self.topology.threshold} "
                f"shares needed to remove the masks of client {self.topology.ring[seat]}. "
                f"Allow more dropouts than {self.topology.dropouts}."
            )
        return sharing.combine(self.topology, seat, shares)

    def _damaged(self, seat: int) -> ProtocolError:
        return ProtocolError(
            "The secure sum released nothing: a share of the secret of client "
            f"{self.topology.ring[seat]} was damaged."
        )

    def _peers(self, seat: int, among: Collection[int] | Seats) -> list[int]:
        return [peer for peer in self.topology.adjacent(seat) if peer in among]

    def _announce(self, alive: set[int]) -> dict[int, Payload]:
        """A request for each remaining client that says who remains."""
        bitmap = Seats.of(alive).to_bytes(self.count)
        return {seat: {"alive": bitmap} for seat in sorted(alive)}

    def _ask(
        self,
        stage: str,
        requests: dict[int, Payload],
        accept: Callable[[int, Payload], None],
        needed: int,
    ) -> set[int]:
        """Run one exchange, and return the seats whose replies `accept` took."""
        waiting = {self.topology.ring[seat]: seat for seat in requests}
        answered: set[int] = set()
        fault = ""
        for client, reply in self.exchange(stage, {c: requests[s] for c, s in waiting.items()}):
            if client not in waiting:  # Never asked, or a second reply.
                continue
            seat = waiting.pop(client)
            try:
                accept(seat, reply)
            except ProtocolError as error:
                fault = f" The reply of client {client} was malformed. {error}"
            else:
                answered.add(seat)
        if len(answered) < needed:
            raise TooFewSurvivorsError(
                f"The secure sum released nothing: {len(answered)} of {self.count} clients "
                f"answered the stage '{stage}', and it needs {needed}. "
                f"Allow more dropouts than {self.topology.dropouts}.{fault}"
            )
        return answered
