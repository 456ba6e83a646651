"""Interrupting a client that takes too long, without ending its process."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: Longer than any run, and short enough for the system's timer.
_LONGEST_SECONDS = 1e8
#: Code that swallows the interruption is interrupted again this often.
_AGAIN_SECONDS = 1.0


class Overdue(BaseException):
    """Not an `Exception`, which a client would take for a fault of its model."""


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Raise `Overdue` inside, once the time has passed.

    Python handles signals only in the main thread, and not until a compiled call returns.
    """
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    is_open = True

    def interrupt(*_: object) -> None:
        if is_open:
            raise Overdue

    began, handler = time.monotonic(), signal.signal(signal.SIGALRM, interrupt)
    left, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_SECONDS), _AGAIN_SECONDS)
        yield
    finally:
        is_open = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        if left:  # the program's own alarm goes on
            left = max(left - (time.monotonic() - began), 1e-3)
            signal.setitimer(signal.ITIMER_REAL, left, interval)
