"""Each row's chance of a value, and its mean: a conformal predictive system (Vovk et al. 2017).

The learner's quantiles are a path. Where the counted labels lay on theirs says what chance each position has.
A learner without quantiles gives every row the same distribution of errors, on the link's scale.
"""

from __future__ import annotations

import numpy as np
import scipy

from coverfit.model.model import Errors, Model, Scores
from coverfit.promise.paths import STEP, Paths, to_codes, to_positions
from coverfit.promise.rows import Rows
from coverfit.tables.wild_values import are_wild

DEEPEST = 4.0  # how far below 0 the position of a least label may lie
TURNBULL_ROUNDS = 20  # more would follow the counted rows' noise
MEAN_POSITIONS = 96  # at which a mean is summed


def chances(model: Model, rows: Rows, values: np.ndarray) -> np.ndarray:
    """That each row's label is at most its value. As in a conformal rank, one more row is split evenly."""
    scores = model.counted_scores()
    positions = _positions(model, rows, scores.errors, np.floor(values) if scores.errors.whole else values, 1)
    unseen, running = 1 / (scores.needs.rows + 1), np.cumsum(scores.masses)
    # Each code's mass is spread evenly over the step below it.
    corners = to_positions(np.column_stack([scores.places - 1, scores.places]).ravel())
    below = np.interp(positions, corners, np.r_[0, running.repeat(2)[:-1]])
    found = unseen / 2 + (1 - unseen) * below
    return np.where(values < scores.errors.least, 0.0, np.where(np.isinf(values), values > 0, found))


def means(model: Model, rows: Rows) -> np.ndarray:
    scores = model.counted_scores()
    paths, link, total = (
        _paths(model, rows, scores.errors),
        model.promise.on(rows).link,
        np.zeros(len(rows.labels)),
    )
    for position, mass in zip(*_pooled(scores), strict=True):
        labels = np.maximum(link.to_labels(paths.at(np.array([position]))[:, 0]), scores.errors.least)
        total += mass * (np.rint(labels) if scores.errors.whole else labels)
    return total


def places_of(model: Model, rows: Rows, errors: Errors) -> tuple[np.ndarray, np.ndarray]:
    """`Scores.places` and `masses`: the distribution of the counted labels' positions.

    A whole label, or one on an atom, stands for a range of positions. Turnbull's algorithm shares it
    out among them, starting from the learner's own view.
    """
    labels = rows.labels
    high = _positions(model, rows, errors, labels, 1)
    low = np.where(labels <= errors.least, -np.inf, _positions(model, rows, errors, labels, -1))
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


def _paths(model: Model, rows: Rows, errors: Errors) -> Paths:
    """Adjustments move the first promised bound, and stretch all else around it."""
    assert rows.spans is not None
    scores, stretch, outward = model.predictor.scores, rows.spans[:, :1, 0], np.mean(model.promise.signs)
    bound = rows.bounds[:, :, :1].mean(1, keepdims=True) + outward * errors.offset
    if not scores:
        return Paths(np.array([outward * scipy.special.ndtri(model.shares[0])]), bound, errors.unit * stretch)
    spans = (
        rows.spans[:, :, -len(scores) :].mean(1, keepdims=True)
        - outward * errors.offset * stretch[:, :, None]
    )
    return Paths(np.array(scores), np.maximum.accumulate(bound + spans, 2), errors.unit * stretch)


def _positions(model: Model, rows: Rows, errors: Errors, values: np.ndarray, sign: int) -> np.ndarray:
    """Of each value's upper (1) or lower (-1) edge. An atom lies between, despite float32 in learning."""
    raw = model.promise.on(rows).link.to_raw(values + sign / 2 if errors.whole else values)
    return _paths(model, rows, errors).reaching(raw[:, None] + sign * 1e-3 * errors.unit)[:, 0]


def _pooled(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Fewer positions with the same mean, and with the tails in more detail than the middle."""
    positions, middles = to_positions(scores.places) - STEP / 2, np.cumsum(scores.masses) - scores.masses / 2
    pools = np.unique(
        np.floor(scipy.special.ndtri(middles.clip(1e-6, 1 - 1e-6)) * MEAN_POSITIONS / 8), return_inverse=True
    )[1]
    masses = np.bincount(pools, scores.masses) + 1e-300
    return np.bincount(pools, scores.masses * positions) / masses, masses / masses.sum()
