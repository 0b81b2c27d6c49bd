"""Labels and numbers on the scale that learners work in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coverfit.promise.link import IDENTITY, Link
from coverfit.tables.summaries import middle
from coverfit.tables.wild_values import are_wild

SOFT_LIMIT = 3.0
LEAST_DERIVED_SPREAD = 0.01
MOST_ROWS = 100_000  # enough for a median and quartiles


@dataclass(frozen=True)
class LabelScale:
    """Standardises labels on the scale of raw bounds."""

    centre: float
    spread: float
    link: Link = IDENTITY

    @classmethod
    def fit(cls, labels: np.ndarray, link: Link = IDENTITY) -> LabelScale:
        values = link.to_raw(labels)
        values = values[~are_wild(values)]
        centre, (low, high) = middle(values), np.quantile(values, [0.005, 0.995], method="nearest")
        # A few huge labels must not squeeze all the others into one point.
        spread = (values.clip(low, high) - centre).std() or (values - centre).std() or abs(centre) or 1.0
        return cls(float(centre), float(spread), link)

    def small(self, part: float) -> float:
        """A distance from 0 that is this `part` of the labels' usual one."""
        return 0.0 if self.link.is_log else part * (self.spread if self.link.is_linear else self.link.scale)

    def scaled(self, labels: np.ndarray) -> np.ndarray:
        """Rounded to float32, so that labels in other units give the very same numbers, and the same fit."""
        scaled = (self.link.to_raw(labels) - self.centre) / self.spread
        return scaled.clip(-1e12, 1e12).astype(np.float32).astype(np.float64)

    def guess(self, predictions: np.ndarray) -> np.ndarray:
        """A regressor's predictions on this scale. They are not rounded, and may be 0 or less."""
        predictions = predictions.astype(np.float64)
        if self.link.is_log:
            predictions = np.maximum(predictions, np.exp(self.centre - 6 * self.spread))
        return (self.link.to_raw(predictions) - self.centre) / self.spread

    def raw(self, scaled: np.ndarray) -> np.ndarray:
        """Back to what the counting layer calls raw bounds: labels, or their logarithm or asinh."""
        return self.centre + self.spread * scaled


@dataclass(frozen=True)
class Scaler:
    """`z = (x - centre) / spread` for each number column, with 0 in place of a missing value."""

    centres: np.ndarray
    spreads: np.ndarray  # infinite for a column that never varied, which is then ignored
    flagged: np.ndarray  # the columns that had both missing values and known ones

    @classmethod
    def standard(cls, numbers: np.ndarray) -> Scaler:
        """By the mean and the standard deviation."""
        with np.errstate(over="ignore", invalid="ignore"):
            return cls._fit(numbers, lambda values: (values.mean(), values.std()))

    @classmethod
    def robust(cls, numbers: np.ndarray, derived: int = 0) -> Scaler:
        """By the median and the quartiles.

        The first `derived` columns are other models' outputs, whose rounding noise must stay small.
        """

        def measure(values: np.ndarray) -> tuple[float, float]:
            least, low, high, most = np.quantile(values, [0, 0.25, 0.75, 1])
            return middle(values), (high - low) or (most - least) / 2

        scaler = cls._fit(numbers[:: len(numbers) // MOST_ROWS + 1], measure)
        spreads = np.nan_to_num(scaler.spreads[:derived], posinf=0)
        scaler.spreads[:derived] = spreads.clip(min=LEAST_DERIVED_SPREAD)
        return scaler

    @classmethod
    def _fit(cls, numbers: np.ndarray, measure: Callable[[np.ndarray], tuple[float, float]]) -> Scaler:
        known = np.isfinite(numbers)
        centres, spreads = np.zeros(numbers.shape[1]), np.full(numbers.shape[1], np.inf)
        for column in np.flatnonzero(known.any(0)):
            values = numbers[known[:, column], column]
            centres[column], spread = measure(values)
            # Rounding can give a constant column a spread.
            if values.min() < values.max() and spread > 0:
                spreads[column] = spread
        return cls(centres, spreads, np.flatnonzero(known.any(0) & ~known.all(0)))

    @property
    def width(self) -> int:
        """The number of columns, flags included."""
        return len(self.centres) + len(self.flagged)

    def scaled(self, numbers: np.ndarray, reach: float = 1e300) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = (numbers - self.centres) / self.spreads
        return np.clip(np.where(np.isnan(scaled), 0.0, scaled), -reach, reach)

    def with_flags(self, numbers: np.ndarray, reach: float = 1e300) -> np.ndarray:
        """`z`, then a 0 or 1 for each flagged column being missing. A line stays a line."""
        return self._flagged(self.scaled(numbers, reach), numbers)

    def squashed(self, numbers: np.ndarray) -> np.ndarray:
        """`z / sqrt(1 + (z / 3)^2)` and the flags, so that a network stays level far outside its data."""
        scaled = self.scaled(numbers, 1e9)
        return self._flagged(scaled / np.sqrt(1 + scaled * scaled / SOFT_LIMIT**2), numbers)

    def _flagged(self, scaled: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return np.column_stack([scaled, np.isnan(numbers[:, self.flagged])]) if len(self.flagged) else scaled


@dataclass(frozen=True)
class Contrasts:
    """Weighted sums of some number columns. They are missing where one of those columns is."""

    columns: list[int]
    shifts: np.ndarray  # (columns,) a column with a positive one enters as `log(x + shift)`
    weights: np.ndarray  # (columns, contrasts)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        return self.stretched(numbers) @ self.weights

    def stretched(self, numbers: np.ndarray) -> np.ndarray:
        values, logarithmic = numbers[:, self.columns], self.shifts > 0
        shifted = np.clip(values, 0, np.inf) + np.where(logarithmic, self.shifts, 1)
        return np.where(logarithmic, np.log(shifted), values)
