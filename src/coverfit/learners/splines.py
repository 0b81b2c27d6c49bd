"""A Bayesian ridge regression on linear splines: along each column, and along random directions.

The first are an additive model. The second let the columns act together, much as a Gaussian process would,
but without keeping a row. Each column's penalties are set by the marginal likelihood (MacKay 1992), so those
that tell nothing drop out. On small tables this often beats trees and networks, in a tenth of the time.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from coverfit.graphs.formulas.predictions import SplineInputs, Splines
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.folds import Fold
from coverfit.learners.task import Sample
from coverfit.tables.encoding import Features
from coverfit.threads import in_pieces

# Chosen on every second table of `benchmarks/ordinary.py`, and on other public ones.
KNOTS = 4
DIRECTIONS = 128
MOST_ROWS = 4000  # on more, trees and networks do better anyway
MOST_NUMBERS = 100
MOST_LEVELS = 300  # of all text columns together
ROUNDS = 3
LEAST_RELEVANCE = 0.03  # to that of the strongest column, since some act only together with others
HUBER = 2.0  # in mean absolute errors; rows beyond weigh less
CHUNK = 2048
# The kinds of terms, with each one's prior variance at the start.
LINE, BEND, LEVEL, JOINT, INTERCEPT = range(5)
VARIANCES = np.array([0.1, 0.01, 0.03, 0.1 / DIRECTIONS, 100.0])


class _Terms(NamedTuple):
    """Functions of a row's `inputs`: `inputs @ lines + abs(inputs @ hinges)`, term by term."""

    lines: np.ndarray  # (inputs, terms)
    hinges: np.ndarray
    kinds: np.ndarray  # (terms,)
    columns: np.ndarray  # (terms,) the terms of one kind and column share a penalty

    def design(self, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.lines + np.abs(inputs @ self.hinges)

    def __or__(self, other: _Terms) -> _Terms:
        return _Terms(*(np.concatenate(pair, -1) for pair in zip(self, other, strict=True)))


def fit_splines(sample: Sample, folds: list[Fold], seed: int) -> tuple[Splines, np.ndarray]:
    """Also returns each fold's predictions for all rows, `(folds, rows)`."""
    rows = np.arange(len(sample))[:: len(sample) // MOST_ROWS + 1]
    features, labels, weights = sample.features[rows], sample.labels[rows], sample.row_weights[rows]
    read = _inputs_of(features)
    inputs, width = read(features), read.scaler.width
    columns = np.r_[np.arange(width + 1), width + 1 + read.texts]

    terms = _additive(inputs, columns, width)
    design = terms.design(inputs)
    _, coefficients = _evidence(design, labels, weights, terms)
    errors = np.abs(labels - design @ coefficients)
    weights = weights / np.hypot(1, errors / (HUBER * errors.mean() + 1e-12))
    weights /= weights.mean()
    effects = (design * coefficients) @ (terms.columns[:, None] == np.arange(columns.max() + 1))
    joint = _joint(inputs, effects.std(0)[columns], width, np.random.default_rng(seed))
    terms, design = terms | joint, np.hstack([design, joint.design(inputs)])
    penalties, _ = _evidence(design, labels, weights, terms)

    def solved(fold: Fold) -> np.ndarray:
        own = np.isin(rows, fold.fitted)
        rooted = design[own] * np.sqrt(weights[own, None])
        return np.linalg.solve(rooted.T @ rooted + np.diag(penalties), (weights * labels)[own] @ design[own])

    members = np.column_stack([solved(fold) for fold in folds])
    bent = terms.hinges.any(0)
    splines = Splines(read, terms.lines @ members, terms.hinges[:, bent], members[bent])
    predictions = in_pieces(lambda piece: splines.members(sample.features[piece]), len(sample), CHUNK).T
    kept = [fold.kept for fold in folds]
    return replace(splines, lines=splines.lines[:, kept], bends=splines.bends[:, kept]), predictions


def _inputs_of(features: Features) -> SplineInputs:
    """With a flag for each of the commonest categories."""
    texts = np.broadcast_to(np.arange(features.categories.shape[1]), features.categories.shape)
    size = max(features.cardinalities, default=1)
    levels, counts = np.unique(texts * size + features.categories, return_counts=True)
    commonest = np.sort(levels[np.argsort(-counts, kind="stable")[:MOST_LEVELS]])
    return SplineInputs(Scaler.standard(features.numbers), *np.divmod(commonest, size))


def _additive(inputs: np.ndarray, columns: np.ndarray, width: int) -> _Terms:
    """A slope for each input, and bends for each of the first `width` that has more than two values."""
    size, means = inputs.shape[1], inputs.mean(0)
    lines = np.eye(size)
    lines[width] = np.where(np.arange(size) == width, 1, -means)
    kinds = np.r_[np.full(width, LINE), INTERCEPT, np.full(size - width - 1, LEVEL)]
    straight = _Terms(lines, np.zeros((size, size)), kinds, columns)

    ordered = np.sort(inputs[:, :width], 0)
    curved = np.flatnonzero(np.count_nonzero(np.diff(ordered, axis=0), 0) > 1)
    # Means of many rows, since a quantile would be one row's own value.
    parts = np.array_split(ordered[:, curved], min(KNOTS, len(inputs) // 5 or 1))
    knots, owners = np.concatenate([part.mean(0) for part in parts]), np.tile(curved, len(parts))
    hinges = np.eye(size)[:, owners]
    hinges[width] = -knots
    # Each bend is made orthogonal to its own line, so that a straight column needs none.
    values, centred = np.abs(inputs @ hinges), inputs[:, owners] - means[owners]
    corrections = -lines[:, owners] * (values * centred).sum(0) / (centred**2).sum(0)
    corrections[width] -= values.mean(0)
    return straight | _Terms(corrections, hinges, np.full(len(owners), BEND), owners)


def _joint(inputs: np.ndarray, relevance: np.ndarray, one: int, random: np.random.Generator) -> _Terms:
    """Bends along random directions, which lean towards the inputs that matter. Input `one` is the 1."""
    scales = (relevance / (relevance.max() + 1e-12) + LEAST_RELEVANCE) * (inputs.std(0) > 0)
    hinges = scales[:, None] * random.normal(size=(len(scales), DIRECTIONS))
    hinges[one] = -inputs.mean(0) @ hinges
    hinges /= (inputs @ hinges).std() + 1e-12
    hinges[one] += 0.8 * random.normal(size=DIRECTIONS)
    lines = np.zeros_like(hinges)
    lines[one] = -np.abs(inputs @ hinges).mean(0)
    return _Terms(lines, hinges, np.full(DIRECTIONS, JOINT), np.zeros(DIRECTIONS, np.int64))


def _evidence(
    design: np.ndarray, labels: np.ndarray, weights: np.ndarray, terms: _Terms
) -> tuple[np.ndarray, np.ndarray]:
    """Each term's penalty and coefficient, by MacKay's fixed-point iteration.

    A group's prior variance is its squared coefficients over the number of them that the rows determine.
    One more coefficient, typical of its kind, keeps a group from dropping out by chance.
    """
    (kinds, _), groups = np.unique([terms.kinds, terms.columns], axis=1, return_inverse=True)
    groups, rooted = groups.ravel(), design * np.sqrt(weights[:, None])
    gram, moments = rooted.T @ rooted, (weights * labels) @ design
    size = float(labels.var()) + 1e-12
    variances, noise = size * VARIANCES[kinds], 0.3 * size

    def by_kind(values: np.ndarray) -> np.ndarray:
        return np.bincount(kinds, values)[kinds]

    for _ in range(ROUNDS):
        covariance = np.linalg.inv(gram / noise + np.diag(1 / variances[groups]))
        coefficients = covariance @ moments / noise
        squares = np.bincount(groups, coefficients**2)
        determined = np.bincount(groups, (1 - covariance.diagonal() / variances[groups]).clip(0, 1))
        left = weights @ (labels - design @ coefficients) ** 2
        noise = max(left / max(len(labels) - determined.sum(), 1), 1e-6 * size)
        pooled = by_kind(squares) / (by_kind(determined) + 1e-9)
        usual = np.exp(by_kind(np.log(variances)) / by_kind(np.ones(len(kinds))))
        variances = (squares + np.sqrt(pooled * usual)) / (determined + 1) + 1e-12 * size
        variances[kinds == INTERCEPT] = VARIANCES[INTERCEPT] * size
    return noise / variances[groups], coefficients
