"""Three attacks. Each learns from reference models, and then scores any other model's candidates.

A higher score says "member". Statistics are models × candidates × kinds, and `members` is
models × candidates.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

#: From one model's statistics to a score for each candidate.
Attack = Callable[[np.ndarray], np.ndarray]

_CANDIDATES_PER_STRATUM = 300
#: The most bins of the first trait and of the second.
_MOST_BINS = (16, 4)
_SHADOW_EXAMPLES = 12_000
#: Added to each variance, as a share of it: statistics may be copies of each other.
_RIDGE = 1e-4
#: The variance that float32 rounding leaves in a standardised statistic, with a wide margin.
_ROUNDING = 1e-10
#: A stratum's variance counts as this many observations of each of its candidates.
_POOLED_VARIANCE_WEIGHT = 12


@dataclass(frozen=True)
class References:
    statistics: np.ndarray
    members: np.ndarray
    #: Candidates × 2, from `Game.traits`.
    traits: np.ndarray


def loss_threshold(references: References) -> Attack:
    """The lower the loss, the likelier a member. It needs no references."""
    return lambda statistics: statistics[:, 0]


def shadow_classifier(references: References) -> Attack:
    """A logistic regression that tells the references' members from their non-members."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    centre, spread = _centre_and_spread(np.concatenate(references.statistics))
    middle, width = _centre_and_spread(references.traits)
    traits = (references.traits - middle) / width

    def inputs(statistics: np.ndarray, traits: np.ndarray) -> np.ndarray:
        scaled = (statistics - centre) / spread
        first, second = traits[:, :1], traits[:, 1:]
        return np.hstack([scaled, scaled * first, traits, traits**2, first * second])

    # Every model's view of some candidates, so that who a candidate is predicts nothing.
    models, candidates = references.members.shape
    some = slice(None, None, max(1, models * candidates // _SHADOW_EXAMPLES))
    examples = np.concatenate([inputs(each[some], traits[some]) for each in references.statistics])
    labels = references.members[:, some].ravel()
    if labels.all() or not labels.any():
        return loss_threshold(references)
    classifier = LogisticRegression(C=100, class_weight="balanced", solver="newton-cholesky")
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        classifier.fit(examples, labels)
    return lambda statistics: classifier.decision_function(inputs(statistics, traits))


def likelihood_ratio(references: References) -> Attack:
    """The log ratio of two Gaussians for each candidate: in a model, and not in it."""
    strata = _strata(references.traits)
    tests = [_stratum_test(references.statistics[:, s], references.members[:, s]) for s in strata]

    def attack(statistics: np.ndarray) -> np.ndarray:
        scores = np.empty(len(statistics))
        for stratum, test in zip(strata, tests, strict=True):
            scores[stratum] = test(statistics[stratum])
        return scores

    return attack


METHODS: dict[str, Callable[[References], Attack]] = {
    "likelihood_ratio": likelihood_ratio,
    "shadow_classifier": shadow_classifier,
    "loss_threshold": loss_threshold,
}


def _stratum_test(statistics: np.ndarray, members: np.ndarray) -> Attack:
    """A few references say little about one candidate, so similar candidates share estimates."""
    # Noise moves all of a model's statistics together. Centring removes that, and reads no label.
    spread = _centre_and_spread(np.concatenate(statistics))[1]
    statistics = (statistics - statistics.mean(axis=1, keepdims=True)) / spread
    usual, share = statistics.mean(axis=0), members.mean(axis=0)
    moved, sides = statistics - usual, members - share
    evidence = (sides**2).sum(axis=0)
    if not evidence.any():
        return lambda statistics: np.zeros(len(statistics))

    # Fisher's discriminant: the mix of statistics that membership moves most against the noise.
    shift = np.tensordot(sides, moved, 2) / evidence.sum()
    residuals = (moved - sides[:, :, None] * shift).reshape(-1, len(shift))
    covariance = residuals.T @ residuals / len(residuals)
    covariance += np.diag(_RIDGE * covariance.diagonal() + _ROUNDING)
    mix = np.linalg.solve(covariance, shift)
    gap, variance = _gap_and_variance(moved @ mix, sides, evidence)
    midpoint = usual @ mix + (0.5 - share) * gap

    def test(statistics: np.ndarray) -> np.ndarray:
        mixed = (statistics - statistics.mean(axis=0)) / spread @ mix
        return gap * (mixed - midpoint) / variance

    return test


def _gap_and_variance(
    moved: np.ndarray, sides: np.ndarray, evidence: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate's gap between in and out, and its variance, shrunk towards the stratum's."""
    seen = evidence > 0
    products = (sides * moved).sum(axis=0)
    common = products.sum() / evidence.sum()
    own = np.divide(products, evidence, out=np.full(len(seen), common), where=seen)
    squares, freedom = ((moved - sides * own) ** 2).sum(axis=0), len(moved) - 1 - seen
    if freedom.sum() < len(seen):  # one pair of references: no candidate has a spread of its own
        return np.full(len(seen), common), np.full(len(seen), np.var(moved - sides * common) + 1e-9)
    pooled = squares.sum() / freedom.sum() + 1e-9
    variance = (squares + _POOLED_VARIANCE_WEIGHT * pooled) / (freedom + _POOLED_VARIANCE_WEIGHT)
    between = max(np.mean((own[seen] - common) ** 2 - pooled / evidence[seen]), 0)
    trust = between * evidence / (between * evidence + variance)
    return common + trust * (own - common), variance


def _strata(traits: np.ndarray) -> list[np.ndarray]:
    """Equal groups of similar candidates: bins of the first trait, each cut by the second."""
    count = max(1, len(traits) // _CANDIDATES_PER_STRATUM)
    inner = min(int(np.sqrt(count / 2)) or 1, _MOST_BINS[1])
    bins = np.array_split(
        np.argsort(traits[:, 0], kind="stable"), min(count // inner, _MOST_BINS[0])
    )
    return [
        stratum
        for each in bins
        for stratum in np.array_split(each[np.argsort(traits[each, 1], kind="stable")], inner)
    ]


def _centre_and_spread(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and deviation. A column that is constant up to rounding gets ∞."""
    centre, spread = rows.mean(axis=0), rows.std(axis=0)
    return centre, np.where(spread > 1e-6 * np.abs(centre), spread, np.inf)
