"""How bounds go on outside the fitted range, where trees and networks would level off.

Nobody knows whether a trend lasts. So an end follows one only outward, a little faster than it was measured,
and otherwise stays level: it then covers whether the trend goes on or stops.
"""

from __future__ import annotations

import numpy as np

from coverfit.graphs.formulas.surroundings import Extension
from coverfit.learners.task import Sample, Task

EDGE = 0.2  # the share of the rows at each end of a column that show its trend there
MOST_COLUMNS = 40
MOST_ROWS = 20_000
ROWS_PER_COLUMN = 15
CLEAR = 3.0  # standard errors
STEEPER = 1.1  # times the measured slope


def fit_extension(sample: Sample, task: Task, lows: np.ndarray, highs: np.ndarray) -> Extension | None:
    """From an additive linear spline with two knots for each column. None if no trend is clear."""
    sample = sample.thinned(MOST_ROWS)
    with np.errstate(all="ignore"):
        places = (sample.features.numbers - lows) / (highs - lows)
    usable = np.flatnonzero(np.isfinite(places).any(0))
    if not len(usable) or len(sample) < ROWS_PER_COLUMN:
        return None
    places, labels = places[:, usable], sample.labels - sample.labels.mean()
    places = np.where(np.isfinite(places), places, np.nanmean(places, 0))
    correlations = np.abs(labels @ places) / (places.std(0) + 1e-12)
    chosen = np.sort(np.argsort(-correlations)[: min(MOST_COLUMNS, len(sample) // ROWS_PER_COLUMN)])
    places, columns = places[:, chosen], usable[chosen]

    # A column with few values has nothing beyond its quantile, and shows its trend over its outer half.
    low, high = np.quantile(places, [EDGE, 1 - EDGE], axis=0)
    low, high = np.where(low > 0, low, np.minimum(high, 0.5)), np.where(high < 1, high, np.maximum(low, 0.5))
    design = np.hstack([np.maximum(low - places, 0), np.maximum(places - high, 0), places.clip(low, high)])
    slopes, errors = (each[: 2 * len(columns)].reshape(2, -1, 1) for each in _regression(design, labels))
    signs = np.array(task.promise.signs)
    moves = signs * np.where(signs * slopes > CLEAR * errors, STEEPER * signs * slopes + 2 * errors, 0)
    if task.monotone:
        directions = np.array([-1, 1])[:, None, None] * np.array(task.monotone)[columns, None]
        moves = np.where(directions * moves < 0, 0, moves)
    kept = moves.any((0, 2))
    if not kept.any():
        return None
    columns, (below, above) = columns[kept], moves[:, kept]
    unit = None if task.scale.link.is_linear else task.scale.spread
    return Extension(columns.tolist(), lows[columns], highs[columns], below, above, unit)


def _regression(design: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Slopes and their standard errors. A slight ridge keeps collinear columns from cancelling.

    The errors are the jackknife's (HC3), since one far row can make a slope and then lie right on it.
    """
    design = design - design.mean(0)
    gram = design.T @ design
    solver = np.linalg.solve(gram + np.diag(0.01 * gram.diagonal() + 1e-12), design.T)
    slopes = solver @ labels
    left_out = (labels - design @ slopes) / (1 - np.einsum("rc,cr->r", design, solver))
    return slopes, np.sqrt(solver**2 @ left_out**2)
