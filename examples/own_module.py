"""A torch module of your own, trained through Opacus.

PYTHONPATH=examples privrec run --model own_module:Autoencoder --privacy dp-sgd --unit user
"""

import numpy as np
import torch
from torch import nn

from privrec.models import Histories, Recipe, RecordModel, Scorer, Tensors


class Network(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(items, 8), nn.LayerNorm(8), nn.Linear(8, items))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """One loss for each record, which here is a user's row."""
        return -(rows * self.layers(rows).log_softmax(1)).sum(1)


class Autoencoder(RecordModel):
    record = "user"

    def network(self, users: int) -> nn.Module:
        return Network(len(self.context.catalogue))

    def default_recipe(self) -> Recipe:
        return Recipe(rounds=10, batch_size=64, learning_rate=0.02)

    def scorer(self, state: Tensors) -> Scorer:
        return Reconstruction(self.loaded(state))


class Reconstruction(Scorer):
    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def scores(self, histories: Histories) -> np.ndarray:
        with torch.no_grad():
            return self.network.layers(torch.tensor(histories.matrix.toarray()).float()).numpy()
