"""What a finished run of a study depends on: its settings, its data and the code."""

import hashlib
import importlib.util
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import privrec
from privrec.core.settings import Settings
from privrec.datasets.types import Dataset
from privrec.privacy.budgets import read_budgets

_PLUG_IN = re.compile(r'"([A-Za-z_][\w.]*):[A-Za-z_]\w*"')


def run_key(settings: Settings, data_digest: str, extra: Any) -> str:
    """Paths are left out: the digests stand for what the files held."""
    values = settings.model_dump(mode="json", exclude={"data", "items", "valid_data", "test_data"})
    if settings.budgets is not None:
        values["budgets"] = read_budgets(settings.budgets)
    described = json.dumps([values, data_digest, extra], sort_keys=True)
    plug_ins = [_module_digest(module) for module in _PLUG_IN.findall(described)]
    return _digest(described, _package_digest(), *plug_ins)[:24]


def dataset_digest(dataset: Dataset) -> str:
    catalogue = dataset.catalogue
    arrays = [dataset.user_index, dataset.item_index, dataset.ratings, dataset.times, dataset.part]
    arrays += [dataset.client_index, catalogue.numbers]
    for matrix in (catalogue.categories, catalogue.tags):
        arrays += [matrix.indptr, matrix.indices, matrix.data]
    texts = json.dumps([dataset.user_ids, catalogue.item_ids, dataset.client_names])
    scale = repr(dataset.rating_scale)
    return _digest(texts, scale, *(b"" if a is None else np.asarray(a).tobytes() for a in arrays))


@cache
def _package_digest() -> str:
    return _digest(*(p.read_bytes() for p in sorted(Path(privrec.__file__).parent.rglob("*.py"))))


def _module_digest(name: str) -> str:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # a value that only looks like module:Class
        return ""
    return (
        _digest(Path(spec.origin).read_bytes())
        if spec and spec.has_location and spec.origin
        else ""
    )


def _digest(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()
