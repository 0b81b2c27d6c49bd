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
    "min_data_in_leaf": 5,
    "lambda_l2": 3.0,
    "feature_fraction": 0.85,
    "feature_fraction_bynode": 0.5,
    "max_bin": 511,
}
SOFTNESS = 2.0  # the scale of asinh, in mean absolute deviations
LEAVES = 40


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
        return cls(Forest.from_state(state["forest"]), state["median"], state["scale"])


def fit_centres(
    sample: Sample, folds: list[Fold], task: Task, rounds: int, rate: float
) -> tuple[Centres, np.ndarray]:
    """Also returns the out-of-fold predictions, `(held rows,)`."""
    median = float(np.median(sample.labels))
    scale = SOFTNESS * float(np.abs(sample.labels - median).mean()) or 1.0
    softened = replace(sample, labels=np.arcsinh((sample.labels - median) / scale))
    # A round costs a pass over the rows, so large data spend the same leaves on fewer and deeper trees.
    depth = float(np.clip(np.sqrt(len(sample) / 25_000), 1, 3))
    size = {"num_iterations": int(rounds / depth), "num_leaves": int(LEAVES * depth), "learning_rate": rate}
    forest, scores = cross_fit(softened, folds, task, SETTINGS | size, "Growing trees")
    centres = Centres(forest, median, scale)
    return centres, centres.as_labels(scores)
