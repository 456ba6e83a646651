"""The nouns that the rest of privrec passes around."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import scipy  # it loads `sparse` at first use, so that `reading_ahead` can begin sooner

from privrec.core.seeds import id_hashes
from privrec.core.sorting import lexsort

#: The parts of a split. A part's code is its position here.
PART_NAMES = ("train", "valid", "test")
TRAIN, VALID, TEST = range(3)
#: The index of an item that the histories have no column for.
ABSENT = -1
#: What a model will be asked for: items at `random` from each user's history, each user's `latest`
#: items, or what comes `later` than all of the training data.
Holdout = Literal["random", "next", "latest", "later", "unknown"]
#: What histories hold for each interaction.
_ALIGNED = ("ratings", "times", "tiebreaks")


@dataclass(frozen=True)
class EncodedText:
    """What a sentence encoder made of the items' text."""

    name: str
    digest: str  # of the encoder's files
    vectors: np.ndarray  # items × dimensions, float16: of norm 1, or 0 for an item without text


@dataclass(frozen=True, repr=False)
class Catalogue:
    """The items, in the order of every matrix's columns, with their public features."""

    item_ids: tuple[str, ...]
    titles: tuple[str, ...]  # "" where unknown
    categories: scipy.sparse.csr_array  # items × categories, 0 or 1: genres, product categories
    category_names: tuple[str, ...]
    tags: scipy.sparse.csr_array  # items × tags, 0 or 1: "brand=…", "city=…", "word=…"
    tag_names: tuple[str, ...]
    numbers: np.ndarray  # items × numbers, NaN where unknown: the year, a price
    number_names: tuple[str, ...]
    #: One for each item, or () if no item has one. None if not even the titles count as text.
    descriptions: tuple[str, ...] | None = ()
    encoded: EncodedText | None = None

    @property
    def has_text(self) -> bool:
        return self.descriptions is not None and (any(self.titles) or any(self.descriptions))

    def texts(self) -> list[tuple[str, str]]:
        """Each item's title and description, as far as they count as text."""
        if self.descriptions is None:
            return [("", "")] * len(self)
        return list(zip(self.titles, self.descriptions or ("",) * len(self), strict=True))

    def __len__(self) -> int:
        return len(self.item_ids)

    def __repr__(self) -> str:
        return f"<Catalogue of {len(self):,} items>"

    def positions(self, item_ids: Iterable[str]) -> np.ndarray:
        """Each id's column, or `ABSENT`."""
        return np.array([self._columns.get(item_id, ABSENT) for item_id in item_ids], dtype=int)

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {item_id: index for index, item_id in enumerate(self.item_ids)}

    @classmethod
    def without_features(cls, item_ids: tuple[str, ...]) -> Self:
        count = len(item_ids)
        nothing = scipy.sparse.csr_array((count, 0), dtype=np.float64)
        return cls(item_ids, ("",) * count, nothing, (), nothing, (), np.empty((count, 0)), ())

    def take(self, item_index: np.ndarray) -> Self:
        """These items alone, without the features that only other items had."""
        categories, tags = self.categories[item_index], self.tags[item_index]
        used_categories, used_tags = np.unique(categories.indices), np.unique(tags.indices)
        taken = type(self)(
            tuple(self.item_ids[i] for i in item_index),
            tuple(self.titles[i] for i in item_index),
            categories[:, used_categories],
            tuple(self.category_names[i] for i in used_categories),
            tags[:, used_tags],
            tuple(self.tag_names[i] for i in used_tags),
            self.numbers[item_index],
            self.number_names,
            self.descriptions and tuple(self.descriptions[i] for i in item_index),
        )
        if not (self.encoded and taken.has_text):  # or it would show that another item has text
            return taken
        vectors = self.encoded.vectors[item_index]
        return replace(taken, encoded=replace(self.encoded, vectors=vectors))


@dataclass(frozen=True)
class Histories:
    """What some users interacted with, and when: one row for each user, which may be empty.

    A user's order goes by the time of each item's first row, with unknown times first. Equal times
    fall in an order drawn from the public seed and the two ids, as for `--split last`. Rows without
    a time keep the file's order, as do equal times in the histories given to `recommend` and in a
    run's own lists under `--split none`. Training under that split draws the order of a user's
    undated rows too, if three or more are sorted by item id and the unit is not `interaction`.
    Flipped histories under `ldp`, and runs of format 1, have no order: their items come in the
    catalogue's.

    Attributes:
        matrix: Users × items, a sparse array of ones.
        ratings: Each interaction's rating, in the order of `matrix.data`, or None.
    """

    matrix: scipy.sparse.csr_array  # users × items, float64 ones, sorted, no repeats
    ratings: np.ndarray | None = None  # aligned with `matrix.data`; a rating may be 0
    #: Aligned too: seconds since 1970, NaN where unknown. None if the data has no times.
    times: np.ndarray | None = field(default=None, kw_only=True)
    #: Aligned too: integers that order a user's items where times do not. Only their order counts.
    tiebreaks: np.ndarray | None = field(default=None, kw_only=True)
    #: For each user in training, 64 bits hashed from their id alone, to draw at random by.
    hashes: np.ndarray | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    @property
    def counts(self) -> np.ndarray:
        """The number of interactions of each user."""
        return np.diff(self.matrix.indptr)

    def order(self) -> np.ndarray:
        """Positions in `matrix.indices`, `ratings` and `times`: user by user, oldest first."""
        times = self.times
        if times is not None and not np.isfinite(times).all():
            times = np.nan_to_num(times, nan=-np.inf)
        keys = [key for key in (self.tiebreaks, times) if key is not None]
        return lexsort([*keys, self._users()])

    def sequences(self, length: int | None = None) -> np.ndarray:
        """Users × `length` items, oldest first: each user's latest, after as many -1 as are needed.

        Args:
            length: By default, that of the longest history. In training give a fixed one, as a
                user's contribution must not depend on the other users.
        """
        length = int(self.counts.max(initial=0)) if length is None else length
        users, padded = self._users(), np.full((len(self), length), ABSENT, np.int64)
        columns = np.arange(len(users)) - self.matrix.indptr[users + 1] + length
        kept = columns >= 0
        padded[users[kept], columns[kept]] = self.matrix.indices[self.order()[kept]]
        return padded

    @classmethod
    def from_pairs(
        cls,
        user_index: np.ndarray,
        item_index: np.ndarray,
        shape: tuple[int, int],
        ratings: np.ndarray | None = None,
        *,
        times: np.ndarray | None = None,
        tiebreaks: np.ndarray | None = None,
    ) -> Self:
        """Build from distinct (user, item) pairs.

        Args:
            user_index: Each pair's row.
            item_index: Each pair's column.
            shape: The numbers of users and items.
            ratings: Each pair's rating.
            times: Each pair's time, by which a user's items are ordered.
            tiebreaks: What orders the rest; by default, the order in which the pairs are given.
        """
        positions = np.arange(1, len(user_index) + 1)
        index = scipy.sparse.csr_array((positions, (user_index, item_index)), shape=shape)
        if index.nnz != len(positions):
            raise ValueError("a user-item pair is repeated")
        ratings, times = (None if a is None else np.asarray(a, float) for a in (ratings, times))
        tiebreaks = positions if tiebreaks is None else np.asarray(tiebreaks)
        return cls(index, ratings, times=times, tiebreaks=tiebreaks)._at_positions(index)

    def take(self, user_index: np.ndarray | slice) -> Self:
        """These users alone, in this order."""
        positions, rows = self.matrix.indptr[:-1][user_index], self.matrix[user_index]
        shift = np.repeat(positions - rows.indptr[:-1], np.diff(rows.indptr))
        taken = self._with_entries(rows, np.arange(rows.nnz) + shift)
        return taken if self.hashes is None else replace(taken, hashes=self.hashes[user_index])

    def take_items(self, item_index: np.ndarray) -> Self:
        """These items alone, in this order. `ABSENT` gives an empty column."""
        matrix = self.matrix
        positions = np.arange(1, matrix.nnz + 1)
        one_wider = (matrix.shape[0], matrix.shape[1] + 1)
        index = scipy.sparse.csr_array((positions, matrix.indices, matrix.indptr), shape=one_wider)
        return self._at_positions(index[:, item_index])

    def where(self, kept: np.ndarray) -> Self:
        """The same users, with the interactions of this mask over `matrix.data`."""
        matrix = self.matrix
        starts = np.concatenate([[0], np.cumsum(kept)])[matrix.indptr].astype(matrix.indptr.dtype)
        cells = (matrix.data[kept], matrix.indices[kept], starts)
        return self._with_entries(scipy.sparse.csr_array(cells, shape=matrix.shape), kept)

    def joined(self, other: Self) -> Self:
        """The same users with the interactions of both, which must have none in common."""
        pairs = ((getattr(self, name), getattr(other, name)) for name in _ALIGNED)
        ratings, times, tiebreaks = (
            None if ours is None or theirs is None else np.append(ours, theirs)
            for ours, theirs in pairs
        )
        users = np.append(self._users(), other._users())
        items = np.append(self.matrix.indices, other.matrix.indices)
        shape = self.matrix.shape
        both = self.from_pairs(users, items, shape, ratings, times=times, tiebreaks=tiebreaks)
        return replace(both, hashes=self.hashes)

    def _users(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.counts)

    def _at_positions(self, index: scipy.sparse.csr_array) -> Self:
        # Positions from 1 ride through SciPy's reordering, where a rating of 0 could get lost.
        index.sort_indices()
        cells = (np.ones(index.nnz), index.indices, index.indptr)
        return self._with_entries(scipy.sparse.csr_array(cells, shape=index.shape), index.data - 1)

    def _with_entries(self, matrix: scipy.sparse.csr_array, entries: np.ndarray) -> Self:
        present = (name for name in _ALIGNED if getattr(self, name) is not None)
        return replace(self, matrix=matrix, **{n: getattr(self, n)[entries] for n in present})


@dataclass(frozen=True)
class LikeRule:
    """How rows became likes. Any other row is a dislike: its item counts as seen, and no more."""

    #: `auto` is left only in a deployment without a scale, where each node reads its own columns.
    kind: Literal["all", "min-rating", "rating", "count", "auto"] = "all"
    #: The lowest value that is a like, under `min-rating` and `rating`.
    threshold: float | None = None

    def __str__(self) -> str:
        if self.threshold is not None:
            source = "rating of" if self.kind == "rating" else "row with a value of"
            return f"a {source} {self.threshold:g} or more"
        return {"all": "every row", "count": "a count or label above 0"}.get(self.kind, self.kind)

    @property
    def has_dislikes(self) -> bool:
        return self.kind not in ("all", "min-rating")

    def likes_in(self, histories: Histories) -> Histories:
        """These histories without the ratings that are dislikes."""
        ratings = histories.ratings
        if self.kind != "rating" or ratings is None or (liked := ratings >= self.threshold).all():
            return histories
        return histories.where(liked)


@dataclass(frozen=True)
class RepeatedRows:
    """The rows of each repeated pair, as parallel arrays, for its value at an earlier moment."""

    pairs: np.ndarray  # for each row, its pair's position in the data set
    times: np.ndarray  # -inf where unknown. A pair's rows are together, oldest first
    values: np.ndarray
    are_summed: bool  # counts add up, and of ratings the latest stands

    def among(self, keep: np.ndarray) -> Self:
        """The same for the pairs of this mask, in their new positions."""
        kept, positions = keep[self.pairs], np.cumsum(keep) - 1
        pairs = positions[self.pairs[kept]]
        return type(self)(pairs, self.times[kept], self.values[kept], self.are_summed)

    def values_at(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The repeated pairs, and each one's value as it stood at its entry in `moments`."""
        known = self.times <= moments[self.pairs]
        pairs, starts = np.unique(self.pairs[known], return_index=True)
        values = self.values[known]
        if self.are_summed:
            return pairs, np.add.reduceat(values, starts).round(9)
        return pairs, values[np.append(starts[1:], len(values)) - 1]


@dataclass(frozen=True, repr=False)
class Dataset:
    """Interactions, one for each distinct user-item pair, as parallel arrays."""

    name: str
    user_ids: tuple[str, ...]
    catalogue: Catalogue
    user_index: np.ndarray
    item_index: np.ndarray
    ratings: np.ndarray | None
    times: np.ndarray | None = None  # seconds since 1970, NaN where unknown
    dated: bool = field(default=True, kw_only=True)  # False where they only order each user's rows
    blank_dates: bool = field(default=False, kw_only=True)  # it has their column, with none in it
    rating_scale: tuple[float, float] | None = None  # None when there are no ratings
    #: The lowest and highest value before any filter, which format 1 took for the scale.
    rating_range: tuple[float, float] | None = field(default=None, kw_only=True)
    #: Whether `ratings` are a column of counts or labels, which `--likes all` reads as ratings.
    counts_as_ratings: bool = field(default=False, kw_only=True)
    synthetic: bool = False
    public_catalogue: bool = False  # it came from an item file, or was declared public
    #: Which items are taken as public, before any filter: those of the item file, or the rated.
    public_items: Literal["listed", "rated"] | None = field(default=None, kw_only=True)
    min_count: int = field(default=0, kw_only=True)  # the filter that it has been through
    public_scale: bool = False  # it came from a flag or the format, or is five stars
    client_names: tuple[str, ...] | None = None  # when a column assigns users to clients
    client_index: np.ndarray | None = None  # for each user, a position in `client_names`
    part: np.ndarray | None = None  # for each interaction, its part in a ready-made split
    dropped: dict[str, int] = field(default_factory=dict)  # rows that were left out, by cause
    understood: dict[str, str] = field(default_factory=dict)  # the files, formats and columns
    notes: tuple[str, ...] = ()  # sentences about the data, for the notes of a run
    like_rule: LikeRule = field(default_factory=LikeRule)
    liked: np.ndarray | None = None  # for each interaction; None if all are likes
    first_times: np.ndarray | None = None  # of each pair's earliest row, if pairs were repeated
    #: What orders a user's interactions where times do not: without dates, their rows' numbers.
    tiebreaks: np.ndarray | None = field(default=None, kw_only=True)
    repeated_rows: RepeatedRows | None = None  # if repeated pairs have times and values
    numbered_users: bool = False  # their ids are their places in a matrix
    unsettled: tuple[str, ...] = ()  # why, without one user, the others might be read otherwise
    splits_as_format_1: bool = False  # for a run that began then, and must keep its split
    has_users_in_item_file: bool = False  # refused, unless the run began under format 1

    def __repr__(self) -> str:
        return (
            f"<Dataset {self.name}: {len(self.user_ids):,} users, {len(self.catalogue):,} items, "
            f"{len(self.user_index):,} interactions>"
        )

    def summary(self) -> dict[str, Any]:
        """Sizes and dropped rows, ready for JSON. These figures are exact, not private."""
        count = len(self.user_index)
        likes = count if self.liked is None else int(np.count_nonzero(self.liked))
        return {
            "name": self.name,
            "synthetic": self.synthetic,
            "users": len(self.user_ids),
            "items": int(np.count_nonzero(np.bincount(self.item_index))),
            "catalogue_items": len(self.catalogue),
            "interactions": count,
            "likes": {"rule": asdict(self.like_rule), "likes": likes, "dislikes": count - likes},
            "mean_rating": None if self.ratings is None else float(self.ratings.mean()),
            "dropped": dict(self.dropped),
        }

    @property
    def has_date_column(self) -> bool:
        """This is public. Whether there are any `dates` in it may be one user's doing."""
        return self.dated and (self.times is not None or self.blank_dates)

    @property
    def dates(self) -> np.ndarray | None:
        """When each user first met each item, if the data says."""
        if not self.dated:
            return None
        return self.times if self.first_times is None else self.first_times

    def histories(self, keep: np.ndarray | slice = slice(None)) -> Histories:
        """Every user's history, likes or not, over the interactions that `keep` selects."""
        return Histories.from_pairs(
            self.user_index[keep],
            self.item_index[keep],
            (len(self.user_ids), len(self.catalogue)),
            None if self.ratings is None else self.ratings[keep],
            times=None if self.dates is None else self.dates[keep],
            tiebreaks=None if self.tiebreaks is None else self.tiebreaks[keep],
        )


@dataclass(frozen=True)
class Split:
    """A data set in three parts. Each part has a row for every user, and holds their likes."""

    part: np.ndarray  # int8 for each interaction: 0 train, 1 valid, 2 test
    train: Histories
    valid: Histories
    test: Histories
    #: The same parts with the dislikes too; None if there are none.
    with_dislikes: Split | None = None
    #: For each interaction, as in its history.
    tiebreaks: np.ndarray | None = None

    @classmethod
    def of(cls, dataset: Dataset, part: np.ndarray) -> Self:
        """The split that puts each interaction in this part."""
        # Were ids places in a file, one user's leaving would change the hashes of the others.
        hashes = None if dataset.numbered_users else id_hashes(0, "history", dataset.user_ids)

        def parts(keep: np.ndarray | bool) -> tuple[Histories, Histories, Histories]:
            # Positions, as each use of a random mask takes several times as long.
            rows = (np.flatnonzero(keep & (part == code)) for code in range(3))
            train, valid, test = map(dataset.histories, rows)
            return replace(train, hashes=hashes), valid, test

        if dataset.liked is None or dataset.liked.all():
            return cls(part, *parts(True), None, dataset.tiebreaks)
        return cls(part, *parts(dataset.liked), cls(part, *parts(True)), dataset.tiebreaks)

    @property
    def seen(self) -> Split:
        """The parts with every interaction, liked or not."""
        return self.with_dislikes or self

    def on_device(self, users: np.ndarray, with_valid: bool) -> Histories:
        """What these users' lists are ranked from."""
        train = self.train.take(users)
        return train.joined(self.valid.take(users)) if with_valid else train

    def excluded(self, part: str, users: np.ndarray) -> Histories:
        """The items that are in no list when these users are evaluated on `valid` or `test`.

        They are those of the earlier parts, and the part's own dislikes.
        """
        names = PART_NAMES[: PART_NAMES.index(part) + 1]
        *earlier, own = (getattr(self.seen, name).matrix[users] for name in names)
        # The smallest first, as each sum takes as long as its terms.
        return Histories(sum(reversed(earlier), own - getattr(self, part).matrix[users]))

    def summary(self) -> dict[str, int]:
        """The size of each part, and how many users have nothing to be tested on."""
        sizes = np.bincount(self.part, minlength=len(PART_NAMES)).tolist()
        unevaluated = int(np.count_nonzero(self.test.counts == 0))
        return {**dict(zip(PART_NAMES, sizes, strict=True)), "users_not_evaluated": unevaluated}
