"""Contrasts: the residuals of each collinear column's regression on the others.

Among sizes that all grow together, the signal often lies in their ratios, such as rooms for each household.
Those are faint directions of the input, which a network is slow to find.
"""

from __future__ import annotations

import numpy as np
from scipy.stats import rankdata

from coverfit.graphs.formulas.scalers import Contrasts
from coverfit.learners.task import Sample
from coverfit.tables.summaries import middle

MOST_ROWS = 5000
MOST_COLUMNS = 60  # among more, the networks have enough to read
ROWS_PER_COLUMN = 20
FEWEST_VALUES = 20
MOST_MISSING = 0.05
SKEWED = 1.0
LOG_SHIFT = 0.05  # of the median; a skewed column is read by its logarithm above that
LEAST_LEFT, MOST_LEFT = 0.002, 1 / 3  # of a column's variance, beside the others; with less it is a copy
LEAST_CORRELATION = 0.06  # of ranks, with the label


def fit_contrasts(sample: Sample) -> Contrasts | None:
    """The residuals that correlate with the label, or None if there is none."""
    sample = sample.thinned(MOST_ROWS)
    numbers = sample.features.numbers
    columns = np.flatnonzero(np.isfinite(numbers).mean(0) >= 1 - MOST_MISSING)
    columns = columns[[len(np.unique(numbers[:, column])) > FEWEST_VALUES for column in columns]]
    complete = np.isfinite(numbers[:, columns]).all(1)
    if not 2 <= len(columns) <= min(MOST_COLUMNS, complete.sum() / ROWS_PER_COLUMN):
        return None
    numbers, labels = numbers[complete], sample.labels[complete]
    with np.errstate(all="ignore"):  # columns that are constant or huge drop out as NaN
        values = numbers[:, columns]
        skewed = (values.min(0) >= 0) & ((_standard(values) ** 3).mean(0) > SKEWED)
        shifts = np.where(skewed, LOG_SHIFT * np.apply_along_axis(middle, 0, values), 0)
        values = Contrasts(columns.tolist(), shifts, np.eye(len(columns))).stretched(numbers)
        standard = _standard(values)
        kept = _without_copies(standard.T @ standard / len(standard))
        if len(kept) < 2:
            return None
        # Row j of the inverse correlations, over its diagonal entry, takes the other columns out of j.
        precision = np.linalg.inv(np.corrcoef(standard[:, kept].T))
        weights = precision / precision.diagonal()
        ranks = _standard(rankdata(np.column_stack([labels, standard[:, kept] @ weights]), axis=0))
    related = np.abs(ranks[:, 0] @ ranks[:, 1:]) > max(
        LEAST_CORRELATION * len(ranks), 2 * np.sqrt(len(ranks))
    )
    chosen = related & (precision.diagonal() > 1 / MOST_LEFT)
    weights = weights[:, chosen] / values.std(0)[kept, None]
    return Contrasts(columns[kept].tolist(), shifts[kept], weights) if chosen.any() else None


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / values.std(0)


def _without_copies(correlations: np.ndarray) -> list[int]:
    """The columns that those before them do not already give."""
    kept: list[int] = []
    for column, row in enumerate(correlations):
        given = row[kept] @ np.linalg.solve(correlations[np.ix_(kept, kept)], row[kept])
        if row[column] - given > LEAST_LEFT:
            kept.append(column)
    return kept
