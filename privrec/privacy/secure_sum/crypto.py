"""The cryptography of a secure sum: key agreement, Shamir shares, their encryption, and masks.

Secrets are 128 bits from the operating system, also under `--seed`, and new in every round.
HKDF-SHA256, AES-GCM for the shares and the AES-128 counter-mode masks come from `cryptography`.
X25519 comes from PyNaCl, which lets go of Python's lock, so that two threads can agree on keys.
Shamir sharing comes from `shamirs`, over the prime 2^128 − 159, and takes 2 × degree × threshold
field products for a client.
"""

import hashlib
import json
import os
import secrets
import timeit
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import islice
from typing import Self

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from nacl.bindings import crypto_scalarmult, crypto_scalarmult_base
from nacl.exceptions import CryptoError

from privrec.privacy.secure_sum.protocol import ProtocolError, Topology

# As strong as X25519.
SECRET_BYTES = 16
KEY_BYTES = 32

# A client has a key pair for each purpose. A dropout's masking key is rebuilt by the server, and
# must not decrypt the shares of its self-mask seed.
CHANNEL = "channel"
MASKING = "masking"

#: The largest prime of `SECRET_BYTES` bytes. A prime field needs only Python's own integers.
_PRIME = 2**128 - 159
_NONCE_BYTES = 12
_TAG_BYTES = 16
# A share of the masking secret, then a share of the self-mask seed.
CIPHERTEXT_BYTES = _NONCE_BYTES + 2 * SECRET_BYTES + _TAG_BYTES

WORD = np.dtype("<u8")

# The zeros, the key stream and the piece of the vector stay in the cache across all the masks.
_CHUNK_WORDS, _LONG_CHUNK_WORDS = 2**14, 2**17
_ZEROS = memoryview(bytes(_LONG_CHUNK_WORDS * WORD.itemsize))
_BLOCK_WORDS, _SHORT_WORDS = 2, 2**12
#: So many words of masks take about a third of a millisecond.
WORTH_A_THREAD = 250_000


@dataclass(frozen=True)
class RoundKeys:
    """Derives every key of a round from 128-bit secrets, bound to its id and topology."""

    digest: bytes

    @classmethod
    @lru_cache(maxsize=1)  # a process serves many clients in the same round
    def of(cls, topology: Topology, round_id: str) -> Self:
        shape = [int(n) for n in (topology.dropouts, topology.colluders, topology.degree)]
        public = json.dumps(["privrec secure sum 1", round_id, shape, topology.ring])
        return cls(hashlib.sha256(public.encode()).digest())

    def private_key(self, purpose: str, index: int, secret: bytes) -> bytes:
        return self._derive(secret, f"{purpose} key {index}")

    def pair_key(self, purpose: str, index: int, private: bytes, peer: int, public: bytes) -> bytes:
        """The key that `index` and `peer` both arrive at."""
        pair = f"{min(index, peer)} {max(index, peer)}"
        return self._derive(agree(private, public), f"{purpose} pair {pair}")

    def self_mask_key(self, index: int, seed: bytes) -> bytes:
        return self._derive(seed, f"self mask {index}")

    def commitment(self, index: int, seed: bytes) -> bytes:
        """Lets the server tell a damaged seed, which would silently scramble the sum."""
        return self._derive(seed, f"commitment {index}")

    def _derive(self, secret: bytes, label: str) -> bytes:
        return HKDF(SHA256(), KEY_BYTES, salt=self.digest, info=label.encode()).derive(secret)


def public_key(private: bytes) -> bytes:
    return crypto_scalarmult_base(private)


def agree(private: bytes, public: bytes) -> bytes:
    """The Diffie-Hellman secret. Refuses a point of low order, whose secret anyone knows."""
    if len(private) == len(public) == KEY_BYTES:  # libsodium reads so many, whatever it is given
        with suppress(CryptoError):
            return crypto_scalarmult(private, public)
    raise ProtocolError("A public key is not valid.")


def new_secret() -> bytes:
    """A secret from the operating system, uniform over the field."""
    return secrets.randbelow(_PRIME).to_bytes(SECRET_BYTES)


def split_secret(topology: Topology, owner: int, secret: bytes) -> dict[int, bytes]:
    """One share for each neighbour of `owner`, by index. Shares are numbered by rank among them."""
    import shamirs  # slow to import, and a run without masks shares nothing

    # The library makes at least 2 shares, and at least the threshold. That is above the degree
    # where all others may collude, and the spare share is then given to nobody.
    count = max(topology.degree, topology.threshold, 2)
    shares = shamirs.shares(int.from_bytes(secret), count, _PRIME, topology.threshold, compact=True)
    held = zip(topology.adjacent(owner), shares, strict=False)
    return {holder: value.to_bytes(SECRET_BYTES) for holder, (_, value) in held}


def combine_shares(topology: Topology, owner: int, shares: Mapping[int, bytes]) -> bytes:
    """The secret of `owner`, from the shares of at least a threshold of its neighbours."""
    import shamirs

    held = (
        shamirs.share(rank, int.from_bytes(shares[holder]))
        for rank, holder in enumerate(topology.adjacent(owner), start=1)
        if holder in shares
    )
    secret: int = shamirs.interpolate(islice(held, topology.threshold), _PRIME)
    return secret.to_bytes(SECRET_BYTES)


def encrypt_shares(key: bytes, owner: int, shares: bytes) -> bytes:
    """Encrypt shares for one neighbour. Naming the owner stops them being sent back to it."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, shares, b"%d" % owner)


def decrypt_shares(key: bytes, owner: int, ciphertext: bytes) -> bytes | None:
    """The shares that `owner` encrypted, or None if the ciphertext is damaged."""
    nonce, body = ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:]
    try:
        return AESGCM(key).decrypt(nonce, body, b"%d" % owner)
    except InvalidTag:
        return None


@dataclass(frozen=True)
class Masks:
    """The 32-byte keys of masks, by their sign."""

    add: tuple[bytes, ...] = field(repr=False)
    subtract: tuple[bytes, ...] = field(repr=False)

    @property
    def count(self) -> int:
        return len(self.add) + len(self.subtract)

    def total(self, size: int) -> np.ndarray:
        """Their sum, for a second thread: in long pieces, as each needs Python's lock."""
        total = np.zeros(size, WORD)
        apply_masks(total, self, _LONG_CHUNK_WORDS)
        return total


def apply_masks(vector: np.ndarray, masks: Masks, chunk: int = _CHUNK_WORDS) -> None:
    """Add and subtract them in place, modulo 2^64. A large round spends most of its time here."""
    keys = [(key, np.add) for key in masks.add] + [(key, np.subtract) for key in masks.subtract]
    if len(vector) <= _SHORT_WORDS:  # one call makes the same stream, and is quicker to set up
        for key, combine in keys:
            sealed = AESGCM(key[:16]).encrypt(key[16:28], _ZEROS[: vector.nbytes], None)
            combine(vector, np.frombuffer(sealed, WORD, len(vector)), vector)
        return
    signed = [(_key_stream(key), combine) for key, combine in keys]
    # update_into may ask for a block more room than it writes.
    buffer = np.empty(chunk + _BLOCK_WORDS, WORD)
    buffer_bytes = buffer.view(np.uint8).data
    for start in range(0, len(vector), chunk):
        piece = vector[start : start + chunk]
        zeros, mask = _ZEROS[: piece.nbytes], buffer[: len(piece)]
        for stream, combine in signed:
            stream.update_into(zeros, buffer_bytes)
            combine(piece, mask, piece)


def _key_stream(key: bytes) -> CipherContext:
    """AES-128 in counter mode. A secret nonce stops one guessed key testing many masks."""
    return Cipher(algorithms.AES(key[:16]), _fastest_mode()(key[16:28])).encryptor()


def _counter_mode(nonce: bytes) -> modes.CTR:
    """The stream of GCM without its tag, whose counter starts at 2."""
    return modes.CTR(nonce + (2).to_bytes(4))


@cache
def _fastest_mode() -> Callable[[bytes], modes.CTR | modes.GCM]:
    """The two give the same bytes. By the processor, OpenSSL makes either one twice as fast."""
    zeros = _ZEROS[: _CHUNK_WORDS * WORD.itemsize]
    buffer = bytearray(len(zeros) + _BLOCK_WORDS * WORD.itemsize)

    def seconds(mode: Callable[[bytes], modes.CTR | modes.GCM]) -> float:
        stream = Cipher(algorithms.AES(bytes(16)), mode(bytes(_NONCE_BYTES))).encryptor()
        return min(timeit.repeat(lambda: stream.update_into(zeros, buffer), number=1, repeat=9))

    return _counter_mode if seconds(_counter_mode) < seconds(modes.GCM) else modes.GCM
