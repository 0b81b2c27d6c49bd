"""Learning from a wide sparse matrix: its screened columns, and a ridge regression on all of them."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from sklearn.linear_model import Ridge

from coverfit.learners.folds import Fold, held_rows, in_row_order, make_folds
from coverfit.learners.task import Sample, Task
from coverfit.model.predictor import SparseLine
from coverfit.tables.encoding import Encoder, FittedColumn
from coverfit.tables.sparse import MOST_DENSE, SparseTable
from coverfit.tables.table import Table

MOST_CELLS = 8_000_000  # of the columns that are made dense
PENALTIES = (0.1, 1.0, 10.0, 100.0, 1000.0)


def fit_encoder(
    table: Table, labels: np.ndarray | None, time: str | None, named: Collection[str] = ()
) -> Encoder:
    """Of a sparse table, it reads the fullest columns, the `named` ones, and those that go with `labels`.

    Labels that will be counted must not choose columns, so None chooses the fullest in their place.
    """
    if not isinstance(table, SparseTable):
        return Encoder.fit(table, time)
    chosen = {
        *table.columns,
        *named,
        time,
        *(_fullest(table) if labels is None else _screened(table, labels)),
    }
    encoder = Encoder.fit(Table.of([table.column(name) for name in table.names if name in chosen]), time)
    read = dict(zip(encoder.columns, encoder.fitted, strict=True))
    return Encoder(tuple(read.get(name) or FittedColumn(name, "empty") for name in table.names))


def fit_line(table: SparseTable, sample: Sample, task: Task) -> tuple[SparseLine, np.ndarray]:
    """The line, and its guesses for these rows. For a forecast, those are out of fold."""
    matrix = table.finite()
    largest = abs(matrix).max(axis=0).toarray().ravel()
    shrink = 1 / np.where(largest > 0, largest, 1)
    design = matrix.multiply(shrink).tocsr()
    labels = sample.labels.clip(*np.quantile(sample.labels, [0.001, 0.999], method="nearest"))

    def fitted(rows: np.ndarray, penalty: float) -> Ridge:
        weights = None if sample.weights is None else sample.weights[rows]
        return Ridge(penalty, solver="lsqr", max_iter=200).fit(design[rows], labels[rows], weights)

    def guesses(fold: Fold, penalty: float) -> np.ndarray:
        return fitted(fold.fitted, penalty).predict(design[fold.held])

    task.progress("Fitting the sparse columns", 0)
    rows = np.arange(len(sample))
    folds = [fold for fold in make_folds(sample, task.seed) if len(fold.held)]
    trial = folds[-1]
    penalty = min(PENALTIES, key=lambda each: np.mean((guesses(trial, each) - labels[trial.held]) ** 2))
    ridge = fitted(rows, penalty)
    line = SparseLine(tuple(table.names), ridge.coef_ * shrink, float(ridge.intercept_), task.scale)
    if task.promise.holds_on == "training":
        return line, line(table)
    if len(unheld := np.setdiff1d(rows, held_rows(folds))):
        folds.append(Fold(held_rows(folds), unheld, kept=False))
    return line, line.in_label_units(in_row_order(folds, [guesses(fold, penalty) for fold in folds]))


def _fullest(table: SparseTable) -> list[str]:
    names = table.names
    filled = np.bincount(table.matrix.indices, minlength=len(names))
    return [names[place] for place in np.argsort(-filled, kind="stable")[: MOST_DENSE // 2]]


def _screened(table: SparseTable, labels: np.ndarray) -> list[str]:
    """Columns that correlate with the labels' level or spread beyond the universal threshold."""
    matrix, rows = table.finite(), len(table)
    ranks = np.unique(labels, return_inverse=True)[1].astype(np.float64)
    squares = np.asarray(matrix.power(2).sum(0)).ravel() - np.asarray(matrix.sum(0)).ravel() ** 2 / rows
    scores = np.zeros(matrix.shape[1])
    for values in (ranks, np.abs(ranks - ranks.mean())):
        noise = values.std() * np.sqrt(squares.clip(0))
        covariances = np.abs((values - values.mean()) @ matrix)
        scores = np.maximum(scores, covariances / np.where(noise > 0, noise, np.inf))
    best = np.argsort(-scores, kind="stable")[: min(MOST_DENSE, MOST_CELLS // rows)]
    names = table.names
    return [names[place] for place in best if scores[place] > math.sqrt(2 * math.log(len(names)))]
