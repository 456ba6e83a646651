"""The report of a run or a study. matplotlib and the templates load only when one is made."""

from collections.abc import Callable
from pathlib import Path

from privrec.core.errors import InputError
from privrec.core.files import damaged


def report(
    folder: str | Path, *, png: bool = False, progress: Callable[[int, int], None] | None = None
) -> Path:
    """Write `report.html` and `figures/` in a run's or a study's folder, and return the first.

    A run's missing baselines, training curve and attack are computed, and `progress` is told how
    many of these are done and how many are wanted. `png` adds a PNG of each figure.
    """
    from privrec.runs.folder import RESULT, load_run
    from privrec.studies.report.comparisons import comparisons_of
    from privrec.studies.report.run_page import run_page
    from privrec.studies.report.study_page import study_page
    from privrec.studies.stored import INDEX, is_study, open_study

    folder = Path(folder)
    if not any((folder / name).is_file() for name in (INDEX, RESULT, "model.json")):
        raise InputError(
            f"{folder} holds no {RESULT} and no {INDEX}: give the folder of a finished run or of "
            "a study"
        )
    run = None if is_study(folder) else load_run(folder)
    compared = run and comparisons_of(run, progress)
    try:
        page = run_page(run, compared) if run and compared else study_page(open_study(folder))
    except (KeyError, TypeError) as error:
        raise damaged(folder, f"a record lacks a field, or has a wrong one: {error}") from error
    from privrec.studies.report.writing import write_page

    return write_page(page, folder, png)


write_report = report
