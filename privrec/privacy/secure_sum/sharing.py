"""Threshold shares of a client's secrets, and the sealed boxes that carry them to neighbours."""

import os
from collections.abc import Mapping
from itertools import islice

from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from privrec.privacy.secure_sum.keys import SECRET_BYTES
from privrec.privacy.secure_sum.topology import Topology

_NONCE_BYTES = 12
_TAG_BYTES = 16
# A share of the masking secret, then a share of the self-mask seed.
BOX_BYTES = _NONCE_BYTES + 2 * SECRET_BYTES + _TAG_BYTES


def split(topology: Topology, owner: int, secret: bytes) -> dict[int, bytes]:
    """One share for each neighbour of `owner`, by seat."""
    # Shares are numbered by rank among the neighbours, not by seat: small numbers multiply faster.
    shares = Shamir.split(topology.threshold, topology.degree, secret, ssss=False)
    holders = topology.adjacent(owner)
    return {holder: share for holder, (_, share) in zip(holders, shares, strict=True)}


def combine(topology: Topology, owner: int, shares: Mapping[int, bytes]) -> bytes:
    """The secret of `owner`, from the shares of at least a threshold of its neighbours."""
    ranked = enumerate(topology.adjacent(owner), start=1)
    held = ((rank, shares[holder]) for rank, holder in ranked if holder in shares)
    return Shamir.combine(list(islice(held, topology.threshold)), ssss=False)


def seal(key: bytes, owner: int, shares: bytes) -> bytes:
    """Encrypt shares for one neighbour. Naming the owner stops a box being sent back to it."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, shares, b"%d" % owner)


def unseal(key: bytes, owner: int, box: bytes) -> bytes | None:
    """The shares in a box from `owner`, or None if it is damaged."""
    try:
        return AESGCM(key).decrypt(box[:_NONCE_BYTES], box[_NONCE_BYTES:], b"%d" % owner)
    except InvalidTag:
        return None
