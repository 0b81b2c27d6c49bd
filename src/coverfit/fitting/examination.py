"""Find the rows that belong together although the user has not said so.

Every kind is found in the same way. A cheap search proposes cells of rows, and a small model predicts each
cell from the others. The cells matter if its errors are alike within them: a model that had seen one row of a
cell would then flatter itself on the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.stats import rankdata

from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.boosters import quick_predictions
from coverfit.learners.folds import shuffled_places
from coverfit.learners.task import Sample
from coverfit.promise.order import spread_of
from coverfit.tables.encoding import Encoder, Features
from coverfit.tables.hashing import column_bits, hashed, row_marks
from coverfit.tables.table import Table

ALIKE = 0.2  # the part of the errors' variance that cells must share; at this, a 90% bound covers about 87%
SURE = 3.5  # standard errors
FEWEST_CELLS = 18
FEWEST_VALUES = 30  # of a column that names subjects by itself
MOST_ROWS = 3_000  # that a small model learns from
MOST_SEARCHED_ROWS = 20_000
MOST_COLUMNS = 60  # that the search for joint values and for neighbours looks at
MOST_KEY_COLUMNS = 6
MOST_COPIES = 32
PROBES = 150
GAP = 3.0  # the step in distance that parts a row's near copies from its other neighbours


@dataclass(frozen=True)
class Subjects:
    """Rows that belong together."""

    codes: np.ndarray  # (rows,) from 0
    columns: tuple[str, ...] = ()  # whose joint values tell one cell from another, if any do

    @property
    def count(self) -> int:
        return int(self.codes.max()) + 1


class Examination(NamedTuple):
    copies: Subjects | None = None  # new rows are not among these
    subjects: Subjects | None = None  # new rows may or may not be


def label_order_columns(observed: Observed) -> list[str]:
    """Columns that only number the rows, after those were sorted by their labels."""
    found, steps = [], np.diff(np.sort(observed.labels))
    # A label that is a smooth function of a column rises in even steps, and sorted draws do not.
    if len(steps) < FEWEST_VALUES or np.abs(np.diff(steps)).mean() <= steps.mean() / 2:
        return []
    for name, column in observed.table.columns.items():
        if (
            column.kind != "number"
            or ((values := column.floats()) % 1 != 0).any()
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


def examine(observed: Observed, seed: int) -> Examination:
    if len(observed) < 2 * FEWEST_CELLS or np.ptp(observed.labels) == 0:
        return Examination()
    # Of a sparse table, that leaves the few dense columns.
    observed = replace(observed, table=Table.of(list(observed.table.columns.values())))
    rows = _Rows(observed, seed)
    copies = rows.exact_copies() or rows.repeated_outcomes()
    if copies is not None:  # they would pass for subjects
        rows = _Rows(observed[np.unique(copies.codes, return_index=True)[1]], seed)
    for some in rows.searches():
        if (key := rows.subject_key(some)) is not None:
            return Examination(copies, Subjects(cell_codes(observed.table, key), rows.traits(key)))
    return Examination(copies or rows.near_copies())


def cell_codes(table: Table, columns: Iterable[str]) -> np.ndarray:
    return _codes(row_marks(table, columns))


def few_rows_of_each(codes: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
    """At most `most` rows: whole cells, or a few rows of each if they are large."""
    if len(codes) <= most:
        return np.arange(len(codes))
    order = np.lexsort((random.random(len(codes)), shuffled_places(codes, random)))
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
    place_in_cell = np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
    return order[place_in_cell < max(most // len(starts), 4)][:most]


def small_sample(encoder: Encoder, table: Table, labels: np.ndarray) -> Sample:
    """Of many columns, only the best single ones, since time must not grow with more."""
    features = encoder.transform(table)
    if features.numbers.shape[1] > MOST_COLUMNS:
        strength = np.abs(labels @ Scaler.standard(features.numbers).scaled(features.numbers, 3))
        features = replace(features, numbers=features.numbers[:, np.argsort(-strength)[:MOST_COLUMNS]])
    return Sample(features, labels, np.zeros((len(labels), 0), np.int64))


def small_predictions(fitted: Sample, features: Features) -> np.ndarray:
    """From a booster that costs little beside a fit."""
    settings = {"num_leaves": 15, "min_data_in_leaf": 5, "max_bin": 63, "learning_rate": 0.25}
    centre, spread = np.median(fitted.labels), spread_of(fitted.labels) or 1.0
    labels = np.clip((fitted.labels - centre) / spread, -1e3, 1e3)
    return centre + spread * quick_predictions(replace(fitted, labels=labels), features, settings, 30)


class _Rows:
    def __init__(self, observed: Observed, seed: int) -> None:
        self.table, self.labels, self.random = observed.table, observed.labels, np.random.default_rng(seed)
        self.scores = _normal_scores(observed.labels)
        self.bits = {name: column_bits(column) for name, column in self.table.columns.items()}
        self.some = self.random.permutation(len(observed))[:MOST_SEARCHED_ROWS]

    def exact_copies(self) -> Subjects | None:
        """Equal features, where those nearly always mean an equal label too."""
        codes = self._cells(self.bits)
        first, second = _pairs(codes, self.random)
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
        codes = _codes(self.labels)
        sizes = np.bincount(codes)
        usual = int(np.bincount(sizes[codes]).argmax())
        regular = 2 <= usual <= MOST_COPIES and np.mean(sizes[codes] == usual) > 0.7
        return Subjects(codes) if regular and len(sizes) >= FEWEST_VALUES else None

    def searches(self) -> Iterator[np.ndarray]:
        """Rows to search. A random part of a large table would hold few rows of any small subject."""
        yield self.some
        if len(self.labels) > 2 * MOST_SEARCHED_ROWS:
            sizes = {name: len(np.unique(bits)) for name, bits in self.bits.items()}
            fine = [
                name for name, size in sizes.items() if len(self.labels) / 100 < size < 0.8 * len(self.labels)
            ]
            for name in sorted(fine, key=lambda name: -sizes[name])[:3]:
                yield np.argsort(hashed([self.bits[name]]))[:MOST_SEARCHED_ROWS]

    def subject_key(self, rows: np.ndarray) -> tuple[str, ...] | None:
        """The columns whose joint values name the subjects."""
        rows = self.random.permutation(rows)
        values = {name: _codes(bits[rows]) for name, bits in self.bits.items()}
        values = {name: codes for name, codes in values.items() if 0 < codes.max() < 0.8 * len(codes)}
        if not values or len(rows) < 2 * FEWEST_CELLS:
            return None
        errors = self._rough_errors(rows)
        jumps = {
            name: self._jumpiness(name, rows, errors)
            for name, codes in values.items()
            if codes.max() >= FEWEST_VALUES - 1
        }
        keys = [
            (name,) for name in sorted(jumps, key=lambda name: -jumps[name])[:2] if jumps[name] > ALIKE / 2
        ]
        cells = {
            key: _codes(hashed(self.bits[name][rows] for name in key))
            for key in [*keys, *_joint_keys(values)]
        }
        shared = {key: _shared(codes, errors, self.random) for key, codes in cells.items()}
        # Of keys that do about as well, the coarsest: a finer one would cut subjects into pieces.
        good = [key for key in shared if shared[key] >= max(0.85 * max(shared.values()), ALIKE / 2)]
        key = min(good, key=lambda key: cells[key].max(), default=None)
        return key if key and self._errors_are_alike(self._cells(key)) else None

    def traits(self, key: tuple[str, ...]) -> tuple[str, ...]:
        """All columns that hardly vary within a subject. They tell a new one from a known one more surely."""
        first, second = _pairs(self._cells(key), self.random)
        others = self.random.permutation(second)
        steady = [
            name
            for name, bits in self.bits.items()
            if np.mean(bits[first] != bits[second]) < 0.3 * np.mean(bits[first] != bits[others])
        ]
        return tuple(name for name in self.bits if name in key or name in steady[:MOST_COLUMNS])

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

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder.fit(self.table[self.some])

    def _points(self) -> np.ndarray | None:
        """The numbers in standard units, turned to at most 12 axes so that a tree can search them."""
        columns = [column.floats() for column in self.table.columns.values() if column.kind == "number"]
        if not columns:
            return None
        numbers = np.column_stack(columns[:MOST_COLUMNS])
        points = Scaler.standard(numbers[self.some]).scaled(numbers, 1e3)
        return points if points.shape[1] <= 12 else points @ self.random.normal(size=(points.shape[1], 12))

    def _cells(self, key: Iterable[str]) -> np.ndarray:
        return _codes(hashed(self.bits[name] for name in key))

    def _sample(self, rows: np.ndarray) -> Sample:
        return small_sample(self._encoder, self.table[rows], self.scores[rows])

    def _rough_errors(self, rows: np.ndarray) -> np.ndarray:
        """From a model that is too coarse to learn any one subject."""
        sample = self._sample(rows)
        sample = replace(
            sample,
            features=replace(sample.features, categories=sample.features.categories[:, :0], cardinalities=()),
        )
        fitted = sample[:MOST_ROWS]
        settings = {
            "num_leaves": 3,
            "min_data_in_leaf": len(fitted) // 10,
            "max_bin": 15,
            "learning_rate": 0.4,
        }
        return _normal_scores(sample.labels - quick_predictions(fitted, sample.features, settings, 25))

    def _jumpiness(self, name: str, rows: np.ndarray, errors: np.ndarray) -> float:
        """Rows of one value are more alike than rows of neighbouring values only if the value is a name."""
        column = self.table.column(name)[rows]
        order = np.argsort(column.values if column.kind == "text" else column.floats(), kind="stable")
        same = np.diff(self.bits[name][rows][order]) == 0
        squares = [np.diff(each[order]) ** 2 for each in (errors, self.scores[rows])]
        chance = 1 + 3 * np.sqrt(2 / np.count_nonzero(~same))
        return max(1 - chance * each[same].mean() / max(each[~same].mean(), 1e-12) for each in squares)

    def _errors_are_alike(self, codes: np.ndarray) -> bool:
        if codes.max() + 1 < FEWEST_CELLS:
            return False
        rows = few_rows_of_each(codes, MOST_ROWS, self.random)
        sample, errors = self._sample(rows), np.empty(len(rows))
        fold_of = shuffled_places(codes[rows], self.random) % 3
        for held in (fold_of == fold for fold in range(3)):
            errors[held] = sample.labels[held] - small_predictions(sample[~held], sample.features[held])
        return _shared(codes[rows], _normal_scores(errors), self.random) > ALIKE


def _joint_keys(values: dict[str, np.ndarray]) -> list[tuple[str, ...]]:
    """Columns whose joint values repeat far more often than they would if each were shuffled."""
    names = sorted(values, key=lambda name: -values[name].max())[:MOST_COLUMNS]
    random, found = np.random.default_rng(0), []
    chance = {name: np.square(np.bincount(values[name]) / len(values[name])).sum() for name in names}
    for seed in names[:: max(len(names) // 4, 1)][:5]:
        key: tuple[str, ...] = (seed,)
        codes, excess = values[seed], 1.0
        while len(key) < min(MOST_KEY_COLUMNS, len(names)):
            first, second = _pairs(codes, random)
            agreeing = {
                name: np.mean(values[name][first] == values[name][second])
                for name in names
                if name not in key
            }
            # Weighed by the pairs that are left, so that a few freak ones do not decide.
            name = max(
                agreeing, key=lambda name: agreeing[name] * np.log((agreeing[name] + 1e-9) / chance[name])
            )
            excess *= agreeing[name] / chance[name]
            key, codes = (*key, name), _codes(codes * (values[name].max() + 1) + values[name])
            if codes.max() >= 0.8 * len(codes):
                break
            if excess > 2 and codes.max() >= FEWEST_CELLS - 1:
                found.append(tuple(sorted(key)))
    return list(dict.fromkeys(found))


def _shared(codes: np.ndarray, errors: np.ndarray, random: np.random.Generator) -> float:
    """The part of standard `errors`' variance that rows share with their cell; 0 where it may be chance."""
    first, second = _pairs(codes, random)
    if len(first) < 5:
        return 0.0
    correlation = 1 - np.mean((errors[first] - errors[second]) ** 2) / max(
        np.mean(errors[first] ** 2 + errors[second] ** 2), 1e-12
    )
    in_company = np.mean(np.bincount(codes)[codes] > 1)
    return float(correlation * in_company) if correlation * np.sqrt(len(first)) > SURE else 0.0


def _pairs(codes: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each row but one of every cell, with another row of that cell."""
    shuffled = random.permutation(len(codes))
    order = shuffled[np.argsort(codes[shuffled], kind="stable")]
    same = codes[order[1:]] == codes[order[:-1]]
    return order[1:][same], order[:-1][same]


def _close_counts(distances: np.ndarray) -> np.ndarray:
    """How many neighbours lie before the widest gap, if that is wide. Column 0 is the row itself."""
    steps = np.divide(
        distances[:, 2:],
        distances[:, 1:-1],
        out=np.zeros_like(distances[:, 2:]),
        where=distances[:, 1:-1] > 0,
    )
    return np.where(steps.max(1, initial=0) > GAP, steps.argmax(1) + 1, 0)


def _codes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _normal_scores(values: np.ndarray) -> np.ndarray:
    return special.ndtri(rankdata(values) / (len(values) + 1))
