"""How many threads the numerical libraries use. privrec's numba loops use only one."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import lru_cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")
#: Read by BLAS, OpenMP, torch and pyarrow as they load, here or in a child process.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
#: For each module with a pool of its own, the functions that read and set its size.
_MODULE_POOLS = {
    "torch": ("get_num_threads", "set_num_threads"),
    "pyarrow": ("cpu_count", "set_cpu_count"),
}


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cap_threads(cores: int) -> None:
    """From now on, no library computes on more than `cores` threads. A lower limit stays."""
    most = min(cores, _stated_threads("OMP_NUM_THREADS"))
    os.environ.update({name: str(min(most, _stated_threads(name))) for name in _THREAD_VARIABLES})
    for size, resize in _pools().values():
        resize(min(size, cores))


@contextmanager
def limited_cores(cores: int | None) -> Iterator[None]:
    """`cap_threads` inside the block only. None changes nothing."""
    if cores is None:
        yield
        return
    before, uncapped = _pools(), _stated_threads("OMP_NUM_THREADS")
    variables = {name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ}
    try:
        cap_threads(cores)
        yield
    finally:
        for name in _THREAD_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(variables)
        # A pool that was loaded under the cap gets the size that it would have had without it.
        for name, (_, resize) in _pools().items():
            resize(before[name][0] if name in before else uncapped)


def blas_threads() -> int:
    pools = _libraries().select(user_api="blas").lib_controllers
    return max((pool.num_threads for pool in pools), default=1)


@contextmanager
def exact_threads(count: int | None) -> Iterator[None]:
    """Inside, BLAS uses this many threads, and so does torch if it is loaded. None: as before."""
    with ExitStack() as stack:
        if count is not None:
            import scipy.linalg  # noqa: F401  (it brings a BLAS of its own)

            stack.enter_context(_libraries().limit(limits=count, user_api="blas"))
            if torch := sys.modules.get("torch"):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(count)
        yield


def mapped_ahead(
    function: Callable[[Item], Result], items: Sequence[Item], most_threads: int
) -> Iterator[Result]:
    """`map`, with the next few results on their way on the threads that BLAS would have had."""
    threads = min(most_threads, len(items))
    if threads < 2 or (threads := min(threads, blas_threads())) < 2:
        yield from map(function, items)
        return
    with _libraries().limit(limits=1, user_api="blas"), ThreadPoolExecutor(threads) as pool:
        waiting = deque[Future[Result]]()
        for item in items:
            waiting.append(pool.submit(copy_context().run, function, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def has_spare_core() -> bool:
    """Whether the machine, `--cores` and `OMP_NUM_THREADS` all allow a second thread."""
    return min(_stated_threads("OMP_NUM_THREADS"), usable_cores()) > 1


@contextmanager
def meanwhile(function: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Begins the call on a spare core, and yields what gives its result or raises its error.

    With no such core, the call is made when its result is asked for. The block's end waits for it.
    """
    if not has_spare_core():
        yield function
        return
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(copy_context().run, function).result


def _libraries() -> ThreadpoolController:
    """The search takes milliseconds, and finds something new only after an import."""
    return _search_libraries(len(sys.modules))


@lru_cache(maxsize=1)
def _search_libraries(_modules: int) -> ThreadpoolController:
    return ThreadpoolController()


def _pools() -> dict[str, tuple[int, Callable[[int], object]]]:
    """The size of each thread pool that is loaded, and the function that sets it."""
    pools = {
        library.filepath: (library.num_threads, library.set_num_threads)
        for library in _libraries().lib_controllers
    }
    for name, (read, write) in _MODULE_POOLS.items():
        if module := sys.modules.get(name):
            pools[name] = (getattr(module, read)(), getattr(module, write))
    return pools


def _stated_threads(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() and int(text) else usable_cores()
