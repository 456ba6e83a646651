"""Computing on as many threads as an earlier process did, as their number changes the rounding."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_info, threadpool_limits


def blas_threads() -> int:
    pools = (pool for pool in threadpool_info() if pool["user_api"] == "blas")
    return max((pool["num_threads"] for pool in pools), default=1)


@contextmanager
def exact_threads(count: int | None) -> Iterator[None]:
    """Inside, BLAS uses this many threads, and so does torch if it is loaded. None: as before."""
    with ExitStack() as stack:
        if count is not None:
            import scipy.linalg  # noqa: F401  (it brings a BLAS of its own)

            stack.enter_context(threadpool_limits(count, user_api="blas"))
            if torch := sys.modules.get("torch"):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(count)
        yield
