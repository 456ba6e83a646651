"""What a torch network's gradient is made of: each layer's inputs, and the gradient after it."""

from collections.abc import Sequence

import torch
from torch import nn


def layer_terms(
    network: nn.Module, inputs: Sequence[torch.Tensor], weights: torch.Tensor
) -> dict[str, tuple[nn.Module, torch.Tensor, torch.Tensor]]:
    """Each layer with its input and the gradient at its output: records × positions (× width)."""
    calls: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}

    def note(layer: nn.Module, given: tuple[torch.Tensor], output: torch.Tensor) -> None:
        if layer in calls:
            raise ValueError("closed-form norms need each layer to be called once")
        calls[layer] = given[0].detach(), output

    layers = {n: m for n, m in network.named_modules() if isinstance(m, nn.Linear | nn.Embedding)}
    hooks = [layer.register_forward_hook(note) for layer in layers.values()]
    try:
        loss = network(*inputs) @ weights
    finally:
        for hook in hooks:
            hook.remove()
    deltas = torch.autograd.grad(loss, [calls[layer][1] for layer in layers.values()])
    terms: dict[str, tuple[nn.Module, torch.Tensor, torch.Tensor]] = {}
    for (name, layer), delta in zip(layers.items(), deltas, strict=True):
        delta = delta.reshape(len(weights), -1, delta.shape[-1])
        width = () if isinstance(layer, nn.Embedding) else (-1,)
        terms[name] = layer, calls[layer][0].reshape(*delta.shape[:2], *width), delta
    return terms
