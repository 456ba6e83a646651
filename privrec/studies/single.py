"""One run, from settings to a finished folder."""

import time
from pathlib import Path

from privrec.core.errors import RunError
from privrec.core.files import write_json
from privrec.core.settings import Settings
from privrec.datasets.types import Dataset
from privrec.engines import open_grid
from privrec.models.registry import model_class, model_options
from privrec.runs.evaluation import evaluate
from privrec.runs.federation import Federation, federate
from privrec.runs.folder import (
    LEDGER,
    PRIVATE,
    RELEASE,
    RESULT,
    Run,
    check_free,
    claim,
    default_folder,
)
from privrec.runs.private_files import write_private
from privrec.runs.release import Release
from privrec.server.app import Progress, Trained
from privrec.strategies.recommender import load_strategy
from privrec.studies.results import build_result
from privrec.studies.training import check_plan, host_of, train_on


def run(
    settings: Settings | None = None,
    *,
    dataset: Dataset | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Train, evaluate and write a run's folder: `out`, or a new one under `runs/`.

    A `dataset` is used as it is, in place of the files and filters that the settings name.
    `progress` is told the rounds done and the rounds planned.
    """
    started, settings = time.perf_counter(), settings or Settings()
    folder = default_folder(settings.model) if out is None else Path(out)
    # What needs no data is checked first: reading a large file takes a while.
    check_free(folder, overwrite)
    model_class(settings.model).options_type(**model_options(settings))
    load_strategy(settings)
    federation = federate(settings, dataset)
    check_plan(federation)
    with open_grid(host_of(federation, folder.absolute() / LEDGER)) as grid:
        claim(folder, overwrite)
        trained = train_on(grid, federation, progress)
    return finish_run(folder, federation, trained, started)


def finish_run(folder: Path, federation: Federation, trained: Trained, started: float) -> Run:
    """Evaluate, and fill a claimed folder. The result goes last, as it marks a finished run."""
    model, state = trained.model, trained.state
    evaluation = evaluate(federation, model.scorer(state), model.context.catalogue)
    result = build_result(federation, trained, evaluation, 0.0)
    try:
        write_private(folder / PRIVATE, federation, evaluation.lists)
        Release(federation.settings.model, model, state, result["privacy"]).save(folder / RELEASE)
        result["timing"]["total_s"] = time.perf_counter() - started
        write_json(folder / RESULT, result)
    except OSError as error:
        raise RunError(f"cannot write the run to {folder}: {error}") from error
    return Run(folder, result)
