"""Summaries of a column that a model may keep, since no single row's value can be read from them."""

from __future__ import annotations

import math

import numpy as np

FEWEST_ROWS = 3  # a value seen less often teaches little, and storing it would copy a training row
POOLED_ROWS = 5
GRID_STEPS = 100  # the fewest in a column's range; there are up to ten times as many


def middle(values: np.ndarray) -> float:
    """Near the median, which would be one row's own value. A value that most rows share stays exact."""
    quantiles = np.quantile(values, np.linspace(0.4, 0.6, 5))
    return float(quantiles[0] + (quantiles - quantiles[0]).mean())


def outer_range(values: np.ndarray) -> tuple[float, float]:
    """The finite values' range, rounded outward unless several rows share an end. NaN if there is none."""
    values = values[np.isfinite(values)]
    if not len(values):
        return math.nan, math.nan
    low, high, digits = float(values.min()), float(values.max()), _digits(values)

    def outward(end: float, sign: int) -> float:
        if np.count_nonzero(values == end) >= FEWEST_ROWS:
            return end
        rounded = round(end, digits)
        return rounded if sign * rounded >= sign * end else round(rounded + sign * 10.0**-digits, digits)

    return outward(low, -1), outward(high, 1)


def pooled(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The sorted `values` at `ranks`. One that few rows have becomes the rounded mean of its neighbours.

    This is microaggregation. NaN sorts last, and stays.
    """
    known, found = values[np.isfinite(values)], values[ranks]
    digits = _digits(known)
    digits = digits if (known % 1).any() else min(digits, 0)
    pools = max(len(known) // POOLED_ROWS, 1)
    sharing = np.searchsorted(known, found, "right") - np.searchsorted(known, found)
    for place in np.flatnonzero(np.isfinite(found) & (sharing < FEWEST_ROWS)):
        pool = min(np.searchsorted(known, found[place]) // POOLED_ROWS, pools - 1)
        neighbours = known[pool * POOLED_ROWS : None if pool == pools - 1 else (pool + 1) * POOLED_ROWS]
        found[place] = round(float((neighbours / len(neighbours)).sum()), digits)
    return found


def _digits(values: np.ndarray) -> int:
    """The decimals to round finite values to."""
    size = (values.max() / 2 - values.min() / 2) * 2 or abs(values[0]) if len(values) else 0
    return -math.floor(math.log10(np.clip(size / GRID_STEPS, 1e-300, 1e300))) if size else 0
