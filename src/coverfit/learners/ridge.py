"""A cross-fitted ridge regression on the numbers: on few rows, a straight line is hard to beat."""

from __future__ import annotations

import numpy as np

from coverfit.learners.folds import Fold, in_row_order
from coverfit.learners.task import Sample
from coverfit.model.formulas.predictions import RIDGE_REACH, Ridge
from coverfit.model.formulas.scalers import Scaler

PENALTIES = np.logspace(-2, 4, 13)
MOST_ROWS = 20_000


def fit_ridge(sample: Sample, folds: list[Fold]) -> tuple[Ridge, np.ndarray]:
    """Takes the penalty that does best out of fold, and also returns those predictions, `(held rows,)`."""
    numbers, stride = sample.features.numbers, len(sample) // MOST_ROWS + 1
    scaler = Scaler.standard(numbers[::stride])
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights

    def design_of(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(rows)), scaler.scaled(numbers[rows], RIDGE_REACH)])

    def path(rows: np.ndarray) -> np.ndarray:
        """The coefficients under every penalty, `(1 + number columns, penalties)`."""
        design = design_of(rows)
        weighted = design.T * weights[rows]
        values, vectors = np.linalg.eigh(weighted @ design)
        moments = vectors.T @ (weighted @ sample.labels[rows])
        return vectors @ (moments[:, None] / (values[:, None] + PENALTIES))

    paths = [path(fold.fitted[::stride]) for fold in folds]
    held = [design_of(fold.held) @ path for fold, path in zip(folds, paths, strict=True)]
    errors = [
        weights[fold.held] @ (guesses - sample.labels[fold.held, None]) ** 2
        for fold, guesses in zip(folds, held, strict=True)
    ]
    best = np.sum(errors, 0).argmin()
    coefficients = np.mean([path[:, best] for fold, path in zip(folds, paths, strict=True) if fold.kept], 0)
    return Ridge(scaler, coefficients), in_row_order(folds, [guesses[:, best] for guesses in held])
