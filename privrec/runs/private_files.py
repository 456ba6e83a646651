"""The owner-only tables in a run's `private/` folder. They hold raw data.

- `split.parquet`: `user_id`, `item_id`, `rating`, `liked`, `part` (`train`, `valid` or `test`), and
  the `time` and `tiebreak` that order a user's items.
- `users.parquet`: `user_id`, and `client` from 0, or −1 for a user who was held out.
- `recommendations.parquet`: `user_id`, `item_id`, and `rank` from 1. It has only the evaluated
  users where their number is limited.
- `metrics.parquet`: each evaluated `user_id`, with a column for each metric and each group's NDCG,
  whose mean is that figure, and NaN where it is not defined. For a metric that is no mean over
  users, these are pseudo-values.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

from privrec.core.errors import InputError
from privrec.core.files import damaged, replacing
from privrec.core.settings import Settings
from privrec.core.text import as_id, id_spellings
from privrec.core.threads import meanwhile
from privrec.datasets.arrow_arrays import from_numpy, from_texts
from privrec.datasets.types import PART_NAMES, Dataset, Histories, Split
from privrec.metrics.ranking import NO_ITEM
from privrec.runs.evaluation.evaluate import Lists
from privrec.runs.federation import Federation
from privrec.runs.release import Release

SPLIT, _USERS, RECOMMENDATIONS = "split.parquet", "users.parquet", "recommendations.parquet"
#: More rows take too much memory to be written during training.
_MOST_ROWS_MEANWHILE = 3_000_000


def write_private(folder: Path, federation: Federation, lists: Lists) -> None:
    """The users' clients and their lists."""
    dataset = federation.dataset
    users, items = from_texts(dataset.user_ids), from_texts(dataset.catalogue.item_ids)
    listed_user, position = np.nonzero(lists.items != NO_ITEM)
    tables = {
        _USERS: {"user_id": users, "client": from_numpy(federation.client_of_user)},
        RECOMMENDATIONS: {
            "user_id": users.take(from_numpy(lists.users[listed_user])),
            "item_id": items.take(from_numpy(lists.items[listed_user, position])),
            "rank": from_numpy(position + 1),
        },
    }
    for name, columns in tables.items():
        _write(columns, folder / name)


def write_split(folder: Path, federation: Federation) -> None:
    _write(_split_columns(federation), folder / SPLIT)


@contextmanager
def writing_split(folder: Path, federation: Federation) -> Iterator[Callable[[], None]]:
    """Yields what finishes `write_split`. It needs no model, so a spare core may begin at once."""
    write = partial(write_split, folder, federation)
    if len(federation.dataset.user_index) > _MOST_ROWS_MEANWHILE:
        yield write
        return

    def finish() -> None:
        try:
            written()
        except OSError:  # the disk may have room by now
            write()

    with meanwhile(write) as written:
        yield finish


def _split_columns(federation: Federation) -> dict[str, pa.Array]:
    dataset = federation.dataset
    count, ratings = len(dataset.user_index), dataset.ratings
    liked = np.ones(count, np.int8) if dataset.liked is None else dataset.liked.astype(np.int8)
    dates, tiebreaks = dataset.dates, federation.split.tiebreaks
    return {
        "user_id": _coded(dataset.user_index, from_texts(dataset.user_ids)),
        "item_id": _coded(dataset.item_index, from_texts(dataset.catalogue.item_ids)),
        "rating": pa.nulls(count, pa.float64()) if ratings is None else from_numpy(ratings),
        "liked": from_numpy(liked).cast(pa.bool_()),
        "part": _coded(federation.split.part, from_texts(PART_NAMES)),
        "time": pa.nulls(count, pa.float64()) if dates is None else from_numpy(dates),
        "tiebreak": from_numpy(np.arange(count) if tiebreaks is None else tiebreaks),
    }


def _write(columns: dict[str, pa.Array], path: Path) -> None:
    with replacing(path) as unfinished:
        # Without Arrow's schema, coded columns read back as plain text.
        pq.write_table(
            pa.table(columns),
            unfinished,
            use_dictionary=[each for each in columns if each not in ("time", "tiebreak")],
            write_statistics=["user_id"],
            store_schema=False,
        )


def _coded(codes: np.ndarray, names: pa.Array) -> pa.Array:
    """A column that Parquet can store without hashing every row's text again."""
    return pa.DictionaryArray.from_arrays(from_numpy(codes.astype(np.int32, copy=False)), names)


def read_history(
    folder: Path, release: Release, user_id: str, settings: Settings
) -> tuple[Histories, sparse.csr_array]:
    """What one user's list is ranked from, and the items that must not be recommended to them."""
    for spelling in id_spellings(user_id):
        if len(rows := read_table(folder / SPLIT, filters=[("user_id", "==", spelling)])):
            break
    else:
        raise InputError(
            f"this run has no user {as_id(user_id)!r}: give the id as it is in the data. "
            "For a new or filtered-out user, use --liked"
        )
    dataset, part = _as_dataset(rows, (spelling,), release)
    split, is_rated = Split.of(dataset, part), release.takes_dislikes
    history = (split.seen if is_rated else split).on_device(np.arange(1), settings.ranks_from_valid)
    return history, split.excluded(settings.evaluate_on, np.arange(1)).matrix


def read_federation(
    folder: Path, release: Release, settings: Settings, result: dict[str, Any]
) -> Federation:
    users = read_table(folder / _USERS)
    user_ids, client_of_user = tuple(users["user_id"].to_pylist()), users["client"].to_numpy()
    names = [client["name"] for client in result["clients"]]
    dataset, part = _as_dataset(
        read_table(folder / SPLIT),
        user_ids,
        release,
        name=result["dataset"]["name"],
        synthetic=result["dataset"]["synthetic"],
    )
    shards = [np.flatnonzero(client_of_user == client) for client in range(len(names))]
    stated = result["privacy"].get("clients", [{"budget": None}] * len(names))
    budgets = [client["budget"] or np.inf for client in stated]
    federation = Federation(settings, dataset, Split.of(dataset, part), shards, names, budgets)
    context = release.model.context
    return replace(federation, dated=context.dated, holdout=context.holdout)


def _as_dataset(
    rows: pa.Table, user_ids: tuple[str, ...], release: Release, name: str = "", **flags: Any
) -> tuple[Dataset, np.ndarray]:
    """The rows whose items the release knows, and the part of each."""
    catalogue, scale = release.catalogue, release.model.context.rating_scale
    rows = rows.filter(pc.is_in(rows["item_id"], pa.array(catalogue.item_ids)))

    def positions(column: str, values: Collection[str]) -> np.ndarray:
        return pc.index_in(rows[column], pa.array(values)).to_numpy()

    def column(name: str) -> np.ndarray | None:
        """None if it is empty, or newer than the run."""
        is_there = name in rows.column_names and not rows[name].null_count
        return rows[name].to_numpy() if is_there else None

    dataset = Dataset(
        name,
        user_ids,
        catalogue,
        positions("user_id", user_ids),
        positions("item_id", catalogue.item_ids),
        None if scale is None else rows["rating"].to_numpy(),
        column("time"),
        tiebreaks=column("tiebreak"),
        rating_scale=scale,
        like_rule=release.model.context.like_rule,
        liked=column("liked"),
        **flags,
    )
    return dataset, positions("part", PART_NAMES).astype(np.int8)


def read_table(path: Path, **options: Any) -> pa.Table:
    try:
        return pq.read_table(path, **options)
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, type(error).__name__) from None
