"""Running a study: every cell that has not been run yet, and then the tables."""

import logging
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privrec.core.data_settings import ReadSettings
from privrec.core.errors import InputError, PrivrecError
from privrec.core.files import read_json, write_atomically, write_json
from privrec.core.settings import Settings
from privrec.datasets import Dataset, load_dataset
from privrec.datasets.published import find_local, published_set
from privrec.server.app import Progress
from privrec.studies.fingerprints import dataset_digest, run_key
from privrec.studies.grid import AttackSpec, Cell, StudyFile, expand, read_study
from privrec.studies.measuring import measure as _measure
from privrec.studies.outcomes import Outcome
from privrec.studies.stored import INDEX, STUDY_FORMAT, StoredStudy, read_record, record_path
from privrec.studies.tables import Table, build_table, group, results_csv
from privrec.studies.training import check_settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    """A study that has run. `tables` holds Markdown, by each table's title or name."""

    folder: Path
    tables: dict[str, str]
    runs: int
    #: The error of each run that failed. Running the study again retries these.
    failures: dict[str, str]


def study(
    file: str | Path,
    *,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Study:
    """Run a study file into `out`, by default `studies/NAME`. Finished runs are not repeated."""
    spec = read_study(Path(file))
    cells, tables = expand(spec, overrides or {}), spec.shown_tables
    for table in tables:
        group(table, cells)
    for cell in cells:
        check_settings(cell.settings)
    data = _load_all(cells, None if data_dir is None else Path(data_dir))
    folder = Path("studies", Path(file).stem) if out is None else Path(out)
    _open_folder(folder, spec)

    outcomes: list[Outcome] = []
    for cell in cells:
        if progress:
            progress(len(outcomes), len(cells))
        outcomes.append(_outcome(cell, spec.attack, *data[_reading(cell.settings)], folder))
    if progress:
        progress(len(cells), len(cells))

    write_atomically(folder / "results.csv", results_csv(outcomes, spec.axes))
    is_synthetic = any(dataset.synthetic for dataset, _ in data.values())
    command = shlex.join(["privrec", "study", str(file)])
    write_json(folder / INDEX, StoredStudy(folder, spec, outcomes, command, is_synthetic).index())
    markdown = dict(_save(build_table(t, outcomes), folder, is_synthetic) for t in tables)
    failures = {str(each.cell): each.error for each in outcomes if each.error}
    return Study(folder, markdown, len(cells), failures)


def _reading(settings: Settings) -> ReadSettings:
    return ReadSettings(**settings.model_dump(include=set(ReadSettings.model_fields)))


def _load_all(cells: list[Cell], data_dir: Path | None) -> dict[ReadSettings, tuple[Dataset, str]]:
    """Each data set with its digest. All are read first, so that a missing file stops no work."""
    if data_dir is not None and not data_dir.is_dir():
        raise InputError(f"--data-dir {data_dir} is not a folder: check the path")
    loaded = {}
    for reading in dict.fromkeys(_reading(cell.settings) for cell in cells):
        dataset = load_dataset(reading if data_dir is None else _within(reading, data_dir))
        loaded[reading] = dataset, dataset_digest(dataset)
    return loaded


def _within(reading: ReadSettings, data_dir: Path) -> ReadSettings:
    """The same settings, with each file that `data_dir` holds taken from there."""
    found: dict[str, str | Path] = {}
    for name in ("data", "items", "valid_data", "test_data"):
        value = getattr(reading, name)
        if value in (None, "synthetic", "none"):
            continue
        if os.path.lexists(data_dir / value):
            found[name] = data_dir / value
        elif name == "data" and (published := published_set(value)):
            found[name] = find_local(published, published.files[0], data_dir) or value
    return reading.replace(**found)


def _open_folder(folder: Path, spec: StudyFile) -> None:
    try:
        if (folder / INDEX).exists():
            read_json(folder / INDEX, STUDY_FORMAT)
        elif folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds files but no study: choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / INDEX, {"format_version": STUDY_FORMAT, **spec.model_dump(mode="json")})
        for part in ("runs", "tables"):
            (folder / part).mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder} ({error.strerror}): choose another --out"
        ) from None


def _outcome(
    cell: Cell, attack: AttackSpec | None, dataset: Dataset, digest: str, folder: Path
) -> Outcome:
    key = run_key(cell.settings, digest, attack and attack.model_dump())
    if found := read_record(folder, key):
        return Outcome(cell, key, found)
    try:
        record = {"format_version": STUDY_FORMAT, **_measure(cell.settings, attack, dataset)}
    except Exception as error:  # hours of other runs should not end with this one
        logger.warning(
            "run (%s) failed: %s", cell, error, exc_info=not isinstance(error, PrivrecError)
        )
        return Outcome(cell, key, error=str(error) or type(error).__name__)
    write_json(record_path(folder, key), record)
    return Outcome(cell, key, record)


def _save(table: Table, folder: Path, is_synthetic: bool) -> tuple[str, str]:
    title = (table.spec.title or table.spec.name) + (" (SYNTHETIC data)" if is_synthetic else "")
    markdown = table.markdown()
    write_atomically(folder / "tables" / f"{table.spec.name}.md", f"{title}\n\n{markdown}")
    write_atomically(folder / "tables" / f"{table.spec.name}.csv", table.csv())
    return title, markdown
