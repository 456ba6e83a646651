"""Every metric of a set of lists: overall, and for each group of users or of items.

A group of items has its accuracy over the users who have a held-out item in it, whose number is
`users_evaluated`. Its coverage is of its own items, and it has no `dpf` or `exposure_gap`.
`among-cold` ranks by score, without re-ranking, and equal scores fall in a random order so that ids
give no hint.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from privrec.core.threads import meanwhile
from privrec.metrics import bias
from privrec.metrics.bias import head_items, mainstream_groups
from privrec.metrics.ranking import NO_ITEM, accuracy_by_user, diversity_by_user
from privrec.metrics.statistics import Measure, Range, interval

Metrics = dict[str, float | None]
#: For each metric, its 95% limits over users as `[low, high]`. None with fewer than two users.
Intervals = dict[str, list[float] | None]
#: The groups for items that no one trained on: in the full ranking, and ranked among themselves.
COLD, AMONG_COLD = "cold", "among-cold"
#: The values that a metric can take, where these are not 0 to 1.
_RANGES: dict[str, Range] = {
    **dict.fromkeys(("miscalibration", "novelty"), (0, math.inf)),
    **dict.fromkeys(("rmse", "mae", "rmse_of_user_mean"), (0, math.inf)),
    **dict.fromkeys(("dpf", "exposure_gap"), (-1, 1)),
    "popularity_lift": (-1, math.inf),
}


@dataclass(frozen=True)
class Ranking:
    """Each user's list, and the relevant items."""

    lists: np.ndarray
    relevant: sparse.csr_array

    def within(self, items: np.ndarray) -> Self:
        """Only the items of this mask count. They keep their ranks."""
        lists = np.where(items[self.lists], self.lists, NO_ITEM)
        return type(self)(lists, _only_columns(self.relevant, items))

    def accuracy(self) -> dict[str, np.ndarray]:
        """Each user's accuracy, or NaN for one with no relevant item."""
        defined = np.flatnonzero(np.diff(self.relevant.indptr))
        by_user = {}
        for name, values in accuracy_by_user(self.lists[defined], self.relevant[defined]).items():
            by_user[name] = np.full(len(self.lists), np.nan)
            by_user[name][defined] = values
        return by_user


@dataclass(frozen=True)
class RatingErrors:
    """Parallel arrays, with one entry for each held-out rating."""

    #: A row of the lists. Users whose held-out ratings are all dislikes count up to -1.
    users: np.ndarray
    items: np.ndarray
    of_model: np.ndarray
    of_user_mean: np.ndarray

    def measures(self, users: np.ndarray, items: np.ndarray) -> dict[str, Measure]:
        """RMSE = √mean(e²) and MAE = mean|e|, over masks of the lists' users and of the items.

        A user without a list is in no group, and counts only where everyone does.
        """
        users = np.append(users, np.full(-self.users.min(initial=0), users.all()))

        def mean(values: np.ndarray) -> Measure:
            counted = items[self.items] & ~np.isnan(values)
            raters = self.users[counted] % max(len(users), 1)
            sums = np.bincount(raters, values[counted], len(users))[users]
            counts = np.bincount(raters, minlength=len(users))[users]
            return Measure.ratio(np.where(counts > 0, sums, np.nan), counts)

        return {
            "rmse": mean(self.of_model**2).root(),
            "mae": mean(np.abs(self.of_model)),
            "rmse_of_user_mean": mean(self.of_user_mean**2).root(),
        }


@dataclass(frozen=True)
class ColdItems:
    """The items that no training user has interacted with."""

    is_cold: np.ndarray
    #: Each evaluated user's best cold items. Only those with a relevant one need a list.
    lists: np.ndarray


@dataclass(frozen=True)
class EvaluatedUsers:
    """The histories and rankings of the evaluated users. Every matrix has a row for each."""

    histories: sparse.csr_array
    full: Ranking
    #: By the protocol's name.
    sampled: dict[str, Ranking]
    errors: RatingErrors | None

    def within(self, items: np.ndarray) -> Self:
        """Only the items of this mask count in the histories and rankings."""
        sampled = {name: each.within(items) for name, each in self.sampled.items()}
        histories = _only_columns(self.histories, items)
        return replace(self, histories=histories, full=self.full.within(items), sampled=sampled)


@dataclass(frozen=True)
class Breakdown:
    metrics: Metrics
    intervals: Intervals
    #: For each group, its size, its `metrics` and their `intervals`.
    groups: dict[str, dict[str, Any]]
    #: Each metric's `Measure.by_user`, and that of each group's NDCG, as in `ndcg@10/niche`.
    by_user: dict[str, np.ndarray]


def breakdown(
    evaluated: EvaluatedUsers,
    training: sparse.csr_array,
    categories: sparse.csr_array,
    tags: sparse.csr_array,
    cold: ColdItems | None = None,
) -> Breakdown:
    """The metrics with their intervals, overall and for each group.

    Args:
        training: All training users × items, which define popularity and the head.
        categories: Items × categories, for miscalibration and diversity.
        tags: Items × tags, for diversity where there are no categories.
        cold: Gives the two groups of cold items.
    """
    is_head, popularity = head_items(training), bias.item_popularity(training)
    features = categories if categories.nnz else tags

    def measure(
        data: EvaluatedUsers, items: np.ndarray
    ) -> Callable[[np.ndarray], dict[str, Measure]]:
        """Computes each user's values once. The result averages them over a mask of users."""
        lists, errors, k = data.full.lists, data.errors, data.full.lists.shape[1]
        by_user = data.full.accuracy() | {
            "ds": diversity_by_user(lists, features),
            "miscalibration": bias.miscalibration_by_user(lists, data.histories, categories),
            "novelty": bias.novelty_by_user(lists, popularity, training.shape[0]),
        }
        sampled = {name: each.accuracy() for name, each in data.sampled.items()}
        listed = bias.list_matrix(lists, len(items))
        in_lists = bias.mean_by_user(listed, popularity)
        in_histories = bias.mean_by_user(data.histories, popularity)

        def average(users: np.ndarray) -> dict[str, Measure]:
            own, head, tail = listed[np.flatnonzero(users)], items & is_head, items & ~is_head
            found = {name: Measure.mean(each[users]) for name, each in by_user.items()} | {
                "popularity_lift": bias.popularity_lift(in_lists[users], in_histories[users]),
                "coverage": bias.coverage(own, items),
                "dpf": bias.coverage_gap(own, head, tail),
                "exposure_gap": bias.exposure_gap(own, head, tail),
            }
            found = {f"{name}@{k}": each for name, each in found.items()}
            for protocol, each in sampled.items():
                found |= {f"{n}@{k}[{protocol}]": Measure.mean(v[users]) for n, v in each.items()}
            return found | ({} if errors is None else errors.measures(users, items))

        return average

    everyone = np.ones(len(evaluated.full.lists), dtype=bool)

    def among(items: np.ndarray) -> dict[str, Measure]:
        return measure(evaluated.within(items), items)(everyone)

    with meanwhile(lambda: [among(is_head), among(~is_head)]) as of_items:
        overall = measure(evaluated, np.ones_like(is_head))
        measures, ndcg = overall(everyone), f"ndcg@{evaluated.full.lists.shape[1]}"
        of_users = mainstream_groups(evaluated.histories, is_head)
        averaged = {name: overall(users) for name, users in of_users.items()}
    by_user = {name: each.by_user for name, each in measures.items()}
    groups: dict[str, dict[str, Any]] = {}

    def add(name: str, found: dict[str, Measure], users: np.ndarray, /, **sizes: int) -> None:
        groups[name] = sizes | {
            key: dict.fromkeys(measures) | each for key, each in _stated(found).items()
        }
        if found:
            by_user[f"{ndcg}/{name}"] = np.full(len(users), np.nan)
            by_user[f"{ndcg}/{name}"][users] = found[ndcg].by_user

    for name, users in of_users.items():
        add(name, averaged[name], users, users=int(users.sum()))
    for name, items, found in zip(("head", "tail"), (is_head, ~is_head), of_items(), strict=True):
        add(name, found, everyone, items=int(items.sum()))
    if cold is not None:
        in_full = evaluated.within(cold.is_cold)
        relevant = in_full.full.relevant
        alone = replace(in_full, full=Ranking(cold.lists, relevant), sampled={}, errors=None)
        count = int(np.count_nonzero(np.diff(relevant.indptr)))
        for name, data in ((COLD, in_full), (AMONG_COLD, alone)):
            found = measure(data, cold.is_cold)(everyone) if cold.is_cold.any() else {}
            add(name, found, everyone, items=int(cold.is_cold.sum()), users_evaluated=count)
    return Breakdown(**_stated(measures), groups=groups, by_user=by_user)


def _stated(measures: dict[str, Measure]) -> dict[str, dict[str, Any]]:
    named = measures.items()
    return {
        "metrics": {name: None if np.isnan(x.value) else float(x.value) for name, x in named},
        "intervals": {
            name: interval(x, _RANGES.get(name.partition("@")[0], (0, 1))) for name, x in named
        },
    }


def _only_columns(matrix: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    kept = matrix.copy()
    kept.data *= columns[kept.indices]
    kept.eliminate_zeros()
    return kept
