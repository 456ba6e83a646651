"""MovieLens 100K, 1M and the CSV editions, from a zip or a folder."""

import csv
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from privrec.core.errors import InputError
from privrec.datasets.records import Item, Labels, Records


def read_movielens(data: str) -> Records:
    path = Path(data)
    if not path.exists():
        raise InputError(f"there is no file {data!r}: check the path given to --data")
    wanted = {"u.data", "u.item", "ratings.dat", "movies.dat", "ratings.csv", "movies.csv"}
    if path.is_dir():
        files = {f.name: f.read_bytes() for f in path.iterdir() if f.name in wanted}
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as z:
            files = {Path(n).name: z.read(n) for n in z.namelist() if Path(n).name in wanted}
    else:
        files = {}
    if {"ratings.dat", "movies.dat"} <= files.keys():
        text, mark, step, skip = files["ratings.dat"], ":", 2, 0
        movies = [line.split("::") for line in files["movies.dat"].decode("cp1252").splitlines()]
    elif {"ratings.csv", "movies.csv"} <= files.keys():
        text, mark, step, skip = files["ratings.csv"], ",", 1, 1
        movies = list(csv.reader(io.StringIO(files["movies.csv"].decode())))[1:]
    elif {"u.data", "u.item"} <= files.keys():
        text, mark, step, skip = files["u.data"], "\t", 1, 0
        rows = [line.split("|") for line in files["u.item"].decode("cp1252").splitlines()]
        movies = [
            [*row[:2], "|".join(f"genre {g}" for g, on in enumerate(row[6:]) if on == "1")]
            for row in rows
        ]
    else:
        raise InputError(f"{data!r} is not a MovieLens zip or folder")
    table = arrow_csv.read_csv(
        pa.BufferReader(text),
        arrow_csv.ReadOptions(autogenerate_column_names=True, skip_rows=skip),
        arrow_csv.ParseOptions(delimiter=mark),
    )
    users, items, ratings, times = (column.to_numpy() for column in table.columns[::step])
    item_file = {}
    for item_id, title, genres in movies:
        year = re.search(r"\((\d{4})\)\s*$", title)
        categories = tuple(g for g in genres.split("|") if g not in ("", "(no genres listed)"))
        item_file[item_id] = Item(
            title, categories, numbers={"year": float(year[1])} if year else {}
        )
    return Records(
        path.stem,
        _labels(users),
        _labels(items),
        ratings.astype(float),
        times.astype(float),
        item_file=item_file,
        rating_scale=(0.5 if skip else 1.0, 5.0),
    )


def _labels(values: np.ndarray) -> Labels:
    used = np.bincount(values) > 0
    return Labels((np.cumsum(used) - 1)[values], list(map(str, np.flatnonzero(used))))
