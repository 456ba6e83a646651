"""`privrec study`."""

from pathlib import Path
from typing import Annotated

import typer

from privrec.cli.output import progress_bar
from privrec.cli.run import Assignments
from privrec.core.errors import RunError
from privrec.core.settings import parse_assignments
from privrec.core.text import printable


def study(
    file: Annotated[Path, typer.Argument(metavar="STUDY.toml", help="The grid and its tables.")],
    data_dir: Annotated[Path | None, typer.Option(help="Where the study's data files are.")] = None,
    out: Annotated[Path | None, typer.Option(help="The study's folder; else studies/NAME.")] = None,
    assignments: Assignments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the runs.")] = False,
) -> None:
    """Run a grid of runs, and print and save its tables. It goes on where it stopped."""
    from privrec.studies.grid import expand, read_study

    overrides = parse_assignments(assignments or [])
    if dry_run:
        for cell in expand(read_study(file), overrides):
            print(printable(str(cell)))
        return
    from privrec.studies import runner

    with progress_bar("Runs") as progress:
        done = runner.study(
            file, out=out, data_dir=data_dir, overrides=overrides, progress=progress
        )
    for title, markdown in done.tables.items():
        print(f"{printable(title)}\n\n{markdown}")
    print(f"Saved in {done.folder.absolute()}")
    if done.failures:
        first, error = next(iter(done.failures.items()))
        raise RunError(
            f"{len(done.failures)} of {done.runs} runs failed. The first ({first}): {error}"
        )
