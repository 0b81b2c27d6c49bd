"""Learn which rows are neighbours: visits of one patient, years of one state, or places of one region."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from coverfit.adjustments.novelty import Ranks
from coverfit.fitting.examination import SHARED
from coverfit.tables.hashing import hashed
from coverfit.tables.summaries import pooled

PROBES = 1000  # rows whose nearest neighbours are sought
PIECES = 16  # of a column's ranks
MOST_AXES = 12
FEWEST_VALUES = 8  # of a column that names subjects
# Chosen on `benchmarks.unlike_rows` and `benchmarks.promise`.
LABELS_SAY = 0.25
JUMP = 0.1  # see `_along`
NAME_STEP, OTHER_STEP = 0.02, 0.3  # the least unit of a column, in gaps between its values
NAME_CELL = 0.2  # in those gaps too
LEAST_CELL = 5.0  # in units


class Metric(NamedTuple):
    axes: np.ndarray  # as for `Novelty`
    names: np.ndarray  # a mask for the columns whose joint values name subjects, if any do
    nearest: np.ndarray  # for each of the first rows, its neighbour


def ranks_of(names: Sequence[str], values: np.ndarray) -> Ranks:
    """Beyond the fitted range, the line goes on at about its mean slope."""
    starts, lengths, slopes = np.zeros((3, len(names), PIECES + 2))
    for index, given in enumerate(values.T):
        if len(column := np.sort(given[np.isfinite(given)].clip(-1e150, 1e150))):
            knots = np.sort(pooled(column, np.linspace(0, len(column) - 1, PIECES + 1).astype(int)))
            ranks = (np.searchsorted(column, knots) + np.searchsorted(column, knots, "right")) / 2
            reach = 100 * (np.ptp(knots) or 1)
            starts[index], lengths[index] = (
                np.r_[knots[0] - reach, knots],
                np.r_[reach, np.diff(knots), reach],
            )
            rises = np.r_[100, np.diff(ranks) / len(column), 100]
            np.divide(rises, lengths[index], out=slopes[index], where=lengths[index] > 0)
    return Ranks(tuple(names), starts, lengths, slopes)


def metrics_of(points: np.ndarray, whole: np.ndarray, scores: np.ndarray) -> Iterator[Metric]:
    """The one under which neighbours have the most alike `scores`: `(2, rows)` of errors and labels.

    Subjects of one kind, such as days, may hide those of another. So what they leave is searched again.
    `points` are the ranks of rows in a random order, and `whole` marks the columns of whole numbers.
    """
    yield (first := _best_metric(points, whole, scores))
    if first.names.any():
        cells = _cells(points, first.names)
        if cells.max() < len(cells) / FEWEST_VALUES:
            left = scores - [(np.bincount(cells, each) / np.bincount(cells))[cells] for each in scores]
            second = _best_metric(points * ~first.names, whole, left)
            yield second._replace(axes=second.axes * ~first.names[:, None])


def _best_metric(points: np.ndarray, whole: np.ndarray, scores: np.ndarray) -> Metric:
    def alike(first: Any, second: np.ndarray) -> float:
        """The labels have a small say, since even a rough model explains a few subjects away."""
        errors, labels = (correlation(each[first], each[second]) for each in scores)
        return errors + LABELS_SAY * labels

    gaps = [np.diff(np.unique(column)) for column in points.T]
    distinct = np.array([len(each) + 1 for each in gaps])
    along = np.array([[_along(column, each) for each in scores] for column in points.T])
    likeness, jumps = np.array([along[:, :, 0] @ [1, LABELS_SAY], along[:, :, 1].max(1)]) * (
        distinct >= FEWEST_VALUES
    )
    floors = np.where(jumps > JUMP, NAME_STEP, OTHER_STEP) / distinct
    found = [
        each
        for first in (None, *np.argsort(likeness)[-2:])
        for each in _whitenings(points, floors, jumps > JUMP, first)
    ]
    axes, names, nearest = max(found, key=lambda each: alike(slice(len(each.nearest)), each.nearest))
    if names.any():
        # Other steady traits tell more subjects apart. A nearest neighbour shares a coarse one anyway.
        real = np.flatnonzero((points[: len(nearest)] == points[nearest])[:, names].all(1))
        by_chance, in_cell = _changes(points, np.zeros_like(names)), _changes(points, names)
        steady = np.mean(points[real] != points[nearest[real]], 0) < 0.03 * by_chance
        names = names | (steady & ((distinct >= FEWEST_VALUES) | (in_cell < 0.15 * by_chance)))
        # Where the names alone make rows alike, a known subject's other values may be unusual.
        if alike(*_pairs(points, names)) > 0.3 * alike(slice(len(nearest)), nearest):
            # IDs that are whole numbers may lie right beside each other.
            least = np.where(whole, [each.min(initial=1) / 2 for each in gaps], 1)
            axes = np.diag(1 / np.clip(least, 0.001 / distinct, NAME_CELL / distinct))[:, names]
        else:
            names = np.zeros_like(names)
    spreads = (points[:PROBES] @ axes).std(0)
    return Metric(axes[:, np.argsort(-spreads, kind="stable")[:MOST_AXES]], names, nearest)


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of pairs of normal scores."""
    return float(1 - np.sum((first - second) ** 2) / max(np.sum(first**2 + second**2), 1e-12))


def _pairs(points: np.ndarray, names: np.ndarray) -> np.ndarray:
    """`(2, pairs)` of rows that agree in these columns."""
    cells = _cells(points, names)
    order = np.argsort(cells, kind="stable")
    return np.stack([order[1:], order[:-1]])[:, np.diff(cells[order]) == 0]


def _changes(points: np.ndarray, names: np.ndarray) -> np.ndarray:
    """How often each column differs between such rows."""
    return np.not_equal(*points[_pairs(points, names)]).mean(0)


def _cells(points: np.ndarray, names: np.ndarray) -> np.ndarray:
    marks = hashed([np.zeros(len(points), np.uint64), *points.view(np.uint64).T[names]])
    return np.unique(marks, return_inverse=True)[1]


def _whitenings(
    points: np.ndarray, floors: np.ndarray, named: np.ndarray, first: int | None
) -> Iterator[Metric]:
    """Whiten the differences between nearest neighbours, and seek the neighbours again.

    What hardly changes within a subject soon weighs most, be it one column or a blend of several. The search
    starts from equal weights, or from the `first` column.
    """
    axes = np.diag(np.where(np.arange(len(floors)) == first, 1 / floors, 1.0))
    for _ in range(5 if first is None else 2):
        nearest = _nearest(points @ axes)
        apart = points[: len(nearest)] - points[nearest]
        names = named & (np.mean(apart == 0, 0) > SHARED)
        if not (real := ~apart[:, names].any(1)).any():  # a subject's only row has no real neighbour
            names, real = np.zeros_like(names), ~real
        distances = np.abs(apart[real] @ axes).sum(1)
        close = apart[real][distances <= np.quantile(distances, 0.9)]
        covariance = close.T @ close / len(close) + np.diag(floors**2)
        scales = np.sqrt(np.diag(covariance))
        sizes, turns = np.linalg.eigh(covariance / np.outer(scales, scales))
        axes = (turns / np.sqrt(sizes + 0.01)) @ turns.T / scales[:, None]
        width = max(float(np.quantile(np.abs(apart[real] @ axes).sum(1), 0.9)), LEAST_CELL)
        yield Metric(axes / width, names, nearest)


def _along(column: np.ndarray, errors: np.ndarray) -> tuple[float, float]:
    """How alike the errors of successive rows are, and how much more so where their values are equal.

    The second, less its chance, is above 0 only if the values are names.
    """
    order = np.argsort(column, kind="stable")
    first, second, same = errors[order[1:]], errors[order[:-1]], np.diff(column[order]) == 0
    if (fewest := min(same.sum(), (~same).sum())) < 5:
        return correlation(first, second), 0.0
    within, between = (np.mean((first - second)[pairs] ** 2) for pairs in (same, ~same))
    return correlation(first, second), 1 - within / max(between, 1e-12) * (1 + 2 / np.sqrt(fewest))


def _nearest(points: np.ndarray) -> np.ndarray:
    """For each of the first rows, the closest other one. A large table gets fewer."""
    points = points - points.mean(0)
    halves, found = np.square(points).sum(1) / 2, []
    count = min(len(points), int(np.clip(2e7 / len(points), PROBES / 5, PROBES)))
    for probes in np.array_split(np.arange(count), min(count * len(points) // 1_000_000 + 1, count)):
        closeness = points[probes] @ points.T
        closeness -= halves
        closeness[np.arange(len(probes)), probes] = -np.inf
        found.append(closeness.argmax(1))
    return np.concatenate(found)
