"""From raw bounds and offsets to final bounds, and back from a label to the offset that it needs.

`finish_share` and `needs` are inverses: a row is covered exactly when its offset is at least its need, which
is its conformity score. `finish` changes no array in place, so that an export can trace it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from coverfit.promise.arrays import NUMPY, Arrays, entries
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows


@dataclass(frozen=True)
class Offsets:
    """One table `(groups + 1, shares)` for each `by` column, or a single row when there is none.

    A table's last row, code -1, serves unseen groups.
    """

    tables: tuple[np.ndarray, ...]

    @classmethod
    def zeros(cls, sizes: list[int], shares: int) -> Offsets:
        return cls(tuple(np.zeros((size + 1, shares)) for size in sizes or [0]))

    def of_rows(self, groups: np.ndarray | None) -> np.ndarray:
        """The largest of each row's offsets, `(rows, shares)`; `(1, shares)` without groups."""
        if groups is None or groups.shape[1] == 0:
            return self.tables[0][-1:]
        return reduce(
            np.maximum, (entries(table, groups[:, column]) for column, table in enumerate(self.tables))
        )

    def at_least(self, other: Offsets) -> Offsets:
        """Offsets that keep both counts."""
        return Offsets(tuple(map(np.maximum, self.tables, other.tables)))


def widened(signs: tuple[float, ...], raw: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Raw bounds with each end moved outward by `amounts` `(rows or 1, shares)`."""
    return raw + np.array(signs)[:, None] * amounts[:, None]


def finished(promise: Promise, rows: Rows, offsets: Offsets) -> Rows:
    """The rows with final bounds in place of their raw ones."""
    return rows._replace(bounds=finish(promise.on(rows), rows.bounds, offsets.of_rows(rows.groups)))


def finish(promise: Promise, raw: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Final bounds `(rows, ends, shares)` from raw ones and the rows' offsets `(rows or 1, shares)`."""
    bounds: list[np.ndarray] = []
    for share in range(raw.shape[2]):
        previous = bounds[-1] if share else None
        bounds.append(finish_share(promise, raw[:, :, share], offsets[:, share], previous))
    return np.stack(bounds, 2) if bounds else raw


def finish_share(promise: Promise, raw: Any, offsets: Any, previous: Any = None, xp: Arrays = NUMPY) -> Any:
    """One share's bounds `(rows, ends)`. They contain `previous`, those of the next smaller share."""
    moved = [raw[:, end] + sign * offsets for end, sign in enumerate(promise.signs)]
    return finish_ends(promise, raw, moved, previous, xp)


def finish_ends(
    promise: Promise, raw: Any, moved: list[Any], previous: Any = None, xp: Arrays = NUMPY
) -> Any:
    """As `finish_share`, with each end of `raw` already moved to its place."""
    ends, grid = [], promise.grid
    for sign, value, anchor in zip(promise.signs, moved, _anchors(promise, raw, previous, xp), strict=True):
        value = grid.rounded(promise.link.to_labels(value, xp), sign, xp)
        ends.append(xp.clip(xp.outermost(sign, value, anchor), *grid.limits))
    return xp.stack(ends, 1) + 0.0  # no negative zeros


def distances(signs: tuple[float, ...], raw: Any, targets: Any, xp: Arrays = NUMPY) -> Any:
    """How far outward raw bounds `(rows, ends, ...)` must move to reach `targets`: one for each end."""
    gaps = [
        target - raw[:, end] if sign > 0 else raw[:, end] - target
        for end, (sign, target) in enumerate(zip(signs, targets, strict=True))
    ]
    return reduce(xp.maximum, gaps)


def needs(
    promise: Promise, raw: np.ndarray, labels: np.ndarray, previous: np.ndarray | None = None
) -> np.ndarray:
    """The smallest offset that covers each row, given one share's raw bounds `(rows, ends)`.

    It is `-inf` where any offset does, and `+inf` where a limit keeps every offset from doing so. A promise
    with many small groups is `winsorized` between a low and a high need, so that such rows cannot decide a
    group's offset: the grid lowers no need below the first, and no need exceeds both the second and the
    largest finite one.
    """
    found = distances(promise.signs, raw, targets_of(promise, raw, labels, previous))
    if promise.winsorized is None:
        return found
    low, high = promise.winsorized
    found = np.maximum(found, np.minimum(needs(promise.unrounded(), raw, labels), low))
    return np.minimum(found, np.max(found, where=np.isfinite(found), initial=high))


def targets_of(
    promise: Promise, raw: np.ndarray, labels: np.ndarray, previous: np.ndarray | None = None
) -> list[np.ndarray]:
    """For each end, the raw value from which it covers each label; infinite where any does, or none."""
    targets = []
    for sign, anchor in zip(promise.signs, _anchors(promise, raw, previous), strict=True):
        target = promise.link.to_raw(promise.grid.edge(labels, sign))
        if np.isfinite(anchor).any():
            target = np.where(_reaches(sign, anchor, labels), -sign * np.inf, target)
        if np.isfinite(farthest := promise.grid.limits[sign > 0]):
            target = np.where(_reaches(sign, farthest, labels), target, sign * np.inf)
        targets.append(target)
    return targets


def resting_offset(promise: Promise, raw: np.ndarray, previous: np.ndarray | None = None) -> float:
    """The offset below which no bound of these rows can shrink further; `inf` if nothing stops them."""
    lowest = np.inf
    for end, (sign, anchor) in enumerate(zip(promise.signs, _anchors(promise, raw, previous), strict=True)):
        if np.isfinite(anchor).all():  # half way to the edge, where rounding cannot move the bound off it
            anchor = anchor / 2 + promise.grid.edge(anchor, sign) / 2
        slack = sign * (promise.link.to_raw(anchor) - raw[:, end])
        lowest = slack.min(initial=lowest, where=np.isfinite(slack))
    return float(lowest)


def covers(promise: Promise, bounds: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which rows the bounds `(rows, ends, shares)` cover, `(rows, shares)`. A tie is covered."""
    reached = [_reaches(sign, bounds[:, end], labels[:, None]) for end, sign in enumerate(promise.signs)]
    return reached[0] if len(reached) == 1 else reached[0] & reached[1]


def served(promise: Promise, bounds: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What the promise counts: the part of each row that is covered `(rows, shares)`, and the row's size.

    That is 0 or 1 of a size of 1, or for a fill rate the part of the label that the bound meets.
    """
    if not promise.fill_rate:
        return covers(promise, bounds, labels).astype(np.float64), np.ones(len(labels))
    met = np.clip(bounds[:, 0], 0, labels[:, None])
    return np.divide(met, labels[:, None], out=np.ones_like(met), where=labels[:, None] > 0), labels


def _anchors(promise: Promise, raw: Any, previous: Any, xp: Arrays = NUMPY) -> list[Any]:
    """Per end, the value that it never retreats past: a limit, the previous share, an interval's middle."""
    anchors = [xp.constant(promise.grid.limits[sign < 0], raw) for sign in promise.signs]
    if promise.side == "both":
        middle = promise.link.to_labels(raw[:, 0] / 2 + raw[:, 1] / 2, xp)
        anchors = [xp.clip(promise.grid.rounded(middle, 0, xp), *promise.grid.limits)] * 2
    if previous is None:
        return anchors
    return [xp.outermost(sign, anchors[end], previous[:, end]) for end, sign in enumerate(promise.signs)]


def _reaches(sign: float, bounds: Any, labels: np.ndarray) -> np.ndarray:
    return bounds >= labels if sign > 0 else bounds <= labels
