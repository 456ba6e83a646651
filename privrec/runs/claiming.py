"""Taking a folder for a run, without losing what is in it."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from privrec.core.errors import InputError
from privrec.runs.folder import LEDGER, PRIVATE, RELEASE, RESULT

#: All that privrec puts in a run's folder. The result is first, as it marks a finished run.
_ENTRIES = (RESULT, RELEASE, "attack", PRIVATE)
#: Where a finished run waits until the one that replaces it has finished too.
_REPLACED = ".replaced"


def default_folder(label: str) -> Path:
    """A new name under `runs/`."""
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label.rpartition(':')[2]}"
    names = (Path("runs", stem if n == 1 else f"{stem}-{n}") for n in range(1, 10_000))
    return next(name for name in names if not name.exists())


def check_free(folder: Path, overwrite: bool) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"--out {folder}: {nearest} is a file, so name another folder")
    taken = [name for name in _ENTRIES if (folder / name).exists()]
    if taken and not (folder / LEDGER).is_dir():
        raise InputError(
            f"{folder / taken[0]} exists, and no run made here wrote it: choose another --out"
        )
    if taken and not overwrite:
        what = "a run" if RESULT in taken else "an unfinished run"
        raise InputError(f"{folder} already holds {what}: choose another --out, or add --overwrite")


@contextmanager
def claimed(folder: Path, overwrite: bool) -> Iterator[None]:
    """The folder, ready for a run's ledgers. If the run fails, the one that it replaces returns."""
    replaced = folder / _REPLACED
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            check_free(folder, overwrite)
            if (folder / RESULT).exists():
                shutil.rmtree(replaced, ignore_errors=True)
                replaced.mkdir(mode=0o700)
                _move_run(folder, replaced, _ENTRIES)
            _remove_unfinished(folder)
            for private in (PRIVATE, LEDGER):
                (folder / private).mkdir(mode=0o700)
        except BlockingIOError:
            raise InputError(f"another run is writing to {folder}: choose another --out") from None
        except OSError as error:
            raise InputError(
                f"cannot write to {folder} ({error.strerror}): choose another --out"
            ) from None
        try:
            yield
        except BaseException:
            if (replaced / RESULT).exists() and not (folder / RESULT).exists():
                # What the failed run spent stays on record.
                (folder / LEDGER).rename(replaced / PRIVATE / f"failed-{time.time():.3f}")
                _remove_unfinished(folder)
                _move_run(replaced, folder, _ENTRIES[::-1])
                replaced.rmdir()
            raise
        shutil.rmtree(replaced, ignore_errors=True)


def _move_run(source: Path, target: Path, order: tuple[str, ...]) -> None:
    for name in order:
        if (source / name).exists():
            (source / name).rename(target / name)


def _remove_unfinished(folder: Path) -> None:
    for name in _ENTRIES[1:]:
        if (folder / name).exists():
            shutil.rmtree(folder / name)
