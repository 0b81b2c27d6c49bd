"""The design effect of misses: how much more they vary than independent ones would."""

from __future__ import annotations

import numpy as np
from scipy import special

BLOCKS = 10
FEWEST_BLOCKS = 5
MOST_BUCKETS = 1024
MOST_SUMS = 2**22
UNKNOWN_DAYS = 0.25  # the part of the errors' variance that a day is taken to share, where no rows can tell


class Stretches:
    """Sums by cell and by stretch of an order. Stretches double in length as needed, so memory is bounded."""

    def __init__(self, cells: int, columns: int) -> None:
        buckets = int(np.clip(MOST_SUMS // (cells * columns), 2 * BLOCKS, MOST_BUCKETS))
        self.sums = np.zeros((cells, buckets, columns))
        self.width = 0.0  # a power of two, so that the stretches do not depend on the batches
        self.low, self.high = np.inf, -np.inf

    def add(self, places: np.ndarray, cells: np.ndarray, values: np.ndarray) -> None:
        """Add each row's `values (rows, columns)` at its place, in each of its `cells (rows, any)`."""
        self._reach(min(self.low, places.min()), max(self.high, places.max()))
        buckets = (np.floor(places / self.width) - np.floor(self.low / self.width)).astype(np.int64)
        for cell in cells.T:
            np.add.at(self.sums, (cell, buckets), values)

    def clustering(self, shares: int) -> tuple[np.ndarray, np.ndarray]:
        """The design effect of the miss rate, by the method of batch means, and the blocks behind it.

        The columns are the weight, its square, and each share's missed weight. Both results are
        `(cells, shares)`; the multiple is 1 where there are too few blocks to tell.
        """
        blocks = self._blocks()
        weight, square, missed = blocks[..., :1], blocks[..., 1:2], blocks[..., 2 : 2 + shares]
        rate = missed.sum(1) / np.maximum(weight.sum(1), 1e-300)
        excess = missed - rate[:, None] * weight
        used = (weight > 0).sum(1)
        # A lasting change would pass for clustering. It adds little to the differences between neighbours.
        squares = np.minimum((excess**2).sum(1), (np.diff(excess, axis=1) ** 2).sum(1))
        independent = rate * (1 - rate) * square.sum(1) * (1 - 1 / np.maximum(used, 1))
        known = (used >= FEWEST_BLOCKS) & (independent > 0)
        return np.divide(squares, independent, out=np.ones_like(rate), where=known), used * known

    def _blocks(self) -> np.ndarray:
        """Each cell's stretches, joined into `BLOCKS` of about equal weight."""
        weight = self.sums[..., 0]
        middles = (weight.cumsum(1) - weight / 2) / np.maximum(weight.sum(1, keepdims=True), 1e-300)
        block = np.minimum(middles * BLOCKS, BLOCKS - 1).astype(np.int64)
        blocks = np.zeros((len(weight), BLOCKS, self.sums.shape[2]))
        np.add.at(blocks, (np.arange(len(weight))[:, None], block), self.sums)
        return blocks

    def _reach(self, low: float, high: float) -> None:
        buckets = self.sums.shape[1]
        least = max((high - low) / (buckets - 2), max(abs(low), abs(high)) * 2.0**-52, 1e-300)
        width = max(2.0 ** np.ceil(np.log2(least)), self.width)
        if self.width and (width > self.width or low < self.low):
            used = np.flatnonzero(self.sums[..., 0].any(0))
            starts = (np.floor(self.low / self.width) + used) * self.width
            moved = (np.floor(starts / width) - np.floor(low / width)).astype(np.int64)
            sums = np.zeros_like(self.sums)
            np.add.at(sums, (np.arange(len(sums))[:, None], moved), self.sums[:, used])
            self.sums = sums
        self.width, self.low, self.high = width, low, high


def clustering_by_length(missed: np.ndarray) -> np.ndarray:
    """The design effect for runs of 1, 2, 4, ... rows, by overlapping batch means.

    `missed` is `(rows, shares)` in time order, and the result `(lengths, shares)`: all ones for a share
    with no clear clustering. It lets a check on a single day allow for the differences between days, which
    that day cannot show.
    """
    rate = missed.mean(0)
    running = np.vstack([np.zeros_like(rate), (missed - rate).cumsum(0)])
    found, clear = [np.ones_like(rate)], np.zeros(len(rate), bool)
    while (length := 2 ** len(found)) * FEWEST_BLOCKS <= len(missed):
        variance = ((running[length:] - running[:-length]) ** 2).mean(0)
        independent = length * rate * (1 - rate) * (1 - length / len(missed))
        found.append(np.divide(variance, independent, out=np.ones_like(rate), where=independent > 0))
        clear |= is_clear(found[-1], len(missed) / length)
    return np.where(clear, found, 1.0)


def is_clear(multiple: np.ndarray, blocks: np.ndarray | float) -> np.ndarray:
    """Whether independent rows would hardly give so large an estimate from so many blocks (chi-squared)."""
    freedom = np.maximum(blocks - 1, 1)
    return multiple * freedom > special.chdtri(freedom, 0.005)


def with_caution(multiple: np.ndarray, blocks: np.ndarray | float, level: float) -> np.ndarray:
    """The estimate, with its part above 1 widened as Student's law widens the normal one at `level`."""
    widening = special.stdtrit(np.maximum(blocks - 1, 1), level) / special.ndtri(level)
    return 1 + np.maximum(multiple - 1, 0) * widening**2


def day_effects(errors: np.ndarray, days: np.ndarray) -> tuple[float, float]:
    """The intraclass correlation of a day's errors (one-way ANOVA), and the autocorrelation of daily means.

    Each is 0 where chance could explain it, and otherwise errs on the high side. Ranks stand for the errors.
    """
    _, places, ties = np.unique(errors, return_inverse=True, return_counts=True)
    scores = special.ndtri((ties.cumsum() - ties / 2)[places] / len(errors))
    scores -= scores.mean()
    _, codes, sizes = np.unique(days, return_inverse=True, return_counts=True)
    count, means = len(sizes), np.bincount(codes, scores) / sizes
    if count < 2 or not scores.any():
        return (UNKNOWN_DAYS if count < 2 and len(errors) > 1 else 0.0), 0.0
    shared, noise = 0.0, 0.0
    if len(errors) > count + 5:
        within = float(np.square(scores - means[codes]).sum()) / (len(errors) - count)
        between, noise = (sizes * means**2).sum() / (count - 1), within / sizes.mean()
        if special.fdtrc(count - 1, len(errors) - count, between / max(within, 1e-300)) < 0.05:
            shared = float((between - within) / (between + (sizes.mean() - 1) * within))
    lag_one = float(means[1:] @ means[:-1] / (means @ means + 1e-300))
    if lag_one < 2 / np.sqrt(count):
        return shared, 0.0
    # Correct for the bias of a short series (Kendall), and for attenuation by the rows' own noise.
    unbiased = lag_one + (1 + 3 * lag_one) / count
    lag_one = unbiased * means.var() / float(np.maximum(means.var() - noise, means.var() / 2))
    return shared, min(lag_one, 0.97)


def day_clustering(
    shared: float, persistence: float, shares: np.ndarray, day_sizes: np.ndarray
) -> np.ndarray:
    """By share: the design effect of these days' misses (Kish), for days that follow an AR(1) process."""
    score = special.ndtri(shares)
    # The first two terms of the correlation of two normal errors both being misses.
    alike = np.exp(-(score**2)) / (2 * np.pi * shares * (1 - shares)) * (shared + (score * shared) ** 2 / 2)
    run = min((1 + persistence) / (1 - persistence), len(day_sizes))
    return 1 + np.minimum(alike, 1) * (np.square(day_sizes).sum() / day_sizes.sum() * run - 1)
