"""What commands print. Results go to standard output; progress and errors to standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from privrec.core.text import duration, printable

_LOG_SECONDS = 30


def complain(message: str) -> None:
    print(f"privrec: error: {printable(message)}", file=sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar with the time left. Call what this yields with the steps done and the total.

    A log file cannot show a bar, so it gets a line now and then.
    """
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(title, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    console = Console(stderr=True)
    bar = progress.Progress(*columns, console=console, redirect_stdout=False)
    task = bar.add_task("", total=None, start=False)
    started = logged = 0.0
    done_before = 0

    def report(done: int, total: int) -> None:
        nonlocal started, logged, done_before
        now, left = time.monotonic(), ""
        if not bar.live.is_started:
            bar.start()  # only now, so that a mistake in the input prints nothing but its message
            bar.start_task(task)
            started, logged, done_before = now, now, done
        if done_before < done < total:  # steps from before a restart say nothing of the pace
            left = f"about {duration((now - started) / (done - done_before) * (total - done))} left"
        bar.update(task, completed=done, total=total, description=left)
        if left and not console.is_terminal and now - logged >= _LOG_SECONDS:
            print(f"{title} {done}/{total}, {left}", file=sys.stderr, flush=True)
            logged = now

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
