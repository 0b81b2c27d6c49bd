"""A small network that imitates the cheapest bounds, so that prediction needs no loss function."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from coverfit.learners.body import Body
from coverfit.learners.cheapest import cheapest_scores, floor_scores
from coverfit.learners.chunks import with_columns
from coverfit.learners.descent import Descent, batches
from coverfit.learners.inputs import Inputs
from coverfit.learners.quantiles import MIDDLE, at_scores, log_gaps
from coverfit.learners.task import Sample, Task
from coverfit.tables.features import Features

STAGE = "Choosing the bounds"
MOST_ROWS = 6000
MOST_GROUPED_ROWS = 40_000  # each group's price needs rows of its own
OUTLINE = (-2.4, -1.2, -0.6, 0.0, 0.6, 1.2, 1.8, 2.6)


@dataclass(frozen=True)
class Policy:
    """Maps the outline of a row's distribution to the normal scores at which its bounds lie."""

    inputs: Inputs
    body: Body
    usual: np.ndarray  # (ends, shares) the scores that an output of 0 stands for
    floors: np.ndarray  # (shares,)
    signs: list[float]
    grouped: bool  # prices differ by group, so the policy also reads the features

    def bounds(self, quantiles: np.ndarray, features: Features) -> np.ndarray:
        """Map quantiles `(rows, levels)` to bounds `(rows, ends, shares)`."""
        tensors = self.inputs.tensors(_describe(quantiles, features, self.grouped), torch.float64)
        outputs = copy.deepcopy(self.body).double()(*tensors)[0].numpy()
        scores = np.maximum(self.usual + outputs.reshape(-1, *self.usual.shape), self.floors)
        return at_scores(quantiles, scores * np.array(self.signs)[:, None])

    def state(self) -> dict[str, Any]:
        return vars(self) | {"inputs": self.inputs.state(), "body": self.body.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Policy:
        parts: dict[str, Any] = {
            "inputs": Inputs.from_state(state["inputs"]),
            "body": Body.from_state(state["body"]),
        }
        return cls(**state | parts)


def fit_policy(quantiles: np.ndarray, sample: Sample, task: Task) -> Policy:
    """Learn the cheapest bounds for out-of-fold `quantiles`, `(rows, levels)`."""
    task.progress(STAGE, 0.0)
    random = np.random.default_rng(task.seed)
    grouped = bool(sample.groups.shape[1])
    rows = np.sort(random.permutation(len(sample))[: MOST_GROUPED_ROWS if grouped else MOST_ROWS])
    quantiles, sample = quantiles[rows], sample[rows]
    scores = cheapest_scores(quantiles, sample, task)
    task.progress(STAGE, 0.5)

    usual = np.median(scores, 0)
    described = _describe(quantiles, sample.features, grouped)
    inputs = Inputs.fit(described, derived=len(OUTLINE))
    numbers, categories = inputs.tensors(described, device=task.device)
    targets = torch.tensor((scores - usual).reshape(len(rows), -1), dtype=torch.float32, device=task.device)
    body = Body(
        inputs.width, described.cardinalities, usual.size, width=32, depth=2, frequencies=0, seed=task.seed
    ).to(task.device)
    steps = min(60 + len(rows) // 10, 500 if grouped else 200)
    stream, descent = batches(np.arange(len(rows)), min(len(rows), 512), random), Descent(body, steps)
    with torch.enable_grad():
        for batch in torch.as_tensor(np.array([next(stream) for _ in range(steps)]), device=task.device):
            outputs = body(numbers[batch], categories[batch])[0]
            descent.step(torch.nn.functional.smooth_l1_loss(outputs, targets[batch], beta=0.2))
    task.progress(STAGE, 1.0)
    signs = list(task.promise.signs)
    floors = floor_scores(task.shares, len(signs))
    return Policy(inputs, body.cpu().requires_grad_(False), usual, floors, signs, grouped)


def _describe(quantiles: np.ndarray, features: Features, grouped: bool) -> Features:
    outline = np.column_stack([quantiles[:, MIDDLE], log_gaps(quantiles, OUTLINE)])
    if grouped:
        return with_columns(features, outline)
    return Features(outline, features.categories[:, :0], ())
