"""Finding a model by name. A model's module is imported only when it is used."""

from collections.abc import Mapping
from typing import Any

from privrec.core.plugins import load_class
from privrec.models.contract import Model, PublicContext

BUILT_IN = {
    "subspace": "privrec.models.subspace:Subspace",
    "mf": "privrec.models.mf:MatrixFactorisation",
    "als": "privrec.models.als:AlternatingLeastSquares",
    "svd": "privrec.models.svd:BiasedSvd",
    "item-cf": "privrec.models.item_cf:ItemCf",
    "user-cf": "privrec.models.user_cf:UserCf",
    "content": "privrec.models.content:Content",
    "hybrid": "privrec.models.hybrid:Hybrid",
    "popularity": "privrec.models.popularity:Popularity",
    "ease": "privrec.models.ease:Ease",
    "random": "privrec.models.random_scores:RandomScores",
}


def model_class(name: str) -> type[Model]:
    """The class behind a built-in name or a `module:Class` path."""
    return load_class(name, Model, BUILT_IN, "--model")  # type: ignore[type-abstract]


def build_model(name: str, options: Mapping[str, Any], context: PublicContext) -> Model:
    model_type = model_class(name)
    return model_type(model_type.options_type(**options), context)
