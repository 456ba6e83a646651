"""The `privrec` command. Heavy libraries are imported inside the commands that need them."""

import inspect
import logging
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand

from privrec.cli.output import complain, standard_output
from privrec.core import __version__
from privrec.core.allocator import keep_freed_memory
from privrec.core.errors import InputError, PrivrecError

#: How long idle threads spin: OpenBLAS's for 2^this cycles, and torch's for so many turns. NumPy,
#: SciPy and torch each bring a pool, and by default those take the cores from the one with work.
_SHORT_SPINS = {"OPENBLAS_THREAD_TIMEOUT": "16", "GOMP_SPINCOUNT": "1000"}


class _Command(TyperCommand):
    """Gives arguments their help back, which Click 8.5 clears after Typer 0.20 has set it."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        declared = inspect.signature(keywords["callback"]).parameters
        for each in self.params:
            if isinstance(each, TyperArgument) and each.name and not each.help:
                parameter = declared[each.name]
                [argument] = getattr(parameter.annotation, "__metadata__", [parameter.default])
                each.help = argument.help


#: Each command's module, in the order of `--help`.
_MODULES = {
    "run": "run",
    "attack": "attack",
    "audit": "attack",
    "recommend": "recommend",
    "export": "export",
    "evaluate": "evaluate",
    "add-items": "add_items",
    "compare": "compare",
    "study": "study",
    "report": "study",
    "budget": "budget",
    "node": "node",
    "doctor": "doctor",
    "data": "data",
}


def build_app(commands: Iterable[str] = _MODULES) -> typer.Typer:
    """The program with these commands. Each takes milliseconds to import and to give its flags."""
    app = typer.Typer(
        help="Train recommenders federated under differential privacy, and attack them.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    for name in commands:
        module = import_module(f"privrec.cli.{_MODULES[name]}")
        if name != "data":
            app.command(cls=_Command)(getattr(module, name.replace("-", "_")))
            continue
        app.add_typer(module.app, name=name)
        for command in module.app.registered_commands:
            command.cls = _Command
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"privrec {__version__}")
        raise typer.Exit


def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Print the version."
    ),
) -> None:
    logger = logging.getLogger("privrec")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())


def main() -> None:
    """Exit 2 for a mistake in the input, and 1 for a run that failed."""
    for name, value in _SHORT_SPINS.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # or it reads every package's metadata
    keep_freed_memory()
    app = build_app(_MODULES.keys() & sys.argv[1:2] or _MODULES)
    try:
        with standard_output():
            app()
    except (PrivrecError, OSError, MemoryError) as error:
        complain(". ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", ())]))
        sys.exit(2 if isinstance(error, InputError) else 1)
