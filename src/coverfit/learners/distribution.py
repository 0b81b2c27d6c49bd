"""An ensemble of networks that estimates each row's distribution, with one member for each fold."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coverfit.learners.body import Body
from coverfit.learners.descent import Descent, batches
from coverfit.learners.folds import Fold, in_row_order
from coverfit.learners.inputs import Inputs
from coverfit.learners.quantiles import SHAPE_OUTPUTS, Quantiles
from coverfit.learners.task import Sample, Task
from coverfit.tables.features import Features

CHECKS = 20  # looks at the held rows in a whole run
PATIENCE = 4  # looks without a gain, before stopping
MOST_STEPS = 6000
CHUNK = 2048


@dataclass(frozen=True)
class Recipe:
    stage: str  # its name in progress reports
    width: int
    depth: int
    frequencies: int
    effort: float  # steps, per square root of the rows
    pace: float = 1.0  # multiplies the learning rates


class Start(NamedTuple):
    """What other models say of the rows."""

    anchors: np.ndarray  # (rows, models) their out-of-fold predictions
    blend: np.ndarray  # (models,) the mix of them that the median starts at
    derived: int  # how many leading number columns they supplied


@dataclass(frozen=True)
class Distribution:
    inputs: Inputs
    body: Body
    unit: float  # the labels' typical distance from the anchors
    kept: list[int]  # the members that predict new rows

    def quantiles(
        self, features: Features, anchors: np.ndarray | None = None, members: list[int] | None = None
    ) -> np.ndarray:
        """The mean of the members' quantiles, `(rows, levels)`, in float64."""
        anchors = np.empty((len(features), 0)) if anchors is None else anchors
        body, head = copy.deepcopy(self.body).double(), Quantiles(self.unit)
        parts = [np.empty((0, len(head.levels)))]
        for start in range(0, len(features), CHUNK):
            rows = slice(start, start + CHUNK)
            outputs = body(*self.inputs.tensors(features[rows], torch.float64))[members or self.kept]
            parts.append(head(outputs, torch.tensor(anchors[rows])).mean(0).numpy())
        return np.concatenate(parts)

    def state(self) -> dict[str, Any]:
        return {
            "inputs": self.inputs.state(),
            "body": self.body.state(),
            "unit": self.unit,
            "kept": self.kept,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Distribution:
        inputs, body = Inputs.from_state(state["inputs"]), Body.from_state(state["body"])
        return cls(inputs, body, state["unit"], state["kept"])


def fit_distribution(
    sample: Sample,
    folds: list[Fold],
    task: Task,
    recipe: Recipe,
    start: Start | None = None,
) -> tuple[Distribution, np.ndarray]:
    """Returns the ensemble, and the out-of-fold quantiles `(held rows, levels)`."""
    anchors, blend, derived = start or Start(np.empty((len(sample), 0)), np.empty(0), 0)
    inputs = Inputs.fit(sample.features, derived)
    unit = max(1.25 * float(np.abs(sample.labels - anchors @ blend).mean()), 1e-6)
    # Wide tables get fewer waves for each column, which bounds the cost of a step.
    frequencies = min(recipe.frequencies, max(400 // max(inputs.width, 1), 2))
    body = Body(
        inputs.width,
        sample.features.cardinalities,
        SHAPE_OUTPUTS + anchors.shape[1],
        len(folds),
        recipe.width,
        recipe.depth,
        frequencies,
        task.seed,
        # Fine detail takes rows to learn; with few, fast waves only fit the noise.
        fastest=float(np.clip(math.sqrt(len(sample)) / 2, 4, 60)),
    )
    body.biases[-1].data[:, SHAPE_OUTPUTS:, 0] = torch.tensor(blend).log()
    rows = _Rows(sample, anchors, inputs, unit, task.device)
    with torch.enable_grad():
        body = _train(body.to(task.device), rows, folds, task, recipe)
    fitted = Distribution(
        inputs, body.cpu(), unit, [member for member, fold in enumerate(folds) if fold.kept]
    )
    held = [
        fitted.quantiles(sample.features[fold.held], anchors[fold.held], [member])
        for member, fold in enumerate(folds)
    ]
    return fitted, in_row_order(folds, held)


class _Rows:
    """The sample on the device."""

    def __init__(
        self, sample: Sample, anchors: np.ndarray, inputs: Inputs, unit: float, device: torch.device
    ) -> None:
        self.numbers, self.categories = inputs.tensors(sample.features, device=device)
        weights = np.ones(len(sample)) if sample.weights is None else sample.weights
        self.labels, self.anchors, self.weights = (
            torch.tensor(values, dtype=torch.float32, device=device)
            for values in (sample.labels, anchors, weights)
        )
        self.head = Quantiles(unit).to(device, torch.float32)

    def losses(self, body: Body, rows: Tensor) -> Tensor:
        """Each member's mean loss on its own `rows`, `(members, batch)`."""
        quantiles = self.head(body(self.numbers[rows], self.categories[rows]), self.anchors[rows])
        return (self.head.pinball(quantiles, self.labels[rows]) * self.weights[rows]).mean(1)


def _train(body: Body, rows: _Rows, folds: list[Fold], task: Task, recipe: Recipe) -> Body:
    """The running average of the weights, from the moment when it was best on the held rows.

    All members stop together. One choice made on all rows leaks next to nothing into the out-of-fold
    predictions, and it also serves a member that holds no rows out.
    """
    count = len(rows.labels)
    # Large data seldom stop early and take larger batches, so their steps grow more slowly.
    steps = recipe.effort * math.sqrt(count) * min(25_000 / count, 1) ** 0.15
    stride = math.ceil(min(steps, MOST_STEPS) / CHECKS)
    size = int(np.clip(min(256 * (count / 16_000) ** 0.25, 2.5 * math.sqrt(count)), 32, 1024))
    random = np.random.default_rng(task.seed)
    streams = [batches(fold.fitted, size, random) for fold in folds]
    judges = [member for member, fold in enumerate(folds) if len(fold.held)]
    held_size = min(max(len(fold.held) for fold in folds), CHUNK if count < 50_000 else 4 * CHUNK)
    held_rows = [np.resize(random.permutation(fold.held), held_size) for fold in folds]
    held = torch.as_tensor(np.array(held_rows), device=task.device)

    descent = Descent(body, stride * CHECKS, recipe.pace)
    average = copy.deepcopy(body).requires_grad_(False)
    pairs = list(zip(average.parameters(), (weight.detach() for weight in body.parameters()), strict=True))
    best, least, best_check = copy.deepcopy(average), float(rows.losses(average, held)[judges].mean()), 0
    for check in range(CHECKS):
        drawn = np.array([[next(stream) for stream in streams] for _ in range(stride)])
        for batch in torch.as_tensor(drawn, device=task.device):
            descent.step(rows.losses(body, batch).sum())
            for mean, weight in pairs:
                mean.lerp_(weight, max(1 / stride, 4 / (descent.done + 3)))
        loss = float(rows.losses(average, held)[judges].mean())
        # The latest rows may hold news that no earlier member can vouch for, and that takes time to learn.
        if loss < least or (len(judges) < len(folds) and check < CHECKS // 3):
            best, least, best_check = copy.deepcopy(average), loss, check
        elif check - best_check >= PATIENCE and loss > 1.003 * least:
            break
        task.progress(recipe.stage, check / CHECKS)
    task.progress(recipe.stage, 1.0)
    return best
