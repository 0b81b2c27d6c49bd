"""A cross-fitted ridge regression on the numbers: on few rows, a straight line is hard to beat."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from coverfit.learners.folds import Fold, in_row_order
from coverfit.learners.task import Sample
from coverfit.tables.features import Features

PENALTIES = np.logspace(-2, 4, 13)
REACH = 4.0  # standard deviations, beyond which a number counts no further
MOST_ROWS = 20_000


@dataclass(frozen=True)
class Ridge:
    centres: np.ndarray  # (number columns,)
    spreads: np.ndarray  # (number columns,) 0 for a column that is ignored
    coefficients: np.ndarray  # (1 + number columns,) the intercept first

    def predict(self, features: Features) -> np.ndarray:
        return _design(features.numbers, self.centres, self.spreads) @ self.coefficients

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Ridge:
        return cls(**state)


def fit_ridge(sample: Sample, folds: list[Fold]) -> tuple[Ridge, np.ndarray]:
    """Takes the penalty that does best out of fold, and also returns those predictions, `(held rows,)`."""
    numbers, stride = sample.features.numbers, len(sample) // MOST_ROWS + 1
    known = np.ma.masked_invalid(numbers[::stride])
    with np.errstate(over="ignore", invalid="ignore"):
        centres = known.mean(0).filled(0)
        # Rounding can give a constant column a spread.
        spreads = np.ma.where(known.ptp(0) > 0, known.std(0), 0).filled(0)
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights

    def path(rows: np.ndarray) -> np.ndarray:
        """The coefficients under every penalty, `(1 + number columns, penalties)`."""
        design = _design(numbers[rows], centres, spreads)
        weighted = design.T * weights[rows]
        values, vectors = np.linalg.eigh(weighted @ design)
        moments = vectors.T @ (weighted @ sample.labels[rows])
        return vectors @ (moments[:, None] / (values[:, None] + PENALTIES))

    paths = [path(fold.fitted[::stride]) for fold in folds]
    held = [
        _design(numbers[fold.held], centres, spreads) @ path for fold, path in zip(folds, paths, strict=True)
    ]
    errors = [
        weights[fold.held] @ (guesses - sample.labels[fold.held, None]) ** 2
        for fold, guesses in zip(folds, held, strict=True)
    ]
    best = np.sum(errors, 0).argmin()
    coefficients = np.mean([path[:, best] for fold, path in zip(folds, paths, strict=True) if fold.kept], 0)
    return Ridge(centres, spreads, coefficients), in_row_order(folds, [guesses[:, best] for guesses in held])


def _design(numbers: np.ndarray, centres: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (numbers - centres) / np.where(spreads > 0, spreads, np.inf)
    return np.column_stack([np.ones(len(numbers)), np.nan_to_num(scaled).clip(-REACH, REACH)])
