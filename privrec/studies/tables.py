"""A study's tables: the mean over seeds and the paired difference, with 95% intervals."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass

from scipy.special import stdtrit

from privrec.core.errors import InputError
from privrec.core.text import printable, round_up
from privrec.studies.grid import METRIC, Cell, Label, TableSpec
from privrec.studies.outcomes import Outcome
from privrec.studies.table_formats import as_csv, as_latex, as_markdown, markdown_text


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds. It is None where no run defines the figure."""

    mean: float | None
    #: Half the width of Student's 95% interval; None from one seed.
    margin: float | None
    runs: int

    @staticmethod
    def of(figures: Iterable[float | None]) -> "Estimate":
        values = [value for value in figures if value is not None]
        count, margin = len(values), None
        if count > 1:
            margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)
        return Estimate(statistics.fmean(values) if values else None, margin, count)

    def text(self, sign: str = "") -> str:
        margin = "" if self.margin is None else f" ± {self.margin:.3f}"
        return "not defined" if self.mean is None else f"{self.mean:{sign}z.3f}{margin}"


@dataclass(frozen=True)
class Entry(Estimate):
    failed: int
    #: Each run less the baseline's run of the same seed. None for the baseline, or without one.
    difference: Estimate | None = None
    metric: str = ""

    def __str__(self) -> str:
        if self.mean is None:
            return "failed" if self.failed else "not defined"
        shown = self.text()
        if self.metric in ("epsilon_spent", "user_epsilon"):  # never rounded down
            shown = round_up(self.mean)
            shown += f" ± {self.margin:.3f}" if (self.margin or 0) > 1e-6 * self.mean else ""
        return shown + (f" ({self.failed} failed)" if self.failed else "")


@dataclass(frozen=True)
class Table:
    spec: TableSpec
    #: By the row's labels and the column's label, in the order of the grid.
    entries: dict[tuple[tuple[str, ...], str], Entry]

    def lines(self, differences: bool = False) -> list[list[str]]:
        """The header and the rows, as plain text. Without any difference to show, nothing."""
        texts = {place: str(entry) for place, entry in self.entries.items()}
        if differences:
            texts = {p: e.difference.text("+") for p, e in self.entries.items() if e.difference}
        rows = dict.fromkeys(row for row, _ in texts)
        shown = {column for _, column in texts}
        columns = dict.fromkeys(column for _, column in self.entries if column in shown)
        body = [[*row, *(texts.get((row, column), "") for column in columns)] for row in rows]
        return [[*self.spec.rows, *columns], *body] if body else []

    def markdown(self) -> str:
        return "\n".join(
            f"{markdown_text(caption)}\n\n" * bool(caption) + as_markdown(lines)
            for caption, lines in self._parts()
        )

    def latex(self) -> str:
        return "\n".join(
            f"% {printable(caption)}\n" * bool(caption) + as_latex(lines, len(self.spec.rows))
            for caption, lines in self._parts()
        )

    def csv(self) -> str:
        header = [*self.spec.rows, self.spec.columns, "mean", "margin_95", "runs", "failed"]
        lines: list[Sequence[object]] = [[*header, "difference", "difference_margin_95", "pairs"]]
        for (row, column), entry in self.entries.items():
            paired = astuple(entry.difference or Estimate.of([]))
            lines.append(
                [*row, column, entry.mean, entry.margin, entry.runs, entry.failed, *paired]
            )
        return as_csv(lines)

    def _parts(self) -> list[tuple[str, list[list[str]]]]:
        baseline = ", ".join(f"{k} = {label}" for k, label in (self.spec.baseline or {}).items())
        paired = f"The difference from {baseline}, paired by seed", self.lines(differences=True)
        return [part for part in (("", self.lines()), paired) if part[1]]


def group(spec: TableSpec, cells: Sequence[Cell]) -> dict[tuple[tuple[str, ...], str], list[int]]:
    """The positions of the runs behind each entry. They may differ in their seed alone."""
    groups = defaultdict(list)
    for position, cell in enumerate(cells):
        for metric in spec.metrics:
            labels = {**cell.labels, METRIC: metric}
            is_shown = all(axis in labels for axis in (*spec.rows, spec.columns))
            if is_shown and spec.covers(labels):
                groups[tuple(labels[axis] for axis in spec.rows), labels[spec.columns]].append(
                    position
                )
    if not groups:
        raise InputError(f"table {spec.name!r} matches no run: check its rows and `where`")
    for first, *others in ([cells[position] for position in each] for each in groups.values()):
        if mixed := next((cell for cell in others if cell.labels != first.labels), None):
            raise InputError(
                f"table {spec.name!r} would average ({first}) with ({mixed}): "
                "add the axis that differs to its rows, or narrow it with `where`"
            )
    return groups


def baseline_runs(baseline: Mapping[str, Label], cells: Sequence[Cell]) -> dict[int, int]:
    """For each run's position, that of the baseline's run with its seed and its other labels."""
    wanted = {axis: str(label) for axis, label in baseline.items()}
    if not wanted:
        return {}
    bases = [i for i, cell in enumerate(cells) if wanted.items() <= cell.labels.items()]
    if not bases:
        raise InputError(f"the baseline {wanted} matches no run: give labels of the grid")
    # A baseline from a smaller grid lacks some axes. The one that shares the most wins.
    bases.sort(key=lambda base: -len(cells[base].labels))
    pairs = {}
    for position, cell in enumerate(cells):
        labels = (cell.labels | wanted).items()
        fitting = (
            i for i in bases if cells[i].seed == cell.seed and cells[i].labels.items() <= labels
        )
        if (base := next(fitting, position)) != position:
            pairs[position] = base
    return pairs


def build_table(spec: TableSpec, outcomes: Sequence[Outcome]) -> Table:
    cells, entries = [each.cell for each in outcomes], {}
    pairs = baseline_runs(spec.baseline or {}, cells)
    for (row, column), positions in group(spec, cells).items():
        labels = dict(zip((*spec.rows, spec.columns), (*row, column), strict=True))
        metric = labels.get(METRIC, spec.metrics[0])
        values = {i: outcomes[i].figures.get(metric) for i in positions}
        differences = [
            value - base
            for i, value in values.items()
            if value is not None and i in pairs
            if (base := outcomes[pairs[i]].figures.get(metric)) is not None
        ]
        entries[row, column] = Entry(
            **vars(Estimate.of(values.values())),
            failed=sum(outcomes[i].status == "failed" for i in positions),
            difference=Estimate.of(differences) if differences else None,
            metric=metric,
        )
    return Table(spec, entries)


def results_csv(outcomes: Sequence[Outcome], axes: Sequence[str]) -> str:
    """One row for each run."""
    names = list(dict.fromkeys(name for each in outcomes for name in each.figures))
    lines = [
        [
            *(each.cell.labels.get(axis) for axis in axes),
            each.cell.seed,
            *(each.figures.get(name) for name in names),
            each.error,
        ]
        for each in outcomes
    ]
    return as_csv([[*axes, "seed", *names, "error"], *lines])
