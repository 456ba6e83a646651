"""One run of a study: train, judge, perhaps attack, and keep only the record."""

import time
from typing import Any

import numpy as np

from privrec.attacks.roc import Roc
from privrec.attacks.trials import Trials
from privrec.core.settings import Settings
from privrec.datasets import Dataset
from privrec.runs.evaluation import evaluate
from privrec.runs.federation import Federation, federate
from privrec.studies.attacking import _play, _twin_game
from privrec.studies.attacking_models import GameModels
from privrec.studies.grid import AttackSpec
from privrec.studies.results import build_result
from privrec.studies.training import train_unsaved

_ROC_POINTS = 60


def measure(settings: Settings, attack: AttackSpec | None, dataset: Dataset) -> dict[str, Any]:
    started, cpu_started = time.perf_counter(), time.process_time()
    federation = federate(settings, dataset)
    trained = train_unsaved(federation)
    model = trained.model
    evaluation = evaluate(federation, model.scorer(trained.state), model.context.catalogue)
    seconds = time.perf_counter() - started
    record: dict[str, Any] = {
        "result": build_result(federation, trained, trained.plan.events(), evaluation, seconds)
    }
    if attack is not None:
        record["attack"] = _attack(federation, attack)
    return record | {"cpu_seconds": time.process_time() - cpu_started}


def _attack(federation: Federation, spec: AttackSpec) -> dict[str, Any]:
    trainer = GameModels(federation, _twin_game(federation, spec.unit), "model")
    played = _play(trainer, spec.models, workers=1)
    # Below a few false positives the curve is only noise.
    lowest = np.clip(3 / max(played.result["non_members"], 1), 1e-4, 0.1)
    rates = np.geomspace(lowest, 1, _ROC_POINTS)
    roc = {
        "fpr": rates.tolist(),
        "tpr": _found_at(rates, played.outcome.headline),
        "control": _found_at(rates, played.outcome.control),
        "ceiling": played.ceiling and played.ceiling.tpr(rates).tolist(),
    }
    return played.result | {"roc": roc}


def _found_at(rates: np.ndarray, trials: Trials) -> list[float] | None:
    if trials.members.all() or not trials.members.any():
        return None
    roc = Roc.of(trials.scores, trials.members)
    return [roc.tpr_at(rate) for rate in rates]
