"""What surrounds a flexible learner: the effects of IDs before it, and trends beyond its range after it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coverfit.graphs.graph import Formula
from coverfit.graphs.tracing import Traced, traced_codes
from coverfit.promise.arrays import entries
from coverfit.tables.encoding import COMMON_CATEGORIES, Features

MOST_REACH = 10.0  # in widths of the fitted range; no trend goes on farther


@dataclass(frozen=True)
class Effect:
    """What the labels say of each value of one column."""

    column: int  # among the categories, or among the numbers if there are `keys`
    keys: np.ndarray | None  # ascending: the numbers that have codes 1, 2, ...
    table: np.ndarray  # (codes, 2): the effect on the label, and its shrinkage factor

    def codes(self, features: Features) -> np.ndarray:
        if self.keys is None:
            return features.categories[:, self.column]
        return codes_among(self.keys, features.numbers[:, self.column])


def codes_among(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each value's place from 1 among ascending `keys`, or 0."""
    if isinstance(values, Traced):
        return traced_codes(values, {key: code for code, key in enumerate(keys.tolist(), 1)} or {0.0: 0}, 0)
    places = np.searchsorted(keys, values)
    return np.where(np.r_[keys, np.nan][places] == values, places + 1, 0)


@dataclass(frozen=True)
class Effects:
    """Adds each ID's effect to the numbers, and hides what a learner would only learn by heart."""

    effects: Sequence[Effect]
    steps: Sequence[float]  # for each number column, to which it is rounded; 0 leaves it as it is
    hidden_categories: Sequence[int]

    def __call__(self, features: Features) -> Features:
        return self.joined(features, [entries(each.table, each.codes(features)) for each in self.effects])

    def joined(self, features: Features, found: Sequence[np.ndarray]) -> Features:
        """The number columns keep their places."""
        numbers, categories = features.numbers, features.categories
        if not self.effects and not self.hidden_categories:
            return features
        if any(self.steps):
            steps = np.array(self.steps)
            numbers = np.where(steps > 0, np.rint(numbers / (steps + (steps == 0))) * steps, numbers)
        sizes = np.minimum(features.cardinalities, COMMON_CATEGORIES + 1).astype(np.int64)
        sizes[list(self.hidden_categories)] = 1
        categories = np.where(categories < sizes, categories, 0) if len(sizes) else categories
        return Features(np.column_stack([numbers, *found]), categories, tuple(sizes.tolist()))


@dataclass(frozen=True)
class Extension:
    """How the label goes on below and above the fitted range of some number columns."""

    columns: list[int]
    lows: np.ndarray
    highs: np.ndarray
    below: np.ndarray  # (columns, ends): how far an end moves for each width of the range that a value is out
    above: np.ndarray
    # Through a logarithmic link, the size of one unit of a move. A straight rise would be exponential there.
    logarithmic_unit: float | None = None

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        """`(rows, ends)`."""
        places = (numbers[:, self.columns] - self.lows) / (self.highs - self.lows)
        places = np.where(np.isnan(places), 0.0, places)
        moves = np.clip(-places, 0, MOST_REACH) @ self.below + np.clip(places - 1, 0, MOST_REACH) @ self.above
        if unit := self.logarithmic_unit:
            return np.minimum(moves, 0) + np.log(1 + unit * np.maximum(moves, 0)) / unit
        return moves


@dataclass(frozen=True)
class Surrounded:
    """`inner` only ever sees numbers within the fitted range, where it has learned something."""

    inner: Formula
    effects: Effects
    lows: np.ndarray  # (number columns,) with the effects'
    highs: np.ndarray
    extension: Extension | None

    def __call__(self, features: Features, base: np.ndarray | None = None) -> np.ndarray:
        seen = self.effects(features)
        inside = np.where(seen.numbers > self.highs, self.highs, seen.numbers)
        inside = np.where(seen.numbers < self.lows, self.lows, inside)
        bounds = self.inner(Features(inside, seen.categories, seen.cardinalities), base)
        return bounds if self.extension is None else bounds + self.extension(features.numbers)[:, :, None]
