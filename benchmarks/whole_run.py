"""A whole private, federated run on MovieLens 1M, against the `implicit` library with no privacy.

Run: python benchmarks/whole_run.py [--threads 1,2] [--repeats N]

Each side is timed from process start. Both read the publisher's zip file, keep ratings from 3 and
items and users with 5 of them, train on 80%, and list 10 unseen items for every user. privrec
also reads the item file, computes its metrics and writes a run's folder. The two take turns.
It needs `privrec data fetch ml-1m` and the extra `benchmarks`.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator

from measure import Measured, measure, print_table

PRIVREC = ["-m", "privrec", "run", "--min-rating=3", "--min-count=5", "--no-masks", "--seed=0"]


def with_implicit(path: str, threads: int) -> None:
    from zipfile import ZipFile

    import numpy as np
    import pandas as pd
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy import sparse

    with ZipFile(path).open("ml-1m/ratings.dat") as file:
        # Split at single colons, as "::" would send pandas to its slow Python parser.
        frame = pd.read_csv(file, sep=":", header=None, usecols=[0, 2, 4])
    frame = frame[frame[4] >= 3]
    for column in 2, 0:
        frame = frame[np.bincount(frame[column])[frame[column]] >= 5]
    users, items = (pd.factorize(frame[column])[0] for column in (0, 2))
    kept = np.random.default_rng(0).random(len(frame)) < 0.8
    train = sparse.csr_matrix((np.ones(kept.sum(), np.float32), (users[kept], items[kept])))
    model = AlternatingLeastSquares(factors=64, num_threads=threads, random_state=0)
    model.fit(train, show_progress=False)
    model.recommend(np.arange(train.shape[0]), train, N=10)


def compare(path: str, threads: int, repeats: int) -> list[object]:
    ours: list[Measured] = []
    theirs: list[Measured] = []
    # implicit brings its own threads, and asks for BLAS to have one.
    own_threads = {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    all_threads = dict.fromkeys(own_threads, str(threads))
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as out:
            flags = [f"--data={path}", f"--cores={threads}", f"--out={out}", "--json"]
            ours.append(measure([*PRIVREC, *flags], all_threads))
        theirs.append(measure([__file__, "implicit", path, threads], own_threads))
    best = [min(run[field] for run in runs) for runs in (ours, theirs) for field in (0, 1)]
    ndcg = json.loads(ours[0].output)["metrics"]["ndcg@10"]
    return [threads, *best, best[0] / best[2], f"{ndcg:.4f}"]


def main() -> None:
    from privrec.datasets.published import find_local, published_set

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", default="1,2")
    parser.add_argument("--repeats", type=int, default=5, help="the best is shown")
    options = parser.parse_args()
    published = published_set("ml-1m")
    path = find_local(published, published.files[0])
    if path is None:
        parser.error("run `privrec data fetch ml-1m` first")

    def rows() -> Iterator[list[object]]:
        for threads in map(int, options.threads.split(",")):
            yield compare(str(path), threads, options.repeats)

    sides = [f"{side}, {clock} s" for side in ("privrec", "implicit") for clock in ("wall", "CPU")]
    print_table(["Threads", *sides, "Ratio of walls", "privrec's NDCG@10"], rows())


if __name__ == "__main__":
    with_implicit(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["implicit"] else main()
