"""Turns item descriptions into the catalogue's feature matrices."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import scipy

from privrec.datasets.records import Item
from privrec.datasets.types import Catalogue

MAX_WORDS = 5000
WORD_PREFIX = "word="
_WORD = re.compile(r"[^\W_]{2,}")
_STOP_WORDS = frozenset(
    {"an", "and", "at", "by", "for", "from", "in", "is", "it", "of", "on", "or", "the", "to"}
)


def build_catalogue(
    item_ids: Sequence[str], item_file: Mapping[str, Item] | None, words: Collection[str] = ()
) -> Catalogue:
    """The catalogue of these items. An item's features never depend on which others were rated.

    `words` become tags too, however few items of the file have them.
    """
    if item_file is None:
        return Catalogue.without_features(tuple(item_ids))
    unknown = Item()
    items = [item_file.get(item_id, unknown) for item_id in item_ids]
    categories, category_names = _indicators([item.categories for item in items])
    vocabulary = _vocabulary(item.text for item in item_file.values()).union(words)
    tags, tag_names = _indicators(
        [(*item.tags, *(WORD_PREFIX + w for w in _words(item.text) & vocabulary)) for item in items]
    )
    number_names = tuple(sorted({name for item in item_file.values() for name in item.numbers}))
    numbers = np.array(
        [[item.numbers.get(name, np.nan) for name in number_names] for item in items], dtype=float
    ).reshape(len(items), len(number_names))
    titles = tuple(item.title for item in items)
    features = categories, category_names, tags, tag_names, numbers, number_names
    return Catalogue(tuple(item_ids), titles, *features, _descriptions(items, item_file.values()))


def _descriptions(items: Sequence[Item], listed: Collection[Item]) -> tuple[str, ...] | None:
    if any(item.description is None for item in listed):
        return None
    is_any = any(item.description for item in listed)
    return tuple(item.description or "" for item in items) if is_any else ()


def _words(text: str) -> set[str]:
    return set(_WORD.findall(unicodedata.normalize("NFC", text).casefold())) - _STOP_WORDS


def _vocabulary(texts: Iterable[str]) -> set[str]:
    """The commonest words. A word that only one item has relates it to nothing."""
    counts = Counter(word for text in texts for word in _words(text))
    shared = sorted((-count, word) for word, count in counts.items() if count > 1)
    return {word for _, word in shared[:MAX_WORDS]}


def _indicators(rows: Sequence[Collection[str]]) -> tuple[scipy.sparse.csr_array, tuple[str, ...]]:
    names = tuple(sorted({name for row in rows for name in row}))
    column = {name: index for index, name in enumerate(names)}
    columns = [sorted({column[name] for name in row}) for row in rows]
    indptr = np.cumsum([0, *map(len, columns)], dtype=np.int32)
    indices = np.array([index for row in columns for index in row], dtype=np.int32)
    shape = len(rows), len(names)
    return scipy.sparse.csr_array((np.ones(len(indices)), indices, indptr), shape=shape), names
