"""Learn which rows are neighbours: visits of one patient, years of one state, or places of one region."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import rankdata

from coverfit.adjustments.novelty import Ranks
from coverfit.fitting.rooms import codes_of, likeness, normal_scores, pairs_in
from coverfit.tables.summaries import pooled

PROBES = 500  # rows whose nearest neighbours are sought
PIECES = 16  # of a column's ranks
MOST_AXES = 12
FEWEST_VALUES = 6  # of a column that names subjects
MOST_NAMES = 4  # columns that name subjects together
# Chosen on `benchmarks.unlike_rows` and `benchmarks.promise`.
LEAST_GAIN = 0.03  # the part of the variance that neighbours must share
FRACTIONS = 6  # times as much for a column of fractions, in which a tiny step would make a new subject
WAVES = 4  # of each column's curve, beside a line
SEARCHES = 6
LEAST_STEP = 0.3  # between neighbours, in gaps between a column's values
LEAST_CELL = 2.5  # in those steps


class Neighbours(NamedTuple):
    axes: np.ndarray  # as for `Novelty`
    pairs: np.ndarray  # (2, pairs) of rows
    taken: tuple[np.ndarray, ...]  # the cells of the kinds before this one
    cells: np.ndarray | None = None  # (rows,) from 0, if shared values name subjects
    most: float = 1.0  # for `shared`: the small model may err alike where a smooth one does not

    def shared(self, rows: np.ndarray, errors: np.ndarray) -> float:
        """The part of the errors' variance that these neighbours add. The ascending `rows` hold all pairs."""
        left = normal_scores(errors)
        for cells in self.taken:
            left = _unexplained(codes_of(cells[rows]), left)
        in_company = 1.0 if self.cells is None else _in_company(self.cells)
        alike = likeness(left, np.searchsorted(rows, self.pairs))
        return min(float(alike * min(left.var(), 1) * in_company), self.most)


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


def neighbours_of(
    points: np.ndarray, labels: np.ndarray, amounts: np.ndarray, whole: np.ndarray
) -> Iterator[Neighbours]:
    """Each kind of neighbour whose errors are alike. `points` are the ranks of rows in a random order.

    `amounts` marks the columns whose values can be near each other, and `whole` those of whole numbers.
    """
    labels = 12**0.5 * (rankdata(labels) / (len(labels) + 1) - 0.5)  # ranks, with a variance of 1
    taken, others = list[np.ndarray](), points
    # Subjects of one kind, such as days, may hide those of another. So what they leave is searched again.
    while len(taken) < 2 and (named := _by_name(others, labels, whole)):
        axes, cells = named
        pairs = pairs_in(cells)
        yield Neighbours(axes, pairs[:, np.argsort(pairs.min(0))[:PROBES]], tuple(taken), cells)
        labels, taken = _unexplained(cells, labels), [*taken, cells]
        others = others * _moving(points, cells)
    axes, pairs = _by_distance(points * amounts)
    errors = normal_scores(labels - _curves(points, labels).sum(1))
    if amounts.any() and (gain := likeness(errors, pairs) * labels.var()) > LEAST_GAIN:
        yield Neighbours(axes * amounts[:, None], pairs, tuple(taken), most=3 * (gain - LEAST_GAIN))


def _curves(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`(rows, columns)`: the terms of an additive model. Each is too smooth to learn any one subject."""
    waves = np.arange(1, WAVES + 1)
    terms = np.dstack([2 * points, np.cos(np.pi * points[:, :, None] * waves) / waves])
    design = (terms := terms - terms.mean(0)).reshape(len(points), -1)
    gram = design.T @ design + points.shape[1] ** 2 / 50 * np.eye(design.shape[1])
    return (terms * np.linalg.solve(gram, design.T @ labels).reshape(-1, WAVES + 1)).sum(2)


def _by_name(
    points: np.ndarray, labels: np.ndarray, whole: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The axes and the cells of an ID, or of traits that never change."""
    codes, curves = [codes_of(column) for column in points.T], _curves(points, labels)
    varied = np.array([FEWEST_VALUES <= each.max() + 1 < 0.9 * len(each) for each in codes])

    def errors(cells: np.ndarray) -> np.ndarray:
        """Of the curves that move within cells. The others together could learn a few subjects."""
        return normal_scores(labels - curves @ _moving(points, cells)) * labels.std()

    # Slowly changing columns explain subjects away too, so the labels have a say.
    jumps = np.zeros(len(codes))
    jumps[varied] = [_jump(each, errors(each)) + _jump(each, labels) for each in compress(codes, varied)]
    jumps[~whole] /= FRACTIONS
    order = np.argsort(-jumps, kind="stable")
    if jumps[order[0]] < LEAST_GAIN:
        return None
    names, cells, left = [order[0]], codes[order[0]], errors(codes[order[0]])
    # Subjects may share one trait by chance. Others tell them apart, and so explain more or split no cell.
    for column in order[1:]:
        finer = codes_of(cells * len(cells) + codes[column])
        steady = finer.max() <= 1.03 * cells.max() and varied[column]
        gain = _explained(finer, left) - _explained(cells, left)
        tells_apart = gain > 3 * LEAST_GAIN and _in_company(finer) > 0.95 * _in_company(cells)
        if len(names) < MOST_NAMES and (steady or tells_apart):
            names, cells = [*names, column], finer
    # A cell is so narrow that nearly every subject is far from all others.
    subjects = points[np.unique(cells, return_index=True)[1]][:, names]
    nearest = KDTree(subjects).query(subjects[:: len(subjects) // PROBES + 1], [2], p=1)[0]
    # Whole numbers may be IDs, which lie right beside each other.
    least = (1e-3 if whole[names].any() else LEAST_STEP) / len(subjects)
    width = max(np.quantile(nearest, 0.1, method="lower") / 2, least)
    return np.eye(len(codes))[:, sorted(names)] / width, cells


def _by_distance(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Axes and pairs. Whiten the differences between nearest neighbours, and seek the neighbours again.

    What hardly changes within a subject soon weighs most, be it one column or a blend of several.
    """
    floors = LEAST_STEP / np.array([len(np.unique(column)) for column in points.T])
    axes = np.eye(len(floors))
    for _ in range(SEARCHES):
        nearest = _nearest(points @ axes)
        apart = points[: len(nearest)] - points[nearest]
        covariance = apart.T @ apart / len(apart) + np.diag(floors**2)
        scales = np.sqrt(np.diag(covariance))
        sizes, turns = np.linalg.eigh(covariance / np.outer(scales, scales))
        axes = (turns / np.sqrt(sizes + 0.01)) @ turns.T / scales[:, None]
    axes = axes[:, np.argsort(-(points[:PROBES] @ axes).std(0), kind="stable")[:MOST_AXES]]
    width = max(float(np.quantile(np.abs(apart @ axes).sum(1), 0.9)), LEAST_CELL)
    return axes / width, np.stack([np.arange(len(nearest)), nearest])


def _moving(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """A mask for the columns that change within cells."""
    return np.not_equal(*points[pairs_in(cells)[:, :: len(cells) // PROBES + 1]]).any(0)


def _in_company(cells: np.ndarray) -> float:
    return float(np.mean(np.bincount(cells)[cells] > 1))


def _unexplained(cells: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each score, less about the mean of the others in its cell."""
    return scores - (np.bincount(cells, scores)[cells] - scores) / (np.bincount(cells)[cells] - 0.5)


def _explained(cells: np.ndarray, scores: np.ndarray, rival: Any = 0.0) -> float:
    """The variance that the cells explain beyond a `rival` guess. Lone rows count against them."""
    before = min(np.mean(scores**2), np.mean((scores - rival) ** 2))
    return max(float(before - np.mean(_unexplained(cells, scores) ** 2)), 0) * _in_company(cells) ** 2


def _jump(cells: np.ndarray, scores: np.ndarray) -> float:
    """What a value tells beyond those beside it, or a parabola: much for names, and little for amounts."""
    sizes = np.bincount(cells)
    means, places = np.bincount(cells, scores) / sizes, np.linspace(-1, 1, len(sizes))
    beside = np.convolve(np.pad(means, 1, "reflect", reflect_type="odd"), [0.5, 0, 0.5], "valid")
    parabola = np.polyval(np.polyfit(places, means, 2, w=np.sqrt(sizes)), places)
    return min(_explained(cells, scores, rival[cells]) for rival in (beside, parabola))


def _nearest(points: np.ndarray) -> np.ndarray:
    """For each of the first rows, the closest other one. A large table gets fewer."""
    points = points - points.mean(0)
    halves, found = np.square(points).sum(1) / 2, []
    count = min(len(points), int(np.clip(4e6 / len(points), PROBES / 2.5, PROBES)))
    for probes in np.array_split(np.arange(count), min(count * len(points) // 200_000 + 1, count)):
        closeness = points[probes] @ points.T
        closeness -= halves
        closeness[np.arange(len(probes)), probes] = -np.inf
        found.append(closeness.argmax(1))
    return np.concatenate(found)
