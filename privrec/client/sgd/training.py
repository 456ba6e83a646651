"""Choosing the code that takes a round's steps. Each is imported when used, as they are slow to."""

import numpy as np

from privrec.client.sgd.batches import draw_batches
from privrec.client.sgd.steps import Steps
from privrec.datasets.types import Histories
from privrec.models.records import RecordModel
from privrec.privacy.queries import Tensors
from privrec.privacy.randomised_response import Flipped


def take_steps(
    model: RecordModel,
    data: Histories | Flipped,
    shared: Tensors,
    kept: Tensors,
    steps: Steps,
    rng: np.random.Generator,
    device: str,
) -> tuple[Tensors, Tensors]:
    """The shared parameters after the steps, and what the client keeps: user rows and moments."""
    batches = draw_batches(model, data, steps, rng)
    from privrec.client.sgd.torch_steps import torch_steps

    after = torch_steps(model, len(data), {**kept, **shared}, batches, steps, rng, device)
    return {name: after.pop(name) for name in shared}, after
