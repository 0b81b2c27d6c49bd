"""Periods that say nothing about demand: closures, zeros before a launch, and an unfinished last period.

The constants were chosen on the calls to a bank, and on simulated counts, which must not look closed.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy

from coverfit.series.values import CLOSED, LAUNCHED, REOPENED, Panel, started

LEAST_CLOSURE = 3  # periods that a closure may always last
LOW = 0.2  # of a series' recent sales; a value below that is near 0
MEMORY = 0.98  # for each period, of those sales and of the values near 0
CLOSING_CHANCE = 1e-6  # that so many zeros would meet a value of a column by accident
MOST_EXCEPTIONS = 0.01  # of the labels with such a value
LEAST_DROP = 0.15  # of the logarithm, in a last period that is not over; that is one day in seven
DROP_ERRORS = 3.0  # it also drops by so many mean errors of a naive forecast
LAUNCH_CHANCE = 1e-3  # that a slow mover would sell so much, so soon after so many zeros
UNITS_IN_AMOUNT = 10  # the least that a label counts for there, unless it is a whole number
CELLS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Closures:
    longest: int  # zeros in a row, after which a series seems to have died
    seasons: tuple[int, ...]
    closings: tuple[tuple[int, float], ...]  # as in `Smoother`
    most_closed: float  # of a label's periods; with more it is not counted
    lumpy: bool = False  # most values are zeros, so one large sale shows no launch
    steady: float = 0.7  # the least share of periods with a sale, in a series that can be seen to die
    fewest_sales: int = 8  # of a busy series
    most_lows: float = 0.1  # the share of its values near 0, with a run of zeros as one

    @classmethod
    def fit(cls, panel: Panel, calendar: tuple[int, ...], seasons: tuple[int, ...], side: str) -> Closures:
        """`calendar` has the frequency's seasons. Days and hours may be closed for a week.

        A closure is easy to cover only for an upper bound. Other promises must allow for the next one.
        """
        week = calendar[calendar[1] <= 7 * calendar[0]] if len(calendar) > 1 else 0
        sold, most_closed = np.nan_to_num(panel.values) != 0, 0.25 if side == "upper" else 1.0
        lumpy = ((panel.values == 0) & np.logical_or.accumulate(sold, 1)).sum() > sold.sum()
        return cls(max(week, LEAST_CLOSURE), seasons, closings_of(panel), most_closed, bool(lumpy))

    def marked(self, panel: Panel) -> Panel:
        """With `closed`, and with NaN before a launch, for an unfinished last period and for "at least 0"."""
        values, censored = panel.values, panel.censored
        if (empty := censored & (values == 0)).any():
            values, censored = np.where(empty, np.nan, values), censored & ~empty
        unplanned = np.where(planned_closures(panel, self.closings)[:, : values.shape[1]], np.nan, values)
        values = np.where(started(unplanned), values, np.nan)  # a series starts once it has been open
        parts = np.array_split(unplanned, values.size // CELLS_AT_ONCE + 1)
        closed = np.concatenate([self._runs(part) for part in parts])
        unlaunched, unproven = np.concatenate([_launches(part, self.lumpy) for part in parts], 1)
        values = np.where(unlaunched, np.nan, values)
        # Slow movers are closed when the whole shop is.
        total = np.where(np.isfinite(unplanned).any(0), np.nansum(np.abs(unplanned), 0), np.nan)
        closed = np.where((closed == 0) & (unplanned == 0), self._runs(total[None]), closed)
        if total[-1] > 0 and self._is_unfinished(unplanned):
            values = np.column_stack([values[:, :-1], np.full(len(values), np.nan)])
        closed[unproven] = LAUNCHED
        return panel._replace(values=values, censored=censored, closed=closed * np.isfinite(values))

    def telling(self, panel: Panel, step: int, *, total: bool) -> np.ndarray:
        """`(series, origins)`: whether that step has a label, and one that closures have not made trivial."""
        periods, summed = panel.values.shape[1], step if total else 1

        def count(mask: np.ndarray) -> np.ndarray:
            running = mask.cumsum(1, dtype=np.int32)
            return running[:, step:] - running[:, step - summed : max(periods - summed, 0)]

        found = count(np.isfinite(panel.values)) == summed
        if (closed := panel.closures()).any():
            found &= count(closed) <= self.most_closed * summed
        if self.closings:
            found &= count(planned_closures(panel, self.closings)[:, :periods]) < summed
        return found

    def dead(self, panel: Panel) -> np.ndarray:
        """Where a steady seller is dormant, with zeros that no closure explains. Slow movers often revive."""
        zeros = (panel.values == 0) & ~panel.closures()
        zeros &= ~planned_closures(panel, self.closings)[:, : zeros.shape[1]]
        running, sold = zeros.cumsum(1), np.nan_to_num(panel.values) != 0
        return panel.dormant(self.steady) & (
            running - np.maximum.accumulate(running * sold, 1) > LEAST_CLOSURE
        )

    def _runs(self, values: np.ndarray) -> np.ndarray:
        """Zeros after a busy stretch, unless the season has them. Only `REOPENED` reads later values."""
        zeros, sizes, places = values == 0, np.abs(np.nan_to_num(values)), np.arange(values.shape[1])
        if not zeros.any():
            return np.zeros(values.shape, np.int8)
        sold, odd = sizes > 0, zeros.copy()
        last = np.maximum.accumulate(sold * places, 1)
        for season in self.seasons:  # a zero of the same run is no pattern
            odd[:, season:] &= ~(zeros[:, :-season] & (last[:, season:] > places[:-season]))
        sales, amount = _faded(sold), _faded(sizes)
        lows = sold & ((sizes * sales < LOW * amount) | np.isin(sizes, (1, 2)))
        lows[:, 1:] |= odd[:, 1:] & sold[:, :-1]
        busy = (sold.cumsum(1) >= self.fewest_sales) & (_faded(lows) <= self.most_lows * sales)
        busy &= ~np.logical_or.accumulate(values < 0, 1) | (_faded(values < 0) <= self.most_lows * sales)
        closed, running = odd & np.take_along_axis(busy, last, 1), zeros.cumsum(1)
        recent = running - np.take_along_axis(running, last, 1) <= self.longest
        return (closed * np.where(recent, CLOSED, REOPENED * (last < last[:, -1:]))).astype(np.int8)

    def _is_unfinished(self, values: np.ndarray) -> bool:
        """Whether all series together end lower than the periods before and the seasons can explain."""
        values = values[np.isfinite(values[:, -1]) & (np.nansum(values[:, :-1], 1) > 0)]
        known = np.isfinite(values)
        if not len(values) or values.shape[1] <= 8 or np.mean(values[known] < 0) > self.most_lows:
            return False
        relative = values / np.nanmean(np.abs(values), 1, keepdims=True)
        index = np.nansum(relative, 0) / np.maximum(known.sum(0), 1)
        index = np.log(np.where(index > 0, index, np.nan))
        lowest, guesses = np.fmin.reduce([_before(index, back) for back in (1, 2, 3)]), [_before(index, 1)]
        for season in self.seasons:
            before = _before(index, season)
            growth = np.fmin(_before(index - before, 1), _before(index - before, 2))
            guesses.append(before + np.nan_to_num(growth))
        errors = [np.abs(index - guess)[:-1] for guess in guesses]
        usual = min((np.nanmean(each) for each in errors if np.isfinite(each).sum() >= 8), default=np.inf)
        return bool(np.fmin.reduce([lowest, *guesses])[-1] - index[-1] > LEAST_DROP + DROP_ERRORS * usual)


def _launches(values: np.ndarray, lumpy: bool) -> np.ndarray:
    """Two masks: the zeros before a launch, and the periods after it that do not yet show it to be one.

    At a steady rate, each later unit has the same chance of falling after the first sale.
    """
    sizes, known = np.abs(np.nan_to_num(values)), np.isfinite(values)
    sold, found = np.logical_or.accumulate(sizes > 0, 1), np.zeros((2, *values.shape), bool)
    rows = np.flatnonzero((known & ~sold).any(1))
    sizes, known, sold = sizes[rows], known[rows], sold[rows]
    units = (
        sizes > 0 if lumpy else np.where(sizes % 1 == 0, sizes, np.maximum(sizes, UNITS_IN_AMOUNT))
    ).cumsum(1)
    after = np.maximum((known & sold).cumsum(1), 1) / np.maximum(known.cumsum(1), 1)
    proven = np.logical_or.accumulate(sold & ((units - 1) * np.log(after) < np.log(LAUNCH_CHANCE)), 1)
    found[:, rows] = np.array([~sold, sold & ~proven]) & proven[:, -1:]
    return found


def closings_of(panel: Panel) -> tuple[tuple[int, float], ...]:
    """The numbers known ahead whose lowest or highest value goes with no sales, as `open=0` does."""
    values, found = panel.values, []
    known = np.isfinite(values)
    for place, numbers in enumerate(np.moveaxis(panel.ahead[:, : values.shape[1]], 2, 0)):
        given = numbers[known & np.isfinite(numbers)]
        ends = np.unique([given.min(), given.max()] if len(given) else [])
        for end in ends:
            at, others = known & (numbers == end), known & (numbers != end)
            zero_rates = (((values == 0) & others).sum(1) + 1) / (others.sum(1) + 1)
            unlikely = at.sum(1) @ np.log(zero_rates) < np.log(CLOSING_CHANCE)
            # The coldest day may have been a holiday.
            recurs = at.any(0).sum() >= 3 or np.isin(given, ends).all()
            if unlikely and recurs and np.mean(values[at] != 0) <= MOST_EXCEPTIONS:
                found.append((place, float(end)))
    return tuple(found)


def planned_closures(panel: Panel, closings: tuple[tuple[int, float], ...]) -> np.ndarray:
    """For the periods of `panel.ahead`."""
    closed = np.zeros(panel.ahead.shape[:2], bool)
    for place, value in closings:
        closed |= np.isclose(panel.ahead[..., place], value)
    return closed


def _faded(values: np.ndarray) -> np.ndarray:
    return scipy.signal.lfilter([1], [1, -MEMORY], values)


def _before(values: np.ndarray, back: int) -> np.ndarray:
    return np.r_[np.full(back, np.nan), values][: len(values)]
