"""The covered share of some rows, or of their demand, and how far chance alone could have moved it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from coverfit.promise.promise import Promise

RISK = 0.05  # ranges have 95% confidence
STRETCHES = 20


@dataclass(frozen=True, slots=True)
class Coverage:
    """The count in one set of rows. With weights, `coverage` is the covered share of their weight.

    Under a fill rate it is the met share of their demand, and 1 if they have none.
    """

    name: str
    rows: int
    covered: int
    coverage: float
    low: float  # the range for the coverage of many rows like these
    high: float


class Hits(NamedTuple):
    covered: np.ndarray  # (rows,) bool
    weights: np.ndarray  # (rows,) positive; under a fill rate times the demand, and so perhaps 0
    times: np.ndarray | None = None  # (rows,) ranks from 0; rows that are close in time may miss together
    parts: np.ndarray | None = None  # (rows,) under a fill rate, the part of each row that is met

    @property
    def met(self) -> np.ndarray:
        return self.covered if self.parts is None else self.parts

    def among(self, rows: np.ndarray) -> Hits:
        return Hits._make(None if values is None else values[rows] for values in self)


def measure_name(promise: Promise) -> str:
    """What a figure is called that is held against the promise."""
    return "Demand met" if promise.fill_rate else "Covered"


def rows_worth(rate: np.ndarray, weight: np.ndarray, square: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """How many all-or-nothing rows would tell a `rate` as well as rows that are met in part.

    This is the effective sample size of a ratio estimator (Korn and Graubard). The other arguments are sums:
    of the rows' weights, their squares, and the squared weighted residuals. A few small misses do not rule
    out a large one, so one more row is taken to be missed whole. Without any miss that gives Kish's size.
    """
    row = square / weight
    return weight * (rate * (1 - rate) * weight + row) / (spread + row**2)


def coverage_of(hits: Hits, name: str, risk: float = RISK) -> Coverage:
    return coverages(hits, np.zeros(len(hits.covered), np.intp), [name], risk)[0]


def coverages(hits: Hits, codes: np.ndarray, names: Sequence[str], risk: float = RISK) -> list[Coverage]:
    """One result for each name, where `codes` gives each row's position in `names`. None may be empty.

    The range is Clopper and Pearson's, for as many independent rows as would be equally informative.
    """
    size = len(names)
    rows, covered = np.bincount(codes, minlength=size), np.bincount(codes[hits.covered], minlength=size)
    weight, square = (np.bincount(codes, hits.weights**power, size) for power in (1, 2))
    empty = square == 0
    weight[empty] = square[empty] = 1
    share = np.where(empty, 1, np.bincount(codes, hits.weights * hits.met, size) / weight)
    residuals, effective = hits.weights * (hits.met - share[codes]), weight**2 / square
    if hits.parts is not None:
        effective = rows_worth(share, weight, square, np.bincount(codes, residuals**2, size))
    if hits.times is not None:
        blocks = stretches(hits.times, codes)
        effective = np.minimum(effective, _effective_rows(residuals / weight[codes], codes, blocks, share))
    inside, outside = effective * share * ~empty, effective * (1 - share)
    low = np.where(inside > 0, special.betaincinv(inside, outside + 1, risk / 2), 0)
    high = np.where(outside > 0, 1 - special.betaincinv(outside, inside + 1, risk / 2), 1)
    columns = (column.tolist() for column in (rows, covered, share, low, high))
    return [Coverage(*values) for values in zip(names, *columns, strict=True)]


def stretches(times: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Cut each code's rows into `STRETCHES` of about equal size, by their ranks in time, ties together."""
    keys = codes.astype(np.int64) * (int(times.max()) + 1) + times
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    sizes = np.bincount(codes)
    places = (np.cumsum(counts) - counts)[inverse] - (np.cumsum(sizes) - sizes)[codes]
    return places * STRETCHES // sizes[codes]


def _effective_rows(
    residuals: np.ndarray, codes: np.ndarray, blocks: np.ndarray, share: np.ndarray
) -> np.ndarray:
    """Per code, the effective sample size by the method of batch means; `inf` if unknown."""
    shape = (len(share), STRETCHES)
    cells = codes.astype(np.intp) * shape[1] + blocks
    sums = np.bincount(cells, residuals, shape[0] * shape[1]).reshape(shape)
    filled = np.count_nonzero(np.bincount(cells, minlength=sums.size).reshape(shape), axis=1)
    freedom = np.maximum(filled - 1, 1)
    variance = (sums**2).sum(1) * filled / freedom
    # A variance from few blocks is itself unsure, as in Student's test.
    variance *= (special.stdtrit(freedom, RISK / 2) / special.ndtri(RISK / 2)) ** 2
    known = (filled > 1) & (variance > 0)
    return np.divide(share * (1 - share), variance, out=np.full(len(share), np.inf), where=known)
