"""Find copies among the rows, and columns that only number them. A small model judges near copies."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from coverfit.fitting.rooms import (
    MOST_COLUMNS,
    MOST_ROWS,
    codes_of,
    held_out_errors,
    likeness,
    normal_scores,
    pairs_in,
    small_sample,
)
from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.folds import shuffled_places
from coverfit.tables.encoding import Encoder
from coverfit.tables.hashing import column_bits, hashed
from coverfit.tables.table import Table

ALIKE = 0.2  # the part of the errors' variance that cells must share; at this, a 90% bound covers about 87%
SURE = 3.5  # standard errors
FEWEST_CELLS = 18
FEWEST_VALUES = 30
MOST_SEARCHED_ROWS = 20_000
MOST_COPIES = 32
PROBES = 150
SHARED = 0.6  # of all neighbours, those that share the value of a column that names subjects
GAP = 3.0  # the step in distance that parts a row's near copies from its other neighbours


@dataclass(frozen=True)
class Subjects:
    """Rows that belong together."""

    codes: np.ndarray  # (rows,) from 0
    columns: tuple[str, ...] = ()  # whose joint values tell one cell from another, if any do

    @property
    def count(self) -> int:
        return int(self.codes.max()) + 1


def label_order_columns(observed: Observed) -> list[str]:
    """Columns that only number the rows, after those were sorted by their labels."""
    found, steps = [], np.diff(np.sort(observed.labels))
    # A label that is a smooth function of a column rises in even steps, and sorted draws do not.
    if len(steps) < FEWEST_VALUES or np.abs(np.diff(steps)).mean() <= steps.mean() / 2:
        return []
    for name, column in observed.table.columns.items():
        if (
            column.kind != "number"
            or (np.floor(values := column.floats()) != values).any()
            or not np.isfinite(values).all()
            or np.ptp(values) > 3 * len(values)
        ):
            continue
        moves = np.diff(observed.labels[np.argsort(values)])
        if (
            (moves.min() >= 0 or moves.max() <= 0)
            and len(np.unique(values)) == len(values)
            and np.count_nonzero(moves) >= 10
        ):
            found.append(name)
    return found


def copies_among(observed: Observed, seed: int) -> Subjects | None:
    """Rows that repeat each other or one outcome. New rows are not among them."""
    if len(observed) < 2 * FEWEST_CELLS or np.ptp(observed.labels) == 0:
        return None
    # Of a sparse table, that leaves the few dense columns.
    rows = _Rows(replace(observed, table=Table.of(list(observed.table.columns.values()))), seed)
    return rows.exact_copies() or rows.repeated_outcomes() or rows.near_copies()


class _Rows:
    def __init__(self, observed: Observed, seed: int) -> None:
        self.table, self.labels, self.random = observed.table, observed.labels, np.random.default_rng(seed)
        self.scores = normal_scores(observed.labels)
        self.bits = {name: column_bits(column) for name, column in self.table.columns.items()}
        self.some = self.random.permutation(len(observed))[:MOST_SEARCHED_ROWS]

    def exact_copies(self) -> Subjects | None:
        """Equal features, where those nearly always mean an equal label too."""
        codes = codes_of(hashed(self.bits.values()))
        first, second = pairs_in(codes)
        few_values = len(first) > 0.9 * len(codes) or all(
            column.kind == "text" for column in self.table.columns.values()
        )
        if len(first) < max(0.01 * len(codes), 5) or few_values:
            return None
        by_chance = np.mean(self.labels[first] == self.random.permutation(self.labels[second]))
        equal = np.mean(self.labels[first] == self.labels[second])
        return (
            Subjects(codes, tuple(self.bits))
            if equal - by_chance > 0.6 * (1 - by_chance) + len(first) ** -0.5
            else None
        )

    def repeated_outcomes(self) -> Subjects | None:
        """Most labels occur the same number of times, as when an outcome has a row for each horizon."""
        codes = codes_of(self.labels)
        sizes = np.bincount(codes)
        usual = int(np.bincount(sizes[codes]).argmax())
        regular = 2 <= usual <= MOST_COPIES and np.mean(sizes[codes] == usual) > 0.7
        return Subjects(codes) if regular and len(sizes) >= FEWEST_VALUES else None

    def near_copies(self) -> Subjects | None:
        """Rows that lie far closer to each other than to the rest, and whose labels do too."""
        if (points := self._points()) is None:
            return None
        most = min(MOST_COPIES, len(points) // FEWEST_CELLS) + 1
        probes, lengths = self.some[:PROBES], np.square(points).sum(1)
        nearest = np.empty((len(probes), most + 1), np.int64)
        for closest, probe in zip(nearest, probes, strict=True):
            closest[:] = np.argpartition(lengths - points @ (2 * points[probe]), most)[: most + 1]
        distances = np.linalg.norm(points[nearest] - points[probes, None], axis=2)
        nearest, distances = np.take_along_axis(nearest, distances.argsort(1), 1), np.sort(distances, 1)
        counts = _close_counts(distances)
        if len(found := np.flatnonzero(counts)) < 0.1 * len(probes):
            return None
        # Neighbours that share one of many values exactly are of one subject, and get room as such.
        fine = [bits for bits in self.bits.values() if len(np.unique(bits[self.some])) >= FEWEST_VALUES]
        if any(
            np.mean(bits[nearest[:, 0]] == bits[nearest[:, 1]])
            > SHARED
            > np.mean(bits == self.random.permutation(bits))
            for bits in fine
        ):
            return None
        inside, outside = (
            np.mean((self.scores[probes[found]] - self.scores[nearest[found, counts[found] + step]]) ** 2)
            for step in (0, 1)
        )
        if inside > outside / 2:
            return None
        # Copies that lie a little further apart show no gap, so take all within their usual reach.
        reach = 2 * np.median(distances[found, counts[found]])
        distances, nearest = KDTree(points).query(points, most + 1, distance_upper_bound=2 * GAP * reach)
        by_gap = np.arange(most + 1) <= _close_counts(np.minimum(distances, 2 * GAP * reach))[:, None]
        for close in (by_gap | (distances < reach), by_gap):
            links = sparse.coo_array(
                (np.ones(close.sum()), (np.nonzero(close)[0], nearest[close])), (len(points),) * 2
            )
            codes = connected_components(links, directed=False)[1]
            if np.bincount(codes).max() <= max(len(codes) / FEWEST_CELLS, MOST_COPIES):
                return Subjects(codes) if self._errors_are_alike(codes) else None
        return None

    def _points(self) -> np.ndarray | None:
        """The numbers in standard units, turned to at most 12 axes so that a tree can search them."""
        columns = [column.floats() for column in self.table.columns.values() if column.kind == "number"]
        if not columns:
            return None
        numbers = np.column_stack(columns[:MOST_COLUMNS])
        points = Scaler.standard(numbers[self.some]).scaled(numbers, 1e3)
        return points if points.shape[1] <= 12 else points @ self.random.normal(size=(points.shape[1], 12))

    def _errors_are_alike(self, codes: np.ndarray) -> bool:
        places = shuffled_places(codes, self.random)
        rows = np.argsort(places, kind="stable")[:MOST_ROWS]  # whole cells
        if places[rows[-1]] + 1 < FEWEST_CELLS:
            return False
        sample = small_sample(Encoder.fit(self.table[rows]), self.table[rows], self.scores[rows])
        errors = held_out_errors(sample, places[rows] % 3)
        alike = likeness(normal_scores(errors), pairs := pairs_in(codes[rows]))
        in_company = len(np.unique(pairs)) / len(rows)
        return alike * np.sqrt(pairs.shape[1]) > SURE and alike * in_company > ALIKE


def _close_counts(distances: np.ndarray) -> np.ndarray:
    """How many neighbours lie before the widest gap, if that is wide. Column 0 is the row itself."""
    steps = np.divide(
        distances[:, 2:],
        distances[:, 1:-1],
        out=np.zeros_like(distances[:, 2:]),
        where=distances[:, 1:-1] > 0,
    )
    return np.where(steps.max(1, initial=0) > GAP, steps.argmax(1) + 1, 0)
