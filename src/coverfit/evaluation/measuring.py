"""From bounds and outcomes to an `Evaluation`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coverfit.evaluation.coverage import Coverage, Hits, coverage_of, coverages
from coverfit.evaluation.evaluation import Evaluation, Misses, ShareResult, median
from coverfit.evaluation.periods import Periods
from coverfit.evaluation.slices import Cut, weakest_slices
from coverfit.promise.bounds import served
from coverfit.promise.certificate import sentence
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.groups import Groups
from coverfit.tables.table import Column


class Breakdown(NamedTuple):
    """What coverage is broken down by."""

    groups: Groups | None = None
    times: Column | None = None  # may have missing values
    cuts: Sequence[Cut] = ()


def measure(
    promise: Promise, shares: Sequence[float], rows: Rows, losses: np.ndarray | None, breakdown: Breakdown
) -> Evaluation:
    """`rows` have their final bounds, and `losses` are `(rows, shares)`."""
    groups, times, cuts = breakdown
    given = rows.weights
    uneven = given is not None and given.min() < given.max()
    weights = given / given.max() if given is not None and uneven else np.ones(len(rows.labels))
    # Rows of one subject, or close in time, may miss together.
    order = rows.subjects if rows.subjects is not None or times is None else times.values
    ranks = None if order is None else np.unique(order, return_inverse=True)[1]
    met, sizes = served(promise, rows.bounds, rows.labels)
    all_hits = [
        Hits(part == 1, weights * sizes, ranks, part if promise.fill_rate else None) for part in met.T
    ]
    timeline, periods = _over_time(times, all_hits)
    by = {}
    if groups is not None and rows.groups is not None:
        by = dict(zip(groups.by, zip(rows.groups.T, groups.names, strict=True), strict=True))

    def result(position: int, share: float, hits: Hits) -> ShareResult:
        bounds, labels, missed = rows.bounds[:, :, position], rows.labels, ~hits.covered
        overall = coverage_of(hits, "all rows")
        # Where all rows fall short, so does every large slice, and that would say nothing new.
        usual = min(share, overall.coverage) if promise.holds_on == "new" else overall.coverage
        return ShareResult(
            share=share,
            overall=overall,
            usual=usual,
            loss=None if losses is None else float(np.average(losses[:, position], weights=weights)),
            room=room_of(promise, bounds, labels, hits.covered, weights),
            misses=Misses.of(miss_distances(promise, bounds[missed], labels[missed]), weights[missed]),
            groups={column: tuple(coverages(hits, *found)) for column, found in by.items()},
            periods=tuple(periods[position]),
            slices=tuple(weakest_slices(hits, [*cuts, *_own_cuts(bounds)], usual)) if missed.any() else (),
        )

    results = tuple(map(result, range(len(shares)), shares, all_hits))
    shown_weights = given if uneven else None
    return Evaluation(promise, sentence(promise), results, timeline, rows.bounds, rows.labels, shown_weights)


def miss_distances(promise: Promise, bounds: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far each label lies above (positive) or below its bounds `(rows, ends)`; 0 where it is covered."""
    lower = -np.inf if promise.side == "upper" else bounds[:, 0]
    upper = np.inf if promise.side == "lower" else bounds[:, -1]
    return labels - np.clip(labels, lower, upper)


def room_of(
    promise: Promise, bounds: np.ndarray, labels: np.ndarray, covered: np.ndarray, weights: np.ndarray
) -> float | None:
    """The median of an interval's width, or of a bound's distance from the labels that it covers."""
    if promise.side == "both":
        return median(bounds[:, 1] - bounds[:, 0], weights)
    return median(np.abs(bounds[:, 0] - labels)[covered], weights[covered]) if covered.any() else None


def _over_time(times: Column | None, all_hits: Sequence[Hits]) -> tuple[Periods | None, list[list[Coverage]]]:
    if times is None or times.missing.all() or (found := Periods.of(times[~times.missing])) is None:
        return None, [[] for _ in all_hits]
    periods, codes = found
    return periods, [coverages(hits.among(~times.missing), codes, periods.names) for hits in all_hits]


def _own_cuts(bounds: np.ndarray) -> list[Cut]:
    if bounds.shape[1] == 1:
        return [Cut.of_numbers("the bound", bounds[:, 0])]
    # Equal widths differ in their last digits, and a slice must not hinge on those.
    decimals = 12 - int(np.log10(np.abs(bounds).max() or 1))
    width = (bounds[:, 1] - bounds[:, 0]).round(decimals)
    middle = Cut.of_numbers("the interval's middle", bounds.mean(1))
    return [middle, Cut.of_numbers("the interval's width", width)]
