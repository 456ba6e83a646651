"""What a client remembers between two messages of a round."""

import json
from dataclasses import dataclass, field
from typing import Self

from privrec.privacy.secure_sum.messages import Seats


@dataclass(frozen=True)
class ClientState:
    """Secret. Each stage passes on only the secrets that later stages need."""

    round_digest: bytes
    seat: int
    next_stage: str
    alive: Seats
    own: dict[str, bytes] = field(repr=False)
    # By seat: the two pair keys after the shares stage, the two shares after the input stage.
    peers: dict[int, tuple[bytes, bytes]] = field(repr=False)

    def to_bytes(self) -> bytes:
        own = {name: secret.hex() for name, secret in self.own.items()}
        peers = [(seat, first.hex(), second.hex()) for seat, (first, second) in self.peers.items()]
        public = [self.round_digest.hex(), self.seat, self.next_stage, hex(self.alive.bits)]
        return json.dumps([*public, own, peers]).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        digest, seat, next_stage, alive, own, peers = json.loads(data)
        return cls(
            bytes.fromhex(digest),
            seat,
            next_stage,
            Seats(int(alive, 16)),
            {name: bytes.fromhex(secret) for name, secret in own.items()},
            {peer: (bytes.fromhex(first), bytes.fromhex(second)) for peer, first, second in peers},
        )
