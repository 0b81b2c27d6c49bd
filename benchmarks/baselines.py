"""The protocol's four baselines: LightGBM with three objectives, and an MLP on squared loss."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

import lightgbm
import numpy as np
import torch
from sklearn.preprocessing import QuantileTransformer
from torch import Tensor, nn

from coverfit.model.encoding import Features

Predict = Callable[[Features], np.ndarray]
Rows = tuple[Features, np.ndarray]


def as_matrix(features: Features) -> np.ndarray:
    return np.hstack([features.numbers, features.categories])


def fit_lightgbm(
    fitting: Rows, stopping: Rows, seed: int, objective: str, **settings: float
) -> lightgbm.LGBMRegressor:
    """Rate 0.05, native categories, up to 2,000 rounds, early stopping. It predicts from `as_matrix`."""
    features, labels = fitting
    first_text = features.numbers.shape[1]
    settings = {"n_jobs": torch.get_num_threads(), **settings}
    model = lightgbm.LGBMRegressor(
        objective=objective, learning_rate=0.05, n_estimators=2000, random_state=seed, verbose=-1, **settings
    )
    return model.fit(
        as_matrix(features),
        labels,
        eval_X=as_matrix(stopping[0]),
        eval_y=stopping[1],
        categorical_feature=list(range(first_text, first_text + len(features.cardinalities))),
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )


class PeriodicMLP(nn.Module):
    """3 x 128, on periodic embeddings of the numbers and learned embeddings of the categories."""

    def __init__(self, numbers: int, cardinalities: tuple[int, ...]) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(0.3 * torch.randn(numbers, 8))
        self.mix = nn.Parameter(torch.randn(numbers, 16, 8) / 4)
        self.tables = nn.ModuleList(nn.Embedding(size, 8) for size in cardinalities)
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.1)
        self.layers = nn.Sequential(
            *(nn.Linear(9 * numbers + 8 * len(cardinalities), 128), nn.ReLU()),
            *(nn.Linear(128, 128), nn.ReLU()),
            *(nn.Linear(128, 128), nn.ReLU()),
            nn.Linear(128, 1),
        )

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        angles = 2 * math.pi * numbers[..., None] * self.frequencies
        periodic = torch.einsum("rcf,cfe->rce", torch.cat([angles.cos(), angles.sin()], -1), self.mix).relu()
        texts = [table(codes) for table, codes in zip(self.tables, categories.unbind(1), strict=True)]
        return self.layers(torch.cat([numbers, periodic.flatten(1), *texts], 1))[:, 0]


def fit_mlp(fitting: Rows, stopping: Rows, seed: int) -> Predict:
    """AdamW on squared loss, in batches of 256, until 16 epochs bring no gain on the stopping rows."""
    features, labels = fitting
    torch.manual_seed(seed)
    normal = QuantileTransformer(n_quantiles=min(200, len(labels)), output_distribution="normal")
    normal.fit(features.numbers)
    centre, spread = labels.mean(), labels.std()

    def tensors(features: Features) -> tuple[Tensor, Tensor]:
        numbers = np.nan_to_num(normal.transform(features.numbers)).clip(-3, 3)
        return torch.tensor(numbers).float(), torch.tensor(features.categories).long()

    (numbers, categories), held = tensors(features), tensors(stopping[0])
    targets, held_targets = (torch.tensor((y - centre) / spread).float() for y in (labels, stopping[1]))
    network = PeriodicMLP(numbers.shape[1], features.cardinalities)
    optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3, fused=True)
    least, best_epoch, best = math.inf, 0, network
    for epoch in range(300):
        for rows in torch.randperm(len(targets)).split(256):
            optimizer.zero_grad()
            (network(numbers[rows], categories[rows]) - targets[rows]).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            error = float((network(*held) - held_targets).square().mean())
        if error < least:
            least, best_epoch, best = error, epoch, copy.deepcopy(network)
        elif epoch - best_epoch >= 16:
            break
    best.requires_grad_(False)
    return lambda features: best(*tensors(features)).double().numpy() * spread + centre
