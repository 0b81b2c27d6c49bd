"""What every room is measured with: rows that are held out, a small model, and the offsets that they need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.boosters import quick_predictions
from coverfit.learners.task import Sample
from coverfit.model.model import Model
from coverfit.promise.bounds import needs
from coverfit.promise.order import quantile, spread_of
from coverfit.tables.encoding import Encoder, Features
from coverfit.tables.table import Table

MOST_ROWS = 3_000  # that a small model learns from
MOST_COLUMNS = 60  # that a small model or a search for neighbours looks at
SMALL_MODEL = {"num_leaves": 12, "max_bin": 63, "learning_rate": 0.35, "feature_fraction": 0.6}
ROUNDS = 20


@dataclass(frozen=True)
class Held:
    """The counted rows, in parts. Each has a model that has not learned from it."""

    parts: Sequence[tuple[Model, Observed]]

    @property
    def model(self) -> Model:
        return self.parts[0][0]

    @cached_property
    def rows(self) -> Observed:
        return Observed.joined([rows for _, rows in self.parts])

    @cached_property
    def raw(self) -> np.ndarray:
        return np.concatenate([model.raw(rows.table) for model, rows in self.parts])

    def needs(self, raw: np.ndarray) -> Needs:
        plain, rows, shares = self.model.promise.unrounded(), self.rows, self.model.shares
        values = np.column_stack(
            [needs(plain, raw[:, :, share], rows.labels) for share in range(len(shares))]
        )
        return Needs(values, np.ones(len(rows)) if rows.weights is None else rows.weights, shares)

    def thinned(self, most: int) -> Held:
        """About `most` evenly spaced rows."""
        if (step := sum(len(rows) for _, rows in self.parts) / most) <= 1:
            return self
        return Held(
            [(model, rows[np.arange(0, len(rows) - 0.5, step).astype(int)]) for model, rows in self.parts]
        )


class Needs(NamedTuple):
    """Of some held rows."""

    values: np.ndarray  # (rows, shares)
    weights: np.ndarray
    shares: tuple[float, ...]

    def summary(self, among: Any = 1.0) -> np.ndarray:
        """Each share's offset, and last the needs' spread. `among` weighs each row from 0 to 1."""
        among = np.broadcast_to(among, len(self.values))
        values, weights = self.values[among > 0], (among * self.weights)[among > 0]
        levels = np.minimum(np.array(self.shares) * (1 + 1 / len(self.values)), 1)
        found = [
            quantile(each, level, None, weights)[0] for each, level in zip(values.T, levels, strict=True)
        ]
        return np.r_[found, spread_of(self.values[among >= among.max() / 2, 0])]

    def at_most(self, among: np.ndarray, spread: float) -> np.ndarray:
        """An upper confidence limit for that summary. Few rows are taken to have about this `spread`."""
        if not (count := among.sum()):
            return np.full(len(self.shares) + 1, np.inf)
        found, trust = self.summary(among), count / (count + 3)
        found[-1] = max(found[-1], spread_of(self.values[:, 0]) / 2, 1e-300) ** trust * spread ** (1 - trust)
        # The count would take a margin for very many rows from the few others.
        return found + found[-1] * (2.5 / np.sqrt(count) + 2 / count) * (1 - among.mean()) ** 2


def room_between(usual: np.ndarray, unlike: np.ndarray, unit: float) -> np.ndarray:
    """What rows with the second `Needs.summary` need beyond the first. The stretch is in this `unit`."""
    # Where a limit alone keeps the share, the offset is infinite.
    extra = np.subtract(unlike, usual, out=np.zeros_like(unlike), where=(unlike > usual) & np.isfinite(usual))
    return np.nan_to_num(extra, posinf=0) / np.r_[np.ones(len(usual) - 1), unit or np.inf]


def small_sample(encoder: Encoder, table: Table, labels: np.ndarray) -> Sample:
    """Of many columns, only the best single ones, since time must not grow with more."""
    features = encoder.transform(table)
    if features.numbers.shape[1] > MOST_COLUMNS:
        strength = np.abs(labels @ Scaler.standard(features.numbers).scaled(features.numbers, 3))
        features = replace(features, numbers=features.numbers[:, np.argsort(-strength)[:MOST_COLUMNS]])
    return Sample(features, labels, np.zeros((len(labels), 0), np.int64))


def standardised(sample: Sample) -> tuple[Sample, float, float]:
    """With labels that a small model can learn. Also their former centre and spread."""
    centre, spread = float(np.median(sample.labels)), spread_of(sample.labels) or 1.0
    return replace(sample, labels=np.clip((sample.labels - centre) / spread, -1e3, 1e3)), centre, spread


def small_predictions(fitted: Sample, features: Features) -> np.ndarray:
    """From a booster that costs little beside a fit."""
    fitted, centre, spread = standardised(fitted)
    settings = SMALL_MODEL | {"min_data_in_leaf": min(len(fitted) // 30 + 2, 10)}
    return centre + spread * quick_predictions(fitted, features, settings, ROUNDS)


def held_out_errors(sample: Sample, fold_of: np.ndarray) -> np.ndarray:
    """Each row's error under a small model of the other folds."""
    errors = np.empty(len(sample))
    for held in (fold_of == fold for fold in np.unique(fold_of)):
        errors[held] = sample.labels[held] - small_predictions(sample[~held], sample.features[held])
    return errors


def normal_scores(values: np.ndarray) -> np.ndarray:
    return ndtri(rankdata(values) / (len(values) + 1))


def pairs_in(cells: np.ndarray) -> np.ndarray:
    """`(2, pairs)`: each row but one of every cell, with the next of that cell."""
    order = np.argsort(cells, kind="stable")
    return np.stack([order[1:], order[:-1]])[:, np.diff(cells[order]) == 0]


def likeness(scores: np.ndarray, pairs: np.ndarray) -> float:
    """The correlation of normal `scores` within these pairs of rows."""
    first, second = scores[pairs]
    return float(2 * first @ second / max(first @ first + second @ second, 1e-12))


def codes_of(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]
