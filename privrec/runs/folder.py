"""A run's folder: claiming it, filling it, and opening it again."""

import shutil
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from privrec.core.errors import InputError
from privrec.core.files import damaged, read_json
from privrec.core.settings import Settings
from privrec.runs.federation import Federation
from privrec.runs.private_files import read_federation, read_history
from privrec.runs.release import Recommendation, Release, load_release

RESULT_FORMAT = 1
RESULT, RELEASE, PRIVATE, LEDGER = "result.json", "release", "private", "private/ledger"
#: All that privrec puts in a run's folder. The result is first, as it marks a finished run.
_ENTRIES = (RESULT, RELEASE, "attack", PRIVATE)


@dataclass(frozen=True)
class Run:
    """A finished run. `result` is its `result.json`."""

    folder: Path
    result: dict[str, Any]

    @property
    def metrics(self) -> dict[str, float | None]:
        return self.result["metrics"]

    @property
    def privacy(self) -> dict[str, Any]:
        return self.result["privacy"]

    @property
    def settings(self) -> Settings:
        return Settings(**self.result["config"])

    @cached_property
    def release(self) -> Release:
        return load_release(self.folder / RELEASE)

    def recommend(self, user_id: str, k: int = 10) -> list[Recommendation]:
        """A known user's list, as it was evaluated. This reads `private/`."""
        parts = ("train", "valid") if self.result["config"]["evaluate_on"] == "test" else ("train",)
        history, seen = read_history(self.folder / PRIVATE, self.release, str(user_id), parts)
        return self.release.recommend_from(history, seen, k)

    def federation(self) -> Federation:
        """The run's users, split and shards, over the released catalogue. Not public API."""
        return read_federation(self.folder / PRIVATE, self.release, self.settings, self.result)


def load_run(folder: str | Path) -> Run:
    folder = Path(folder)
    if not (folder / RESULT).exists():
        raise InputError(f"{folder} has no {RESULT}: give the folder of a run that has finished")
    result = read_json(folder / RESULT, RESULT_FORMAT)
    if missing := {"config", "dataset", "metrics", "privacy", "clients"} - set(result):
        raise damaged(folder / RESULT, f"it has no {min(missing)!r}")
    return Run(folder, result)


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
        raise InputError(f"{folder} already holds a run: choose another --out, or add --overwrite")


def claim(folder: Path, overwrite: bool) -> None:
    """Make the folder this run's. Only what privrec wrote is ever removed."""
    check_free(folder, overwrite)
    try:
        for entry in (folder / name for name in _ENTRIES if overwrite):
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PRIVATE).mkdir(mode=0o700)  # fails for the second of two runs that race
        (folder / LEDGER).mkdir(mode=0o700)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder} ({error.strerror}): choose another --out"
        ) from None
