"""Set the calibration rows aside, before anything is learned."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.fitting.settings import Settings
from coverfit.learners.folds import latest_rows
from coverfit.promise.arguments import exact
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import risk_per_count, rows_needed, too_few_rows
from coverfit.wording import setting

USUAL_SHARE = 0.2
# Past these, more calibration rows barely steady the coverage, and are better spent on fitting.
AMPLE_ROWS = 20_000
AMPLE_MISSES = 1_000
LEAST_SHARE = 0.02
# With fewer rows or subjects, one split wastes too many and its coverage scatters.
CROSS_BELOW = 500
MOST_CROSSED_ROWS = 20_000
CROSS_FOLDS = 5


def counted_masks(
    settings: Settings,
    groups: np.ndarray,
    unevenness: float,
    times: np.ndarray | None,
    subjects: np.ndarray | None,
) -> list[np.ndarray]:
    """For each fit, the rows that it counts and does not learn from. Subjects stay whole."""
    rows = len(groups)
    _, firsts, unit_of_row = np.unique(
        np.arange(rows) if subjects is None else subjects, return_index=True, return_inverse=True
    )
    units, groups, noun = len(firsts), groups[firsts], "rows" if subjects is None else "subjects"
    random = np.random.default_rng([settings.seed, 1])
    if _crosses(settings, rows, units):
        # Rows are few to learn from, too. Subjects may be few and still bring many rows.
        needed = rows_needed(settings.promise)
        if units < max(needed if subjects is not None else 2 * needed, 2):
            raise _too_few(settings.promise, needed, units, noun, twice=subjects is None)
        fold_of = random.permutation(units) % CROSS_FOLDS
        return [fold_of[unit_of_row] == fold for fold in range(min(CROSS_FOLDS, units))]
    if subjects is not None and isinstance(settings.calibration_size, Integral):
        settings = replace(
            settings, calibration_size=math.ceil(int(settings.calibration_size) * units / rows)
        )
    if (
        times is not None and subjects is not None
    ):  # the subjects that came last, and any of those that came together
        times = np.unique(times[firsts], return_inverse=True)[1] + random.random(units)
    size, needed = calibration_size(
        settings, units, [np.bincount(codes) for codes in groups.T], unevenness, noun=noun
    )
    return [calibration_rows(settings, size, needed, groups, times)[unit_of_row]]


def _crosses(settings: Settings, rows: int, units: int) -> bool:
    if settings.calibration_size != "auto":
        return settings.calibration_size == "cross"
    # One model file cannot hold five of a user's own learner.
    can = (
        isinstance(settings.learning.learner, str)
        and settings.time is None
        and settings.promise.confidence is None
    )
    return (
        can
        and units < CROSS_BELOW
        and (rows <= MOST_CROSSED_ROWS or units < 2 * rows_needed(settings.promise))
    )


def _too_few(promise: Promise, needed: int, units: int, noun: str, *, twice: bool = True) -> TooFewRowsError:
    found = setting("n_samples", units) if noun == "rows" else f"there are {units:,}"
    more = f"and as many to fit on: {2 * needed:,} {noun} in all, " if twice else ""
    other = f", or use {setting('holds_on', 'training')}" if noun == "rows" else ""
    return too_few_rows(promise, needed, f"{more}but {found}. Give more {noun}, promise less{other}.", noun)


def calibration_rows(
    settings: Settings, size: int, needed: int, groups: np.ndarray, times: np.ndarray | None
) -> np.ndarray:
    """A mask for about `size` rows. It never depends on the labels, so the rows are like any new ones."""
    if times is not None:
        if (latest := latest_rows(times, size)).all():
            raise CoverfitError(
                f"The time column {settings.time!r} has too few different values to keep the latest {size:,} "
                "rows for calibration and fit on earlier ones. Use a finer time column, or none."
            )
        return latest
    random = np.random.default_rng(settings.seed)
    if groups.shape[1] != 1 or settings.calibration_size != "auto":
        return random.permutation(len(groups)) < size
    return _from_each_group(groups[:, 0], np.bincount(groups[:, 0]), size / len(groups), needed, random)


def calibration_size(
    settings: Settings,
    rows: int,
    group_sizes: Sequence[np.ndarray],
    unevenness: float,
    margin: int = 1,
    noun: str = "rows",
) -> tuple[int, int]:
    """How many of `rows` to set aside, and the fewest that keep a promise.

    `unevenness` is the largest weight over the mean one. Aim for `margin` times the fewest.
    """
    promise, size = settings.promise, settings.calibration_size
    needed = rows_needed(promise, risk_per_count(promise, [sizes // 2 for sizes in group_sizes]))
    # A heavy row takes the room of several light ones.
    wanted = margin * (math.ceil(needed * unevenness * 1.5) if unevenness > 1 else needed)
    if size == "auto":
        if rows < 2 * needed:
            raise _too_few(promise, needed, rows, noun)
        usual = math.ceil(min(USUAL_SHARE * rows, _ample(promise, rows, group_sizes)))
        return min(max(usual, wanted), rows // 2), needed
    size = int(size) if isinstance(size, Integral) else math.ceil(exact(size) * rows)
    if size >= rows:
        raise CoverfitError(
            f"{setting('calibration_size')} takes {size:,} of {rows:,} {noun}, and leaves none to fit. Lower "
            "it."
        )
    if size < (least := rows_needed(promise, risk_per_count(promise))):
        raise too_few_rows(
            promise,
            least,
            f"but {setting('calibration_size')} gives {size:,}. Raise it, or promise less.",
            noun,
        )
    return size, needed


def _ample(promise: Promise, rows: int, group_sizes: Sequence[np.ndarray]) -> float:
    tail = min(min(share, 1 - share) for share in promise.shares)
    smallest_group = min((int(sizes[sizes > 0].min()) for sizes in group_sizes), default=rows)
    return max(AMPLE_ROWS, LEAST_SHARE * rows, AMPLE_MISSES / tail * rows / smallest_group)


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
