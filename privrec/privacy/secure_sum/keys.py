"""Every key of a round, derived from 128-bit secrets and bound to that round."""

import hashlib
import json
from dataclasses import dataclass
from typing import Self

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from privrec.privacy.secure_sum.errors import ProtocolError
from privrec.privacy.secure_sum.topology import Topology

# As strong as X25519.
SECRET_BYTES = 16
KEY_BYTES = 32

# A client has a key pair for each purpose. A dropout's masking key is rebuilt by the server, and
# must not open the boxes that hold the shares of its self-mask seed.
CHANNEL = "channel"
MASKING = "masking"


@dataclass(frozen=True)
class RoundKeys:
    """Derives keys under a digest of the round's id and topology."""

    digest: bytes

    @classmethod
    def of(cls, topology: Topology, round_id: str) -> Self:
        shape = [int(n) for n in (topology.dropouts, topology.colluders, topology.degree)]
        public = json.dumps(["privrec secure sum 1", round_id, shape, topology.ring])
        return cls(hashlib.sha256(public.encode()).digest())

    def private_key(self, purpose: str, seat: int, secret: bytes) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self._derive(secret, f"{purpose} key {seat}"))

    def pair_key(
        self, purpose: str, seat: int, private: X25519PrivateKey, peer: int, public: bytes
    ) -> bytes:
        """The key that `seat` and `peer` both arrive at."""
        pair = f"{min(seat, peer)} {max(seat, peer)}"
        return self._derive(agree(private, public), f"{purpose} pair {pair}")

    def self_mask_key(self, seat: int, seed: bytes) -> bytes:
        return self._derive(seed, f"self mask {seat}")

    def commitment(self, seat: int, seed: bytes) -> bytes:
        """Lets the server tell a damaged seed, which would silently scramble the sum."""
        return self._derive(seed, f"commitment {seat}")

    def _derive(self, secret: bytes, label: str) -> bytes:
        return HKDF(SHA256(), KEY_BYTES, salt=self.digest, info=label.encode()).derive(secret)


def agree(private: X25519PrivateKey, public: bytes) -> bytes:
    """The Diffie-Hellman secret. Refuses a point of low order, whose secret anyone knows."""
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError as error:
        raise ProtocolError("A public key is not valid.") from error
