"""How much of each group's weight must be covered."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from coverfit.promise.order import WEIGHT_SLACK, Part, Population, Reduce, Totals
from coverfit.promise.ranks import rank, risk_per_count, rows_needed, too_few_rows
from coverfit.promise.rows import Rows, mapped
from coverfit.promise.terms import Promise


@dataclass(frozen=True)
class Targets:
    promise: Promise
    shares: tuple[float, ...]
    risk: float | None
    weighted: bool  # false also for equal weights on new rows, which change nothing
    whole: bool  # every row counts a whole number of times

    @classmethod
    def of(cls, promise: Promise, batches: Iterable[Rows], sizes: Sequence[int], reduce: Reduce) -> Targets:
        """Survey the rows, and refuse them if they cannot keep the promise."""
        rows = Population(mapped(lambda batch: Part(batch.labels), batches), 1, reduce).totals.rows[0]
        found = np.full(3, -np.inf)  # the heaviest weight, minus the lightest, the largest fraction
        for batch in batches:
            if batch.weights is not None and len(batch.weights):
                found = np.maximum(
                    found, [batch.weights.max(), -batch.weights.min(), (batch.weights % 1).max()]
                )
        heaviest, minus_lightest, fraction = reduce(found, "max")
        weighted = bool(heaviest > 0)
        if weighted:
            promise.check_weights(equal=heaviest == -minus_lightest)
            weighted = heaviest != -minus_lightest or (promise.holds_on == "training" and fraction == 0)
        group_sizes = [
            Population(by_column(batches, column), size, reduce).totals.rows
            for column, size in enumerate(sizes)
        ]
        risk = risk_per_count(promise, group_sizes)
        whole = not weighted or (promise.holds_on == "training" and fraction == 0)
        if promise.holds_on == "new" and rows < (needed := rows_needed(promise, risk)):
            raise too_few_rows(promise, needed, f"but there are {rows:,}. Give more rows, or promise less.")
        return cls(promise, promise.shares_among(int(rows)), risk, bool(weighted), bool(whole))

    def weight_to_cover(self, totals: Totals, share: float) -> np.ndarray:
        """Per group. More than the group's weight means that it has too few rows."""
        if self.whole:
            holds_on = self.promise.holds_on
            return np.array([rank(int(rows), share, holds_on, self.risk) for rows in totals.weight], float)
        # An unseen row may weigh as much as the heaviest one here.
        unseen = totals.heaviest * (self.promise.holds_on == "new")
        return share * (totals.weight + unseen) * WEIGHT_SLACK

    def has_enough_rows(self, totals: Totals) -> np.ndarray:
        """Which groups can keep every share on their own."""
        return (totals.rows > 0) & (self.weight_to_cover(totals, self.shares[-1]) <= totals.weight)


def by_column(batches: Iterable[Rows], column: int) -> Iterable[Part]:
    return mapped(lambda batch: Part(batch.labels, codes(batch, column)), batches)


def codes(batch: Rows, column: int | None) -> np.ndarray | None:
    return None if column is None or batch.groups is None else batch.groups[:, column]
