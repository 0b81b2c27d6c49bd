"""A row's distribution, held as its quantiles at fixed levels.

The levels are evenly spaced normal scores, so the tails are resolved as finely as the middle.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

STEP = 0.2
MIDDLE = 19  # the index of the median
SCORES = STEP * np.arange(-MIDDLE, MIDDLE + 1)
LEVELS = ndtr(SCORES)
# The probability that each quantile stands for, so that `quantiles @ MASSES` is the mean.
MASSES = np.diff(ndtr(SCORES[1:] - STEP / 2), prepend=0, append=1)
KNOTS = (-2.6, -1.6, -0.8, 0.0, 0.8, 1.6, 2.6)
SHAPE_OUTPUTS = 2 + len(KNOTS)  # a shift, a log scale, and a log slope at each knot
STEEP = 50.0  # the slope of the jump above an atom
LOG_GAPS = (-12.0, 6.0)  # the range of a gap's logarithm

_GAPS = np.arange(len(SCORES) - 1)[:, None]
# From the log scale and the knots to the log gaps, and from the gaps to the distances from the median.
SLOPES = np.array(
    [np.ones(len(_GAPS)), *(np.interp(SCORES[1:] - STEP / 2, KNOTS, knot) for knot in np.eye(len(KNOTS)))]
)
SUMS = STEP * ((np.arange(len(SCORES)) > _GAPS).astype(float) - (_GAPS < MIDDLE))


@dataclass(frozen=True)
class Atom:
    """A lowest label that many rows have, such as 0. Smooth quantiles could not rest on it and then jump.

    So they are latent: all that lie below the atom stand for it, and the gap above it is closed.
    """

    value: float = -math.inf
    gap: float = 0.0  # up to the next labels
    depth: float = 0.0  # how far below it a bound may lie, where a limit will lift it back
    lattice: bool = False  # the labels above it go on in steps of about the gap, as counts do

    def closed(self, labels: np.ndarray) -> np.ndarray:
        return np.maximum(labels - self.gap, self.value)

    def opened(self, latent: np.ndarray, depth: float = 0.0) -> np.ndarray:
        if self.value == -math.inf:
            return latent
        return np.maximum(latent + np.clip(STEEP * (latent - self.value), 0, self.gap), self.value - depth)

    def as_quantiles(self, latent: np.ndarray) -> np.ndarray:
        """On a lattice, smooth quantiles pass through the middle of each jump, and so must not jump here."""
        return (
            np.maximum(latent + self.gap, self.value - self.gap / 2) if self.lattice else self.opened(latent)
        )


NO_ATOM = Atom()


def mean_quantiles(outputs: np.ndarray, anchors: np.ndarray | None, unit: float) -> np.ndarray:
    """The members' mean quantiles `(rows, levels)`, from `(members, SHAPE_OUTPUTS + anchors, rows)`.

    The median is a softmax mix of the row's anchors (other models' predictions) plus a shift. The logarithm
    of the gap between neighbouring quantiles is piecewise linear in the score. Outputs of 0 give a normal
    law.
    """
    median = unit * outputs[:, 0].mean(0)
    if anchors is not None:
        gates = outputs[:, SHAPE_OUTPUTS:]
        gates = np.exp(gates - gates.max(1, keepdims=True))
        median = median + ((gates / gates.sum(1, keepdims=True)).mean(0).transpose(1, 0) * anchors).sum(1)
    gaps = np.exp(np.clip(SLOPES.T @ outputs[:, 1:SHAPE_OUTPUTS], *LOG_GAPS)).mean(0)
    return median[:, None] + gaps.transpose(1, 0) @ (unit * SUMS)


def mean_of(quantiles: np.ndarray, atom: float) -> np.ndarray:
    """`(rows, 1)`. Quantiles below `atom` stand for it."""
    return np.clip(quantiles, atom, np.inf) @ MASSES[:, None]


def at_scores(quantiles: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Interpolate quantiles `(rows, levels)` at normal scores `(rows, ...)`."""
    places = np.clip(scores.reshape(-1, math.prod(scores.shape[1:])) / STEP + MIDDLE, 0, len(SCORES) - 1)
    below = np.clip(np.where(np.isnan(places), 0.0, places), -np.inf, len(SCORES) - 2).astype(np.int64)
    low, high = (np.take_along_axis(quantiles, positions, 1) for positions in (below, below + 1))
    return (low + (places - below) * (high - low)).reshape(-1, *scores.shape[1:])


def log_gaps(quantiles: np.ndarray, scores: tuple[float, ...]) -> np.ndarray:
    """The logarithms of the distances between the quantiles at successive `scores`, `(rows, scores - 1)`."""
    places = [MIDDLE + round(score / STEP) for score in scores]
    return np.log(np.maximum(quantiles[:, places[1:]] - quantiles[:, places[:-1]], 0) + 1e-6)
