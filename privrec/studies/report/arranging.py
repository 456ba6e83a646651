"""Sorting any grid's runs by what their axes set, as an axis may have any name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from privrec.core.data_settings import DataSettings
from privrec.core.settings import ModelSettings, Settings, merge_values
from privrec.studies.grid import StudyFile, choices
from privrec.studies.outcomes import Outcome
from privrec.studies.report.points import Bench, Point, grouped
from privrec.studies.stored import StoredStudy

#: Figures of runs that differ in one of these cannot be compared.
_OF_BENCH = [
    *(name for name in DataSettings.model_fields if name != "sharding"),
    *("top_k", "evaluate_on", "evaluate_users", "holdout"),
]
_OF_PRIVACY = {"privacy", "unit", "epsilon", "delta", "noise_multiplier", "total_epsilon"}
_PLOTTED = {*_OF_BENCH, *_OF_PRIVACY, "model", "clients"}
#: A study may fit these to each ε or data set, and the method is still the same.
_FITTED = {*ModelSettings.model_fields, "server_rate", "server_decay", "server_momentum"}

#: For each axis of a run: its label, what that sets, and all that the axis ever sets.
_Axes = dict[str, tuple[str, dict[str, Any], set[str]]]


def benches_of(study: StoredStudy) -> list[Bench]:
    done = [each for each in study.outcomes if each.record]
    groups = grouped(done, lambda run: tuple(getattr(run.cell.settings, n) for n in _OF_BENCH))
    names = {key: _data_name(study.spec, runs) for key, runs in groups.items()}
    benches = []
    for key, runs in groups.items():
        namesakes = [other for other in groups if names[other] == names[key]]
        differences = [
            _setting(name, key[i])
            for i, name in enumerate(_OF_BENCH)
            if any(other[i] != key[i] for other in namesakes)
        ]
        cells = grouped(runs, lambda run: frozenset(run.cell.labels.items())).values()
        points = _told_apart([_point(study.spec, seeds) for seeds in cells])
        benches.append(Bench(", ".join([names[key], *differences]), points))
    return benches


def _axes(spec: StudyFile, labels: Mapping[str, str]) -> _Axes:
    for grid in spec.grid:
        known = {axis: dict(choices(axis, values)) for axis, values in grid.items()}
        if set(known) == set(labels) and all(labels[axis] in known[axis] for axis in known):
            return {
                axis: (
                    labels[axis],
                    merge_values(options[labels[axis]]),
                    set(merge_values(*options.values())),
                )
                for axis, options in known.items()
            }
    return {axis: (label, {}, set()) for axis, label in labels.items()}


def _data_name(spec: StudyFile, runs: list[Outcome]) -> str:
    data = runs[0].record["result"]["dataset"]
    labels = (
        label
        for run in runs
        for label, _, sets in _axes(spec, run.cell.labels).values()
        if "data" in sets and not sets & {"model", *_OF_PRIVACY}
    )
    name = next(labels, data["name"])
    return name + " (synthetic data)" * (data["synthetic"] and name != "synthetic")


def _point(spec: StudyFile, runs: list[Outcome]) -> Point:
    cell, variant = runs[0].cell, []
    model = cell.settings.model
    for axis, (label, values, sets) in _axes(spec, cell.labels).items():
        if "model" in sets and not sets & {"data", *_OF_PRIVACY}:
            model = label
        elif not sets & _PLOTTED:
            variant.append(_setting(axis, label) if axis in sets else label)
        else:
            variant += [
                _setting(name, value)
                for name, value in values.items()
                if name not in _PLOTTED | _FITTED and value != Settings.model_fields[name].default
            ]
    return Point(runs, model, tuple(variant))


def _told_apart(points: list[Point]) -> list[Point]:
    """No two points share a place in a figure. A mere repeat of another is left out."""
    kept = []
    for first, *others in grouped(points, lambda p: (p.method, p.level, p.clients)).values():
        kept.append(first)
        taken = first.runs[0].cell
        for point in others:
            cell = point.runs[0].cell
            if vars(cell.settings) != vars(taken.settings):
                own = [x for axis, x in cell.labels.items() if taken.labels.get(axis) != x]
                kept.append(replace(point, variant=(*point.variant, *(own or [str(cell)]))))
    return kept


def _setting(name: str, value: object) -> str:
    return f"{name.removeprefix('options.').replace('_', ' ')} {value}"
