"""Loading a class by a built-in name or as `module:Class`."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from privrec.core.errors import InputError

T = TypeVar("T")


def load_class(name: str, base: type[T], built_in: Mapping[str, str], flag: str) -> type[T]:
    """The subclass of `base` that `name` stands for. `flag` is named in any error."""
    module_name, _, class_name = built_in.get(name, name).partition(":")
    if not (class_name and all(part.isidentifier() for part in module_name.split("."))):
        raise InputError(
            f"{flag} {name!r} is unknown: choose from {', '.join(built_in)}, or give module:Class"
        )
    if name in built_in:
        return getattr(importlib.import_module(module_name), class_name)
    # An installed command does not look in the working folder, where users keep their modules.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(
            f"{flag} {name!r}: cannot import {module_name!r} ({type(error).__name__}: {error}). "
            "It must be installed, on PYTHONPATH or in the working folder"
        ) from error
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(
            f"{flag} {name!r}: {module_name!r} needs a class {class_name!r} that subclasses "
            f"{base.__module__}.{base.__name__}"
        )
    return found
