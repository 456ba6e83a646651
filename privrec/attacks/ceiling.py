"""The best that any attack could do against a run's guarantee."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from privrec.attacks.figures import FALSE_POSITIVE_RATES
from privrec.attacks.game import Question
from privrec.privacy.accounting import Event, composed_multiplier, epsilon_spent, is_pure

#: How many of the protected unit's sensitivities the question can move a release. An interaction
#: replaces its user's contribution, and a user replaces the client's. A guarantee for one
#: interaction is left out for the user question: a history can be of any length.
_SENSITIVITIES = {
    ("user", "user"): 1,
    ("user", "interaction"): 2,
    ("client", "user"): 2,
    ("client", "interaction"): 2,
    ("interaction", "interaction"): 1,
}
#: Beyond this, e^ε overflows and the ceiling is 1 anyway.
_LARGEST_PURE_EPSILON = 500.0


@dataclass(frozen=True)
class Ceiling:
    """A trade-off curve: that of two unit Gaussians `gap` apart, or of pure ε = `gap`."""

    is_pure: bool
    gap: float
    sensitivities: int = 1
    #: The chance of an outright disclosure, which a private choice of items allows.
    delta: float = 0.0

    @staticmethod
    def of(events: Sequence[Event], unit: str | None, question: Question) -> "Ceiling | None":
        """`unit` is what the events protect, or None. The result is None if nothing is bounded."""
        times = _SENSITIVITIES.get((str(unit), question))
        if times is None:
            return None
        if is_pure(events):
            return Ceiling(
                True, min(times * epsilon_spent(events, 0), _LARGEST_PURE_EPSILON), times
            )
        delta = times * sum(event.count * event.delta for event in events)
        return Ceiling(False, times / composed_multiplier(events), times, delta)

    def tpr(self, fpr: np.ndarray | float) -> np.ndarray:
        if self.is_pure:
            return np.minimum(math.exp(self.gap) * fpr, 1 - math.exp(-self.gap) * (1 - fpr))
        return np.minimum(ndtr(ndtri(fpr) + self.gap) + self.delta, 1)

    def to_json(self) -> dict[str, Any]:
        if self.is_pure:
            accuracy = auc = 1 / (1 + math.exp(-self.gap))
        else:
            accuracy, auc = (min(ndtr(self.gap / n) + self.delta, 1) for n in (2, math.sqrt(2)))
        return {
            "accuracy": float(accuracy),
            "auc": float(auc),
            **{name: float(self.tpr(rate)) for name, rate in FALSE_POSITIVE_RATES.items()},
            "curve": "pure" if self.is_pure else "gaussian",
            "epsilon" if self.is_pure else "mu": self.gap,
            "sensitivities": self.sensitivities,
        }
