"""Records that are only ever added to: JSON lines on disk, or a list in memory.

Beside the lines is their seal: how many bytes were on the disk when the last `append` returned, and
the SHA-256 of those. So a record that was acted on cannot be cut, zeroed, edited or deleted
unnoticed, while a write that a crash tore, which lies past the seal, is dropped.

`NAME.seal` has those as `length` and `sha256`. Whole lines past it count. A file with no seal, as
in format 1, counts whole and is sealed, so whole lines that were lost before then go unnoticed. If
its end is no whole record it is refused, except for the start of a line in an unfinished run. A
finished run's client ledgers pay for nothing more, and lose their seals.
"""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from privrec.core.errors import InputError
from privrec.core.files import (
    RESTORE,
    check_version,
    damaged,
    read_json,
    sync,
    write_atomically,
    writing,
)

Record = dict[str, Any]
#: Of a journal's first record, and of its seal.
JOURNAL_FORMAT = 1
SEAL_SUFFIX = ".seal"
_START_OF_A_RECORD = re.compile(rb"\{[ -~]*")
#: The journals that the open `grouped_syncs` has yet to sync.
_GROUP: ContextVar[dict["Journal", Path] | None] = ContextVar("grouped syncs", default=None)
SYNCS_AT_ONCE = 4


class _Seal(NamedTuple):
    length: int
    sha256: str


def seal_path(path: Path) -> Path:
    return path.with_name(path.name + SEAL_SUFFIX)


def was_begun(path: Path) -> bool:
    """Whether there is a journal here, or a sign that there should be."""
    return path.exists() or seal_path(path).exists()


@contextmanager
def grouped_syncs() -> Iterator[None]:
    """What this thread appends inside is on the disk when the block ends without an error.

    Nothing that relies on those records may leave before then. The files are synced side by side,
    so that their waits overlap. A journal's first records are synced at once: others rest on them.
    """
    group: dict[Journal, Path] = {}
    token = _GROUP.set(group)
    try:
        yield
    finally:
        _GROUP.reset(token)
    if not group:
        return
    with writing(next(iter(group.values())).parent), ThreadPoolExecutor(SYNCS_AT_ONCE) as threads:
        list(threads.map(sync, group.values()))
    for journal in group:
        journal._is_synced = True
        with journal.held():  # moves its seal on
            pass


class Journal:
    """An owner-only file that processes take turns at. `records` is current while it is `held`.

    Args:
        path: The file, or None to keep the records in memory.
        may_restart: Whether the file may be removed and begun again, or that is damage.
        serves_one_run: A file from before seals cannot show whether its last line was torn or
            cut later. A run repeats the step of a lost line as it was, so there it is dropped.
        advice: What to do about damage, which no new run mends if the file outlasts the runs.
    """

    def __init__(
        self,
        path: Path | None,
        *,
        may_restart: bool = False,
        serves_one_run: bool = True,
        advice: str = RESTORE,
    ) -> None:
        self.path, self._advice = path, advice
        self.records: list[Record] = []
        self._may_restart, self._serves_one_run = may_restart, serves_one_run
        self._first_line, self._bytes_read, self._digest = b"", 0, hashlib.sha256()
        self._file, self._is_synced = -1, True

    @cached_property
    def _seal(self) -> "_SealFile":
        assert self.path
        return _SealFile(self.path)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the file, and read what other processes have added to it."""
        if self.path is None:
            yield
            return
        with writing(self.path):
            if not self._bytes_read:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                self._catch_up(self.path)
                yield
            except InputError as error:
                # Also for what the holder finds wrong with the records.
                if str(error).startswith(str(self.path)) and str(error).endswith(RESTORE):
                    error.args = (str(error).removesuffix(RESTORE) + self._advice,)
                raise
            finally:
                os.close(file)

    def append(self, records: Sequence[Record]) -> None:
        """Add records while `held`. They are on the disk when this returns, or its group ends."""
        if self.path is None:
            self.records += records
            return
        unwritten = "".join(json.dumps(record) + "\n" for record in records).encode()
        while unwritten:
            unwritten = unwritten[os.write(self._file, unwritten) :]
        self._catch_up(self.path)

    def _catch_up(self, path: Path) -> None:
        size = os.fstat(self._file).st_size
        first_line = os.pread(self._file, len(self._first_line), 0)
        if size < self._bytes_read or first_line != self._first_line:
            if not self._may_restart:
                raise damaged(path, "records have been removed from it")
            self.records, self._first_line = [], b""
            self._bytes_read, self._digest = 0, hashlib.sha256()
        seal = None if self._may_restart and not size else self._seal.read()
        unread = os.pread(self._file, size - self._bytes_read, self._bytes_read)
        whole, records = self._check(path, unread, seal)
        if len(whole) < len(unread):
            os.ftruncate(self._file, self._bytes_read + len(whole))
        elif len(whole) > len(unread):
            os.write(self._file, b"\n")
        # Also for another process's lines, as it may have been killed before it synced them.
        self._is_synced &= not unread
        group = _GROUP.get() if self._bytes_read and seal else None
        if not self._is_synced and group is not None:
            group[self] = path
        elif not self._is_synced:
            os.fsync(self._file)
            self._is_synced = True
        if records and not self._bytes_read:
            sync(path.parent)
            self._first_line = whole.partition(b"\n")[0]
        self.records, self._bytes_read = self.records + records, self._bytes_read + len(whole)
        self._digest.update(whole)
        if self._is_synced and (seal is None or seal.length < self._bytes_read):
            self._seal.write(_Seal(self._bytes_read, self._digest.hexdigest()), seal is None)

    def _check(self, path: Path, unread: bytes, seal: _Seal | None) -> tuple[bytes, list[Record]]:
        """The whole lines among these bytes, and their records. Damage raises."""
        *lines, tail = unread.split(b"\n")
        records = [_parse(line) for line in lines]
        whole = unread[: len(unread) - len(tail)]
        if (last := _parse(tail)) is not None:  # an editor may have dropped the last newline
            records, whole, tail = [*records, last], unread + b"\n", b""
        if None in records:
            number = len(self.records) + records.index(None) + 1
            raise damaged(path, f"its line {number} is not a record")
        if records and not self.records:
            check_version(path, records[0], JOURNAL_FORMAT)
        if seal is None:
            if tail and not (self._serves_one_run and _START_OF_A_RECORD.fullmatch(tail)):
                raise damaged(path, "its end is not a record")
        elif (sealed := seal.length - self._bytes_read) > 0:
            digest = self._digest.copy()
            digest.update(whole[:sealed])
            if digest.hexdigest() != seal.sha256:
                raise damaged(path, "records have been removed from it, or changed")
        return whole, [record for record in records if record is not None]


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line.decode())
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


class _SealFile:
    """It is read at every turn, and parsed only when it is not what was last written."""

    def __init__(self, journal: Path) -> None:
        self._path, self._text = seal_path(journal), b""
        self._written: _Seal | None = None

    def read(self) -> _Seal | None:
        with suppress(OSError):
            if self._written and self._start() == self._text:
                return self._written
        if not self._path.exists():
            return None
        stored = read_json(self._path, JOURNAL_FORMAT)
        length, sha256 = stored.get("length"), stored.get("sha256")
        if not (isinstance(length, int) and isinstance(sha256, str)):
            raise damaged(self._path, "it lacks a part")
        return _Seal(length, sha256)

    def _start(self) -> bytes:
        file = os.open(self._path, os.O_RDONLY)  # a file object is slow to make
        try:
            return os.read(file, len(self._text) + 1)
        finally:
            os.close(file)

    def write(self, seal: _Seal, is_new: bool) -> None:
        text = json.dumps({"format_version": JOURNAL_FORMAT, **seal._asdict()}).encode() + b"\n"
        self._written, self._text = seal, text
        if is_new:
            write_atomically(self._path, text)
            return
        # It never shrinks and fits one sector, so this write is whole or not at all. It needs no
        # sync: an older seal is true of the lines that it covers, and later ones are synced too.
        file = os.open(self._path, os.O_WRONLY)
        try:
            os.pwrite(file, text, 0)
        finally:
            os.close(file)
