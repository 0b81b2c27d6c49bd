"""Cross-fitted trees for the centre of each row's distribution."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.learners.folds import Fold
from coverfit.learners.forest import Forest, cross_fit
from coverfit.learners.task import Sample, Task
from coverfit.tables.features import Features

SETTINGS = {
    "objective": "l2",
    "learning_rate": 0.15,
    "num_leaves": 40,
    "min_data_in_leaf": 5,
    "lambda_l2": 3.0,
    "feature_fraction": 0.85,
    "feature_fraction_bynode": 0.5,
    "max_bin": 255,
}
SOFTNESS = 2.0


@dataclass(frozen=True)
class Centres:
    """Boosting on `asinh((label - median) / scale)`, so that a few huge labels do not take all the splits."""

    forest: Forest
    median: float
    scale: float

    def predict(self, features: Features) -> np.ndarray:
        return self.as_labels(self.forest.predict(features))

    def as_labels(self, scores: np.ndarray) -> np.ndarray:
        return self.median + self.scale * np.sinh(scores)

    def state(self) -> dict[str, Any]:
        return vars(self) | {"forest": self.forest.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Centres:
        return cls(**state | {"forest": Forest.from_state(state["forest"])})


def fit_centres(
    sample: Sample, folds: list[Fold], task: Task, rounds: int = 500
) -> tuple[Centres, np.ndarray]:
    """Also returns the out-of-fold predictions, `(held rows,)`."""
    median = float(np.median(sample.labels))
    scale = SOFTNESS * float(np.abs(sample.labels - median).mean()) or 1.0
    softened = replace(sample, labels=np.arcsinh((sample.labels - median) / scale))
    forest, scores = cross_fit(softened, folds, task, SETTINGS | {"num_iterations": rounds}, "Growing trees")
    centres = Centres(forest, median, scale)
    return centres, centres.as_labels(scores)
