"""A client's own record of the budget that it has spent."""

import fcntl
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from privrec.core.errors import BudgetExceededError
from privrec.core.files import check_version, damaged
from privrec.privacy.accounting import Event, epsilon_spent, fits_budget

LEDGER_FORMAT = 1


def ledger_path(folder: Path, client: int) -> Path:
    return folder / f"client-{client}.jsonl"


class Ledger:
    """Charges releases against (ε, δ), and refuses the one that would go over.

    The file holds a header line and then one JSON line for each charge. Another process may serve
    the same client next, so each charge locks the file and first reads what is new in it. With no
    path the ledger is in memory, which suits only models that are thrown away.
    """

    def __init__(self, path: Path | None, epsilon: float, delta: float, unit: str) -> None:
        self.path, self.epsilon, self.delta, self.unit = path, epsilon, delta, unit
        self._events: list[Event] = []
        self._releases: list[str] = []
        self._bytes_read = 0

    def events(self) -> list[Event]:
        with self._up_to_date():
            return list(self._events)

    def charge(self, release: str, event: Event) -> int:
        """Record a release durably, before it is made. Returns how often it was charged before."""
        with self._up_to_date() as file:
            if not fits_budget([*self._events, event], self.epsilon, self.delta):
                spent = epsilon_spent(self._events, self.delta)
                raise BudgetExceededError(
                    f"release {release!r} would take this client past its budget of "
                    f"ε = {self.epsilon:g}; it has spent {spent:.4g}"
                )
            if file is not None:
                self._append(file, {"release": release, **event.to_json()})
            self._events.append(event)
            self._releases.append(release)
            return self._releases.count(release) - 1

    @contextmanager
    def _up_to_date(self) -> Iterator[BinaryIO | None]:
        if self.path is None:
            yield None
            return
        if not self._bytes_read:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        with os.fdopen(descriptor, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._read_new_lines(file, self.path)
            yield file

    def _read_new_lines(self, file: BinaryIO, path: Path) -> None:
        if file.seek(0, os.SEEK_END) < self._bytes_read:
            raise damaged(path, "charges have been removed from it")
        file.seek(self._bytes_read)
        for line in file:
            try:
                if not line.endswith(b"\n"):
                    raise ValueError("its last line is cut short")
                record = json.loads(line)
                if self._bytes_read:
                    event, release = Event.from_json(record), record["release"]
                    self._events.append(event)
                    self._releases.append(release)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise damaged(path, error) from None
            if not self._bytes_read:
                check_version(path, record, LEDGER_FORMAT)
                if record.get("unit") != self.unit:
                    raise damaged(path, f"it counts for another unit than {self.unit!r}")
            self._bytes_read += len(line)

    def _append(self, file: BinaryIO, record: dict[str, object]) -> None:
        records, is_new = [record], not self._bytes_read
        if is_new:
            budget = None if self.epsilon == math.inf else self.epsilon
            header = {"epsilon": budget, "delta": self.delta, "unit": self.unit}
            records.insert(0, {"format_version": LEDGER_FORMAT, **header})
        lines = "".join(json.dumps(each) + "\n" for each in records).encode()
        file.write(lines)
        file.flush()
        os.fsync(file.fileno())
        if is_new and self.path is not None:  # a new file's name is durable once its folder is
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        self._bytes_read += len(lines)
