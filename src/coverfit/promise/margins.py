"""Where to put an offset once the deciding need is known: clear of rounding noise, at the least loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coverfit.promise.order import Population

_MOST_LINKS = 4
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Noise:
    """How far rounding can move a need between two predictions of the same row."""

    magnitude: float  # about the largest raw bound of a row near the boundary, in absolute value
    span: float  # the range of such bounds, which sets the size of a model's inner rounding
    epsilon: float

    def around(self, needs: np.ndarray) -> np.ndarray:
        size = np.abs(needs)
        return 2 * self.epsilon * (self.magnitude + size) + max(8 * self.epsilon, 1e-13) * (self.span + size)


def coarse(errors: np.ndarray, step: np.ndarray | float) -> np.ndarray:
    """Errors at the middles of steps of half their usual size, before a saved state learns from them.

    A state that took in exact errors would give away the label of any outcome that came alone. The rounding
    adds about 1% to the variance of normal errors.
    """
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        rounded = step * (np.floor(errors / step) + 0.5)
    return np.where(np.isfinite(rounded), rounded, errors)


def safe_gap(population: Population, deciding: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
    """Per group, the offsets `(low, high)` between which the count is the same despite rounding.

    Needs that only rounding tells apart from the `deciding` one are ties, and are covered with it.
    """
    top, margin = deciding, noise.around(deciding)
    for _ in range(_MOST_LINKS):
        following = population.smallest_above(top)
        crowded = following <= top + 2 * margin
        if not crowded.any():
            break
        top = np.maximum(top, population.largest_up_to(top + 2 * margin))
    # Where there is room, stay much further from both ends than the noise demands.
    room = np.minimum(100 * margin, (following - top) / 2)
    # Where needs lie closer than the noise throughout, no gap is safe, and the count is only "at least".
    return np.where(crowded, deciding + margin, top + room), np.where(
        crowded, deciding + margin, following - room
    )


def least_loss(
    loss_at: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray, tolerance: float
) -> np.ndarray:
    """Golden-section search for every group's best offset at once. Both ends are candidates too."""
    candidates = [(low, loss_at(low)), (high, loss_at(high))]
    widest = float((high - low).max())
    if widest > tolerance > 0:
        inner, outer = high - GOLDEN * (high - low), low + GOLDEN * (high - low)
        inner_loss, outer_loss = loss_at(inner), loss_at(outer)
        for _ in range(min(int(np.log(tolerance / widest) / np.log(GOLDEN)), 40)):
            left = inner_loss <= outer_loss
            low, high = np.where(left, low, inner), np.where(left, outer, high)
            fresh = np.where(left, high - GOLDEN * (high - low), low + GOLDEN * (high - low))
            fresh_loss = loss_at(fresh)
            inner, outer = np.where(left, fresh, outer), np.where(left, inner, fresh)
            inner_loss, outer_loss = (
                np.where(left, fresh_loss, outer_loss),
                np.where(left, inner_loss, fresh_loss),
            )
        candidates.append((inner, inner_loss))
    offsets, losses = map(np.array, zip(*candidates, strict=True))
    return offsets[np.nan_to_num(losses, nan=np.inf).argmin(0), np.arange(len(low))]
