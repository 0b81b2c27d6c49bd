"""From bounds and outcomes to an `Evaluation`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from coverfit.evaluation.coverage import Coverage, Hits, coverage_of, coverages
from coverfit.evaluation.evaluation import Evaluation
from coverfit.evaluation.periods import Timeline
from coverfit.evaluation.results import Misses, ShareResult, median
from coverfit.evaluation.slices import Cut, weakest_slices
from coverfit.promise.bounds import covers
from coverfit.promise.terms import Promise


@dataclass(frozen=True)
class Times:
    column: str
    values: np.ndarray  # (rows,) datetime64 or numbers; NaT where missing


@dataclass(frozen=True)
class Outcomes:
    """The rows to evaluate, and what is known about each."""

    bounds: np.ndarray  # (rows, ends, shares), final
    labels: np.ndarray
    weights: np.ndarray | None = None
    losses: np.ndarray | None = None  # (rows, shares)
    groups: Mapping[str, tuple[np.ndarray, Sequence[str]]] = field(default_factory=dict)  # codes and names
    times: Times | None = None
    cuts: Sequence[Cut] = ()


def measure(
    promise: Promise,
    shares: Sequence[float],
    outcomes: Outcomes,
    *,
    target: str | None = None,
    loss_name: str | None = None,
    promised_groups: frozenset[tuple[str, str]] = frozenset(),
) -> Evaluation:
    given = outcomes.weights
    uneven = given is not None and given.min() < given.max()
    weights = given / given.max() if given is not None and uneven else np.ones(len(outcomes.labels))
    covered = covers(promise, outcomes.bounds, outcomes.labels)
    times = outcomes.times
    ranks = None if times is None else np.unique(times.values, return_inverse=True)[1]
    all_hits = [Hits(column, weights, ranks) for column in covered.T]
    timeline, periods = _over_time(times, all_hits)
    results = tuple(
        _result(promise, share, position, outcomes, all_hits[position], periods[position])
        for position, share in enumerate(shares)
    )
    return Evaluation(
        promise=promise,
        target=target,
        loss_name=loss_name,
        results=results,
        promised_groups=promised_groups,
        timeline=timeline,
        bounds=outcomes.bounds,
        labels=outcomes.labels,
        weights=given if uneven else None,
    )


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


def _result(
    promise: Promise, share: float, position: int, outcomes: Outcomes, hits: Hits, periods: Sequence[Coverage]
) -> ShareResult:
    bounds, labels, losses = outcomes.bounds[:, :, position], outcomes.labels, outcomes.losses
    overall = coverage_of(hits, "all rows")
    # Where all rows fall short, so does every large slice, and that would say nothing new.
    usual = min(share, overall.coverage) if promise.holds_on == "new" else overall.coverage
    missed = ~hits.covered
    return ShareResult(
        share=share,
        overall=overall,
        usual=usual,
        loss=None if losses is None else float(np.average(losses[:, position], weights=hits.weights)),
        room=room_of(promise, bounds, labels, hits.covered, hits.weights),
        misses=Misses.of(miss_distances(promise, bounds[missed], labels[missed]), hits.weights[missed]),
        groups={column: tuple(coverages(hits, *groups)) for column, groups in outcomes.groups.items()},
        periods=tuple(periods),
        slices=tuple(weakest_slices(hits, [*outcomes.cuts, *_own_cuts(bounds)], usual))
        if missed.any()
        else (),
    )


def _over_time(times: Times | None, all_hits: Sequence[Hits]) -> tuple[Timeline | None, list[list[Coverage]]]:
    if times is None or not (known := ~np.isnan(times.values)).any():
        return None, [[] for _ in all_hits]
    values = times.values[known]
    if (timeline := Timeline.of(times.column, values)) is None:
        return None, [[] for _ in all_hits]
    codes = timeline.codes(values)
    return timeline, [coverages(hits.among(known), codes, timeline.names) for hits in all_hits]


def _own_cuts(bounds: np.ndarray) -> list[Cut]:
    if bounds.shape[1] == 1:
        return [Cut.of_numbers("the bound", bounds[:, 0])]
    # Equal widths differ in their last digits, and a slice must not hinge on those.
    decimals = 12 - int(np.log10(np.abs(bounds).max() or 1))
    width = (bounds[:, 1] - bounds[:, 0]).round(decimals)
    return [
        Cut.of_numbers("the interval's middle", bounds.mean(1)),
        Cut.of_numbers("the interval's width", width),
    ]
