"""Adding pseudorandom masks to a vector, where a large round spends most of its time."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

WORD = np.dtype("<u8")

# The zeros, the key stream and the piece of the vector stay in the cache across all the masks.
_CHUNK_WORDS = 16384
_ZEROS = memoryview(bytes(_CHUNK_WORDS * WORD.itemsize))
_BLOCK_WORDS = 2


def apply_masks(vector: np.ndarray, add: Iterable[bytes], subtract: Iterable[bytes]) -> None:
    """Add and subtract, in place and modulo 2^64, the masks of the given 32-byte keys."""
    signed: list[tuple[CipherContext, np.ufunc]] = [(_key_stream(key), np.add) for key in add]
    signed += [(_key_stream(key), np.subtract) for key in subtract]
    # update_into may ask for a block more room than it writes.
    buffer = np.empty(_CHUNK_WORDS + _BLOCK_WORDS, WORD)
    buffer_bytes = buffer.view(np.uint8).data
    for start in range(0, len(vector), _CHUNK_WORDS):
        piece = vector[start : start + _CHUNK_WORDS]
        zeros, mask = _ZEROS[: piece.nbytes], buffer[: len(piece)]
        for stream, combine in signed:
            stream.update_into(zeros, buffer_bytes)
            combine(piece, mask, piece)


def _key_stream(key: bytes) -> CipherContext:
    """AES-128 in counter mode. A secret nonce stops one guessed key testing many masks.

    GCM without its tag is counter mode, and OpenSSL's GCM is twice as fast as its CTR on
    processors with vector AES.
    """
    return Cipher(algorithms.AES(key[:16]), modes.GCM(key[16:28])).encryptor()
