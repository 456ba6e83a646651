"""Federated recommenders under differential privacy. These names are the Python API."""

import importlib
from typing import TYPE_CHECKING, Any

from privrec.core.errors import InputError, PrivrecError, RunError
from privrec.core.quiet import silence_reporting

if TYPE_CHECKING:
    from privrec.core.settings import Settings
    from privrec.datasets import Dataset, from_frame, load_dataset
    from privrec.privacy.calculator import budget
    from privrec.runs.folder import Run, load_run
    from privrec.runs.release import Recommendation, Release, load_release
    from privrec.studies.attacking import attack
    from privrec.studies.auditing import audit
    from privrec.studies.report import report
    from privrec.studies.runner import Study, study
    from privrec.studies.single import run

__version__ = "0.1.0"
__all__ = [
    "Dataset",
    "InputError",
    "PrivrecError",
    "Recommendation",
    "Release",
    "Run",
    "RunError",
    "Settings",
    "Study",
    "attack",
    "audit",
    "budget",
    "from_frame",
    "load_dataset",
    "load_release",
    "load_run",
    "report",
    "run",
    "study",
]

# Loaded on first use, so that `import privrec` and `privrec --help` stay quick.
_HOMES = {
    "core.settings": ("Settings",),
    "datasets": ("Dataset", "from_frame", "load_dataset"),
    "privacy.calculator": ("budget",),
    "runs.folder": ("Run", "load_run"),
    "runs.release": ("Recommendation", "Release", "load_release"),
    "studies.attacking": ("attack",),
    "studies.auditing": ("audit",),
    "studies.report": ("report",),
    "studies.runner": ("Study", "study"),
    "studies.single": ("run",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"privrec.{module}"), name)
    raise AttributeError(f"module 'privrec' has no attribute {name!r}")


silence_reporting()
