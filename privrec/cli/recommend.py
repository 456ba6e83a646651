"""`privrec recommend`."""

import csv
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from privrec.cli.output import print_json
from privrec.cli.run import AsJson
from privrec.core.errors import InputError
from privrec.core.text import printable


def recommend(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or its release/.")],
    user: Annotated[str | None, typer.Option(help="A user of the run; needs private/.")] = None,
    liked: Annotated[
        str | None,
        typer.Option(
            metavar="ID,ID,...", help='A new user\'s items. Quote one with a comma: "a,b".'
        ),
    ] = None,
    k: Annotated[int, typer.Option("-k", help="How many items.")] = 10,
    rerank: Annotated[
        str | None,
        typer.Option(
            help="Calibrate the list: none, genre or popularity. For --user, as the run did."
        ),
    ] = None,
    rerank_strength: Annotated[
        float | None, typer.Option(metavar="X", help="Calibration's weight, from 0 to 1.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Recommend items to a known user, or to a new one from the release alone."""
    if (user is None) == (liked is None):
        raise InputError("give either --user ID or --liked ID,ID,...")
    from privrec.runs.folder import load_run
    from privrec.runs.release import load_release

    if user is not None:
        items = load_run(folder).recommend(user, k, rerank=rerank, rerank_strength=rerank_strength)
    else:
        words = next(csv.reader([(liked or "").replace("\n", ",")], skipinitialspace=True), [])
        if not any(words):
            raise InputError("--liked is empty: give item ids, separated by commas")
        items = load_release(folder).recommend(
            filter(None, words), k, rerank=rerank, rerank_strength=rerank_strength
        )
    if as_json:
        print_json([asdict(item) for item in items])
        return
    width = max((len(item.item_id) for item in items), default=0)
    for item in items:
        print(printable(f"{item.rank:>3}  {item.item_id:<{width}}  {item.title}".rstrip()))
