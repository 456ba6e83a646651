import errno
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import small_dataset
from threadpoolctl import threadpool_info, threadpool_limits

import privrec
from privrec.core import threads
from privrec.core.threads import limited_cores
from privrec.runs import private_files
from privrec.runs.evaluation import scoring
from privrec.runs.federation import federate
from privrec.runs.training import train_unsaved

LOADED_UNDER_THE_CAP = """
import json
from privrec.core.threads import limited_cores
from threadpoolctl import threadpool_info

def sizes():
    import numpy, pyarrow, scipy.linalg, torch
    pools = [pool["num_threads"] for pool in threadpool_info()]
    return [torch.get_num_threads(), pyarrow.cpu_count(), *pools]

seen = []
with limited_cores(1):
    with limited_cores(2):
        seen.append(sizes())
    seen.append(sizes())
seen.append(sizes())
with limited_cores(1):
    seen.append(sizes())
seen.append(sizes())
print(json.dumps(seen))
"""


def native_threads():
    return {pool["num_threads"] for pool in threadpool_info()}


@pytest.mark.slow
@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
@pytest.mark.long
def test_libraries_are_capped_whenever_they_load_and_set_free_afterwards():
    plain = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    output = subprocess.check_output([sys.executable, "-c", LOADED_UNDER_THE_CAP], env=plain)
    nested, outer, after, again, at_last = json.loads(output)
    assert set(nested) == set(outer) == set(again) == {1}
    assert min(after) > 1
    assert at_last == after


def test_a_cap_never_raises_a_limit_and_leaves_the_environment_as_it_was():
    environment = dict(os.environ)
    with threadpool_limits(1), limited_cores(64):
        assert native_threads() == {1}
    assert dict(os.environ) == environment


def test_no_numba_loop_starts_threads_which_the_cap_would_miss():
    sources = [path.read_text() for path in Path(privrec.__file__).parent.rglob("*.py")]
    compiled = [text for text in sources if re.search(r"(import|from) numba", text)]
    assert compiled
    assert not [text for text in compiled if re.search(r"parallel\s*=|target\s*=|prange", text)]


def test_a_run_trains_under_its_cap(tmp_path):
    seen = set()
    with threadpool_limits(2):
        privrec.run(
            privrec.Settings(cores=1, clients=2),
            dataset=small_dataset(),
            out=tmp_path / "run",
            progress=lambda *_: seen.update(native_threads()),
        )
    assert seen == {1}


def test_work_ahead_keeps_its_order_and_gives_blas_its_threads_back():
    def work(number):
        return number, threads.blas_threads(), threading.current_thread() is threading.main_thread()

    with threads.exact_threads(2):
        assert list(threads.mapped_ahead(work, range(9), 3)) == [(n, 1, False) for n in range(9)]
        assert list(threads.mapped_ahead(work, range(2), 1)) == [(n, 2, True) for n in range(2)]
        with pytest.raises(ZeroDivisionError):
            list(threads.mapped_ahead(lambda number: 1 / number, [2, 1, 0, 3, 4], 2))
        assert threads.blas_threads() == 2


def test_ranking_on_threads_gives_the_same_lists(monkeypatch):
    monkeypatch.setattr(scoring, "_SCORES_AT_ONCE", 2000)
    job = federate(privrec.Settings(seed=0, epsilon=100, masks=False), small_dataset())
    trained, lists = train_unsaved(job), []
    for count in (1, 2):
        with threads.exact_threads(count):
            ranker = scoring.Ranker(trained.model.scorer(trained.state))
            ranked = ranker.rank(job.train, job.train.matrix, 5, most_threads=2)
            lists.append([best.tolist() for _, best in ranked])
    assert len(lists[0]) > 2 and lists[0] == lists[1]


@pytest.mark.parametrize("cores", [1, 2])
def test_work_goes_to_another_thread_only_with_a_spare_core(monkeypatch, cores):
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with threads.limited_cores(cores):
        with threads.meanwhile(threading.current_thread) as result:
            assert (result() is threading.current_thread()) == (cores == 1)
        with threads.meanwhile(lambda: 1 / 0) as result, pytest.raises(ZeroDivisionError):
            result()


@pytest.mark.slow
def test_a_spare_core_changes_no_file(monkeypatch, tmp_path):
    """The first run also writes its split last, as a large one does."""
    settings, found = privrec.Settings(seed=0, model="subspace", clients=2, dim=4), []
    for has_core in (False, True):
        monkeypatch.setattr(threads, "has_spare_core", lambda has_core=has_core: has_core)
        monkeypatch.setattr(private_files, "_MOST_ROWS_MEANWHILE", has_core * 10**6)
        run = privrec.run(settings, dataset=small_dataset(), out=tmp_path / str(has_core))
        private = tmp_path / str(has_core) / "private"
        files = [*private.glob("*.parquet"), private / "inputs.json"]
        found.append(({f.name: f.read_bytes() for f in files}, run.result["popularity"]))
    assert len(found[0][0]) == 5 and found[0] == found[1]


def test_a_split_that_found_no_room_at_first_is_written_at_the_end(monkeypatch, tmp_path):
    tries, write = [], private_files.write_split

    def full_at_first(*given):
        tries.append(1)
        if len(tries) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*given)

    monkeypatch.setattr(threads, "has_spare_core", lambda: True)
    monkeypatch.setattr(private_files, "write_split", full_at_first)
    settings = privrec.Settings(model="popularity", clients=2)
    run = privrec.run(settings, dataset=small_dataset(), out=tmp_path / "run")
    assert len(run.federation().split.part) == len(small_dataset().user_index)
