"""Keeping a study's labels true: refusing what would override one, and saying where a run differs.

Settings are named flatly here, as in `options.dim`.

A study is refused before its first run for any of these:

- a flag or `--set` for a setting that an axis varies;
- a second axis of the same grid that sets it too, where `dim` and `options.dim` are one setting;
- `dim` or its like in `settings`, where an axis sets `options.dim`;
- `privacy = "none"` in `settings` or as a flag, where an axis sets a budget;
- a tuning candidate for a setting that the run's labels state.

What only the run can show is a remark in its entry, or at the end of a row whose entries all have
it, and in the `remarks` column of each CSV file:

- `fell back to content`: the noise left the model nothing but its fallback. `in 2 of 3` counts
  seeds.
- `ε spent: 0.35`: the most that a seed spent, where that is above the label's ε or more than 2%
  below it, or where fixed noise has no budget.
- `no privacy`: a label names an ε, and another turns privacy off.
- `ran with epsilon = 20.0`: the setting is not the label's, as under `--quick`.
- `dim had no effect`: the model, mechanism or split ignores what the label sets.
- `ran as svd-sgd`: under this mechanism, the model's name stands for another class.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from privrec.core.errors import InputError
from privrec.core.options import Tag
from privrec.core.settings import Settings, merge_values
from privrec.core.text import round_up
from privrec.models.registry import SHARED_OPTIONS, stand_in
from privrec.runs.split_names import split_of
from privrec.studies.grid import StudyFile, StudyRun, choices, dotted

#: In a study these settings say where all of its runs go, and so belong to none of them.
STUDY_WIDE = ("cores", "ray_address")
#: Calibration may leave this share of a budget unspent.
SLACK = 0.02
_SETS_NOISE = (*Settings.tagged(Tag.BUDGET), "noise_multiplier")
_FALLBACK = re.compile(r"([\w-]+), falling back to ([\w-]+)")
_EPSILON = re.compile(r"(?:ε|\beps(?:ilon)?)\s*=?\s*(\d*\.?\d+(?:e[-+]?\d+)?)", re.IGNORECASE)
_RELABEL = "so its labels would be false"


def check_axes(study: StudyFile, overrides: Mapping[str, Any]) -> None:
    """Refuse a setting that two axes set, or that an axis sets and something else overrides."""
    flags = _by_effect(overrides)
    # Of the file's own settings, only a flag for a model's option wins over an axis.
    base = {n: v for n, v in merge_values(study.settings).items() if n in SHARED_OPTIONS}
    for grid in study.grid:
        taken: dict[str, tuple[str, list[Any]]] = {}
        for axis, values in grid.items():
            stated = [each for _, each in choices(axis, values)]
            effects = list(map(_by_effect, stated))
            for name in dict.fromkeys(name for each in effects for name in each):
                own = [each.get(name) for each in effects]
                if name in STUDY_WIDE:
                    raise InputError(
                        f"{name} is for the whole study: take it off the axis {axis!r}"
                    )
                if name in flags and not _all_same([flags[name], *own]):
                    raise InputError(
                        f"the command's {name} would override the axis {axis!r}, {_RELABEL}: "
                        "leave it out, or change that axis in the file"
                    )
                if name in taken and not _all_same([*taken[name][1], *own]):
                    raise InputError(
                        f"the axes {taken[name][0]!r} and {axis!r} both set {name}, and one would "
                        f"override the other, {_RELABEL}: set it on one axis, or use several "
                        "[[grid]] tables"
                    )
                taken[name] = axis, own
                options = (dotted(each).get(f"options.{name}") for each in stated)
                if name in base and not _all_same([base[name], *filter(None, options)]):
                    raise InputError(
                        f"{name} in [settings] would override options.{name} of the axis {axis!r}, "
                        f"{_RELABEL}: let the axis set {name}"
                    )


def check_budget_counts(run: StudyRun) -> None:
    """Refuse a label's budget that `privacy = "none"` cancels, unless a label says that too."""
    named = [name for name in _SETS_NOISE if name in run.stated]
    if named and not run.settings.mechanism.is_private and "privacy" not in run.stated:
        raise InputError(
            f"the run with {run.labels} has no privacy, which would override its {named[0]}, "
            f'{_RELABEL}: make privacy = "none" a value of an axis'
        )


def check_candidate(run: StudyRun, candidate: Mapping[str, Any]) -> None:
    """Refuse a tuning candidate that changes what the run's labels state."""
    stated = _by_effect(run.stated)
    for name, value in _by_effect(candidate).items():
        if name in stated and not _all_same([value, stated[name]]):
            raise InputError(
                f"[tune] would override the {name} of the run with {run.labels}, {_RELABEL}: "
                "take it off the axis or the candidates, or narrow [tune] with `where`"
            )


def _by_effect(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flat settings in which `options.dim` is `dim`, as both set the same thing."""
    flat = dotted(values)
    for name in SHARED_OPTIONS:
        if f"options.{name}" in flat:
            flat.setdefault(name, flat.pop(f"options.{name}"))
    return flat


def _all_same(values: Sequence[Any]) -> bool:
    """A flag's value is still text."""
    return all(value == values[0] or str(value) == str(values[0]) for value in values)


def remarks(runs: Sequence[StudyRun]) -> list[str]:
    """How runs with the same labels differ from what those labels say."""
    done = [run for run in runs if run.record]
    counts = Counter(text for run in done for text in (*fallbacks(run), *_departures(run)))
    found = [text + f" in {n} of {len(done)}" * (n < len(done)) for text, n in counts.items()]
    if any(map(_misstates_epsilon, done)):
        spent = [run.metrics["epsilon_spent"] for run in done]
        most = max((each for each in spent if each is not None), default=0)
        found.append("no privacy" if None in spent else f"ε spent: {round_up(most)}")
    return found


def remarked(text: str, found: Sequence[str]) -> str:
    return f"{text} ({', '.join(found)})" if found else text


def fallbacks(run: StudyRun) -> list[str]:
    """A phrase for each model of a finished run that gave way to another."""
    description = run.record["result"].get("model", {}).get("description", "")
    return [
        f"{model} " * (model != run.settings.model) + f"fell back to {other}"
        for model, other in dict.fromkeys(_FALLBACK.findall(description))
    ]


def _departures(run: StudyRun) -> list[str]:
    """What a label sets, and the run had otherwise or ignored: as in a quick or an older study."""
    settings, notes = run.settings, run.record["result"].get("notes", ())
    ran, found = _by_effect(settings.model_dump(exclude_none=True)), []
    for name, value in _by_effect(run.stated).items():
        if name in _SETS_NOISE and name != "noise_multiplier" and not settings.mechanism.is_private:
            continue
        if ran.get(name) not in (value, _as_setting(settings, name, value)):
            found.append(f"ran with {name} = {ran.get(name, 'none')}")
        elif any(note.startswith(f"{settings.spell(name)} has no effect") for note in notes):
            found.append(f"{name} had no effect")
    if other := stand_in(settings.model, settings.mechanism):
        found.append(f"ran as {other}")
    return found


def _as_setting(settings: Settings, name: str, value: Any) -> Any:
    """A value in the spelling that the settings give it, such as a list of budgets as text."""
    if name in Settings.model_fields and getattr(settings, name) != value:
        with suppress(InputError):
            return getattr(settings.replace(**{name: value}), name)
    return value


def _misstates_epsilon(run: StudyRun) -> bool:
    """Whether a reader would take the run's ε for another than it spent, or could not tell it."""
    named = [float(x) for label in run.labels.values() for x in _EPSILON.findall(label)]
    named += [float(run.stated[n]) for n in ("epsilon", "total_epsilon") if n in run.stated]
    privacy = run.record["result"]["privacy"]
    if (spent := privacy["epsilon"]) is None:
        return bool(named) or "budgets" in run.stated
    budget = max((client["budget"] or 0 for client in privacy.get("clients", ())), default=0)
    return any(not 1 - SLACK <= spent / (each or -1) <= 1 + 1e-6 for each in named or [budget])


def describe_fallbacks(runs: Sequence[StudyRun]) -> str:
    """A sentence that counts the runs whose model fell back. Empty if none did."""
    count = sum(bool(run.record and fallbacks(run)) for run in runs)
    return (
        f"In {count:,} of {len(runs):,} runs the model fell back to a simpler one. "
        "Their cells say so."
    ) * bool(count)


def describe_splits(runs: Iterable[StudyRun]) -> str:
    """A sentence that names the splits of the finished runs. Empty if there are none."""
    splits = dict.fromkeys(split_of(run.record["result"]) for run in runs if run.record)
    return f"Split{'s' * (len(splits) > 1)}: {'; '.join(splits)}." * bool(splits)
