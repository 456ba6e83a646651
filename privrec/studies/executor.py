"""Carrying a study out: its data is read once, and each run is saved as it ends."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from privrec.core.data_settings import ReadSettings
from privrec.core.errors import InputError
from privrec.core.options import Tag
from privrec.core.settings import EngineSettings, Settings
from privrec.core.text import counted, printable
from privrec.datasets import Dataset, load_dataset
from privrec.datasets.published import find_local, published_set
from privrec.runs.fingerprints import array_digest, dataset_digest, is_all_built_in, run_key
from privrec.server.app import Progress
from privrec.studies.grid import EACH_GROUP, StudyRun
from privrec.studies.labels import describe_fallbacks
from privrec.studies.provenance import code_source, sources_of
from privrec.studies.report import write_report
from privrec.studies.results import cost_of
from privrec.studies.stored import StoredStudy, is_study, lock_folder, read_record, save_record
from privrec.studies.tables import results_lines
from privrec.studies.workers import Failure, RunTask, Workers

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Study:
    """A study that has run. `folder` is where it is saved, and `runs` its number of runs.

    In `tables`, a column of means over several seeds is followed by its 95% margin, such as
    `ndcg@10 ±`, and any `remarks` come last. `notes` are the lines that `privrec study` prints
    below the tables.
    """

    folder: Path
    #: Each table as it is printed, with any paired differences, by its title or name.
    markdown: dict[str, str]
    runs: int
    #: The error of each run that failed. Running the study again retries these.
    failures: dict[str, str]
    #: `wall_seconds`, `cpu_seconds`, `energy_wh`, `co2_grams` and their `assumptions`.
    cost: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: Not read again from the folder, which a later study may take over.
    _stored: StoredStudy = field(kw_only=True, compare=False)

    @cached_property
    def tables(self) -> dict[str, "pd.DataFrame"]:
        """Each table's means over seeds, with their 95% margins, under the keys of `markdown`."""
        frames = (table.frame() for table in self._stored.tables())
        return dict(zip(self.markdown, frames, strict=True))

    @cached_property
    def results(self) -> "pd.DataFrame":
        """One row for each run, with every metric, as in `results.csv`."""
        import pandas as pd

        header, *rows = results_lines(self._stored.runs, self._stored.spec.axes)
        return pd.DataFrame(rows, columns=list(header))

    def __repr__(self) -> str:
        runs = counted(self.runs, "run") + f", {len(self.failures)} failed" * bool(self.failures)
        return f"<Study {self.folder.name}: {runs}, tables {shorten(str([*self.markdown]), 100)}>"


def load_datasets(
    runs: Iterable[StudyRun], data_dir: str | Path | None, given: Dataset | None = None
) -> dict[ReadSettings, Dataset]:
    """All are read before any run starts, so that a missing file stops no work."""
    if data_dir is not None and not Path(data_dir).is_dir():
        raise InputError(f"--data-dir {data_dir} is not a folder: check the path")
    datasets = {}
    for reading in dict.fromkeys(run.settings.only(ReadSettings) for run in runs):
        found = reading if data_dir is None else _within(reading, Path(data_dir))
        datasets[reading] = load_dataset(found) if given is None else given
    return datasets


def _within(reading: ReadSettings, data_dir: Path) -> ReadSettings:
    """The same settings, with each file that `data_dir` holds taken from there."""
    found: dict[str, str | Path] = {}
    for name in reading.tagged(Tag.PATH):
        value = getattr(reading, name)
        if value in (None, "synthetic", "none"):
            continue
        if os.path.lexists(data_dir / value):
            found[name] = data_dir / value
        elif name == "data" and (published := published_set(value)):
            found[name] = find_local(published, published.files[0], data_dir) or value
    return reading.replace(**found)


def _digest_of_repeats(dataset: Dataset) -> str:
    rows, dates = dataset.repeated_rows, dataset.dates
    is_all_dated = dates is not None and not np.isnan(dates).any()  # a split then ignores row order
    return array_digest(
        dataset.first_times,
        None if is_all_dated else dataset.tiebreaks,
        *((rows.pairs, rows.times, rows.values) if rows else ()),
    )


def _without_unused_seed(settings: Settings) -> Settings:
    """Where `seed` has no noise to draw and no public choice to make, one run stands for all."""
    is_noised = settings.mechanism.is_private or settings.private_items
    if is_noised or settings.public_seed is None or not is_all_built_in(settings):
        return settings
    return settings.replace(seed=0)


class Executor(ExitStack):
    """Does the runs that a study's folder lacks. While it is entered, it holds that folder."""

    def __init__(
        self,
        study: StoredStudy,
        trials: Sequence[StudyRun],
        datasets: dict[ReadSettings, Dataset],
        engine: EngineSettings,
        progress: Progress | None,
    ) -> None:
        super().__init__()
        self._study, self._trials, self._progress, self._done = study, trials, progress, 0
        study.synthetic = any(dataset.synthetic for dataset in datasets.values())
        self._digests = {
            reading: dataset_digest(each) + _digest_of_repeats(each)
            for reading, each in datasets.items()
        }
        by_digest = {self._digests[reading]: each for reading, each in datasets.items()}
        self._workers = Workers(by_digest, engine.cores, engine.ray_address)
        #: By key. Runs with the same settings have one key, and are trained once.
        self._records: dict[str, dict[str, Any]] = {}
        self._errors: dict[str, str] = {}
        #: Now, and not hours later: this is the code that was imported.
        self._source = code_source()

    def __enter__(self) -> Self:
        self.enter_context(lock_folder(self._study))
        self.enter_context(self._workers)
        return self

    def run_trials(self) -> Sequence[StudyRun]:
        """The runs on validation data. They are kept in the folder, and shown in no table."""
        if not is_study(self._study.folder):
            self._study.save_index()
        self._trials = self._complete([self._look_up(run) for run in self._trials])
        return self._trials

    def run_more_trials(self, trials: Sequence[StudyRun]) -> Sequence[StudyRun]:
        """Trials that earlier results called for. Returns all trials so far."""
        done, self._trials = self._trials, [*self._trials, *trials]
        self._trials = [*done, *self._complete([self._look_up(run) for run in trials])]
        return self._trials

    def run_grid(self) -> None:
        """Do the study's own runs. Meanwhile its folder opens, with what there is."""
        self._study.runs = [self._look_up(run) for run in self._study.runs]
        self._study.save_index()
        self._study.runs = self._complete(self._study.runs)

    def finish(self, report: bool) -> Study:
        study = self._study
        records = [record for record in self._records.values() if record]
        study.cost, study.sources = cost_of(records), sources_of(records)
        known = {name for run in study.runs for name in run.metrics}
        known |= {name.partition("=")[0] + EACH_GROUP for name in known if "=" in name}
        asked = dict.fromkeys(n for each in study.spec.tables_and_figures for n in each.metrics)
        study.notes += [
            f"No run has a metric named {name}. The header of results.csv lists the metrics."
            for name in asked
            if known and name not in known
        ]
        study.notes += filter(None, [describe_fallbacks(study.runs)])
        study.save_index()
        tables = study.save_tables()
        if report:
            write_report(study.folder)
        runs = [*self._trials, *study.runs]
        failures = {str(run): run.error for run in runs if run.error}
        return Study(
            study.folder, tables, len(runs), failures, study.cost, study.notes, _stored=study
        )

    def _digest(self, run: StudyRun) -> str:
        return self._digests[run.settings.only(ReadSettings)]

    def _look_up(self, run: StudyRun) -> StudyRun:
        """The run with its key, and with its record or error if it has one yet."""
        if run.error:
            return run
        attack = run.attack and run.attack.model_dump(include={"unit", "models", "server"})
        key = run.key or run_key(_without_unused_seed(run.settings), self._digest(run), attack)
        try:
            self._records[key] = self._records.get(key) or read_record(self._study.folder, key)
        except InputError as error:
            raise InputError(f"{error}. If you delete it, only that run is repeated") from None
        return replace(run, key=key, record=self._records[key], error=self._errors.get(key, ""))

    def _complete(self, runs: Sequence[StudyRun]) -> list[StudyRun]:
        waiting = Counter(run.key for run in runs if run.status == "waiting")
        first = {run.key: run for run in reversed(runs)}
        tasks = {key: RunTask.of(first[key], self._digest(first[key])) for key in waiting}
        self._advance(len(runs) - waiting.total())
        last = time.perf_counter()
        with closing(self._workers.run(tasks)) as results:
            for key, result in results:
                now = time.perf_counter()
                if isinstance(result, Failure):
                    self._errors[key] = result.message
                    lines = f"run ({first[key]}) failed: {result.message}", *result.traceback
                    logger.warning("%s", "\n".join(map(printable, lines)))
                else:
                    # These add up to the study's wall time, however often it is restarted.
                    self._records[key] = result | {
                        "wall_share_seconds": now - last,
                        "source": self._source,
                    }
                    save_record(self._study.folder, key, self._records[key])
                last = now
                self._advance(waiting[key])
        return [self._look_up(run) for run in runs]

    def _advance(self, runs: int) -> None:
        self._done += runs
        if self._progress:
            self._progress(self._done, len(self._trials) + len(self._study.runs))
