"""What is measured for one share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from coverfit.evaluation.coverage import Coverage
from coverfit.promise.order import quantile


@dataclass(frozen=True)
class Misses:
    """How far the missed outcomes lie beyond their bounds, in the label's units."""

    above: int  # rows whose outcome is too high
    below: int
    median: float
    mean: float
    ninth_decile: float  # one miss in ten is larger
    largest: float

    @classmethod
    def of(cls, distances: np.ndarray, weights: np.ndarray) -> Misses | None:
        """`distances` of the missed rows, negative below the bound. None if there are none."""
        if not len(distances):
            return None
        sizes = np.abs(distances)
        return cls(
            above=int((distances > 0).sum()),
            below=int((distances < 0).sum()),
            median=median(sizes, weights),
            mean=float(np.average(sizes, weights=weights)),
            ninth_decile=float(quantile(sizes, 0.9, weights=weights)[0]),
            largest=float(sizes.max()),
        )


@dataclass(frozen=True)
class ShareResult:
    share: float  # a promised count appears as its share of the training rows
    overall: Coverage
    usual: float  # what slices are held against: the overall coverage, or a promise for new rows if lower
    loss: float | None
    room: float | None  # an interval's median width, or a bound's median distance from what it covers
    misses: Misses | None
    groups: dict[str, tuple[Coverage, ...]]  # for each `by` column
    periods: tuple[Coverage, ...]
    slices: tuple[Coverage, ...]

    @property
    def weak_slices(self) -> tuple[Coverage, ...]:
        """The slices that lie further below the usual coverage than chance explains."""
        return tuple(found for found in self.slices if found.high < self.usual)


def median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(quantile(values, 0.5, weights=weights)[0])
