"""`privrec run`."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import util
from pathlib import Path
from typing import Annotated, Any

import typer

from privrec.cli.flags import AsJson, Assignments, RunFile, gather_settings, with_settings
from privrec.cli.output import print_json, progress_bar
from privrec.core.settings import Settings
from privrec.core.threads import limited_cores, usable_cores


@with_settings(Settings)
def run(
    values: dict[str, Any],
    file: RunFile = None,
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder; else new, in runs/.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a run in --out.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model, evaluate it, and write its release and privacy statement."""
    settings = gather_settings(file, values, assignments)
    with limited_cores(settings.cores), _quick_imports():
        from privrec.datasets.load import reading_ahead

        _import_at_first_use("numpy.f2py")  # SciPy looks up all of NumPy's names
        has_a_spare_core = min(usable_cores(), settings.cores or 2) > 1
        with reading_ahead(settings) if has_a_spare_core and not resume else nullcontext():
            from privrec.runs.run import run as train
            from privrec.runs.summary import summarise

    with progress_bar("Rounds") as progress:
        finished = train(settings, out=out, overwrite=overwrite, resume=resume, progress=progress)
    if as_json:
        print_json(finished.result)
    else:
        print("\n".join(summarise(finished)))
    gc.freeze()  # or the exit searches all that training imported for cycles


@contextmanager
def _quick_imports() -> Iterator[None]:
    """What is imported inside lasts until the exit, so the garbage collector can skip it.

    Otherwise it walks every module again and again while they load, and once more at the exit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*gc.get_threshold()[:2], 100)  # nor need it walk later imports so often
        if was_enabled:
            gc.enable()


def _import_at_first_use(name: str) -> None:
    if name in sys.modules or not (spec := util.find_spec(name)) or not spec.loader:
        return
    spec.loader = util.LazyLoader(spec.loader)
    spec.loader.exec_module(module := sys.modules.setdefault(name, util.module_from_spec(spec)))
    parent, _, own = name.rpartition(".")
    setattr(sys.modules[parent], own, module)
