"""Loading the heavy libraries quickly."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

#: OpenBLAS's idle threads spin for 2^this cycles. NumPy and SciPy each bring a pool, and at the
#: usual 2^26 the two take the cores from the thread that has work.
_BLAS_SPIN = "16"


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What is made inside lasts until the process ends, so the collector need never search it.

    Otherwise it walks every module again and again while they load, and once more at the exit.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _BLAS_SPIN)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
