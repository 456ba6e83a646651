"""Threshold shares of a client's secrets, and the sealed boxes that carry them to neighbours."""

import os
import secrets
from collections.abc import Mapping
from itertools import islice

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from privrec.privacy.secure_sum.keys import SECRET_BYTES
from privrec.privacy.secure_sum.topology import Topology

#: The largest prime of `SECRET_BYTES` bytes. A prime field needs only Python's own integers.
_PRIME = 2**128 - 159
_NONCE_BYTES = 12
_TAG_BYTES = 16
# A share of the masking secret, then a share of the self-mask seed.
BOX_BYTES = _NONCE_BYTES + 2 * SECRET_BYTES + _TAG_BYTES


def new_secret() -> bytes:
    """A secret from the operating system, uniform over the field."""
    return secrets.randbelow(_PRIME).to_bytes(SECRET_BYTES)


def split(topology: Topology, owner: int, secret: bytes) -> dict[int, bytes]:
    """One share for each neighbour of `owner`, by seat. Shares are numbered by rank among them."""
    import shamirs  # slow to import, and a run without masks shares nothing

    # The library makes at least 2 shares, and at least the threshold. That is above the degree
    # where all others may collude, and the spare share is then given to nobody.
    count = max(topology.degree, topology.threshold, 2)
    shares = shamirs.shares(int.from_bytes(secret), count, _PRIME, topology.threshold, compact=True)
    held = zip(topology.adjacent(owner), shares, strict=False)
    return {holder: value.to_bytes(SECRET_BYTES) for holder, (_, value) in held}


def combine(topology: Topology, owner: int, shares: Mapping[int, bytes]) -> bytes:
    """The secret of `owner`, from the shares of at least a threshold of its neighbours."""
    import shamirs

    held = (
        shamirs.share(rank, int.from_bytes(shares[holder]))
        for rank, holder in enumerate(topology.adjacent(owner), start=1)
        if holder in shares
    )
    secret: int = shamirs.interpolate(islice(held, topology.threshold), _PRIME)
    return secret.to_bytes(SECRET_BYTES)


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
