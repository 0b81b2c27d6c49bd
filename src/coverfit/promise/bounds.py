"""From raw bounds and offsets to final bounds, and back from a label to the offset that it needs.

`finish_share` and `needs` are inverses: a row is covered exactly when its offset is at least its need.
`finish` changes no array in place, so that an export can trace it.

On even steps a bound is rounded inward, and the offset makes up for it. Where steps differ, as among allowed
values or in the logarithms of raw bounds, no one offset could. There a bound moves outward to the next value.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from coverfit.promise.promise import Promise, exact

_LARGEST_EXPONENT = 700.0


@dataclass(frozen=True)
class Offsets:
    """One table `(groups + 1, shares)` for each `by` column, or a single row when there is none.

    A table's last row, code -1, serves unseen groups.
    """

    tables: tuple[np.ndarray, ...]

    def of_rows(self, groups: np.ndarray | None) -> np.ndarray:
        """The largest of each row's offsets, `(rows, shares)`; `(1, shares)` without groups."""
        if groups is None or groups.shape[1] == 0:
            return self.tables[0][-1:]
        return reduce(np.maximum, (table[groups[:, column]] for column, table in enumerate(self.tables)))

    def at_least(self, other: Offsets) -> Offsets:
        """Offsets that keep both counts."""
        return Offsets(tuple(map(np.maximum, self.tables, other.tables)))


def finish(promise: Promise, raw: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Final bounds `(rows, ends, shares)` from raw ones and the rows' offsets `(rows or 1, shares)`."""
    bounds: list[np.ndarray] = []
    for share in range(raw.shape[2]):
        bounds.append(
            finish_share(promise, raw[:, :, share], offsets[:, share], bounds[-1] if share else None)
        )
    return np.stack(bounds, 2) if bounds else raw


def finish_share(
    promise: Promise, raw: np.ndarray, offsets: np.ndarray, previous: np.ndarray | None = None
) -> np.ndarray:
    """One share's bounds `(rows, ends)`. They contain `previous`, those of the next smaller share."""
    ends, anchors = [], _anchors(promise, raw, previous)
    for end, sign in enumerate(promise.signs):
        value = from_raw(promise, raw[:, end] + sign * offsets)
        value = _next(promise, value, sign) if _is_uneven(promise) else _snap(promise, value, -sign)
        value = _outermost(sign, value, anchors[end])
        ends.append(np.clip(value, *promise.limits))
    return np.stack(ends, 1) + 0.0  # no negative zeros


def needs(
    promise: Promise, raw: np.ndarray, labels: np.ndarray, previous: np.ndarray | None = None
) -> np.ndarray:
    """The smallest offset that covers each row, given one share's raw bounds `(rows, ends)`.

    It is `-inf` where any offset does, and `+inf` where a limit keeps every offset from doing so.
    """
    per_end = []
    for end, (sign, anchor) in enumerate(zip(promise.signs, _anchors(promise, raw, previous), strict=True)):
        edge = _next(promise, labels, -sign) if _is_uneven(promise) else _snap(promise, labels, sign)
        target = to_raw(promise, edge)
        need = target - raw[:, end] if sign > 0 else raw[:, end] - target
        if np.isfinite(anchor).any():
            need[_reaches(sign, anchor, labels)] = -np.inf
        if np.isfinite(farthest := promise.limits[sign > 0]):
            need[~_reaches(sign, farthest, labels)] = np.inf
        per_end.append(need)
    return per_end[0] if len(per_end) == 1 else np.maximum(*per_end)


def resting_offset(promise: Promise, raw: np.ndarray, previous: np.ndarray | None = None) -> float:
    """The offset below which no bound of these rows can shrink further; `inf` if nothing stops them."""
    lowest = np.inf
    for end, (sign, anchor) in enumerate(zip(promise.signs, _anchors(promise, raw, previous), strict=True)):
        if _is_uneven(promise) and np.isfinite(anchor).all():
            anchor = anchor / 2 + _next(promise, anchor, -sign) / 2
        slack = sign * (to_raw(promise, anchor) - raw[:, end])
        lowest = slack.min(initial=lowest, where=np.isfinite(slack))
    return float(lowest)


def covers(promise: Promise, bounds: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which rows the bounds `(rows, ends, shares)` cover, `(rows, shares)`. A tie is covered."""
    reached = [_reaches(sign, bounds[:, end], labels[:, None]) for end, sign in enumerate(promise.signs)]
    return reached[0] if len(reached) == 1 else reached[0] & reached[1]


def _anchors(promise: Promise, raw: np.ndarray, previous: np.ndarray | None) -> list[Any]:
    """Per end, the value that it never retreats past: a limit, the previous share, an interval's middle."""
    anchors: list[Any] = [promise.limits[sign < 0] for sign in promise.signs]
    if promise.side == "both":
        middle = from_raw(promise, raw[:, 0] / 2 + raw[:, 1] / 2)
        middle = _next(promise, middle, 0) if _is_uneven(promise) else _snap(promise, middle, 0)
        anchors = [np.clip(middle, *promise.limits)] * 2
    if previous is None:
        return anchors
    return [_outermost(sign, anchors[end], previous[:, end]) for end, sign in enumerate(promise.signs)]


def _is_uneven(promise: Promise) -> bool:
    if promise.round_to is None:
        return bool(promise.allowed) or promise.notation is not None
    return (promise.logarithmic or promise.knee is not None) and not promise.inward


def _next(promise: Promise, values: Any, direction: float) -> Any:
    """The first allowed or writable value strictly above (1) or below (-1), or the nearest (0)."""
    if promise.round_to is not None:
        return _snap(promise, values, direction, strictly=True)
    if not promise.allowed:
        assert promise.notation is not None
        return promise.notation.snap(values, direction, strictly=True)
    # One more value at each end, which the limits cut off. A positive one stays so, for its logarithm.
    first, last = promise.allowed[0], promise.allowed[-1]
    ladder = (first / 2 if first > 0 else 2 * first - 1, *promise.allowed, last + (abs(last) or 1))
    found: Any = ladder[0]
    for below, above in pairwise(ladder):
        if direction < 0:
            found = np.where(values > above, above, found)
        else:
            found = np.where(values >= (below if direction else below / 2 + above / 2), above, found)
    return found


def _snap(promise: Promise, values: np.ndarray, direction: float, *, strictly: bool = False) -> np.ndarray:
    """The next multiple of `round_to` upward (1), downward (-1), or the nearest (0)."""
    if promise.round_to is None:
        return values
    numerator, denominator = map(float, exact(promise.round_to).as_integer_ratio())
    steps = np.rint(values / promise.round_to)
    # Dividing whole numbers gives the decimal itself: 3 / 10 is 0.3, and 3 * 0.1 is not.
    beyond = direction * (values - steps * numerator / denominator)
    steps = steps + direction * (beyond >= 0 if strictly else beyond > 0)
    return steps * numerator / denominator


def _outermost(sign: float, first: Any, second: Any) -> np.ndarray:
    return np.maximum(first, second) if sign > 0 else np.minimum(first, second)


def _reaches(sign: float, bounds: Any, labels: np.ndarray) -> np.ndarray:
    return bounds >= labels if sign > 0 else bounds <= labels


def from_raw(promise: Promise, raw: np.ndarray) -> np.ndarray:
    if promise.knee is not None:
        grown = np.exp(np.clip(raw, -_LARGEST_EXPONENT / 2, _LARGEST_EXPONENT / 2))
        return promise.knee / 2 * (grown - 1 / grown)
    return np.exp(np.minimum(raw, _LARGEST_EXPONENT)) if promise.logarithmic else raw


def to_raw(promise: Promise, values: Any) -> np.ndarray:
    if promise.knee is not None:
        return np.arcsinh(np.divide(values, promise.knee))
    if not promise.logarithmic:
        return values
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(values, 0))
