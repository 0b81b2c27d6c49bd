"""Learn which rows are neighbours: visits of one patient, years of one state, or places of one region."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import ndtri
from scipy.stats import rankdata

from coverfit.adjustments.novelty import Ranks
from coverfit.fitting.rooms import codes_of, likeness, normal_scores, pairs_in
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.boosters import quick_predictions
from coverfit.learners.task import Sample
from coverfit.tables.encoding import Features
from coverfit.tables.summaries import pooled

PROBES = 500  # rows whose nearest neighbours are sought
PIECES = 16  # of a column's ranks
MOST_AXES = 12
FEWEST_VALUES = 6  # of a column that names subjects
MOST_NAMES = 4  # columns that name subjects together
# Chosen on `benchmarks.unlike_rows` and `benchmarks.promise`.
LEAST_GAIN = 0.05  # the part of the variance that neighbours must share
SEARCHES = 6
LEAST_STEP = 0.3  # between neighbours, in gaps between a column's values
CELL, LEAST_REACH = 1.3, 5.0  # a cell's width, in the reach of nine neighbours in ten; that reach, in steps


class Neighbours(NamedTuple):
    axes: np.ndarray  # as for `Novelty`
    pairs: np.ndarray  # (2, pairs) of rows
    taken: tuple[np.ndarray, ...]  # the cells of the kinds before this one
    cells: np.ndarray | None = None  # (rows,) from 0, if shared values name subjects

    def shared(self, rows: np.ndarray, errors: np.ndarray) -> float:
        """The part of the errors' variance that these neighbours add. The ascending `rows` hold all pairs."""
        left = normal_scores(errors)
        for cells in self.taken:
            left = _unexplained(codes_of(cells[rows]), left)
        in_company = 1.0 if self.cells is None else _in_company(self.cells)
        return float(likeness(left, np.searchsorted(rows, self.pairs)) * min(left.var(), 1) * in_company)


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


def neighbours_of(points: np.ndarray, sample: Sample, amounts: np.ndarray) -> Iterator[Neighbours]:
    """Each kind of neighbour whose errors are alike. `points` are the ranks of rows in a random order.

    `amounts` marks the columns whose values can be near each other.
    """
    scores, taken = [_rough_errors(sample), normal_scores(sample.labels)], list[np.ndarray]()
    # Subjects of one kind, such as days, may hide those of another. So what they leave is searched again.
    while len(taken) < 2 and (named := _by_name(points, scores)):
        axes, cells = named
        pairs = pairs_in(cells)
        yield Neighbours(axes, pairs[:, np.argsort(pairs.min(0))[:PROBES]], tuple(taken), cells)
        scores, taken = [_unexplained(cells, each) for each in scores], [*taken, cells]
    axes, pairs = _by_distance(points * amounts)
    if amounts.any() and likeness(scores[0], pairs) * scores[0].var() > LEAST_GAIN:
        yield Neighbours(axes * amounts[:, None], pairs, tuple(taken))


def _rough_errors(sample: Sample) -> np.ndarray:
    """From a line and a few stumps, which are too coarse to learn any one subject."""
    numbers, sizes = sample.features.numbers, sample.features.cardinalities
    coarse = np.array(sizes, int) <= FEWEST_VALUES
    features = Features(numbers, sample.features.categories[:, coarse], tuple(compress(sizes, coarse)))
    places = rankdata(Scaler.standard(numbers).scaled(numbers), axis=0) / (len(sample) + 1)
    design, labels = np.column_stack([np.ones(len(sample)), ndtri(places)]), normal_scores(sample.labels)
    gram = design.T @ design + 0.01 * len(sample) * np.eye(design.shape[1])
    left = labels - design @ np.linalg.solve(gram, design.T @ labels)
    fitted = replace(sample, features=features, labels=left)[: 2 * PROBES]
    settings = {"num_leaves": 3, "min_data_in_leaf": len(fitted) // 10, "max_bin": 15, "learning_rate": 0.4}
    return normal_scores(left - quick_predictions(fitted, features, settings, 20))


def _by_name(points: np.ndarray, scores: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """The axes and the cells of an ID, or of traits that never change. `scores` are errors and labels."""
    codes = [codes_of(column) for column in points.T]
    distinct = np.array([each.max() + 1 for each in codes])
    jumps = np.where(
        distinct >= FEWEST_VALUES, [sum(_jump(each, one) for one in scores) for each in codes], 0
    )
    if jumps.max() < LEAST_GAIN:
        return None
    names, cells = [jumps.argmax()], codes[jumps.argmax()]
    # Subjects may share one trait by chance. Others tell them apart, and so explain more or split no cell.
    for column in np.argsort(-distinct, kind="stable"):
        finer = codes_of(cells * len(cells) + codes[column])
        gain = _explained(finer, scores[0]) - max(_explained(cells, scores[0]), 0)
        steady = finer.max() <= 1.03 * cells.max() and distinct[column] >= FEWEST_VALUES
        if column not in names and len(names) < MOST_NAMES and (steady or gain > 2 * LEAST_GAIN):
            names, cells = [*names, column], finer
    # A cell is so narrow that nearly every subject is far from all others.
    subjects = points[np.unique(cells, return_index=True)[1]][:, names]
    nearest = KDTree(subjects).query(subjects[:: len(subjects) // PROBES + 1], [2], p=1)[0]
    width = max(np.quantile(nearest, 0.1, method="lower") / 2, 1e-3 / len(subjects))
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
    reach = max(float(np.quantile(np.abs(apart @ axes).sum(1), 0.9)), LEAST_REACH)
    return axes / (CELL * reach), np.stack([np.arange(len(nearest)), nearest])


def _in_company(cells: np.ndarray) -> float:
    return float(np.mean(np.bincount(cells)[cells] > 1))


def _unexplained(cells: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each score, less about the mean of the others in its cell."""
    return scores - (np.bincount(cells, scores)[cells] - scores) / (np.bincount(cells)[cells] - 0.5)


def _explained(cells: np.ndarray, scores: np.ndarray, rival: Any = 0.0) -> float:
    """The variance that the cells explain beyond a `rival` guess. Lone rows count against them."""
    before = min(np.mean(scores**2), np.mean((scores - rival) ** 2))
    return float(before - np.mean(_unexplained(cells, scores) ** 2)) * _in_company(cells) ** 2


def _jump(cells: np.ndarray, scores: np.ndarray) -> float:
    """What a value tells beyond the two values beside it. That is much for names, and little for amounts."""
    means = np.pad(np.bincount(cells, scores) / np.bincount(cells), 1, "reflect", reflect_type="odd")
    return _explained(cells, scores, (means[cells] + means[cells + 2]) / 2)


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
