"""What a learner is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from coverfit.nn.losses import Loss
from coverfit.promise.terms import Promise
from coverfit.tables.features import Features

Progress = Callable[[str, float], None]  # a stage's name, and the share of that stage that is done


@dataclass(frozen=True)
class Sample:
    """The rows to learn from. Calibration rows are never among them."""

    features: Features
    labels: np.ndarray  # (rows,) float64, centred and scaled
    groups: np.ndarray  # (rows, `by` columns) int64 codes from 0
    weights: np.ndarray | None = None  # (rows,) positive, with mean 1
    times: np.ndarray | None = None  # (rows,) ascending; rows of equal time must stay together

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> Sample:
        weights, times = (None if values is None else values[rows] for values in (self.weights, self.times))
        return Sample(self.features[rows], self.labels[rows], self.groups[rows], weights, times)


@dataclass(frozen=True)
class Task:
    promise: Promise
    shares: tuple[float, ...]  # ascending; a count appears as its share
    loss: Loss  # on scaled labels, and of order 1
    seed: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    progress: Progress = lambda stage, done: None
    solver: str = "auto"


class Shape(Protocol):
    """A fitted learner: a bound's shape, before the offsets that make the count."""

    def predict(self, features: Features) -> np.ndarray:
        """Raw bounds `(rows, ends, shares)` on the scaled labels.

        Computed in float64, so that a row's bound does not depend on the batch or the device.
        """

    def state(self) -> dict[str, Any]:
        """JSON values and NumPy arrays, nested freely, from which `from_state` rebuilds the shape."""
