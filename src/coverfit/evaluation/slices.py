"""The search for the slices of rows that are covered least. A slice is one condition, or two."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from coverfit.evaluation.coverage import RISK, Coverage, Hits, coverage_of
from coverfit.tables.encoding import Encoder
from coverfit.tables.table import Table
from coverfit.wording import in_full

PIECES = 10
MOST_SLICES = 5
FEWEST_ROWS = 30
SMALLEST_SHARE = 0.01
MOST_OVERLAP = 0.5  # of a slice's rows, with any one listed before it
_TRUTHS = ("false", "true", "missing")
_WEEKDAYS = ("(missing)", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


@dataclass(frozen=True)
class Cut:
    """One column's rows in a few bins, and the runs of bins that may form a condition."""

    column: str
    bins: np.ndarray  # (rows,) small codes
    runs: np.ndarray  # (conditions, 2): the first bin, and one past the last
    names: tuple[str, ...]  # per condition

    @classmethod
    def of_numbers(cls, column: str, values: np.ndarray) -> Cut:
        finite = values[np.isfinite(values)]
        cuts = round_cuts(finite, PIECES) if len(finite) else np.zeros(0)
        last = len(cuts) + 1
        bins = np.where(np.isnan(values), last, np.searchsorted(cuts, values, side="right"))
        runs = [(first, stop) for stop in range(1, last + 1) for first in range(stop)]
        whole = bool((finite % 1 == 0).all())
        edges = [-math.inf, *(np.ceil(cuts) if whole else cuts).tolist(), math.inf]
        names = [f"{column} {_range(edges[first], edges[stop], whole)}" for first, stop in runs]
        runs, names = [*runs, (last, last + 1)], [*names, f"{column} is missing"]
        return cls(column, bins.astype(np.uint8), np.array(runs), tuple(names))

    @classmethod
    def of_categories(cls, column: str, codes: np.ndarray, values: Sequence[str]) -> Cut:
        runs = np.arange(len(values))[:, None] + np.arange(2)
        names = tuple(f"{column} is {value}" for value in values)
        return cls(column, codes.astype(np.min_scalar_type(len(values))), runs, names)

    def sums(self, bins: np.ndarray, terms: np.ndarray | None) -> np.ndarray:
        running = np.r_[0, np.cumsum(np.bincount(bins, terms, self.runs.max()))]
        return running[self.runs[:, 1]] - running[self.runs[:, 0]]


class _Found(NamedTuple):
    surprise: float  # minus the logarithm of the Chernoff bound on the chance of so few covered rows
    conditions: tuple[tuple[Cut, int], ...]

    @property
    def name(self) -> str:
        return " and ".join(cut.names[run] for cut, run in self.conditions)

    def rows(self) -> np.ndarray:
        spans = ((cut.bins, *cut.runs[run]) for cut, run in self.conditions)
        return np.logical_and.reduce([(bins >= first) & (bins < stop) for bins, first, stop in spans])


def weakest_slices(hits: Hits, cuts: Sequence[Cut], usual: float) -> list[Coverage]:
    """The slices most clearly below the `usual` coverage. The surely weak ones lead, least covered first.

    Their ranges hold for every slice that the search could have chosen at once (Bonferroni), so one that
    ends below `usual` is no accident of looking in many places.
    """
    fewest = max(FEWEST_ROWS, SMALLEST_SHARE * len(hits.covered))
    conditions = sum(len(cut.runs) for cut in cuts)
    every_row = np.arange(len(hits.covered))
    singles = sorted(_best_of_each(hits, every_row, cuts, usual, fewest), key=lambda found: -found.surprise)
    candidates = list(singles)
    for parent in singles[:MOST_SLICES]:
        others = [cut for cut in cuts if cut is not parent.conditions[0][0]]
        children = _best_of_each(hits, np.flatnonzero(parent.rows()), others, usual, fewest)
        if children:
            child = max(children, key=lambda found: found.surprise)
            # A second condition must add more than the best of so many would by chance.
            surprise = child.surprise - np.log(conditions)
            if surprise > parent.surprise:
                candidates.append(_Found(surprise, parent.conditions + child.conditions))
    chosen: list[tuple[np.ndarray, Coverage]] = []
    for found in sorted(candidates, key=lambda found: -found.surprise)[: 10 * MOST_SLICES]:
        rows = found.rows()
        if len(chosen) < MOST_SLICES and not any(_overlap(rows, earlier) for earlier, _ in chosen):
            risk = RISK / 2 / conditions ** len(found.conditions)
            chosen.append((rows, coverage_of(hits.among(rows), found.name, risk)))
    # The sort is stable, so those that chance could explain stay in their order of surprise.
    return sorted((part for _, part in chosen), key=lambda part: part.coverage if part.high < usual else 1)


def _best_of_each(
    hits: Hits, rows: np.ndarray, cuts: Sequence[Cut], usual: float, fewest: float
) -> list[_Found]:
    """Per column, the condition that is most surprisingly weak among `rows`."""
    weights = hits.weights[rows]
    terms = (None, weights, weights * hits.met[rows], weights**2)
    best = []
    for cut in cuts:
        bins = cut.bins[rows].astype(np.intp)
        count, weight, covered, squares = (cut.sums(bins, term) for term in terms)
        is_weak = (covered < usual * weight) & (squares > 0)
        if len(runs := np.flatnonzero(is_weak & (count >= fewest) & (count < len(rows)))):
            share = covered[runs] / weight[runs]
            divergence = special.rel_entr(share, usual) + special.rel_entr(1 - share, 1 - usual)
            surprise = divergence * weight[runs] ** 2 / squares[runs]
            best.append(_Found(float(surprise.max()), ((cut, int(runs[surprise.argmax()])),)))
    return best


def _overlap(rows: np.ndarray, earlier: np.ndarray) -> bool:
    return bool((rows & earlier).sum() > MOST_OVERLAP * min(rows.sum(), earlier.sum()))


def _range(start: float, stop: float, whole: bool) -> str:
    """The values from `start` to just below `stop`."""
    if stop == math.inf:
        return "is known" if start == -math.inf else f"is {in_full(start)} or more"
    if start == -math.inf:
        return f"is below {in_full(stop)}"
    if not whole:
        return f"is {in_full(start)} to under {in_full(stop)}"
    return f"is {in_full(start)}" + (f" to {in_full(stop - 1)}" if stop - 1 > start else "")


def cuts_of(table: Table, encoder: Encoder) -> Iterator[Cut]:
    """A column at a time, so that only a byte or two a cell is kept."""
    for column in encoder.fitted:
        if column.kind == "empty":
            continue
        given = table.column(column.name)
        if column.values is not None:
            names = ["(other)", *("(missing)" if value is None else value for value in column.values)]
            yield Cut.of_categories(column.name, column.codes(given), names)
        for part, numbers in zip(column.parts, column.numbers(given) if column.parts else (), strict=True):
            if column.kind == "boolean":
                yield Cut.of_categories(column.name, np.nan_to_num(numbers, nan=2), _TRUTHS)
            elif part == "weekday":
                yield Cut.of_categories(f"{column.name} (weekday)", np.nan_to_num(numbers), _WEEKDAYS)
            elif not part.startswith("year"):  # a fraction of a year reads badly, and the periods show it
                yield Cut.of_numbers(f"{column.name} ({part})" if part else column.name, numbers)


def round_cuts(values: np.ndarray, pieces: int) -> np.ndarray:
    """Round numbers that cut finite `values` into about `pieces` equal parts. Each cut opens a part."""
    lowest, highest = values.min(), values.max()
    cuts = np.quantile(values, np.arange(1, pieces) / pieces, method="higher")
    if (cuts == lowest).any() and lowest < highest:
        # So many rows share the lowest value that they make a part of their own.
        cuts = np.r_[cuts, values[values > lowest].min()]
    cuts = np.unique(cuts[cuts > lowest])
    gaps = np.diff(np.r_[lowest, cuts, np.inf])
    gaps = np.minimum(gaps[:-1], gaps[1:])
    # Rounding down by less than the gaps keeps the cuts apart, and equal values on the side they were.
    rounded = [_round_down(float(cut), float(gap) / 2) for cut, gap in zip(cuts, gaps, strict=True)]
    return np.array(rounded, float)


def _round_down(value: float, slack: float) -> float:
    if not 1e-300 < slack < 1e300:
        return value
    decimals = -math.floor(math.log10(slack))
    nearest = round(value, decimals)
    return nearest if nearest <= value else round(nearest - 10.0**-decimals, decimals)
