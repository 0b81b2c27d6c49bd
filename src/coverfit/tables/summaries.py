"""Summaries of a column that a model may keep, since no single row's value can be read from them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

FEWEST_ROWS = 3  # a value seen less often teaches little, and storing it would copy a training row
POOLED_VALUES = 5
COMMON_SHARE = 0.05  # of the rows; such a value is a level or a code, and not one person's
GRID_STEPS = 100  # the fewest in a column's range; there are up to ten times as many


def middle(values: np.ndarray) -> float:
    """Near the median, which would be one row's own value. A value that most rows share stays exact."""
    quantiles = np.quantile(values, np.linspace(0.4, 0.6, 5))
    return float(quantiles[0] + (quantiles - quantiles[0]).mean())


def outer_range(values: np.ndarray) -> tuple[float, float]:
    """The finite values' range, rounded outward unless an end is a common value. NaN if there is none."""
    values = values[np.isfinite(values)]
    if not len(values):
        return math.nan, math.nan
    low, high, digits = float(values.min()), float(values.max()), _digits(values)

    def outward(end: float, sign: int) -> float:
        if _is_common(np.count_nonzero(values == end), len(values)):
            return end
        rounded = round(end, digits)
        return rounded if sign * rounded >= sign * end else round(rounded + sign * 10.0**-digits, digits)

    return outward(low, -1), outward(high, 1)


def pooled(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The sorted `values` at `ranks`. Each but a common one becomes the rounded mean of its neighbours.

    This is microaggregation, over distinct values, since one person may have many rows. NaN sorts last.
    """
    known, found = values[np.isfinite(values)], values[ranks]
    distinct, counts = np.unique(known, return_counts=True)
    digits = _digits(known) if (distinct % 1).any() else min(_digits(known), 0)
    rare = ~_is_common(counts, len(known))
    distinct, counts, pools = distinct[rare], counts[rare], max(int(rare.sum()) // POOLED_VALUES, 1)
    for place in np.flatnonzero(np.isin(found, distinct)):
        pool = min(int(np.searchsorted(distinct, found[place])) // POOLED_VALUES, pools - 1)
        near = slice(pool * POOLED_VALUES, None if pool == pools - 1 else (pool + 1) * POOLED_VALUES)
        found[place] = round(float(distinct[near] @ (counts[near] / counts[near].sum())), digits)
    return found


def _is_common(sharing: Any, rows: int) -> Any:
    return sharing >= max(FEWEST_ROWS, COMMON_SHARE * rows)


def _digits(values: np.ndarray) -> int:
    """The decimals to round finite values to."""
    size = (values.max() / 2 - values.min() / 2) * 2 or abs(values[0]) if len(values) else 0
    return -math.floor(math.log10(np.clip(size / GRID_STEPS, 1e-300, 1e300))) if size else 0
