"""One run, from settings to a finished folder."""

import time
from contextlib import ExitStack
from pathlib import Path

from privrec.core.cores import limited_cores
from privrec.core.errors import RunError
from privrec.core.files import write_json
from privrec.core.settings import Settings
from privrec.datasets.types import Dataset
from privrec.engines import open_grid
from privrec.privacy.accounting import Event, epsilon_spent, merge
from privrec.privacy.ledger import Ledger, ledger_path, remove_secrets
from privrec.privacy.plan import PrivacyPlan
from privrec.runs.claiming import check_free, claimed, default_folder
from privrec.runs.evaluation import evaluate_model
from privrec.runs.federation import Federation, federate, settings_for
from privrec.runs.folder import (
    LEDGER,
    PRIVATE,
    RELEASE,
    RESULT,
    Run,
)
from privrec.runs.private_files import write_private
from privrec.runs.release import Release
from privrec.server.app import Progress, Trained
from privrec.studies.results import build_result
from privrec.studies.training import check_plan, check_settings, host_of, train_on


def run(
    settings: Settings | None = None,
    *,
    dataset: Dataset | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Train, evaluate and write a run's folder: `out`, or a new one under `runs/`.

    A `dataset` is used as it is, so the settings must then name no file and no filter.
    `progress` is told the rounds done and the rounds planned.
    """
    started, settings = time.perf_counter(), settings_for(settings, dataset)
    folder = default_folder(settings.model) if out is None else Path(out)
    # What needs no data is checked first: reading a large file takes a while.
    check_free(folder, overwrite)
    check_settings(settings)
    with limited_cores(settings.cores), ExitStack() as stack:
        federation = federate(settings, dataset)
        check_plan(federation)
        with open_grid(host_of(federation, folder.absolute() / LEDGER)) as grid:
            stack.enter_context(claimed(folder, overwrite))  # once the engine has really started
            trained = train_on(grid, federation, progress)
        return finish_run(folder, federation, trained, started)


def finish_run(folder: Path, federation: Federation, trained: Trained, started: float) -> Run:
    """Evaluate, and fill a claimed folder. The result goes last, as it marks a finished run."""
    model, state = trained.model, trained.state
    evaluation = evaluate_model(federation, model, state)
    events = _checked_against_ledgers(trained.plan, folder / LEDGER)
    result = build_result(federation, trained, events, evaluation, 0.0)
    try:
        write_private(folder / PRIVATE, federation, evaluation.lists)
        Release(federation.settings.model, model, state, result["privacy"]).save(folder / RELEASE)
        result["timing"]["total_s"] = time.perf_counter() - started
        write_json(folder / RESULT, result)
        remove_secrets(folder / LEDGER)
    except OSError as error:
        raise RunError(f"cannot write the run to {folder}: {error}") from error
    return Run(folder, result)


def _checked_against_ledgers(plan: PrivacyPlan, folder: Path) -> list[list[Event]]:
    """Each client's planned charges, or its ledger's where a retry or a plug-in spent more."""
    events = plan.events()
    for client, planned in enumerate(events):
        if (path := ledger_path(folder, client)).exists():
            charged = merge(
                Ledger(path, plan.clients[client].epsilon, plan.delta, plan.unit).events()
            )
            events[client] = max(planned, charged, key=lambda each: epsilon_spent(each, plan.delta))
    return events
