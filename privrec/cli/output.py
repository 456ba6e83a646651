"""What commands print. Results go to standard output; progress and errors to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from privrec.core.text import printable


def complain(message: str) -> None:
    print(f"privrec: error: {printable(message)}", file=sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar with the time left. Call what this yields with the steps done and the total."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(title, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task(title, total=None)

    def report(done: int, total: int) -> None:
        bar.start()  # only now, so that a mistake in the input prints nothing but its message
        bar.update(task, completed=done, total=total)

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
