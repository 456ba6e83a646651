"""A batch's sum of gradients in torch, with each record's clipped first."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from privrec.client.sgd.closed_form import add_closed_form
from privrec.models.record_gradients import RecordGradients
from privrec.models.records import RecordModel

logger = logging.getLogger(__name__)

#: Adds a batch's gradients, from its inputs and weights, to a total for each parameter.
Summer = Callable[[Sequence[torch.Tensor], torch.Tensor, dict[str, torch.Tensor]], None]


def gradient_summer(model: RecordModel, network: nn.Module, clip_norm: float) -> Summer:
    if clip_norm == math.inf:
        return partial(_add_unclipped, network)
    if model.has_closed_form_norms:
        return partial(add_closed_form, network, clip_norm)
    return ThroughOpacus(network, clip_norm)


def _add_unclipped(
    network: nn.Module,
    inputs: Sequence[torch.Tensor],
    weights: torch.Tensor,
    totals: dict[str, torch.Tensor],
) -> None:
    for name, total in totals.items():
        network.get_parameter(name).grad = total  # autograd adds to it in place
    (network(*inputs) @ weights).backward()


class ThroughOpacus:
    """Opacus finds each record's gradient, clips it and sums. The noise is not its to draw."""

    def __init__(self, network: nn.Module, clip_norm: float) -> None:
        from opacus.optimizers import DPOptimizer

        self._gradients = RecordGradients(network)
        self._trained = self._gradients.trained
        self._clipper = DPOptimizer(
            torch.optim.SGD(self._trained.values()),
            noise_multiplier=0,
            max_grad_norm=clip_norm,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        self._has_logged = False

    def __call__(
        self, inputs: Sequence[torch.Tensor], weights: torch.Tensor, totals: dict[str, torch.Tensor]
    ) -> None:
        """A record that makes the module raise counts as zero, or an error would betray it."""
        try:
            sums = self._clipped_sums(inputs, weights)
        except Exception:
            sums = {}
            if middle := len(weights) // 2:
                for half in (slice(middle), slice(middle, None)):
                    self([each[half] for each in inputs], weights[half], totals)
            elif not self._has_logged:
                self._has_logged = True
                logger.exception("the module raised on a record, which is counted as zero")
        for name, each in sums.items():
            totals[name] += each

    def _clipped_sums(
        self, inputs: Sequence[torch.Tensor], weights: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        self._clipper.zero_grad(set_to_none=True)
        samples = self._gradients(inputs, weights)
        norms = torch.stack([each.reshape(len(each), -1).norm(dim=1) for each in samples])
        is_finite = norms.norm(dim=0).isfinite()
        if not is_finite.any():
            return {}
        for parameter, each in zip(self._trained.values(), samples, strict=True):
            parameter.grad_sample = each[is_finite]  # type: ignore[attr-defined]
        self._clipper.clip_and_accumulate()
        return {name: vars(each)["summed_grad"] for name, each in self._trained.items()}
