"""The smallest ε that a data set can afford: chosen on validation data, reported on test data.

The first draw at each ε is attacked. An ε is close if it clearly misses no bound, and some interval
lies across its bound. The two such values that decide the answer get three more draws for each
repeat, up to nine. If the attack is near its bound, on either side, every third draw is attacked,
and the attacks' means count.

If a close call could still change the answer, the verdict is a range: from the smallest ε that is
not ruled out to the first that clearly meets every bound. The choice itself is outside the privacy
guarantee.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privrec.core.errors import InputError, RunError
from privrec.core.options import Tag
from privrec.core.settings import EngineSettings, Settings
from privrec.core.verdict_settings import VerdictSettings
from privrec.datasets import Dataset
from privrec.runs.federation import federate, settings_for
from privrec.runs.training import check_settings, checked_plan
from privrec.server.app import Progress
from privrec.studies.bounds import (
    AXIS,
    NON_PRIVATE,
    POPULARITY,
    candidates_of,
    choose_epsilon,
    in_doubt,
    label_of,
    labelled,
)
from privrec.studies.executor import Executor, Study, load_datasets
from privrec.studies.grid import AttackSpec, StudyFile, StudyRun, TableSpec, expand
from privrec.studies.labels import STUDY_WIDE
from privrec.studies.results import USER_GROUPS
from privrec.studies.runner import study_command
from privrec.studies.stored import FORMER_MODEL_NOTE, StoredStudy, former_model

_SET_BY_THE_SWEEP = (*Settings.tagged(Tag.BUDGET), "noise_multiplier", "evaluate_on")
#: A close call gets this many more draws for each repeat, up to the most. One in three is attacked.
_MORE_DRAWS, _MOST_MORE_DRAWS = 3, 9
#: More than a verdict draws, so that those of two values of `--seed` share none.
_SEEDS_APART = 10_000
_NOTES = [
    "ε was chosen on validation data. That choice is outside the privacy guarantee, which is that "
    "of one run: do not publish this study's results or models as private.",
    "All runs share one split, so that no test item helped to choose. The tables' intervals cover "
    "the noise, and the verdict's cover the choice of users too.",
]


@dataclass(frozen=True)
class Verdict:
    """The smallest ε that meets a verdict's bounds, and the study behind it."""

    #: None if no ε that was tried meets the bounds: do not release.
    epsilon: float | None
    #: The answer in plain sentences.
    lines: list[str]
    study: Study
    #: Each answer that the evidence allows, in order, with None for no ε. A close call has several.
    possible: Sequence[float | None] = (None,)

    @property
    def range(self) -> tuple[float | None, float | None]:
        """The smallest and the largest of the `possible` answers."""
        return self.possible[0], self.possible[-1]


def verdict(
    settings: Settings | None = None,
    bounds: VerdictSettings | None = None,
    *,
    dataset: Dataset | None = None,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    report: bool = True,
    ray_address: str | None = None,
    progress: Progress | None = None,
) -> Verdict:
    """Name the smallest ε that meets `bounds`, by a study that sweeps ε and attacks each model.

    Args:
        settings: The run whose ε is wanted. It may set no budget. Another `seed` gives other
            noise, and another split unless `public_seed` is set.
        bounds: The values of ε to try, and what one must achieve.
        dataset: Ratings in memory, in place of `settings.data`.
        out: The study's folder; by default `studies/verdict-DATA`.
        data_dir: The folder of the files or published sets that `settings` names.
        report: End by writing `report.html` and `figures/`.
        ray_address: Run on the Ray cluster at this `host:port`.
        progress: Called with how many runs are done, and how many there are.

    Returns:
        The answer as `epsilon`, which is None for "do not release", and in sentences as `lines`.
    """
    settings, bounds = settings_for(settings, dataset), bounds or VerdictSettings()
    spec, runs, trials = plan_verdict(settings, bounds)
    name = Path(settings.data).absolute().stem
    folder = Path("studies", f"verdict-{name}") if out is None else Path(out)
    if former := former_model(folder, runs):
        settings = settings.replace(**former)
        spec, runs, trials = plan_verdict(settings, bounds)
    datasets = load_datasets(runs[:1], data_dir, dataset)
    for run in (trials[-1], runs[-1]):  # a mistake that would fail every run
        checked_plan(federate(run.settings, *datasets.values()))
    command = "" if dataset else _command(settings, bounds, data_dir)
    notes = _NOTES + [FORMER_MODEL_NOTE] * bool(former)
    stored = StoredStudy(folder, spec, runs, command, notes=notes)
    engine = EngineSettings(cores=settings.cores, ray_address=ray_address or settings.ray_address)
    with Executor(stored, trials, datasets, engine, progress) as executor:
        validated = executor.run_trials()
        _check_baseline(labelled(validated, NON_PRIVATE), settings.top_k)
        executor.run_grid()
        while more := more_draws(validated, stored.runs, bounds):
            validated = executor.run_more_trials(more)
        found = choose_epsilon(validated, stored.runs, bounds, settings.top_k, stored.synthetic)
        stored.verdict = found
        return Verdict(found["epsilon"], found["lines"], executor.finish(report), found["possible"])


def plan_verdict(
    settings: Settings, bounds: VerdictSettings
) -> tuple[StudyFile, list[StudyRun], list[StudyRun]]:
    """The study behind a verdict, its runs on test data, and those on validation data."""
    stated = settings.model_dump(exclude_unset=True, exclude={"seed", *STUDY_WIDE})
    for name in _SET_BY_THE_SWEEP:
        if name in settings.changed():
            raise InputError(
                f"a verdict sets {settings.spell(name)} itself: leave it out, and use --epsilons, "
                "--repeats or --seed"
            )
        stated.pop(name, None)
    if not settings.mechanism.is_private:
        raise InputError("a verdict is about a private model: leave out --privacy none")
    no_noise = {"privacy": "none", "unit": "user", "private_items": 0}
    own = {"options": stated.pop("options", {})}  # popularity would refuse them
    axis = [
        {"label": POPULARITY, **no_noise, "model": "popularity", "rounds": None, "rerank": "none"},
        {"label": NON_PRIVATE, **no_noise, **own},
        *({"label": label_of(epsilon), "epsilon": epsilon, **own} for epsilon in bounds.sweep),
    ]
    unit = "interaction" if settings.unit == "interaction" else "user"
    attacked = {AXIS: [value["label"] for value in axis[1:]]}
    first = (settings.seed or 0) * _SEEDS_APART
    spec = StudyFile(
        title=f"The smallest ε for {Path(settings.data).name}",
        seeds=list(range(first, first + bounds.repeats)),
        settings={**stated, "public_seed": settings.seed_of_public_choices},
        grid=[{AXIS: axis}],
        attack=AttackSpec(unit=unit, seeds=[first], where=attacked),
        baseline={AXIS: NON_PRIVATE},
        tables=_tables(settings.top_k, attacked),
    )
    runs = expand(spec, {})
    for run in runs:
        check_settings(run.settings)
    trials = [run.on_validation(on="valid") for run in runs if run.labels[AXIS] != POPULARITY]
    return spec, runs, trials


def more_draws(
    validated: Sequence[StudyRun], tested: Sequence[StudyRun], bounds: VerdictSettings
) -> list[StudyRun]:
    """Trials for the close calls that decide the answer, so that the noise does not decide it."""
    doubts = in_doubt(candidates_of(validated, tested, bounds, tested[0].settings.top_k))
    attacked = {label_of(each.epsilon): each.attack_is_in_doubt for each in doubts}
    more = []
    for label in [NON_PRIVATE, *attacked] if doubts else ():
        if len(drawn := labelled(validated, label)) > bounds.repeats:
            continue
        first = labelled(tested, label)[0]
        for draw in range(min(_MORE_DRAWS * bounds.repeats, _MOST_MORE_DRAWS)):
            seed = drawn[-1].seed + 1 + draw
            attack = first.attack if attacked.get(label) and not draw % _MORE_DRAWS else None
            more.append(
                StudyRun(drawn[0].labels, seed, drawn[0].settings.replace(seed=seed), attack)
            )
    return more


def _tables(k: int, attacked: dict[str, list[Any]]) -> list[TableSpec]:
    accuracy = [f"ndcg@{k}", *(f"ndcg@{k}/{group}" for group in USER_GROUPS)]
    bias = [f"{name}@{k}" for name in ("coverage", "popularity_lift", "miscalibration")]
    attack = [f"attack_{name}" for name in ("accuracy", "auc", "tpr_at_1pct_fpr", "auc_ceiling")]
    alone: dict[str, Any] = {"rows": [AXIS], "baseline": {}}
    return [
        TableSpec(name="accuracy", title="Accuracy on test data", rows=[AXIS], metrics=accuracy),
        TableSpec(name="bias", title="Bias on test data", metrics=bias, **alone),
        TableSpec(
            name="attack", title="Membership inference", metrics=attack, where=attacked, **alone
        ),
    ]


def _check_baseline(base: Sequence[StudyRun], k: int) -> None:
    if error := next((each.error for each in base if each.error), None):
        raise RunError(f"there is no verdict, as the run without privacy failed: {error}")
    if not any(each.metrics[f"ndcg@{k}"] for each in base):
        raise RunError(
            "there is no verdict: even without privacy the model finds no validation item. Give "
            "more data, or another --model"
        )


def _command(settings: Settings, bounds: VerdictSettings, data_dir: str | Path | None) -> str:
    flags = {"data": settings.data, **bounds.model_dump(exclude_defaults=True)}
    words = [word for name, value in flags.items() for word in (bounds.spell(name), str(value))]
    stated = settings.model_dump(exclude_unset=True, exclude={"data", *STUDY_WIDE})
    return study_command(words, data_dir, stated)
