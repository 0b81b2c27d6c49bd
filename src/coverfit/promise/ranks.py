"""Which order statistic keeps a promise, in each group, and how many rows that takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

import numpy as np
import scipy

from coverfit.errors import TooFewRowsError
from coverfit.promise.arguments import exact
from coverfit.promise.link import IDENTITY, Link
from coverfit.promise.order import WEIGHT_SLACK, Population, Reduce, Totals, Values
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows, mapped
from coverfit.wording import percent


@lru_cache(maxsize=4096)
def rows_to_cover(rows: int, share: float, holds_on: str = "new", risk: float | None = None) -> int:
    """How many of `rows` to cover. A rank above `rows` means that they are too few.

    Training rows: `ceil(rows * share)`. New rows: `ceil((rows + 1) * share)`. With a `risk`, the least `k`
    with `P(Binomial(rows, share) >= k) <= risk`.
    """
    if risk is None:
        return math.ceil((rows + (holds_on == "new")) * exact(share))
    low, high = 1, rows + 1
    while low < high:
        middle = (low + high) // 2
        if scipy.special.betainc(middle, rows - middle + 1, share) <= risk * (1 + 1e-12):
            high = middle
        else:
            low = middle + 1
    return low


def rows_needed(promise: Promise, risk: float | None = None) -> int:
    """The fewest rows whose largest need keeps the promise."""
    if promise.holds_on == "training":
        return 1
    share = promise.shares[-1]
    if risk is None:
        return math.ceil(exact(share) / (1 - exact(share)))
    about = max(math.floor(math.log(risk) / math.log(share)), 1)
    return about + (rows_to_cover(about, share, "new", risk) > about)


def share_for_fill_rate(fill_rate: float, labels: np.ndarray, link: Link = IDENTITY) -> float:
    """The share of rows that is covered when one raw bound for all of them reaches the fill rate."""
    shares = np.linspace(0.02, 0.998, 48)
    stocks = (link.to_labels(raw) for raw in np.quantile(link.to_raw(labels), shares))
    met = [np.clip(stock, 0, labels).sum() for stock in stocks]
    return round(float(np.interp(fill_rate * labels.sum(), met, shares)), 3)


def risk_per_count(promise: Promise, group_sizes: Sequence[np.ndarray] = ()) -> float | None:
    """`1 - confidence`, split evenly over every count that must hold at once.

    Those are, for each share, the groups that may be large enough for a promise of their own, and one pool
    of the rest for each `by` column.
    """
    if promise.confidence is None:
        return None
    risk = float(1 - exact(promise.confidence)) / len(promise.shares)
    enough = rows_needed(promise, risk)
    return risk / max(sum(int((sizes >= enough).sum()) + 1 for sizes in group_sizes), 1)


def too_few_rows(promise: Promise, needed: int, remedy: str, units: str = "rows") -> TooFewRowsError:
    confidence = "" if promise.confidence is None else f" with {percent(promise.confidence)} confidence"
    what = "meet {} of the demand" if promise.fill_rate else "cover {} of new rows"
    return TooFewRowsError(
        f"A promise to {what.format(percent(promise.shares[-1]))}{confidence} needs at least "
        f"{needed:,} calibration {units}, {remedy}"
    )


class Basis(Enum):
    """What a share is a share of."""

    ROWS = auto()  # also under equal weights, which change nothing
    REPEATED_ROWS = auto()  # frequency weights: a training row counts a whole number of times
    WEIGHT = auto()
    SUBJECTS = auto()  # each subject's rows share the weight of one
    SUBJECTS_ROWS = auto()  # all rows weigh the same, and a subject of average size weighs one

    @property
    def is_whole(self) -> bool:
        return self in (Basis.ROWS, Basis.REPEATED_ROWS)

    @property
    def by_subject(self) -> bool:
        return self in (Basis.SUBJECTS, Basis.SUBJECTS_ROWS)


@dataclass(frozen=True)
class Targets:
    """How much of each group must be covered."""

    promise: Promise
    shares: tuple[float, ...]
    risk: float | None
    basis: Basis
    heaviest: Sequence[np.ndarray] = ()  # of all given rows: overall, then by group for each `by` column

    @classmethod
    def of(
        cls,
        promise: Promise,
        batches: Iterable[Rows],
        sizes: Sequence[int],
        reduce: Reduce,
        known: Sequence[np.ndarray] = (),
    ) -> Targets:
        """Survey the rows, and refuse them if they cannot keep the promise."""
        rows = _group_sizes(batches, None, 1, reduce)[0]
        basis = _basis(promise, batches, reduce, known)
        group_sizes = [_group_sizes(batches, column, size, reduce) for column, size in enumerate(sizes)]
        risk = risk_per_count(promise, group_sizes)
        if promise.holds_on == "new" and rows < (needed := rows_needed(promise, risk)):
            raise too_few_rows(promise, needed, f"but there are {rows:,}. Give more rows, or promise less.")
        return cls(promise, promise.shares_among(int(rows)), risk, basis, known)

    def weight_to_cover(self, totals: Totals, share: float) -> np.ndarray:
        """Per group. More than the group's weight means that it has too few rows."""
        holds_on = self.promise.holds_on
        if self.basis.is_whole:
            ranks = [rows_to_cover(int(rows), share, holds_on, self.risk) for rows in totals.weight]
            return np.array(ranks, float)
        # An unseen row may weigh as much as the heaviest known one.
        unseen = totals.heaviest if holds_on == "new" else 0
        target = share * (totals.weight + unseen)
        if self.basis.by_subject and self.risk is not None:
            # A subject's covered share varies no more than a single row's cover does.
            counts = np.maximum(np.floor(totals.weight / np.maximum(unseen, 1e-300) + 1e-9), 1)
            shares = [rows_to_cover(int(count), share, "new", self.risk) / count for count in counts]
            target = totals.weight * shares
        if self.basis is Basis.SUBJECTS_ROWS:  # only the count of subjects refuses too few of them
            target = np.minimum(target, totals.weight)
        return target * WEIGHT_SLACK

    def with_unseen(self, totals: Totals, column: int | None) -> Totals:
        """The totals, with the weight that an unseen row or subject of each group may have."""
        by_subject = self.basis.by_subject
        if self.heaviest:
            known = self.heaviest[0 if column is None else column + 1]
            return totals._replace(heaviest=known if by_subject else np.maximum(totals.heaviest, known))
        return totals._replace(heaviest=np.ones_like(totals.heaviest)) if by_subject else totals

    def has_enough_rows(self, totals: Totals) -> np.ndarray:
        """Which groups can keep every share on their own."""
        return (totals.rows > 0) & (self.weight_to_cover(totals, self.shares[-1]) <= totals.weight)


def _basis(promise: Promise, batches: Iterable[Rows], reduce: Reduce, known: Sequence[np.ndarray]) -> Basis:
    found = np.full(3, -np.inf)  # the heaviest weight, minus the lightest, the largest fraction
    for weights in (batch.weights for batch in batches):
        if weights is not None and len(weights):
            found = np.maximum(found, [weights.max(), -weights.min(), (weights % 1).max()])
    heaviest, minus_lightest, fraction = reduce(found, "max")
    heaviest = max(heaviest, *known[0]) if known else heaviest
    if not heaviest > 0:
        return Basis.ROWS
    promise.check_weights(equal=heaviest == -minus_lightest)
    if promise.holds_on == "training" and fraction == 0:
        return Basis.REPEATED_ROWS
    return Basis.ROWS if heaviest == -minus_lightest else Basis.WEIGHT


def _group_sizes(batches: Iterable[Rows], column: int | None, size: int, reduce: Reduce) -> np.ndarray:
    parts = mapped(lambda batch: Values(batch.labels, codes(batch, column)), batches)
    return Population(parts, size, reduce).totals.rows


def codes(batch: Rows, column: int | None) -> np.ndarray | None:
    return None if column is None or batch.groups is None else batch.groups[:, column]
