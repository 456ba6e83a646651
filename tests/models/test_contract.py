"""Every built-in model, and its main variants, against the contract suite."""

from typing import Any

import pytest

from privrec.models.registry import BUILT_IN
from privrec.models.testing import ModelContract

#: Models that are not expected to beat popularity, with their floor as a multiple of it.
FLOORS = {
    "random": 0.05,
    "popularity": 0.95,
    "svd": 0.85,
    "content,scorer=profile": 0.35,
}

VARIANTS: list[tuple[str, dict[str, Any]]] = [
    *((name, {}) for name in BUILT_IN if name != "svd-sgd"),  # which is svd here
    ("popularity", {"noise": "laplace", "noise_adjustment": -1}),
    ("content", {"scorer": "profile"}),
    ("subspace", {"scorer": "plain", "rounds": 3, "dim": 6}),
    ("subspace", {"scorer": "linear", "rounds": 3, "fine_tune_steps": 2, "noise_adjustment": -1}),
    ("hybrid", {"first": "mf", "second": "item-cf", "rounds": 4}),
    ("item-cf", {"scorer": "cosine", "frequent_items": 30, "neighbours": 10}),
    ("item-cf", {"item_choice": "exponential", "frequent_items": 30}),
    ("item-cf", {"item_choice": "none", "scorer": "cosine"}),
    ("mf", {"scorer": "plain", "epochs": 3, "batch_size": 16, "rounds": 3}),
    ("als", {"scorer": "plain", "rounds": 3}),
    ("als", {"scorer": "linear", "rounds": 3, "fine_tune_steps": 2, "noise_adjustment": -1}),
]


def label(variant: tuple[str, dict[str, Any]]) -> str:
    name, options = variant
    return ",".join([name, *(f"{key}={value}" for key, value in options.items())])


class TestBuiltIn(ModelContract):
    @pytest.fixture(autouse=True, params=VARIANTS, ids=label)
    def variant(self, request):
        self.model, self.options = request.param
        if self.model in ("bpr", "ncf", "vae") and "accuracy" not in request.node.name:
            self.options = {"rounds": 2}  # every gradient round is alike, and they are slow
        self.accuracy_floor = FLOORS.get(
            label(request.param), FLOORS.get(self.model, self.accuracy_floor)
        )
