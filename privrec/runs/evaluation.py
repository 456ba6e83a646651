"""Judging a model on held-back interactions. Only a simulation can do this: it reads raw data."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from privrec.core.errors import RunError
from privrec.core.seeds import public_rng
from privrec.datasets.types import Catalogue, Histories
from privrec.metrics.accuracy import accuracy_by_user, diversity_by_user
from privrec.metrics.ranking import NO_ITEM, top_k
from privrec.models.contract import Model, Scorer
from privrec.privacy.queries import Tensors
from privrec.runs.federation import Federation

_SCORES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Evaluation:
    #: Users × k positions in the data set's catalogue, best first.
    lists: np.ndarray
    #: None where a metric is not defined.
    metrics: dict[str, float | None]
    users: int


def evaluate_model(federation: Federation, model: Model, state: Tensors) -> Evaluation:
    """Judge a finished state as the settings ask."""
    return evaluate(federation, model.scorer(state), model.context.catalogue)


def validation_ndcg(
    federation: Federation, scorer: Scorer, known: Catalogue, users: int = 1000
) -> float:
    """Full-ranking NDCG on the validation items of a fixed public sample of training users.

    It reads no test data and never re-ranks. It is NaN if no such user has a validation item.
    """
    settings, split = federation.settings, federation.split
    eligible = np.flatnonzero((split.valid.counts > 0) & (federation.client_of_user >= 0))
    if not len(eligible):
        return float("nan")
    rng = public_rng(settings.seed_of_public_choices, "validation users")
    sample = np.sort(rng.permutation(eligible)[:users])
    position = {item_id: i for i, item_id in enumerate(federation.dataset.catalogue.item_ids)}
    columns = np.array([position[item_id] for item_id in known.item_ids])
    history = split.train.take(sample).take_items(columns)
    lists, _ = _rank(scorer, history, history.matrix, Histories(history.matrix), settings.top_k)
    lists = np.where(lists == NO_ITEM, NO_ITEM, columns[lists])
    return float(accuracy_by_user(lists, split.valid.matrix[sample])["ndcg"].mean())


def evaluate(federation: Federation, scorer: Scorer, known: Catalogue) -> Evaluation:
    """Rank, for each user, every item that the model knows and the user has not seen."""
    settings, split, catalogue = federation.settings, federation.split, federation.dataset.catalogue
    k, history = settings.top_k, split.train
    truth, seen = split.valid, history.matrix
    if settings.evaluate_on == "test":
        truth, seen = split.test, seen + split.valid.matrix
    rated, columns = truth, np.arange(len(catalogue))
    if known.item_ids != catalogue.item_ids:  # a private choice of items: the rest count as misses
        position = {item_id: index for index, item_id in enumerate(catalogue.item_ids)}
        columns = np.array([position[item_id] for item_id in known.item_ids])
        history, rated, seen = (
            history.take_items(columns),
            truth.take_items(columns),
            seen[:, columns],
        )

    lists, errors = _rank(scorer, history, seen, rated, k)
    lists = np.where(lists == NO_ITEM, NO_ITEM, columns[lists])
    judged = np.flatnonzero(truth.counts)
    by_user = accuracy_by_user(lists[judged], truth.matrix[judged])
    features = catalogue.categories if catalogue.categories.nnz else catalogue.tags
    by_user["ds"] = diversity_by_user(lists[judged], features)
    metrics = {f"{name}@{k}": _mean(values) for name, values in by_user.items()}
    if len(errors):
        metrics["rmse"], metrics["mae"] = _root_mean_square(errors), _mean(np.abs(errors))
        metrics["rmse_of_user_mean"] = _root_mean_square(_errors_of_user_mean(split.train, rated))
    return Evaluation(lists, metrics, len(judged))


def checked_scores(scorer: Scorer, histories: Histories) -> np.ndarray:
    scores = scorer.scores(histories)
    if scores.shape != histories.matrix.shape or not np.isfinite(scores).all():
        raise RunError(
            "the model's scores are not finite, or not users × items. If training diverged, "
            "lower --server-rate"
        )
    return scores


def _rank(
    scorer: Scorer, history: Histories, seen: sparse.csr_array, rated: Histories, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each user's list, and the error of each predicted rating."""
    lists, errors = [], [np.empty(0)]
    batch_size = max(1, _SCORES_AT_ONCE // history.matrix.shape[1])
    for start in range(0, len(history), batch_size):
        users = slice(start, start + batch_size)
        batch = history.take(users)
        lists.append(top_k(checked_scores(scorer, batch), seen[users], k))
        if rated.ratings is not None and (predicted := scorer.ratings(batch)) is not None:
            actual = rated.take(users)
            rows = np.repeat(np.arange(len(actual)), actual.counts)
            errors.append(predicted[rows, actual.matrix.indices] - actual.ratings)
    return np.concatenate(lists), np.concatenate(errors)


def _errors_of_user_mean(history: Histories, rated: Histories) -> np.ndarray:
    """The baseline for ratings: it needs no training, so it costs no privacy."""
    users = np.repeat(np.arange(len(history)), history.counts)
    with np.errstate(invalid="ignore"):  # NaN for a user with no history
        means = np.bincount(users, history.ratings, len(history)) / history.counts
    return np.repeat(means, rated.counts) - rated.ratings


def _root_mean_square(values: np.ndarray) -> float | None:
    mean = _mean(values**2)
    return None if mean is None else mean**0.5


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None
