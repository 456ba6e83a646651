"""The `figures/` folder. A figure that has not changed is not drawn again."""

import hashlib
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib

from privrec.core.files import write_atomically
from privrec.runs.folder import DRAWN
from privrec.studies.report.drawing import render
from privrec.studies.report.page import Chart


def write_figures(charts: Sequence[Chart], folder: Path, png: bool) -> list[tuple[str, bytes]]:
    """Returns each chart's file name without its suffix, and its SVG.

    `DRAWN` lists the last report's files, each with a digest of its chart and content.
    """
    folder.mkdir(exist_ok=True)
    listing, images, written = folder / DRAWN, [], dict[str, str]()
    lines = listing.read_text("ascii", "replace").splitlines() if listing.exists() else []
    earlier = dict(line.partition(" ")[::2] for line in lines)
    for chart, name in zip(charts, _names(charts), strict=True):
        files = {}
        for kind in ("svg", "pdf", "png"):
            path = folder / f"{name}.{kind}"
            if path.is_file() and earlier.get(path.name) == _digest(
                chart, kept := path.read_bytes()
            ):
                files[kind] = kept
        if missing := [kind for kind in ("svg", "pdf", *["png"] * png) if kind not in files]:
            for kind, content in render(chart, missing).items():
                write_atomically(folder / f"{name}.{kind}", content)
                files[kind] = content
        written |= {f"{name}.{kind}": _digest(chart, content) for kind, content in files.items()}
        images.append((name, files["svg"]))
    for path in list(folder.iterdir()):
        if path.name in earlier and path.name not in written:
            path.unlink()
    write_atomically(listing, "".join(f"{name} {digest}\n" for name, digest in written.items()))
    return images


def _names(charts: Sequence[Chart]) -> list[str]:
    """Safe on any file system, and distinct, whatever a user's labels hold."""
    names: list[str] = []
    for chart in charts:
        stem = re.sub("[^a-z0-9]+", "-", chart.name.lower())[:80].strip("-")
        candidates = (stem if n == 1 else f"{stem}-{n}" for n in range(1, len(names) + 2))
        names.append(next(name for name in candidates if name not in names))
    return names


def _digest(chart: Chart, content: bytes) -> str:
    return hashlib.sha256(_drawing_code() + ascii(chart).encode() + content).hexdigest()[:24]


@cache
def _drawing_code() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return b"".join([matplotlib.__version__.encode(), *(path.read_bytes() for path in sources)])
