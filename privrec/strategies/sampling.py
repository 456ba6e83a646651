"""Which clients take part in a round."""

from abc import ABC, abstractmethod

import numpy as np

from privrec.core.errors import InputError
from privrec.core.plugins import load_class


class Sampler(ABC):
    """Draws clients one by one, without replacement, each in proportion to its weight."""

    @abstractmethod
    def log_weights(self, epsilons: np.ndarray) -> np.ndarray:
        """The logarithm of each client's weight, from the clients' total budgets."""

    def sample(self, epsilons: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """The positions of `count` distinct clients. It may depend on its arguments alone."""
        # Without limits on ε there is nothing to prefer a client for.
        limited = np.isfinite(epsilons).all()
        logits = self.log_weights(epsilons) if limited else np.zeros(len(epsilons))
        # The top k under Gumbel noise are such a draw, and e^ε is never formed, so cannot overflow.
        keys = logits - logits.max() + rng.gumbel(size=len(logits))
        return np.argsort(-keys)[:count]


class SoftmaxSampler(Sampler):
    """Weight e^ε. It starves strict clients: ε = 8 against ε = 1 is 1,097 to 1."""

    def log_weights(self, epsilons: np.ndarray) -> np.ndarray:
        return epsilons


class ProportionalSampler(Sampler):
    """Weight ε."""

    def log_weights(self, epsilons: np.ndarray) -> np.ndarray:
        return np.log(epsilons)


class UniformSampler(Sampler):
    def log_weights(self, epsilons: np.ndarray) -> np.ndarray:
        return np.zeros(len(epsilons))


_BUILT_IN = {
    "softmax": f"{__name__}:SoftmaxSampler",
    "proportional": f"{__name__}:ProportionalSampler",
    "uniform": f"{__name__}:UniformSampler",
}


def load_sampler(name: str) -> Sampler:
    return load_class(name, Sampler, _BUILT_IN, "--sampler")()  # type: ignore[type-abstract]


def clients_per_round(fraction: float, clients: int) -> int:
    return max(1, round(fraction * clients))


def draw_clients(
    sampler: Sampler, epsilons: np.ndarray, count: int, rng: np.random.Generator
) -> list[int]:
    """A sampler's draw, checked and in ascending order."""
    if count >= len(epsilons):
        return list(range(len(epsilons)))
    drawn = sorted({int(position) for position in sampler.sample(epsilons, count, rng)})
    if len(drawn) != count or drawn[0] < 0 or drawn[-1] >= len(epsilons):
        raise InputError(
            f"the sampler {type(sampler).__name__} must return {count} distinct positions "
            f"below {len(epsilons)}"
        )
    return drawn
