"""The four baselines (LightGBM with three objectives, and an MLP), and the stronger peers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import KFold
from sklearn.preprocessing import QuantileTransformer
from torch import Tensor, nn

from coverfit.tables.encoding import Features

Predict = Callable[[Features], np.ndarray]
Rows = tuple[Features, np.ndarray]


def as_matrix(features: Features) -> np.ndarray:
    return np.hstack([features.numbers, features.categories])


def fit_lightgbm(
    fitting: Rows, stopping: Rows, seed: int, objective: str, **settings: Any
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


def fit_bagged_lightgbm(fitting: Rows, stopping: Rows, seed: int) -> Predict:
    """The mean of five boosters on all these rows, each stopped on the fifth that it leaves out."""
    numbers, categories, labels = (
        np.concatenate(parts)
        for parts in zip(
            *((rows.numbers, rows.categories, y) for rows, y in (fitting, stopping)), strict=True
        )
    )
    rows = Features(numbers, categories, fitting[0].cardinalities)
    models = [
        fit_lightgbm((rows[fitted], labels[fitted]), (rows[held], labels[held]), seed, "l2")
        for fitted, held in KFold(5).split(labels)
    ]
    return lambda features: np.mean([model.predict(as_matrix(features)) for model in models], 0)


def as_frame(features: Features) -> pd.DataFrame:
    texts = {f"text{place}": pd.Categorical(codes) for place, codes in enumerate(features.categories.T)}
    return pd.DataFrame(features.numbers).add_prefix("number").assign(**texts)


def fit_catboost(fitting: Rows, stopping: Rows, seed: int) -> Predict:
    """Its defaults, with native categories. It keeps the round that is best on the stopping rows."""
    from catboost import CatBoostRegressor

    frame = as_frame(fitting[0])
    model = CatBoostRegressor(
        cat_features=list(frame.select_dtypes("category")),
        random_seed=seed,
        thread_count=torch.get_num_threads(),
        verbose=False,
        allow_writing_files=False,
    ).fit(frame, fitting[1], eval_set=(as_frame(stopping[0]), stopping[1]))
    return lambda features: model.predict(as_frame(features))


def fit_realmlp(fitting: Rows, stopping: Rows, seed: int) -> Predict:
    """pytabkit's tuned defaults. It takes no missing numbers, so those get their column's median."""
    from pytabkit import RealMLP_TD_Regressor

    medians = as_frame(fitting[0]).median(numeric_only=True)

    def filled(features: Features) -> pd.DataFrame:
        return as_frame(features).fillna(medians)

    model = RealMLP_TD_Regressor(
        device="cpu", random_state=seed, n_threads=torch.get_num_threads(), verbosity=0
    )
    model.fit(filled(fitting[0]), fitting[1], filled(stopping[0]), stopping[1])
    return lambda features: model.predict(filled(features)).astype(float)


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
