"""Writing a page: its figures' files, and the one HTML file that holds them all."""

import base64
import re
from pathlib import Path

import jinja2

from privrec import __version__
from privrec.core.errors import InputError
from privrec.core.files import write_atomically
from privrec.core.text import printable
from privrec.studies.report.drawing import render
from privrec.studies.report.page import Page

REPORT, FIGURES = "report.html", "figures"
#: Lists the figures of the last report, so that the next removes those and no one else's files.
_LISTING = ".drawn"
_FORMATS = ("svg", "pdf", "png")


def write_page(page: Page, folder: Path, png: bool) -> Path:
    try:
        images = _write_figures(page, folder / FIGURES, png)
        write_atomically(folder / REPORT, _html(page, images))
    except OSError as error:
        raise InputError(
            f"cannot write the report to {folder} ({error.strerror}): make room, or report on "
            "your own copy of the folder"
        ) from None
    return folder / REPORT


def _write_figures(page: Page, folder: Path, png: bool) -> dict[int, tuple[str, bytes]]:
    """The name and the SVG of each chart, by its id."""
    folder.mkdir(exist_ok=True)
    listing, images, written = folder / _LISTING, {}, set[str]()
    earlier = set(listing.read_text("ascii", "replace").split()) if listing.exists() else set()
    for chart in page.charts:
        stem = re.sub("[^a-z0-9]+", "-", chart.name.lower()).strip("-")[:80]
        names = (stem if n == 1 else f"{stem}-{n}" for n in range(1, len(written) + 2))
        name = next(name for name in names if f"{name}.svg" not in written)
        files = render(chart, _FORMATS if png else _FORMATS[:2])
        for kind, content in files.items():
            write_atomically(folder / f"{name}.{kind}", content)
            written.add(f"{name}.{kind}")
        images[id(chart)] = name, files["svg"]
    for path in list(folder.iterdir()):
        if path.name in earlier - written:
            path.unlink()
    write_atomically(listing, "\n".join(sorted(written)))
    return images


def _html(page: Page, images: dict[int, tuple[str, bytes]]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("privrec.studies.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "image": lambda chart: images[id(chart)],
        "base64": lambda content: base64.b64encode(content).decode(),
        "points_wide": _points_wide,
    }
    return environment.get_template("report.html").render(page=page, version=__version__)


def _points_wide(svg: bytes) -> float:
    width = re.search(rb'width="([\d.]+)pt"', svg)
    assert width
    return float(width[1])
