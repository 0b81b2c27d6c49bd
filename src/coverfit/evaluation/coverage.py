"""The covered share of some rows, and how far chance alone could have moved it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

RISK = 0.05  # ranges have 95% confidence
STRETCHES = 20


@dataclass(frozen=True, slots=True)
class Coverage:
    """The count in one set of rows. With weights, `coverage` is the covered share of their weight."""

    name: str
    rows: int
    covered: int
    coverage: float
    low: float  # the range for the coverage of many rows like these
    high: float


class Hits(NamedTuple):
    covered: np.ndarray  # (rows,) bool
    weights: np.ndarray  # (rows,) positive
    times: np.ndarray | None = None  # (rows,) ranks from 0; rows that are close in time may miss together

    def among(self, rows: np.ndarray) -> Hits:
        return Hits(self.covered[rows], self.weights[rows], None if self.times is None else self.times[rows])


def coverage_of(hits: Hits, name: str, risk: float = RISK) -> Coverage:
    return coverages(hits, np.zeros(len(hits.covered), np.intp), [name], risk)[0]


def coverages(hits: Hits, codes: np.ndarray, names: Sequence[str], risk: float = RISK) -> list[Coverage]:
    """One result for each name, where `codes` gives each row's position in `names`. None may be empty.

    The range is Clopper and Pearson's, for as many independent rows as would be equally informative.
    """
    size = len(names)
    rows, covered = np.bincount(codes, minlength=size), np.bincount(codes[hits.covered], minlength=size)
    weight = np.bincount(codes, hits.weights, size)
    share = np.bincount(codes, hits.weights * hits.covered, size) / weight
    effective = weight**2 / np.bincount(codes, hits.weights**2, size)
    if hits.times is not None:
        residuals = hits.weights * (hits.covered - share[codes]) / weight[codes]
        blocks = stretches(hits.times, codes)
        effective = np.minimum(effective, _effective_rows(residuals, codes, blocks, share))
    inside, outside = effective * share, effective * (1 - share)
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
