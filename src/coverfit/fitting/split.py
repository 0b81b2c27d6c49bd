"""Set the calibration rows aside, before anything is learned."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.fitting.settings import Settings
from coverfit.promise.ranks import risk_per_count, rows_needed, too_few_rows
from coverfit.promise.terms import Promise, exact

USUAL_SHARE = 0.2
# Past these, more calibration rows barely steady the coverage, and are better spent on fitting.
AMPLE_ROWS = 20_000
AMPLE_MISSES = 1_000
LEAST_SHARE = 0.02


def calibration_rows(
    settings: Settings, groups: np.ndarray, weights: np.ndarray | None, times: np.ndarray | None
) -> np.ndarray:
    """A mask over the rows. It never depends on the labels, so the rows are like any new ones."""
    rows, promise = len(groups), settings.promise
    sizes = [np.bincount(codes) for codes in groups.T]
    needed = rows_needed(promise, risk_per_count(promise, [size // 2 for size in sizes]))
    # A heavy row takes the room of several light ones.
    unevenness = 1 if weights is None else weights.max() / weights.mean()
    size = calibration_size(
        settings, rows, needed, sizes, math.ceil(needed * unevenness * 1.5 ** (unevenness > 1))
    )
    if times is not None:
        return _latest(times, size, settings.time)
    random = np.random.default_rng(settings.seed)
    if len(sizes) != 1 or settings.calibration_size != "auto":
        return random.permutation(rows) < size
    return _from_each_group(groups[:, 0], sizes[0], size / rows, needed, random)


def calibration_size(
    settings: Settings, rows: int, needed: int, group_sizes: Sequence[np.ndarray], wanted: int = 0
) -> int:
    """How many of `rows` to set aside: at least `needed`, and `wanted` if half the rows allow."""
    promise, size = settings.promise, settings.calibration_size
    if size == "auto":
        if rows < 2 * needed:
            raise too_few_rows(
                promise,
                needed,
                f"and as many to fit on: {2 * needed:,} rows in all, but n_samples={rows:,}. "
                "Give more rows, promise less, or use holds_on='training'.",
            )
        usual = math.ceil(min(USUAL_SHARE * rows, _ample(promise, rows, group_sizes)))
        return min(max(usual, needed, wanted), rows // 2)
    size = int(size) if isinstance(size, Integral) else math.ceil(exact(size) * rows)
    if size >= rows:
        raise CoverfitError(
            f"calibration_size takes {size:,} of {rows:,} rows, and leaves none to fit. Lower it."
        )
    if size < (least := rows_needed(promise, risk_per_count(promise))):
        raise too_few_rows(promise, least, f"but calibration_size gives {size:,}. Raise it, or promise less.")
    return size


def _ample(promise: Promise, rows: int, group_sizes: Sequence[np.ndarray]) -> float:
    tail = min(min(share, 1 - share) for share in promise.shares)
    smallest_group = min((int(sizes[sizes > 0].min()) for sizes in group_sizes), default=rows)
    return max(AMPLE_ROWS, LEAST_SHARE * rows, AMPLE_MISSES / tail * rows / smallest_group)


def _latest(times: np.ndarray, size: int, column: str | None) -> np.ndarray:
    latest = times >= np.partition(times, -size)[-size]
    if latest.all():
        raise CoverfitError(
            f"The time column {column!r} has too few different values to keep the latest {size:,} rows for "
            "calibration and fit on earlier ones. Use a finer time column, or none."
        )
    return latest


def _from_each_group(
    codes: np.ndarray, sizes: np.ndarray, share: float, needed: int, random: np.random.Generator
) -> np.ndarray:
    """`share` of each group, and up to half of a small one where that gives it a promise of its own."""
    # Rounding along a running total keeps the overall size, even when most groups are tiny.
    taken = np.diff(np.floor(np.r_[0, np.cumsum(sizes)] * share + random.random()))
    taken = np.where(sizes >= 2 * needed, np.maximum(taken, needed), taken)
    order = np.lexsort((random.random(len(codes)), codes))
    place_in_group = np.empty(len(codes), np.int64)
    place_in_group[order] = np.arange(len(codes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return place_in_group < taken[codes]
