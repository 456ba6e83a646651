"""What a cached result depends on: its settings, its data and the code."""

import hashlib
import json
import re
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import privrec
from privrec.core.errors import InputError
from privrec.core.plugins import load_class
from privrec.core.settings import Settings
from privrec.datasets.types import Dataset
from privrec.privacy.budgets import read_budgets

_PLUG_IN = re.compile(r'"([A-Za-z_][\w.]*:[A-Za-z_]\w*)"')
_LIBRARIES = ("numpy", "scipy", "torch", "randomgen")


def run_key(settings: Settings, data_digest: str, extra: Any) -> str:
    """Paths are left out: the digests stand for what the files held."""
    values = settings.model_dump(mode="json", exclude={"data", "items", "valid_data", "test_data"})
    if settings.budgets is not None:
        values["budgets"] = read_budgets(settings.budgets)
    described = json.dumps([values, data_digest, extra], sort_keys=True)
    plug_ins = map(_plug_in_digest, _PLUG_IN.findall(described))
    return _digest(described, _package_digest(), *plug_ins)[:24]


def dataset_digest(dataset: Dataset) -> str:
    catalogue = dataset.catalogue
    arrays = [dataset.user_index, dataset.item_index, dataset.ratings, dataset.times, dataset.part]
    arrays += [dataset.client_index, catalogue.numbers]
    for matrix in (catalogue.categories, catalogue.tags):
        arrays += [matrix.indptr, matrix.indices, matrix.data]
    texts = json.dumps([dataset.user_ids, catalogue.item_ids, dataset.client_names])
    return _digest(texts, repr(dataset.rating_scale), array_digest(*arrays))


def array_digest(*arrays: np.ndarray | None) -> str:
    return _digest(*(b"" if a is None else np.asarray(a, np.float64).tobytes() for a in arrays))


@cache
def _package_digest() -> str:
    sources = sorted(Path(privrec.__file__).parent.rglob("*.py"))
    return _digest(*map(version, _LIBRARIES), *(path.read_bytes() for path in sources))


def _plug_in_digest(name: str) -> str:
    """The module that is named, and those of the class's bases."""
    try:
        bases = load_class(name, object, {}, "").__mro__
    except InputError:  # a value that only looks like module:Class
        return ""
    modules = {name.partition(":")[0], *(base.__module__ for base in bases)}
    files = (getattr(sys.modules.get(module), "__file__", None) for module in sorted(modules))
    return _digest(*(Path(file).read_bytes() for file in files if file))


def _digest(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()
