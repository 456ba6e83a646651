"""One run, from settings to a finished folder."""

import logging
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from privrec.core.errors import InputError, StorageError
from privrec.core.files import sync, write_json, writing
from privrec.core.options import Tag
from privrec.core.settings import Settings
from privrec.core.threads import limited_cores, meanwhile
from privrec.datasets.types import Dataset
from privrec.privacy.accounting.events import Event, epsilon_spent, merge
from privrec.privacy.ledger.ledger import Ledger, ledger_path
from privrec.privacy.plan import PrivacyPlan
from privrec.runs.claiming import (
    check_free,
    claimed,
    default_folder,
    drop_replaced,
    holds_replaced,
    to_resume,
)
from privrec.runs.coverage import unsafe_item_choice
from privrec.runs.evaluation.evaluate import Evaluation, evaluate_model
from privrec.runs.federation import Federation, federate, settings_for
from privrec.runs.fingerprints import given_classes
from privrec.runs.folder import LEDGER, PRIVATE, RESULT, Run, held, load_run
from privrec.runs.lifetime import add_lifetime, charged_if_released
from privrec.runs.private_files import write_private, write_split, writing_split
from privrec.runs.release import Release
from privrec.runs.result import build_result
from privrec.runs.resuming import Checkpoints, federate_again, remove_leftovers
from privrec.runs.training import (
    check_settings,
    checked_plan,
    scoring_device,
    started_grid,
    train_on,
    train_unsaved,
)
from privrec.runs.user_metrics import write_user_metrics
from privrec.server.app import Progress, Trained

logger = logging.getLogger(__name__)


def run(
    settings: Settings | None = None,
    *,
    dataset: Dataset | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Train a model, evaluate it, and write its folder.

    Args:
        settings: All that defines the run; by default, `Settings()`.
        dataset: Data that is already loaded. The settings must then name no file and no filter.
        out: The run's folder; by default, a new one under `runs/`.
        overwrite: Replace a run that is in `out`. It comes back if this one fails.
        resume: Go on with the run in `out`, begin it if there is none, and return it if it has
            finished.
        progress: Called with the rounds done and the rounds planned.

    Returns:
        The finished run, with its metrics, its privacy statement and its model.

    Raises:
        InputError: For a mistake in the settings or the data, before any budget is spent.
        RunError: If training cannot finish.
    """
    # 1. Check what needs no data, as reading a large file takes a while.
    started, settings = time.perf_counter(), settings_for(settings, dataset)
    if resume and out is None:
        raise InputError("--resume needs the folder of the run: give it as --out")
    folder = default_folder(settings.model) if out is None else Path(out)
    check_free(folder, overwrite, resume, [getattr(settings, n) for n in Settings.tagged(Tag.PATH)])
    check_settings(settings)

    with (
        limited_cores(settings.cores),
        _saying_how_to_resume(folder) as begun,
        ExitStack() as stack,
    ):
        # 2. Read the ratings, split them, and deal the users out to clients with budgets.
        if private := to_resume(folder, overwrite) if resume else None:
            federation = federate_again(private, settings, dataset)
            if (folder / RESULT).exists() and not overwrite:
                with held(folder, "run"):
                    remove_leftovers(folder)
                    drop_replaced(folder)
                    return load_run(folder, trust=given_classes(federation.settings))
        else:
            federation = federate(settings, dataset)

        # 3. Fix every round's clients, weights and noise, from public values alone.
        planned = checked_plan(federation)
        for reason in unsafe_item_choice(federation, planned.plan):
            logger.warning("This run will make no release. %s", reason)

        # 4. Charge the ledger of releases, and train. Each client pays before it replies.
        with started_grid(federation, folder.absolute() / LEDGER) as grid, ExitStack() as training:
            with charged_if_released(folder, federation, planned, private, stack):
                stack.enter_context(claimed(folder, overwrite, resume))  # the engine has started
                begun()
                checkpoints = training.enter_context(closing(Checkpoints(folder, federation, grid)))
            split = stack.enter_context(writing_split(folder / PRIVATE, federation))
            trained = train_on(grid, federation, progress, checkpoints, planned)

        # 5. Evaluate, and write the result and the model: a release only if all of it is covered.
        started -= checkpoints.seconds_before
        return finish_run(folder, federation, trained, started, split)


def finish_run(
    folder: Path,
    federation: Federation,
    trained: Trained,
    started: float,
    finish_split: Callable[[], None] | None = None,
) -> Run:
    """Evaluate, and fill a claimed folder. The result goes last, as it marks a finished run."""
    with meanwhile(partial(_checked_against_ledgers, trained.plan, folder / LEDGER)) as charged:
        evaluation, events = _evaluate(federation, trained), charged()
    result = build_result(federation, trained, events, evaluation, time.perf_counter() - started)
    add_lifetime(result, folder, federation.settings, events)
    release = Release(federation.settings.model, trained.model, trained.state, result["privacy"])
    with writing(folder):
        (finish_split or partial(write_split, folder / PRIVATE, federation))()
        write_private(folder / PRIVATE, federation, evaluation.lists)
        write_user_metrics(folder / PRIVATE, federation.dataset.user_ids, evaluation)
        release.save(folder)
        result["timing"]["total_s"] = time.perf_counter() - started
        write_json(folder / RESULT, result)
        sync(folder)
        remove_leftovers(folder)
    return Run(folder, result, frozenset(given_classes(federation.settings)))


def run_unsaved(federation: Federation) -> dict[str, Any]:
    """The result of steps 3 to 5, for a model that is measured and thrown away."""
    return evaluate_unsaved(federation)[0]


def evaluate_unsaved(federation: Federation) -> tuple[dict[str, Any], Evaluation]:
    """The same, with the evaluation behind it."""
    started = time.perf_counter()
    trained = train_unsaved(federation, checked_plan(federation))
    evaluation, seconds = _evaluate(federation, trained), time.perf_counter() - started
    return build_result(federation, trained, trained.plan.events(), evaluation, seconds), evaluation


def _evaluate(federation: Federation, trained: Trained) -> Evaluation:
    device = scoring_device(federation.settings)
    return evaluate_model(federation, trained.model, trained.state, device)


def _checked_against_ledgers(plan: PrivacyPlan, folder: Path) -> list[list[Event]]:
    """Each client's planned charges, or its ledger's where a retry or a plug-in spent more."""
    events = plan.events()
    for client, planned in enumerate(events):
        if (path := ledger_path(folder, client)).exists():
            ledger = Ledger(path, plan.clients[client].epsilon, plan.delta, plan.unit)
            if (charged := merge(ledger.events())) != planned:
                events[client] = max(planned, charged, key=partial(epsilon_spent, delta=plan.delta))
    return events


@contextmanager
def _saying_how_to_resume(folder: Path) -> Iterator[Callable[[], None]]:
    """Adds a note to an interruption that comes after the call of what this yields."""
    notes: list[str] = []

    def begun() -> None:
        flags = f"--out {shlex.quote(str(folder))}{' --overwrite' * holds_replaced(folder)}"
        notes.append(f"To go on, repeat the command with {flags} --resume")

    try:
        yield begun
    except (KeyboardInterrupt, StorageError) as error:
        for note in notes:
            error.add_note(note)
        raise
