"""ε from noise, or noise from ε, for a number of equal Gaussian releases."""

import math
from dataclasses import dataclass

from privrec.core.errors import InputError
from privrec.core.settings import PrivacySettings
from privrec.privacy.gaussian import classical_multiplier, gaussian_epsilon, gaussian_multiplier


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float
    rounds: int
    #: Each release's noise over its sensitivity.
    noise_multiplier: float
    #: What √(2 ln(1.25/δ))/ε gives, and the real ε if every round uses that.
    classical_noise_multiplier: float | None
    classical_epsilon: float | None


def budget(
    *,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    delta: float = 1e-5,
    rounds: int = 1,
) -> Budget:
    """Give one of `epsilon` and `noise_multiplier`, and get the other, exactly."""
    PrivacySettings(epsilon=epsilon, noise_multiplier=noise_multiplier, delta=delta)  # their ranges
    if rounds < 1:
        raise InputError(f"--rounds is {rounds}: give at least 1")
    root = math.sqrt(rounds)
    if epsilon is None and noise_multiplier is not None:
        epsilon = gaussian_epsilon(noise_multiplier / root, delta)
    elif noise_multiplier is None and epsilon is not None:
        noise_multiplier = gaussian_multiplier(epsilon, delta) * root
    else:
        raise InputError("give either --epsilon or --noise-multiplier")
    if not epsilon:
        return Budget(epsilon, delta, rounds, noise_multiplier, None, None)
    classical = classical_multiplier(epsilon, delta)
    real = gaussian_epsilon(classical / root, delta)
    return Budget(epsilon, delta, rounds, noise_multiplier, classical, real)
