"""Clipped gradient sums from one backward pass, for networks of linear layers and embeddings.

A record's gradient for a layer is Σₖ δₖxₖᵀ over its positions k, with x the layer's input and δ
the gradient at its output. Its squared norm is Σₖₗ (δₖ·δₗ)(xₖ·xₗ), so it is never built. An
embedding's x is one-hot, and a bias's is 1.
"""

from collections.abc import Sequence

import torch
from torch import nn

from privrec.client.sgd.steps import CANCELLATION_MARGIN
from privrec.models.layer_terms import layer_terms


def add_closed_form(
    network: nn.Module,
    clip_norm: float,
    inputs: Sequence[torch.Tensor],
    weights: torch.Tensor,
    totals: dict[str, torch.Tensor],
) -> None:
    layers = layer_terms(network, inputs, weights)
    norms = torch.stack([_squared_norms(*terms) for terms in layers.values()]).sum(0).sqrt()
    scales = clip_norm / norms.clamp(min=clip_norm)
    counted = None if norms.isfinite().all() else norms.isfinite()
    for name, (layer, x, delta) in layers.items():
        scaled = delta * scales[:, None, None]
        if counted is not None:  # a weight of 0 would not remove a NaN
            x, scaled = x[counted], scaled[counted]
        x, scaled = x.flatten(0, 1), scaled.flatten(0, 1)
        if isinstance(layer, nn.Embedding):
            totals[f"{name}.weight"].index_add_(0, x, scaled)
            continue
        totals[f"{name}.weight"].addmm_(scaled.T, x)
        if layer.bias is not None:
            totals[f"{name}.bias"] += scaled.sum(0)


def _squared_norms(layer: nn.Module, x: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
    if isinstance(layer, nn.Embedding):
        overlaps = (x[:, :, None] == x[:, None, :]).to(delta.dtype)
    else:
        overlaps = _gram(x) + (layer.bias is not None)
    # Squares of δ can underflow to 0 beside an x so large that the gradient is not small.
    lost = torch.finfo(delta.dtype).tiny * delta[0].numel()
    products = overlaps * (_gram(delta) + lost * torch.eye(delta.shape[1]).to(delta))
    largest = products.diagonal(dim1=1, dim2=2).sum(1) * delta.shape[1]
    return products.sum((1, 2)).clamp(min=0) + CANCELLATION_MARGIN * largest


def _gram(rows: torch.Tensor) -> torch.Tensor:
    if rows.shape[1] == 1:
        return torch.linalg.vector_norm(rows, dim=2, keepdim=True).square()
    return rows @ rows.mT
