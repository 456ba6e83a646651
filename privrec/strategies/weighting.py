"""How much each client's mean update counts in the average."""

from abc import ABC, abstractmethod

import numpy as np

from privrec.core.errors import InputError
from privrec.core.plugins import load_class


class Weighting(ABC):
    @abstractmethod
    def weights(self, users: np.ndarray, noise_std: np.ndarray, shared_noise: bool) -> np.ndarray:
        """A positive weight for each client, on any scale.

        `noise_std` is the noise that each client's budget needs on its mean update, and is 0
        without privacy. `shared_noise` is true where one noise covers a secure sum.
        """


class InverseVariance(Weighting):
    """The weights that leave the least noise in the average. With no noise, size.

    Independent noises give 1/variance. A shared noise must cover the largest weight × deviation,
    so it is least when that product is the same for all: 1/deviation.
    """

    def weights(self, users: np.ndarray, noise_std: np.ndarray, shared_noise: bool) -> np.ndarray:
        if not noise_std.all():  # a client without noise would take all the weight
            return users
        return (noise_std.min() / noise_std) ** (1 if shared_noise else 2)


class BySize(Weighting):
    """Every user counts the same."""

    def weights(self, users: np.ndarray, noise_std: np.ndarray, shared_noise: bool) -> np.ndarray:
        return users


class Plain(Weighting):
    """Every client counts the same."""

    def weights(self, users: np.ndarray, noise_std: np.ndarray, shared_noise: bool) -> np.ndarray:
        return np.ones(len(users))


_BUILT_IN = {
    "inverse-variance": f"{__name__}:InverseVariance",
    "size": f"{__name__}:BySize",
    "plain": f"{__name__}:Plain",
}


def load_weighting(name: str) -> Weighting:
    return load_class(name, Weighting, _BUILT_IN, "--weighting")()  # type: ignore[type-abstract]


def mean_weights(
    weighting: Weighting, users: np.ndarray, noise_std: np.ndarray, shared_noise: bool = False
) -> np.ndarray:
    """A weighting's answer, checked and scaled to add up to 1."""
    weights = np.asarray(weighting.weights(users, noise_std, shared_noise), dtype=np.float64)
    if weights.shape != users.shape or not (np.isfinite(weights) & (weights > 0)).all():
        raise InputError(
            f"the weighting {type(weighting).__name__} must return one positive, finite weight "
            "for each client"
        )
    return weights / weights.sum()
