"""Times reading a large CSV file, against pandas' pyarrow engine plus factorising the ids.

Run: python benchmarks/read_csv.py [--rows N] [--ids number|text] [--repeats N]

Each reading has a fresh process, so that its peak memory is its own. Imports are not timed.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

import privrec.datasets.reading  # noqa: F401
from privrec.core.data_settings import ReadSettings
from privrec.datasets import load_dataset

USERS, ITEMS = 200_000, 50_000


def write_ratings(path: Path, rows: int, ids: str) -> None:
    """Random rows in no order, with skewed items and so with some repeated pairs."""
    rng = np.random.default_rng(0)
    spell = str if ids == "number" else lambda number: f"A{number * 2654435761 % 2**40:010X}"
    names = pa.array(map(spell, range(1, USERS + 1)))
    table = pa.table(
        {
            "user_id": names.take(rng.integers(USERS, size=rows)),
            "item_id": names.take((ITEMS * rng.random(rows) ** 2).astype(int)),
            "rating": rng.integers(1, 11, rows) / 2,
            "timestamp": rng.integers(1_000_000_000, 1_700_000_000, rows),
        }
    )
    csv.write_csv(table, path, csv.WriteOptions(quoting_style="none"))


def with_pandas(path: Path) -> None:
    frame = pd.read_csv(path, engine="pyarrow")
    pd.factorize(frame["user_id"])
    pd.factorize(frame["item_id"])


def with_privrec(path: Path) -> None:
    load_dataset(ReadSettings(data=str(path)))


def measure(read: Callable[[Path], None], path: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and peak gigabytes."""
    start, cpu_start = time.perf_counter(), time.process_time()
    read(path)
    wall, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return wall, cpu, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--ids", choices=["number", "text"], default="number")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    readers = {"pandas": with_pandas, "privrec": with_privrec}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.csv")
        in_fresh_process(write_ratings, path, options.rows, options.ids)
        runs = np.array(
            [
                [in_fresh_process(measure, read, path) for read in readers.values()]
                for _ in range(options.repeats)
            ]
        )
    best, worst = runs.min(axis=0).round(2), runs.max(axis=0).round(2)
    report = {
        name: {"seconds": best[row, 0], "cpu_seconds": best[row, 1], "peak_gb": worst[row, 2]}
        for row, name in enumerate(readers)
    }
    ratio = round(best[1, 0] / best[0, 0], 2)
    print(json.dumps({**vars(options), "threads": pa.cpu_count(), **report, "ratio": ratio}))


if __name__ == "__main__":
    main()
