"""Exact order statistics by group, over one array or over many batches and processes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

# Combines an array with its namesake in every other process.
Reduce = Callable[[np.ndarray, Literal["sum", "max"]], np.ndarray]

# Sums of fractional weights depend on their order in the last digits; no count may hinge on that.
WEIGHT_SLACK = 1 - 1e-12
_SIGN_BIT = np.uint64(1 << 63)


def alone(values: np.ndarray, operation: str) -> np.ndarray:
    """The `Reduce` of a single process."""
    return values


class Values(NamedTuple):
    values: np.ndarray  # (rows,) float64
    groups: np.ndarray | None = None  # (rows,) codes from 0; None puts every row in group 0
    weights: np.ndarray | None = None


class Totals(NamedTuple):
    rows: np.ndarray  # (groups,) int64
    weight: np.ndarray
    heaviest: np.ndarray


@dataclass
class Population:
    """Values in groups. `parts` is read once per pass, so it may stream from disk.

    Every result is an array over the groups, and the same in every process.
    """

    parts: Iterable[Values]
    group_count: int = 1
    reduce: Reduce = alone

    @cached_property
    def totals(self) -> Totals:
        rows = self.sum(lambda part: None, weighted=False).astype(np.int64)
        weight = self.sum(lambda part: None)
        heaviest = np.zeros(self.group_count)
        for part in self.parts:
            if part.weights is None:
                heaviest = np.maximum(heaviest, rows > 0)
            else:
                _raise_to(heaviest, part.groups, part.weights)
        return Totals(rows, weight, self.reduce(heaviest, "max"))

    def sum(self, term: Callable[[Values], np.ndarray | None], *, weighted: bool = True) -> np.ndarray:
        """The sum of `term` over each group's rows; None stands for ones."""
        total = np.zeros(self.group_count)
        for part in self.parts:
            terms = term(part)
            if weighted and part.weights is not None:
                terms = part.weights if terms is None else terms * part.weights
            if part.groups is not None:
                total += np.bincount(part.groups, terms, self.group_count)
            else:
                total += len(part.values) if terms is None else terms.sum()
        return self.reduce(total, "sum")

    def count_up_to(self, limits: np.ndarray, *, weighted: bool = True) -> np.ndarray:
        return self.sum(lambda part: part.values <= of_rows(limits, part), weighted=weighted)

    def largest_up_to(self, limits: np.ndarray) -> np.ndarray:
        return self._max(lambda part: np.where(part.values <= of_rows(limits, part), part.values, -np.inf))

    def smallest_above(self, limits: np.ndarray) -> np.ndarray:
        return -self._max(lambda part: np.where(part.values > of_rows(limits, part), -part.values, -np.inf))

    def select(self, targets: np.ndarray) -> np.ndarray:
        """Per group, the least value at or below which the weight reaches the target.

        A target above the group's weight gives its largest value, and an empty group gives `-inf`.
        """
        in_memory = self.reduce is alone and isinstance(self.parts, list) and len(self.parts) == 1
        if not self.totals.rows.any():
            return np.full(self.group_count, -np.inf)
        found = self._by_sorting(targets) if in_memory else self._by_counting(targets)
        return np.where(self.totals.rows > 0, found, -np.inf)

    def _by_sorting(self, targets: np.ndarray) -> np.ndarray:
        ((values, groups, weights),) = self.parts
        if groups is None and weights is None:
            index = int(np.clip(np.ceil(targets[0]), 1, len(values))) - 1
            return np.partition(values, index)[[index]]
        order = np.argsort(values) if groups is None else np.lexsort((values, groups))
        stops = np.cumsum(self.totals.rows)
        starts = stops - self.totals.rows
        running = np.arange(len(values) + 1.0) if weights is None else np.r_[0, np.cumsum(weights[order])]
        positions = np.searchsorted(running, running[starts] + targets) - 1
        return values[order[np.clip(positions, starts, stops - 1)]]

    def _by_counting(self, targets: np.ndarray) -> np.ndarray:
        """Radix selection: each pass fixes some bits of every answer from one all-reduced histogram."""
        bits = 16 if self.group_count <= 4 else 8 if self.group_count <= 16_384 else 4
        bins, groups = 1 << bits, np.arange(self.group_count)
        prefixes = np.zeros(self.group_count, np.uint64)
        remaining = targets.astype(float)
        for shift in range(64 - bits, -1, -bits):
            local = np.zeros(self.group_count * bins)
            for part in self.parts:
                keys = _ordered_bits(part.values) >> np.uint64(shift)
                alive = keys >> np.uint64(bits) == of_rows(prefixes, part)
                cells = (keys[alive] & np.uint64(bins - 1)).astype(np.int64)
                if part.groups is not None:
                    cells += part.groups[alive].astype(np.int64) * bins
                np.add.at(local, cells, 1.0 if part.weights is None else part.weights[alive])
            histogram = self.reduce(local, "sum").reshape(-1, bins)
            running = histogram.cumsum(1)
            reached = (running >= np.minimum(remaining, running[:, -1])[:, None]) & (histogram > 0)
            digits = reached.argmax(1)
            remaining -= (running - histogram)[groups, digits]
            prefixes = prefixes << np.uint64(bits) | digits.astype(np.uint64)
        return np.where(prefixes & _SIGN_BIT, prefixes ^ _SIGN_BIT, ~prefixes).view(np.float64)

    def _max(self, term: Callable[[Values], np.ndarray]) -> np.ndarray:
        largest = np.full(self.group_count, -np.inf)
        for part in self.parts:
            _raise_to(largest, part.groups, term(part))
        return self.reduce(largest, "max")


def quantile(
    values: np.ndarray,
    share: float,
    groups: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    *,
    following: bool = False,
) -> np.ndarray:
    """Per group, the least value at or below which lies `share` of the weight; `-inf` for an empty group.

    With `following`, the next larger value where there is one: the far end of the gap with that count.
    """
    group_count = 1 if groups is None else int(groups.max(initial=0)) + 1
    population = Population([Values(values, groups, weights)], group_count)
    found = population.select(share * population.totals.weight * WEIGHT_SLACK)
    if not following:
        return found
    above = population.smallest_above(found)
    return np.where(np.isposinf(above), found, above)


def spread_of(errors: np.ndarray) -> float:
    """About the standard deviation of normal errors, and hardly moved by a few wild ones."""
    errors = errors[np.isfinite(errors)]
    distances = np.abs(errors - np.median(errors)) if len(errors) else np.zeros(1)
    return 1.25 * float(
        np.minimum(distances, np.quantile(distances, 0.95, method="lower")).mean() or distances.mean()
    )


def of_rows(per_group: np.ndarray, part: Values) -> np.ndarray:
    """Each row's entry of an array over the groups."""
    return per_group[0 if part.groups is None else part.groups]


def _raise_to(largest: np.ndarray, groups: np.ndarray | None, values: np.ndarray) -> None:
    if groups is None:
        largest[0] = values.max(initial=largest[0])
    else:
        np.maximum.at(largest, groups, values)


def _ordered_bits(values: np.ndarray) -> np.ndarray:
    """Unsigned integers that sort as the floats do."""
    signed = np.ascontiguousarray(values, np.float64).view(np.int64)
    return signed.view(np.uint64) ^ ((signed >> 63).view(np.uint64) | _SIGN_BIT)
