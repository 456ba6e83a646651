"""A batch's sum of gradients in torch, with each record's clipped first."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from privrec.client.sgd.closed_form import add_closed_form
from privrec.core.errors import InputError
from privrec.models.records import RecordModel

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
        from opacus import GradSampleModule
        from opacus.optimizers import DPOptimizer

        if problems := GradSampleModule.validate(network, strict=False):
            raise InputError(f"Opacus cannot train this module: {problems[0]}")
        self._trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._module = GradSampleModule(network, loss_reduction="sum")
        self._clipper = DPOptimizer(
            torch.optim.SGD(self._trained.values()),
            noise_multiplier=0,
            max_grad_norm=clip_norm,
            expected_batch_size=None,
            loss_reduction="sum",
        )

    def __call__(
        self, inputs: Sequence[torch.Tensor], weights: torch.Tensor, totals: dict[str, torch.Tensor]
    ) -> None:
        self._clipper.zero_grad(set_to_none=True)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about its hooks
            (self._module(*inputs) @ weights).backward()
        samples = self._clipper.grad_samples
        is_finite = (
            torch.stack([each.flatten(1).norm(dim=1) for each in samples]).norm(dim=0).isfinite()
        )
        for parameter, each in zip(self._trained.values(), samples, strict=True):
            parameter.grad_sample = each[is_finite]  # type: ignore[attr-defined]
        if is_finite.any():
            self._clipper.clip_and_accumulate()
            for name, parameter in self._trained.items():
                totals[name] += parameter.summed_grad  # type: ignore[attr-defined]
