"""Telling the files that privrec wrote in a run's folder from the user's, by their names.

Names serve every format, and a run that was killed before it could list what it wrote. privrec
makes no links, so a link is the user's, and is never followed.

`figures/.drawn` lists the report's figures. If a user's figure has the name of one, the report's
gets a number. If a link has the name of a run's file or folder, `--overwrite` is refused.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from privrec.core.errors import InputError
from privrec.core.files import whole_name
from privrec.core.folders import GITIGNORE

#: The name of one attack's files.
ATTACK_NAME = "(user|interaction)-(model|server)"
#: The `private/` of a run that failed to replace this one waits inside this one's.
_PRIVATE = r"private(/failed-\d+\.\d+)*"
_MODEL = r"model\.json|model\.safetensors|privacy\.json|PRIVACY\.md"
#: The files in each folder. The order is that of removal: the result marks a finished run.
_FILES = {
    "": r"result\.json",
    "release": _MODEL,
    "attack": rf"{ATTACK_NAME}(\.json|-roc\.png)|\.gitignore",
    f"attack/{ATTACK_NAME}-references": r"model-\d+\.npz",
    _PRIVATE: r"(split|users|recommendations|metrics)\.parquet|(inputs|lifetime|report)\.json",
    f"{_PRIVATE}/model": _MODEL,
    f"{_PRIVATE}/ledger": r"client-\d+\.(jsonl|secret)(\.seal)?",
    f"{_PRIVATE}/checkpoint": r"state\.safetensors|sums\.jsonl(\.seal)?|(threads|migration)\.json",
}
#: How those files start that a run may lack, and whose names a user may well choose.
_STARTS = {
    GITIGNORE: b"# Written by privrec",
    "PRIVACY.md": b"# Privacy statement",
    "report.json": b'{\n  "format_version"',
}


def _files_in(place: str) -> str | None:
    return next((files for name, files in _FILES.items() if re.fullmatch(name, place)), None)


def _named_as_ours(folder: Path, place: str) -> Iterator[tuple[str, bool]]:
    """Each path under `place` that has a name of ours, and whether it is ours. Folders go last."""
    files = _files_in(place)
    if files is None or not (folder / place).is_dir():
        return
    for path in sorted((folder / place).iterdir(), key=str, reverse=True):  # result.json first
        name = f"{place}/{path.name}".lstrip("/")
        if _files_in(name) is not None:
            is_ours = path.is_dir() and not path.is_symlink()
            if is_ours:
                yield from _named_as_ours(folder, name)
            yield name, is_ours
        elif re.fullmatch(files, whole_name(path.name)):
            yield name, is_own(path)


def is_own(path: Path) -> bool:
    """Whether privrec wrote this file, given that its name is one of privrec's."""
    if path.is_symlink() or not path.is_file():
        return False
    return path.name not in _STARTS or path.read_bytes().startswith(_STARTS[path.name])


def own_paths(folder: Path, place: str = "") -> list[str]:
    """What privrec wrote in or below `place`, relative to the run's folder."""
    if (folder / place).is_symlink() and place:
        return []
    return [name for name, is_ours in _named_as_ours(folder, place) if is_ours]


def check_not_in_the_way(folder: Path, place: str = "", but: Collection[str] = ()) -> None:
    """Refuse to go on if something of the user's has a name that privrec is about to write."""
    for name, is_ours in _named_as_ours(folder, place):
        if not is_ours and name not in but and Path(name).name != GITIGNORE:
            raise in_the_way(folder / name)


def in_the_way(path: Path) -> InputError:
    return InputError(f"privrec did not write {path}, and needs that name: move or rename it")


def remove_own(folder: Path, place: str = "") -> None:
    """Remove privrec's files in or below `place`, and the folders that this leaves empty."""
    for path in (folder / name for name in own_paths(folder, place)):
        if path.is_dir():
            remove_if_empty(path)
        else:
            path.unlink()
    remove_if_empty(folder / place)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
