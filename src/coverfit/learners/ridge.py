"""A cross-fitted ridge regression on the numbers, however many they are."""

from __future__ import annotations

import numpy as np

from coverfit.graphs.formulas.predictions import RIDGE_REACH, Ridge
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.folds import Fold
from coverfit.learners.task import Sample

PENALTIES = np.logspace(-2, 4, 13)
MOST_ROWS = 20_000


def fit_ridge(sample: Sample, folds: list[Fold]) -> tuple[Ridge, np.ndarray]:
    """Takes the penalty that does best out of fold. Also returns each fold's predictions, `(folds, rows)`."""
    numbers, stride = sample.features.numbers, len(sample) // MOST_ROWS + 1
    scaler = Scaler.standard(numbers[::stride])
    weights = sample.row_weights

    def design_of(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(rows)), scaler.scaled(numbers[rows], RIDGE_REACH)])

    def path(rows: np.ndarray) -> np.ndarray:
        """The coefficients under every penalty, `(1 + number columns, penalties)`."""
        roots = np.sqrt(weights[rows])
        design, labels = roots[:, None] * design_of(rows), roots * sample.labels[rows]
        if len(rows) < design.shape[1]:  # the same solution, from the smaller of the two Gram matrices
            return design.T @ _solved(design @ design.T, labels)
        return _solved(design.T @ design, design.T @ labels)

    paths = [path(fold.fitted[::stride]) for fold in folds]
    held = [design_of(fold.held) @ path for fold, path in zip(folds, paths, strict=True)]
    errors = [
        weights[fold.held] @ (guesses - sample.labels[fold.held, None]) ** 2
        for fold, guesses in zip(folds, held, strict=True)
    ]
    best = np.sum(errors, 0).argmin()
    members = np.array([path[:, best] for path in paths])
    predictions = members[:, :1] + members[:, 1:] @ scaler.scaled(numbers, RIDGE_REACH).T
    return Ridge(scaler, members[[fold.kept for fold in folds]].mean(0)), predictions


def _solved(gram: np.ndarray, targets: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(gram)
    return vectors @ ((vectors.T @ targets)[:, None] / (values[:, None] + PENALTIES))
