"""A study's tables: the mean over seeds and the paired difference, with 95% intervals.

`best` marks the best mean, and any that read the same. Lowest is best for errors, miscalibration,
attacks, ε and time, and nearest to zero for popularity lift, DPF and the exposure gap.
`significance` corrects for all of a table's comparisons, and its CSV file has the p-values.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from privrec.core.errors import InputError
from privrec.core.text import counted, printable, round_up
from privrec.metrics.statistics import CONFIDENCE, holm, paired
from privrec.runs.client_groups import BY_CLIENT
from privrec.runs.split_names import split_of
from privrec.studies.grid import EACH_GROUP, METRIC, Label, StudyRun, TableSpec
from privrec.studies.labels import remarked, remarks
from privrec.studies.results import Estimate
from privrec.studies.table_formats import as_csv, as_latex, as_markdown, markdown_text

if TYPE_CHECKING:
    import pandas as pd

#: An entry's row, by its labels, and its column.
Place = tuple[tuple[str, ...], str]
SIGNIFICANT = "†"
_LOWER_IS_BETTER = re.compile(
    r"(server_)?attack_|rmse|mae|miscalibration|epsilon_spent|user_epsilon|epochs|(cpu_)?seconds"
)
_EPSILON = re.compile("epsilon_spent|user_epsilon")
_ZERO_IS_BEST = re.compile("popularity_lift|dpf|exposure_gap")


@dataclass(frozen=True)
class Entry(Estimate):
    failed: int
    #: Each run less the baseline's run of the same seed. None for the baseline, or without one.
    difference: Estimate | None = None
    metric: str = ""
    #: How the runs differ from their labels: a fallback, another setting, or the ε that was spent.
    remarks: tuple[str, ...] = ()
    #: The same for the baseline's runs.
    baseline_remarks: tuple[str, ...] = ()
    #: These two are set only if the table asks. The p-value is the difference's, after Holm.
    is_best: bool = False
    p_value: float | None = None

    def __str__(self) -> str:
        if self.mean is None:
            return "failed" if self.failed else "not defined"
        shown = self.text()
        if _EPSILON.match(self.metric):  # never rounded down
            shown = round_up(self.mean)
            shown += f" ± {self.margin:.3f}" if (self.margin or 0) > 1e-6 * self.mean else ""
        return remarked(shown + self._mark, self.all_remarks)

    @property
    def _mark(self) -> str:
        return SIGNIFICANT * (self.p_value is not None and self.p_value < 1 - CONFIDENCE)

    @property
    def all_remarks(self) -> list[str]:
        return [*[f"{self.failed} failed"] * bool(self.failed), *self.remarks]

    def difference_text(self) -> str:
        """Empty where there is no difference."""
        found = [*self.remarks, *(f"baseline: {each}" for each in self.baseline_remarks)]
        return remarked(self.difference.text("+") + self._mark, found) if self.difference else ""


@dataclass(frozen=True)
class Table:
    spec: TableSpec
    #: By the row's labels and the column's label, in the order of the grid.
    entries: dict[Place, Entry]
    #: The runs behind the entries.
    runs: Sequence[StudyRun] = ()

    def lines(self, differences: bool = False) -> list[list[str]]:
        """The header and the rows, as plain text. Without any difference to show, nothing."""
        common = {} if differences else self._remarks_of_rows()
        texts = {
            (row, column): str(replace(entry, remarks=()) if row in common else entry)
            for (row, column), entry in self.entries.items()
        }
        if differences:
            texts = {p: e.difference_text() for p, e in self.entries.items() if e.difference}
        rows = dict.fromkeys(row for row, _ in texts)
        shown = {column for _, column in texts}
        columns = dict.fromkeys(column for _, column in self.entries if column in shown)
        body = [
            [*row, *(texts.get((row, column), "") for column in columns)]
            + [common.get(row, "")] * bool(common)
            for row in rows
        ]
        return [[*self.spec.rows, *columns, *["remarks"] * bool(common)], *body] if body else []

    def _remarks_of_rows(self) -> dict[tuple[str, ...], str]:
        """Remarks that three or more entries would repeat, and that hold for their whole row."""
        of_rows = defaultdict(list)
        for (row, _), entry in self.entries.items():
            of_rows[row].append(entry.remarks)
        return {
            row: ", ".join(each[0])
            for row, each in of_rows.items()
            if len(each) > 2 and each[0] and len(set(each)) == 1
        }

    @property
    def bold(self) -> set[tuple[int, int]]:
        """Where the best entries are in `lines()`."""
        rows, columns = ([*dict.fromkeys(place[i] for place in self.entries)] for i in (0, 1))
        return {
            (1 + rows.index(row), len(row) + columns.index(column))
            for (row, column), entry in self.entries.items()
            if entry.is_best
        }

    @property
    def caption(self) -> str:
        """What the columns and the entries are, where the table itself does not say."""
        spec, has_margins = self.spec, any(e.margin is not None for e in self.entries.values())
        sentences = [
            f"Entries: {spec.metrics[0]}." * (METRIC not in (*spec.rows, spec.columns)),
            f"Columns: {spec.columns}." * (spec.columns != METRIC),
            "Means over seeds, each with half of its 95% interval." * has_margins,
        ]
        return " ".join(filter(None, sentences))

    @property
    def footnote(self) -> str:
        """What the marks mean, and what the test covers."""
        best = f"Bold: the best mean over {self.spec.best}, which is no test." * bool(self.bold)
        tests = sum(entry.p_value is not None for entry in self.entries.values())
        test = (
            f"{SIGNIFICANT} differs from {self._baseline} at p < {1 - CONFIDENCE:g}, by a t-test "
            f"paired over seeds, with Holm's correction for the table's "
            f"{counted(tests, 'comparison')}. It covers the noise, and the split where the seeds "
            "draw it, but not other users."
        )
        untested = "No difference was tested, as that needs two seeds."
        return f"{best} {(test if tests else untested) * self.spec.significance}".strip()

    def markdown(self) -> str:
        parts = [markdown_text(self.caption), as_markdown(self.lines(), self.bold)]
        parts.append(markdown_text(self.footnote))
        if paired := self.lines(differences=True):
            parts += [markdown_text(f"The {self.difference_caption}"), as_markdown(paired)]
        return "\n".join(part.rstrip("\n") + "\n" for part in parts if part)

    def latex(self) -> str:
        labels = len(self.spec.rows)
        text = f"% {printable(self.caption)}\n" * bool(self.caption)
        text += as_latex(self.lines(), labels, self.bold, self.footnote)
        if paired := self.lines(differences=True):
            text += f"\n% The {printable(self.difference_caption)}\n{as_latex(paired, labels)}"
        return text

    def csv(self) -> str:
        spec = self.spec
        header = [*spec.rows, spec.columns, "mean", "margin_95", "runs", "failed"]
        header += ["difference", "difference_margin_95", "pairs", "remarks"]
        lines: list[Sequence[object]] = [
            header + ["best"] * bool(spec.best) + ["p_value"] * spec.significance
        ]
        for (row, column), entry in self.entries.items():
            paired = astuple(entry.difference or Estimate.of([]))
            own = entry.mean, entry.margin, entry.runs, entry.failed
            marks = [*[entry.is_best] * bool(spec.best), *[entry.p_value] * spec.significance]
            lines.append([*row, column, *own, *paired, ", ".join(entry.remarks), *marks])
        return as_csv(lines)

    def frame(self) -> "pd.DataFrame":
        """The means, each followed by its margin if it has one, and last by any remarks."""
        import pandas as pd

        rows: dict[tuple[str, ...], dict[str, float | None]] = defaultdict(dict)
        remarks: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
        for (row, column), entry in self.entries.items():
            rows[row] |= {column: entry.mean, f"{column} ±": entry.margin}
            for text in entry.all_remarks:
                remarks[row].setdefault(text, []).append(column)
        columns = dict.fromkeys(name for _, c in self.entries for name in (c, f"{c} ±"))
        frame = pd.DataFrame(list(rows.values()), columns=list(columns), dtype=float)
        unused = [name for name in list(columns)[1::2] if frame[name].isna().all()]
        frame = frame.drop(columns=unused).rename_axis(columns=self.spec.columns)
        if remarks:
            frame["remarks"] = [
                "; ".join(
                    f"{', '.join(where)}: " * (2 * len(where) < len(rows[row])) + text
                    for text, where in remarks[row].items()
                )
                for row in rows
            ]
        labels = pd.DataFrame(list(rows), columns=self.spec.rows)
        return frame.set_index([labels[axis] for axis in labels]) if self.spec.rows else frame

    @property
    def difference_caption(self) -> str:
        return f"difference from {self._baseline}, paired by seed"

    @property
    def _baseline(self) -> str:
        return ", ".join(f"{axis} = {label}" for axis, label in (self.spec.baseline or {}).items())


def runs_by_entry(spec: TableSpec, runs: Sequence[StudyRun]) -> dict[Place, list[int]]:
    """The positions of the runs behind each entry. They may differ in their seed alone."""
    groups = defaultdict(list)
    for position, run in enumerate(runs):
        for metric in spec.metrics:
            labels = {**run.labels, METRIC: metric}
            is_shown = all(axis in labels for axis in (*spec.rows, spec.columns))
            if is_shown and spec.covers(labels):
                row = tuple(labels[axis] for axis in spec.rows)
                groups[row, labels[spec.columns]].append(position)
    if not groups:
        raise InputError(f"{spec.kind} {spec.name!r} matches no run: check its axes and `where`")
    for first, *others in ([runs[position] for position in each] for each in groups.values()):
        if mixed := next((run for run in others if run.labels != first.labels), None):
            raise InputError(
                f"{spec.kind} {spec.name!r} would average ({first}) with ({mixed}): "
                f"add the axis that differs to its {spec.others}, or narrow it with `where`"
            )
    return groups


def baseline_runs(baseline: Mapping[str, Label], runs: Sequence[StudyRun]) -> dict[int, int]:
    """For each run's position, that of the baseline's run with its seed and its other labels."""
    wanted = {axis: str(label) for axis, label in baseline.items()}
    if not wanted:
        return {}
    bases = [i for i, run in enumerate(runs) if wanted.items() <= run.labels.items()]
    if not bases:
        raise InputError(f"the baseline {wanted} matches no run: give labels of the grid")
    # A baseline from a smaller grid lacks some axes. The one that shares the most wins.
    bases.sort(key=lambda base: -len(runs[base].labels))
    pairs = {}
    for position, run in enumerate(runs):
        labels = (run.labels | wanted).items()
        fitting = (
            i for i in bases if runs[i].seed == run.seed and runs[i].labels.items() <= labels
        )
        if (base := next(fitting, position)) != position:
            pairs[position] = base
    return pairs


def build_table(spec: TableSpec, runs: Sequence[StudyRun]) -> Table:
    spec = _with_each_group(spec, runs)
    pairs, entries, p_values = baseline_runs(spec.baseline or {}, runs), {}, []
    groups = runs_by_entry(spec, runs)
    said = cache(lambda *positions: tuple(remarks([runs[i] for i in positions])))
    for (row, column), positions in groups.items():
        labels = dict(zip((*spec.rows, spec.columns), (*row, column), strict=True))
        metric = labels.get(METRIC, spec.metrics[0])
        values = {i: runs[i].metrics.get(metric) for i in positions}
        compared = [
            (value, base)
            for i, value in values.items()
            if value is not None and i in pairs
            if (base := runs[pairs[i]].metrics.get(metric)) is not None
        ]
        is_tested = spec.significance and len(compared) > 1
        p_values.append(paired(*np.transpose(compared)).p_value if is_tested else None)
        entries[row, column] = Entry(
            **vars(Estimate.of(values.values())),
            failed=sum(runs[i].status == "failed" for i in positions),
            difference=Estimate.of(own - base for own, base in compared) if compared else None,
            metric=metric,
            remarks=said(*positions),
            baseline_remarks=said(*(pairs[i] for i in positions if i in pairs)),
        )
    best = _best_places(spec, entries)
    entries = {
        place: replace(entry, is_best=place in best, p_value=p_value)
        for (place, entry), p_value in zip(entries.items(), holm(p_values), strict=True)
    }
    return Table(spec, entries, [runs[i] for i in sorted(set().union(*groups.values()))])


def _with_each_group(spec: TableSpec, runs: Sequence[StudyRun]) -> TableSpec:
    """The table with the runs' own groups in place of the star in `ndcg@10/budget=*`."""
    if not any(name.endswith(EACH_GROUP) for name in spec.metrics):
        return spec
    shown = sorted(set().union(*runs_by_entry(spec, runs).values()))
    known, metrics = dict.fromkeys(name for i in shown for name in runs[i].metrics), []
    for name in spec.metrics:
        found = [each for each in known if name.endswith(EACH_GROUP) and each.startswith(name[:-1])]
        with suppress(ValueError):  # clients may have names
            found = sorted(found, key=lambda each: float(each.partition("=")[2]))
        metrics += found or [name]
    return spec.replace(metrics=list(dict.fromkeys(metrics)))


def _best_places(spec: TableSpec, entries: Mapping[Place, Entry]) -> set[Place]:
    """Among entries that differ only on the axis `best`. Those that read alike share the mark."""
    rivals: dict[tuple[str, ...], dict[Place, float]] = defaultdict(dict)
    for (row, column), entry in entries.items():
        if spec.best and entry.mean is not None:
            labels = zip((*spec.rows, spec.columns), (*row, column), strict=True)
            loss = float(
                round_up(entry.mean) if _EPSILON.match(entry.metric) else f"{entry.mean:.3f}"
            )
            if _ZERO_IS_BEST.match(entry.metric):
                loss = abs(loss)
            elif not _LOWER_IS_BETTER.match(entry.metric):
                loss = -loss
            rivals[tuple(label for axis, label in labels if axis != spec.best)][row, column] = loss
    contested = (each for each in rivals.values() if len(each) > 1)
    return {place for each in contested for place in each if each[place] == min(each.values())}


def results_csv(runs: Sequence[StudyRun], axes: Sequence[str]) -> str:
    return as_csv(results_lines(runs, axes))


def results_lines(runs: Sequence[StudyRun], axes: Sequence[str]) -> list[Sequence[object]]:
    """A header, and one row for each run. Metrics by client are too many, and a table can ask."""
    known = dict.fromkeys(name for each in runs for name in each.metrics)
    names = [name for name in known if f"/{BY_CLIENT}" not in name]
    lines: list[Sequence[object]] = [[*axes, "seed", *names, "split_method", "remarks", "error"]]
    for run in runs:
        labels, values = map(run.labels.get, axes), map(run.metrics.get, names)
        split = split_of(run.record["result"]).partition(" (")[0] if run.record else ""
        lines.append([*labels, run.seed, *values, split, ", ".join(remarks([run])), run.error])
    return lines
