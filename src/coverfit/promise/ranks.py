"""Which order statistic keeps a promise, and how many rows that takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import special

from coverfit.errors import TooFewRowsError
from coverfit.promise.terms import Promise, exact, percent


@lru_cache(maxsize=4096)
def rank(rows: int, share: float, holds_on: str = "new", risk: float | None = None) -> int:
    """How many of `rows` to cover. A rank above `rows` means that they are too few.

    Training rows: `ceil(rows * share)`. New rows: `ceil((rows + 1) * share)`. With a `risk`, the least `k`
    with `P(Binomial(rows, share) >= k) <= risk`.
    """
    if risk is None:
        return math.ceil((rows + (holds_on == "new")) * exact(share))
    low, high = 1, rows + 1
    while low < high:
        middle = (low + high) // 2
        if special.betainc(middle, rows - middle + 1, share) <= risk * (1 + 1e-12):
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
    return about + (rank(about, share, "new", risk) > about)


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


def too_few_rows(promise: Promise, needed: int, remedy: str) -> TooFewRowsError:
    confidence = "" if promise.confidence is None else f" with {percent(promise.confidence)} confidence"
    return TooFewRowsError(
        f"A promise to cover {percent(promise.shares[-1])} of new rows{confidence} needs at least "
        f"{needed:,} calibration rows, {remedy}"
    )
