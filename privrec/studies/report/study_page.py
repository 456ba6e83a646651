"""The report of a study."""

from collections import Counter
from collections.abc import Callable, Sequence

from privrec.core.text import counted, duration
from privrec.studies.cost import describe_cost
from privrec.studies.grid import METRIC
from privrec.studies.report.accuracy_charts import accuracy_charts, training_charts
from privrec.studies.report.arranging import benches_of
from privrec.studies.report.attack_charts import attack_charts
from privrec.studies.report.bias_charts import bias_explained, group_charts, trend_charts
from privrec.studies.report.budget_charts import budget_charts
from privrec.studies.report.findings import UNPROTECTED
from privrec.studies.report.page import Block, Command, Grid, Page, Section
from privrec.studies.report.points import Bench, grouped
from privrec.studies.report.study_answer import at_a_glance, headline_epsilon, study_answer
from privrec.studies.report.trade_offs import trade_offs
from privrec.studies.stored import StoredStudy

_LONG_TABLE = 25


def study_page(study: StoredStudy) -> Page:
    benches = benches_of(study)

    def of_each(blocks: Callable[[Bench], Sequence[Block]]) -> list[Block]:
        return [block for bench in benches for block in blocks(bench)]

    by_group = of_each(group_charts)
    sections = {
        "At a glance": of_each(lambda bench: at_a_glance(bench, headline_epsilon(study))),
        "Accuracy": of_each(accuracy_charts),
        "Attack": of_each(attack_charts),
        "Bias by group": by_group and [*bias_explained(), *by_group],
        "Bias against accuracy": of_each(trend_charts),
        "Best trade-offs": of_each(trade_offs),
        "Training": of_each(training_charts),
        "Budgets": of_each(budget_charts),
        "Tables": _tables(study),
        "Failed runs": _failures(study),
        "Caveats": _caveats(study),
        "Time and energy": _cost(study, benches),
        "Reproduce": _reproduction(study),
    }
    statuses = Counter[str](each.status for each in study.outcomes)
    total, seeds = len(study.outcomes), len({each.cell.seed for each in study.outcomes})
    alerts = []
    for status, words in (("failed", "failed"), ("waiting", "have not run yet")):
        if statuses[status]:
            alerts.append(f"{statuses[status]:,} of {total:,} runs {words}, and are in no figure.")
    return Page(
        study.spec.title or study.folder.absolute().name,
        f"A study of {counted(total, 'run')} with {counted(seeds, 'seed')}",
        study_answer(study, benches),
        [Section(title, blocks) for title, blocks in sections.items() if blocks],
        [*alerts, *study.notes, UNPROTECTED],
        study.synthetic,
    )


def _tables(study: StoredStudy) -> list[Block]:
    grids: list[Block] = []
    for table in study.tables() if any(each.record for each in study.outcomes) else ():
        spec, lines, paired = table.spec, table.lines(), table.lines(differences=True)
        title, words = spec.title or spec.name, len(spec.rows)
        has_margins = any(entry.margin is not None for entry in table.entries.values())
        caption = "The mean over seeds ± half of its 95% interval." * has_margins
        caption += f" Columns: {spec.columns}." * (spec.columns != METRIC)
        caption += f" Entries: {spec.metrics[0]}." * (METRIC not in (*spec.rows, spec.columns))
        grids.append(Grid(title, lines, words, caption, len(lines) > _LONG_TABLE))
        if paired:
            baseline = ", ".join(f"{k} = {label}" for k, label in (spec.baseline or {}).items())
            title += f": the difference from {baseline}, paired by seed"
            grids.append(Grid(title, paired, words, folded=True))
    return grids


def _failures(study: StoredStudy) -> list[Block]:
    failed = grouped((x for x in study.outcomes if x.status == "failed"), lambda x: x.error)
    rows = [[error, str(runs[0].cell), f"{len(runs):,}"] for error, runs in failed.items()]
    return [Grid("", [["Error", "The first run", "Runs"], *rows], 2)] if rows else []


def _caveats(study: StoredStudy) -> list[Block]:
    results = [each.record["result"] for each in study.outcomes if each.record]
    said = Counter(text for r in results for text in (*r["privacy"]["warnings"], *r["notes"]))
    rows = [[text, f"{count:,}"] for text, count in said.most_common()]
    lines = [["Warning or note", "Runs"], *rows]
    return [Grid("What the runs said", lines, folded=len(rows) > 8)] if rows else []


def _cost(study: StoredStudy, benches: Sequence[Bench]) -> list[Block]:
    rows = []
    for bench in benches:
        kinds = grouped(bench.points, lambda p: (p.model, p.result["privacy"]["mechanism"]))
        for kind, points in kinds.items():
            timings = [run.record["result"]["timing"] for point in points for run in point.runs]
            total = sum(each["total_s"] for each in timings)
            epochs = [each["epochs"] for each in timings if each.get("epochs")]
            mean_epochs = f"{sum(epochs) / len(epochs):.0f}" if epochs else ""
            figures = [f"{len(timings):,}", f"{total / len(timings):.1f} s", duration(total)]
            rows.append([bench.name, *kind, *figures, mean_epochs])
    header = ["Data", "Model", "Privacy", "Runs", "Mean time", "In all", "Mean epochs"]
    width = len(header) - (not any(row[-1] for row in rows))
    lines = [line[:width] for line in (header, *rows)]
    caption = "The wall time of training and judging, without tuning and attacks."
    table = Grid("Time by model", lines, 3, caption, folded=len(rows) > 8)
    return [*([describe_cost(study.cost)] if study.cost else []), *([table] if rows else [])]


def _reproduction(study: StoredStudy) -> list[Block]:
    if not study.command:
        return ["No command was recorded. study.json holds the study's grid and settings."]
    return [Command(study.command), "Every run is seeded, so the same code gives these figures."]
