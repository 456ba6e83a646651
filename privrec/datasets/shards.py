"""Partitions users among clients. A user is never on two.

`hash` goes by the user's id and the public seed, and allows as many clients as users, or 1,000 if
that is more. `user` goes in the order of the ids, and sets `--clients`.
"""

from __future__ import annotations

import numpy as np
import scipy

from privrec.core.data_settings import DataSettings
from privrec.core.errors import InputError
from privrec.core.seeds import id_hashes
from privrec.datasets.types import Dataset, Histories

_STREAM = 2  # keeps these draws apart from others that use the same public seed
_FACTORS = 8
#: Hashing may leave clients empty, but so many more clients than users are a slip, and take hours.
_MOST_EMPTY = 1000


def shard_users(
    dataset: Dataset,
    train: Histories,
    user_index: np.ndarray,
    clients: int,
    settings: DataSettings,
    seed: int,
) -> list[np.ndarray]:
    """Disjoint, sorted arrays of users that together are `user_index`. Some may be empty.

    Only by a hash or a column is a user's client independent of the other users.

    Args:
        dataset: Where a column assigned its users to clients, the shards follow `client_names`.
        train: The histories by which `--sharding taste` groups similar users.
        user_index: The users who take part in training.
        clients: The number of shards.
        settings: Their `sharding` says how users are assigned.
        seed: The public seed.
    """
    user_index = np.sort(user_index)
    if dataset.client_names is not None and dataset.client_index is not None:
        if clients != (named := len(dataset.client_names)):
            raise InputError(
                f"--client-column gives {named} clients, not {clients}: "
                f"set --clients {named}, or leave out --client-column"
            )
        return _as_assigned(dataset.client_index, user_index, clients)
    if settings.sharding == "user":
        if clients != len(user_index):
            raise InputError(
                f"--sharding user gives {len(user_index)} clients, one for each user, not "
                f"{clients}: leave out --clients"
            )
        return list(user_index[:, None])
    most = max(len(user_index), _MOST_EMPTY if settings.sharding == "hash" else 0)
    if not 1 <= clients <= most:
        raise InputError(
            f"{clients} clients cannot share {len(user_index)} users: "
            f"set --clients between 1 and {most}"
        )
    if settings.sharding == "hash":
        hashed = id_hashes(seed, "client", dataset.user_ids) % np.uint64(clients)
        return _as_assigned(hashed.astype(np.int64), user_index, clients)
    rng = np.random.default_rng([seed, _STREAM])
    sizes = _sizes(expected_sizes(settings, clients), len(user_index))
    if settings.sharding == "taste":
        order = _by_similarity(_user_vectors(train.matrix[user_index], rng), sizes)
    else:
        order = rng.permutation(len(user_index))
    return [np.sort(shard) for shard in np.split(user_index[order], np.cumsum(sizes)[:-1])]


def expected_sizes(settings: DataSettings, clients: int) -> np.ndarray:
    """Each client's size relative to the largest, as far as the settings alone tell."""
    return 1 / np.arange(1, clients + 1) if settings.sharding == "size" else np.ones(clients)


def _as_assigned(
    client_index: np.ndarray, user_index: np.ndarray, clients: int
) -> list[np.ndarray]:
    owner = client_index[user_index]
    sizes = np.bincount(owner, minlength=clients)
    return np.split(user_index[np.argsort(owner, kind="stable")], np.cumsum(sizes)[:-1])


def _sizes(shares: np.ndarray, users: int) -> np.ndarray:
    """One user for each client, and the rest in proportion to the shares."""
    edges = np.rint(np.cumsum(shares) / shares.sum() * (users - len(shares))).astype(int)
    return 1 + np.diff(edges, prepend=0)


def _user_vectors(matrix: scipy.sparse.csr_array, rng: np.random.Generator) -> np.ndarray:
    """Each user's unit vector in the leading singular subspace of the histories."""
    rows = scipy.sparse.diags_array(1 / np.sqrt(np.maximum(1, np.diff(matrix.indptr)))) @ matrix
    basis = rng.standard_normal((matrix.shape[1], _FACTORS))
    for _ in range(6):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    vectors = rows @ basis
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _by_similarity(vectors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """An order of users whose consecutive runs of `sizes` are alike.

    Halving along the principal component gives exact sizes, which k-means cannot, so that the
    clients differ only in their users' preferences.
    """
    if len(sizes) == 1:
        return np.arange(len(vectors))
    centred = vectors - vectors.mean(axis=0)
    axis = np.linalg.eigh(centred.T @ centred)[1][:, -1]
    axis *= np.sign(axis[np.abs(axis).argmax()])  # LAPACK builds differ in the sign they give
    order = np.argsort(centred @ axis, kind="stable")
    half = len(sizes) // 2
    left, right = np.split(order, [sizes[:half].sum()])
    left = left[_by_similarity(vectors[left], sizes[:half])]
    return np.concatenate([left, right[_by_similarity(vectors[right], sizes[half:])]])
