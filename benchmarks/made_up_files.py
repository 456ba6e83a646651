"""Writes the CSV files that scale.py reads.

Run: python benchmarks/made_up_files.py FOLDER ratings|clicks USERS ITEMS ROWS
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from privrec.datasets import synthetic

_TOPICS = 50
_ON_TOPIC = 0.6


def ratings(users: int, items: int, rows: int) -> dict[str, dict]:
    """The built-in synthetic set at this size, with its genres and years."""
    dataset = synthetic(users, items, mean_history=rows / users)
    catalogue = dataset.catalogue
    names = np.array(catalogue.category_names)
    return {
        "items": {
            "item_id": np.arange(items),
            "genres": ["|".join(names[row > 0]) for row in catalogue.categories.toarray()],
            "year": catalogue.numbers[:, 0],
        },
        "data": {
            "user_id": dataset.user_index,
            "item_id": dataset.item_index,
            "rating": dataset.ratings,
        },
    }


def clicks(users: int, items: int, rows: int) -> dict[str, dict]:
    """A log in order of time, with text ids and repeats. Each user favours one topic's items."""
    rng = np.random.default_rng(0)
    activity = rng.lognormal(0, 1.6, users)
    user = np.repeat(np.arange(users), 1 + rng.multinomial(rows - users, activity / activity.sum()))
    item = (items * rng.random(rows) ** 4).astype(int)
    on_topic = item - item % _TOPICS + user % _TOPICS
    item = np.where(rng.random(rows) < _ON_TOPIC, on_topic, item) % items
    item[rng.choice(rows, items, replace=False)] = np.arange(items)  # every item is clicked
    order = rng.permutation(rows)
    return {
        "data": {
            "user_id": _text_ids("u", users).take(user[order]),
            "item_id": _text_ids("p", items).take(item[order]),
            "timestamp": np.sort(rng.integers(1_600_000_000, 1_700_000_000, rows)),
        }
    }


def _text_ids(prefix: str, count: int) -> pa.Array:
    return pa.array(f"{prefix}{number * 2654435761 % 2**40:010x}" for number in range(count))


if __name__ == "__main__":
    folder, make = Path(sys.argv[1]), {"ratings": ratings, "clicks": clicks}[sys.argv[2]]
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    for name, columns in make(*map(int, sys.argv[3:])).items():
        options = csv.WriteOptions(quoting_style="none")
        csv.write_csv(pa.table(columns), partial / f"{name}.csv", options)
    partial.rename(folder)
