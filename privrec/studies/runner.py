"""Running a study: every cell that has not been run yet, and then the tables."""

import logging
import os
import time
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
from privrec.runs.evaluation import evaluate
from privrec.runs.federation import federate
from privrec.server.app import Progress
from privrec.studies.attacking import attack_federation
from privrec.studies.fingerprints import dataset_digest, run_key
from privrec.studies.grid import AttackSpec, Cell, StudyFile, TableSpec, expand, read_study
from privrec.studies.results import build_result
from privrec.studies.tables import Outcome, Table, build_table, group, results_csv
from privrec.studies.training import check_settings, train_unsaved

logger = logging.getLogger(__name__)
STUDY_FORMAT = 1
_MARKER = "study.json"
_ATTACK_FIGURES = ("accuracy", "auc", "tpr_at_1pct_fpr")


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
    cells, tables = expand(spec, overrides or {}), spec.tables or [_default_table(spec)]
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
    markdown = dict(_save(build_table(t, outcomes), folder, is_synthetic) for t in tables)
    failures = {str(each.cell): each.error for each in outcomes if each.error}
    return Study(folder, markdown, len(cells), failures)


def _default_table(spec: StudyFile) -> TableSpec:
    attack = [f"attack_{name}" for name in _ATTACK_FIGURES] if spec.attack else []
    return TableSpec(name="results", rows=spec.axes, metrics=["ndcg@10", "recall@10", *attack])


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
        if (folder / _MARKER).exists():
            read_json(folder / _MARKER, STUDY_FORMAT)
        elif folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds files but no study: choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
        write_json(
            folder / _MARKER, {"format_version": STUDY_FORMAT, **spec.model_dump(mode="json")}
        )
        for part in ("runs", "tables"):
            (folder / part).mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder} ({error.strerror}): choose another --out"
        ) from None


def _outcome(
    cell: Cell, attack: AttackSpec | None, dataset: Dataset, digest: str, folder: Path
) -> Outcome:
    path = (
        folder / "runs" / f"{run_key(cell.settings, digest, attack and attack.model_dump())}.json"
    )
    if path.exists():
        return Outcome(cell, _figures(read_json(path, STUDY_FORMAT)))
    try:
        record = {"format_version": STUDY_FORMAT, **_measure(cell.settings, attack, dataset)}
    except Exception as error:  # hours of other runs should not end with this one
        logger.warning(
            "run (%s) failed: %s", cell, error, exc_info=not isinstance(error, PrivrecError)
        )
        return Outcome(cell, {}, str(error) or type(error).__name__)
    write_json(path, record)
    return Outcome(cell, _figures(record))


def _measure(settings: Settings, attack: AttackSpec | None, dataset: Dataset) -> dict[str, Any]:
    started = time.perf_counter()
    federation = federate(settings, dataset)
    trained = train_unsaved(federation)
    model = trained.model
    evaluation = evaluate(federation, model.scorer(trained.state), model.context.catalogue)
    seconds = time.perf_counter() - started
    record = {
        "result": build_result(federation, trained, trained.plan.events(), evaluation, seconds)
    }
    if attack is not None:
        record["attack"] = attack_federation(federation, unit=attack.unit, models=attack.models)
    return record


def _figures(record: dict[str, Any]) -> dict[str, float | None]:
    result = record["result"]
    figures = {**result["metrics"], "epsilon_spent": result["privacy"]["epsilon"]}
    if "attack" in record:
        figures |= {f"attack_{name}": record["attack"][name] for name in _ATTACK_FIGURES}
    return {**figures, "seconds": result["timing"]["total_s"]}


def _save(table: Table, folder: Path, is_synthetic: bool) -> tuple[str, str]:
    title = (table.spec.title or table.spec.name) + (" (SYNTHETIC data)" if is_synthetic else "")
    markdown = table.markdown()
    write_atomically(folder / "tables" / f"{table.spec.name}.md", f"{title}\n\n{markdown}")
    write_atomically(folder / "tables" / f"{table.spec.name}.csv", table.csv())
    return title, markdown
