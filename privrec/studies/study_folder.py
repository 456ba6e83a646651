"""Writing a study's folder. Every file appears whole or not at all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from privrec.core.errors import InputError
from privrec.core.files import folder_lock, read_json, write_atomically, write_json, writing
from privrec.core.text import printable
from privrec.studies.stored import INDEX, STUDY_FORMAT, StoredStudy, is_study, record_path
from privrec.studies.table_formats import markdown_text
from privrec.studies.tables import results_csv

_PARTS = ("runs", "tables")
_PARTIAL = ".*.partial"


@contextmanager
def held_folder(folder: Path) -> Iterator[None]:
    """The folder, ready and locked. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(folder_lock(folder))
            _prepare(folder)
        except BlockingIOError:
            raise InputError(
                f"another study is writing to {folder}: wait for it, or choose another --out"
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot write to {folder} ({error.strerror}): choose another --out"
            ) from None
        yield


def _prepare(folder: Path) -> None:
    if is_study(folder):
        read_json(folder / INDEX, STUDY_FORMAT)
    elif any(folder.iterdir()) and not _is_begun(folder):
        raise InputError(f"{folder} holds files but no study: choose another --out")
    for part in _PARTS:
        (folder / part).mkdir(exist_ok=True)
    for place in (folder, *(folder / part for part in _PARTS)):
        for leftover in place.glob(_PARTIAL):
            leftover.unlink()


def _is_begun(folder: Path) -> bool:
    """Whether it holds only what a study makes before its index."""
    return all(
        path.match(_PARTIAL) or (path.name in _PARTS and path.is_dir() and not any(path.iterdir()))
        for path in folder.iterdir()
    )


def save_record(folder: Path, key: str, record: dict[str, Any]) -> None:
    with writing(folder):
        write_json(record_path(folder, key), {"format_version": STUDY_FORMAT, **record})


def save_index(study: StoredStudy) -> None:
    with writing(study.folder):
        write_json(study.folder / INDEX, study.index())


def save_tables(study: StoredStudy) -> dict[str, str]:
    """Write `results.csv` and each table in three formats. Returns the Markdown, by title."""
    shown = {}
    with writing(study.folder):
        write_atomically(study.folder / "results.csv", results_csv(study.outcomes, study.spec.axes))
        for table in study.tables():
            name, markdown = table.spec.name, table.markdown()
            title = (table.spec.title or name) + (" (SYNTHETIC data)" if study.synthetic else "")
            formats = {
                "md": f"{markdown_text(title)}\n\n{markdown}",
                "tex": f"% {printable(title)}\n{table.latex()}",
                "csv": table.csv(),
            }
            for suffix, text in formats.items():
                write_atomically(study.folder / "tables" / f"{name}.{suffix}", text)
            shown[f"{title} ({name})" if title in shown else title] = markdown
    return shown
