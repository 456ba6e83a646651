"""Local gradient steps: plain, on flipped cells, or clipped and noised as DP-SGD."""

from privrec.client.sgd.steps import Steps
from privrec.client.sgd.training import take_steps

__all__ = ["Steps", "take_steps"]
