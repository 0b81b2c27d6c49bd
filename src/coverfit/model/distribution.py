"""Each row's chance of a value, and its mean: a conformal predictive system (Vovk et al. 2017).

The learner's quantiles are a path. Where the counted labels lay on theirs says what chance each position has.
A learner without quantiles gives every row the same distribution of errors, on the link's scale.
"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from coverfit.model.model import Model, Scores
from coverfit.promise.paths import STEP, Paths, to_codes, to_positions
from coverfit.promise.rows import Rows
from coverfit.tables.wild_values import are_wild

DEEPEST = 4.0  # how far below 0 the position of a least label may lie
TURNBULL_ROUNDS = 20  # more would follow the counted rows' noise
MEAN_POSITIONS = 96  # at which a mean is summed


def chances(model: Model, rows: Rows, values: np.ndarray) -> np.ndarray:
    """That each row's label is at most its value. As in a conformal rank, one more row is split evenly."""
    scores = model.counted_scores()
    edges = np.floor(values) + 0.5 if scores.whole else _just_above(values)
    unseen, running = 1 / (len(scores.needs.codes) + 1), np.cumsum(scores.masses)
    # Each code's mass is spread evenly over the step below it.
    corners = to_positions(np.column_stack([scores.places - 1, scores.places]).ravel())
    below = np.interp(_positions(model, rows, scores.unit, edges), corners, np.r_[0, running.repeat(2)[:-1]])
    found = unseen / 2 + (1 - unseen) * below
    return np.where(values < scores.least, 0.0, np.where(np.isinf(values), values > 0, found))


def means(model: Model, rows: Rows) -> np.ndarray:
    scores = model.counted_scores()
    paths, link, total = (
        _paths(model, rows, scores.unit),
        model.promise.on(rows).link,
        np.zeros(len(rows.labels)),
    )
    for position, mass in zip(*_pooled(scores), strict=True):
        labels = np.maximum(link.to_labels(paths.at(np.array([position]))[:, 0]), scores.least)
        total += mass * (np.rint(labels) if scores.whole else labels)
    return total


def places_of(
    model: Model, rows: Rows, unit: float, *, whole: bool, least: float
) -> tuple[np.ndarray, np.ndarray]:
    """`Scores.places` and `masses`: the distribution of the counted labels' positions.

    A whole label, or one on an atom, stands for a range of positions. Turnbull's algorithm shares it
    out among them, starting from the learner's own view.
    """
    labels = rows.labels
    lows, highs = (labels - 0.5, labels + 0.5) if whole else (-_just_above(-labels), _just_above(labels))
    high = _positions(model, rows, unit, highs)
    low = np.where(labels <= least, -np.inf, _positions(model, rows, unit, lows))
    low = np.maximum(low, np.minimum(high, 0) - DEEPEST)
    kept = ~are_wild(model.promise.on(rows).link.to_raw(labels))  # a mistake must not set every row's mean
    firsts, lasts = to_codes(low[kept]), to_codes(high[kept])
    weights = np.ones(len(firsts)) if rows.weights is None else rows.weights[kept]
    places = np.arange(firsts.min(), lasts.max() + 1, dtype=np.int16)
    starts, stops = np.minimum(firsts + 1, lasts) - places[0], lasts + 1 - places[0]
    masses = np.exp(-np.minimum(to_positions(places) ** 2 / 2, 12))
    for _ in range(TURNBULL_ROUNDS):
        running = np.r_[0, np.cumsum(masses)]
        shares = weights / (running[stops] - running[starts])
        changes = np.bincount(starts, shares, len(places) + 1) - np.bincount(stops, shares, len(places) + 1)
        masses = masses * np.cumsum(changes)[:-1].clip(min=0) / weights.sum()
    return places[masses > 1e-7], masses[masses > 1e-7].round(7)


def _paths(model: Model, rows: Rows, unit: float) -> Paths:
    assert rows.spans is not None
    scores, first, slopes = model.predictor.scores, rows.bounds[:, :, :1], unit * rows.spans[:, :1, 0]
    if not scores:
        position = np.mean(model.promise.signs) * ndtri(model.shares[0])
        return Paths(np.array([position]), first.mean(1, keepdims=True), slopes)
    quantiles = (first + rows.spans[:, :, -len(scores) :]).mean(1, keepdims=True)
    return Paths(np.array(scores), np.maximum.accumulate(quantiles, 2), slopes)


def _positions(model: Model, rows: Rows, unit: float, values: np.ndarray) -> np.ndarray:
    raw = model.promise.on(rows).link.to_raw(values)
    return _paths(model, rows, unit).reaching(raw[:, None])[:, 0]


def _just_above(values: np.ndarray) -> np.ndarray:
    """Beyond the rounding of labels to float32 in learning, so that an atom lies below its own value."""
    return values + 1e-6 * np.abs(values) + 1e-300


def _pooled(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Fewer positions with the same mean, and with the tails in more detail than the middle."""
    positions, middles = to_positions(scores.places) - STEP / 2, np.cumsum(scores.masses) - scores.masses / 2
    pools = np.unique(
        np.floor(ndtri(middles.clip(1e-6, 1 - 1e-6)) * MEAN_POSITIONS / 8), return_inverse=True
    )[1]
    masses = np.bincount(pools, scores.masses) + 1e-300
    return np.bincount(pools, scores.masses * positions) / masses, masses / masses.sum()
