"""A study's folder, read back whole: neither its file nor its data is needed."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from privrec.core.errors import InputError
from privrec.core.files import damaged, read_json
from privrec.core.settings import Settings
from privrec.studies.grid import Cell, StudyFile, expand
from privrec.studies.outcomes import Outcome, flat_figures
from privrec.studies.tables import Table, build_table

STUDY_FORMAT = 1
INDEX = "study.json"
_MALFORMED = (KeyError, TypeError, AttributeError, ValueError)


@dataclass(frozen=True)
class StoredStudy:
    folder: Path
    spec: StudyFile
    #: One for each run, in the order of the grid.
    outcomes: list[Outcome]
    #: The shell command that runs the study again.
    command: str = ""
    synthetic: bool = False
    #: Only from `privrec study --data`: `epsilon` (None if no ε will do), `lines` (the answer in
    #: plain sentences), and the criteria and figures behind them.
    verdict: dict[str, Any] | None = None
    #: `wall_seconds`, `cpu_seconds`, `energy_wh` and the sentence `assumptions`.
    cost: dict[str, Any] | None = None
    #: For each tuned run, its `labels` and `seed`, the candidates' `scores` and the one `chosen`.
    tuning: list[dict[str, Any]] = field(default_factory=list)
    #: Sentences that belong beside the figures.
    notes: list[str] = field(default_factory=list)

    def tables(self) -> list[Table]:
        return [build_table(spec, self.outcomes) for spec in self.spec.shown_tables]

    def index(self) -> dict[str, Any]:
        """What `study.json` holds."""
        runs = [
            {
                "labels": each.cell.labels,
                "seed": each.cell.seed,
                "settings": each.cell.settings.model_dump(mode="json", exclude_unset=True),
                "key": each.key,
                "error": each.error,
            }
            for each in self.outcomes
        ]
        return {
            "format_version": STUDY_FORMAT,
            **self.spec.model_dump(mode="json"),
            **{name: getattr(self, name) for name in _ABOUT},
            "runs": runs,
        }


_ABOUT = ("command", "synthetic", "verdict", "cost", "tuning", "notes")


def is_study(folder: str | Path) -> bool:
    return Path(folder, INDEX).is_file()


def open_study(folder: str | Path) -> StoredStudy:
    """A study, finished or not. A run that has no record yet is `waiting`."""
    folder = Path(folder)
    if not is_study(folder):
        raise InputError(f"{folder} holds no {INDEX}: name the folder that privrec study wrote")
    index = read_json(folder / INDEX, STUDY_FORMAT)
    try:
        spec = StudyFile(**{name: index[name] for name in StudyFile.model_fields if name in index})
        listed = [_listed(run) for run in index.get("runs", ())]
    except _MALFORMED as error:
        raise damaged(folder / INDEX, repr(error)) from None
    about = {name: index[name] for name in _ABOUT if name in index}
    if "runs" in index:
        outcomes = [
            Outcome(cell, key, read_record(folder, key), error) for cell, key, error in listed
        ]
    else:
        outcomes = _match_records(folder, spec)
        results = [each.record["result"] for each in outcomes if each.record]
        about["synthetic"] = any(result["dataset"].get("synthetic") for result in results)
    return StoredStudy(folder, spec, outcomes, **about)


def record_path(folder: Path, key: str) -> Path:
    return folder / "runs" / f"{key}.json"


def read_record(folder: Path, key: str) -> dict[str, Any]:
    """A finished run's record, or an empty one."""
    path = record_path(folder, key)
    if not path.exists():
        return {}
    record = read_json(path, STUDY_FORMAT)
    try:
        if not all(isinstance(v, int | float | None) for v in flat_figures(record).values()):
            raise TypeError("a figure is not a number")
    except _MALFORMED as error:
        raise damaged(path, repr(error)) from None
    return record


def _listed(run: dict[str, Any]) -> tuple[Cell, str, str]:
    if not re.fullmatch("[0-9a-f]*", run["key"]):
        raise ValueError(f"{run['key']} is no key of a run")
    cell = Cell(dict(run["labels"]), int(run["seed"]), Settings(**run["settings"]))
    return cell, run["key"], run["error"]


def _match_records(folder: Path, spec: StudyFile) -> list[Outcome]:
    """The first studies listed no runs. Each cell takes the newest record of its settings."""
    paths = sorted(folder.glob("runs/*.json"), key=lambda path: -path.stat().st_mtime)
    records = {path.stem: read_record(folder, path.stem) for path in paths}
    ran = {key: Settings(**record["result"]["config"]) for key, record in records.items()}
    outcomes = []
    for cell in expand(spec, {}):
        # A run fills in the number of clients where the study leaves it open.
        fitting = (
            key
            for key, settings in ran.items()
            if vars(settings) == vars(cell.settings) | {"clients": settings.clients}
            and cell.settings.clients in (None, settings.clients)
        )
        key = next(fitting, "")
        outcomes.append(Outcome(cell, key, records.get(key, {})))
    return outcomes
