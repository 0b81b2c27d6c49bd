"""Stretches of time, for a time column of dates or of numbers."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError
from coverfit.evaluation.slices import round_cuts
from coverfit.tables.dates import DAY, on_clock
from coverfit.tables.table import Column
from coverfit.wording import in_full, setting


class _Unit(NamedTuple):
    short: str  # its name in Polars
    days: float  # about
    pattern: str  # for the start of such a period


UNITS = {
    "second": _Unit("s", 1 / 86_400, "%Y-%m-%d %H:%M:%S"),
    "minute": _Unit("m", 1 / 1440, "%Y-%m-%d %H:%M"),
    "hour": _Unit("h", 1 / 24, "%Y-%m-%d %H:%M"),
    "day": _Unit("d", 1, "%Y-%m-%d"),
    "week": _Unit("w", 7, "%Y-%m-%d"),
    "month": _Unit("mo", 30, "%Y-%m"),
    "quarter": _Unit("q", 91, "%Y Q%q"),
    "year": _Unit("y", 365, "%Y"),
}
MOST_PERIODS = 36
FEWEST_ROWS = 50  # in an average period; fewer show only noise
_ROUND_MULTIPLES = {"minute": (1, 10), "hour": (1, 6), "year": (1, 5, 25)}


@dataclass(frozen=True)
class Length:
    count: float
    unit: str | None  # None for a time column of numbers

    def __str__(self) -> str:
        return f"{self.count:.12g}" + ("" if self.unit is None else f" {self.unit}{'s' * (self.count != 1)}")


@dataclass(frozen=True)
class Clock:
    """The rows' times, ascending."""

    times: np.ndarray  # float64; microseconds for dates
    dates: pl.Series | None  # in their own time zone, whose calendar sets the periods

    @classmethod
    def of(cls, times: Column) -> tuple[Clock, np.ndarray]:
        """The clock of dates or numbers, none missing, and the order that sorts the rows."""
        order, dates = np.argsort(times.values, kind="stable"), None
        if times.kind == "date":
            dates = pl.Series(times.values[order].view(np.int64)).cast(pl.Datetime("us", times.zone))
        return cls(times.floats()[order], dates), order

    def since(self, row: int) -> Clock:
        return Clock(self.times[row:], None if self.dates is None else self.dates[row:])

    def length(self, name: str, value: Any, *, zero: bool = False) -> Length:
        """The user's `value` for the parameter `name`."""
        found = _number(value) if self.dates is None or _number(value) == Length(0, None) else _period(value)
        if found is None or not (0 < found.count < math.inf or (zero and found.count == 0)):
            example = (
                "a positive number in the time column's units, since that column holds numbers"
                if self.dates is None
                else f"a length of time such as 'day' or '2 weeks', in one of the units {', '.join(UNITS)}"
            )
            raise CoverfitError(f"{setting(name)} must be {example}; got {value!r}.")
        return found

    def length_for(self, periods: int, longest: str) -> Length:
        """A round length, at most the `longest` unit, that gives at least about so many periods."""
        most = float(np.ptp(self.times)) / periods
        if self.dates is not None:
            days = min(most / DAY, UNITS[longest].days)
            fitting = (unit for unit in reversed(UNITS) if UNITS[unit].days <= days)
            return Length(1, next(fitting, "second"))
        power = 10.0 ** math.floor(math.log10(most or 1))
        return Length(max(step * power for step in (1, 2, 5) if step == 1 or step * power <= most), None)

    def periods(self, length: Length) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each period that has rows, and the time at which that period begins."""
        if self.dates is None:
            # Rounding keeps 0.3 in the period that starts at 3 * 0.1.
            starts = np.minimum(np.floor(np.round(self.times / length.count, 9)) * length.count, self.times)
            first = np.flatnonzero(np.diff(np.floor(np.round(starts / length.count, 9)), prepend=-np.inf))
            return first, starts[first]
        starts = self.dates.dt.truncate(_in_polars(length)).dt.epoch("us").to_numpy().astype(np.float64)
        first = np.flatnonzero(np.diff(np.maximum.accumulate(starts), prepend=-np.inf))
        return first, starts[first]

    def later_by(self, delay: Length) -> np.ndarray:
        """Each row's time after `delay`."""
        if delay.unit is None:
            return self.times + delay.count
        dates = pl.Series(self.times.astype(np.int64)).cast(pl.Datetime("us"))
        return dates.dt.offset_by(_in_polars(delay)).dt.epoch("us").to_numpy().astype(np.float64)

    def names(self, moments: np.ndarray, unit: str | None) -> list[str]:
        if self.dates is None or unit is None:
            return [f"{moment:.12g}" for moment in moments]
        dates = pl.Series(moments.astype(np.int64)).cast(self.dates.dtype)
        return dates.dt.to_string(UNITS[unit].pattern).to_list()


def _number(value: Any) -> Length | None:
    try:
        return None if isinstance(value, bool | np.timedelta64) else Length(float(value), None)
    except (TypeError, ValueError):
        return None


def _period(value: Any) -> Length | None:
    if isinstance(value, np.timedelta64):
        value = value.astype("timedelta64[us]").item()
    if isinstance(value, timedelta):
        seconds = math.ceil(value.total_seconds())
        units = (("day", 86_400), ("hour", 3_600), ("minute", 60), ("second", 1))
        return next(Length(seconds // size, unit) for unit, size in units if seconds % size == 0)
    match = re.fullmatch(r"(\d{0,5}) ?([a-z]+)", value.strip().lower()) if isinstance(value, str) else None
    for unit, (short, _, _) in UNITS.items():
        # A bare "m" could be a minute or a month.
        if match and match[2] in (unit, f"{unit}s", "min" if short == "m" else short):
            return Length(int(match[1] or 1), unit)
    return None


def _in_polars(length: Length) -> str:
    return f"{int(length.count)}{UNITS[str(length.unit)].short}"


@dataclass(frozen=True)
class Periods:
    """The periods by which coverage over time is shown: those that have rows, in order."""

    column: str
    unit: str  # such as "week"; "period" where times are plain numbers
    starts: np.ndarray
    names: tuple[str, ...]

    @classmethod
    def of(cls, times: Column) -> tuple[Periods, np.ndarray] | None:
        """The periods and each row's, for dates or numbers with none missing. None for a single period."""
        most = int(np.clip(len(times) // FEWEST_ROWS, 4, MOST_PERIODS))
        values = on_clock(times.values, times.zone)  # days as the user's calendar has them
        if times.kind == "date":
            clock = Clock.of(Column(times.name, "date", np.unique(values)))[0]
            length, moments = _finest_periods(clock, most)
            unit, starts = str(length).removeprefix("1 "), moments.astype(np.int64).view(values.dtype)
            prefix = "week of " if unit == "week" else ""
            names = [prefix + name for name in clock.names(moments, length.unit)]
        else:
            unit, starts = "period", np.r_[values.min(), round_cuts(times.floats(), most)]
            names = [f"from {in_full(start)}" for start in starts.tolist()]
        if len(starts) < 2:
            return None
        return cls(times.name, unit, starts, tuple(names)), np.searchsorted(starts, values, side="right") - 1


def _finest_periods(clock: Clock, most: int) -> tuple[Length, np.ndarray]:
    """The round length that gives the most periods, up to `most`, and their starts."""
    ends = Clock(clock.times[[0, -1]], None if clock.dates is None else clock.dates[[0, -1]])
    lengths = [Length(count, unit) for unit in UNITS for count in _ROUND_MULTIPLES.get(unit, (1,))]
    fitting = [
        each
        for each in lengths
        if np.ptp(ends.periods(each)[1]) < (most - 0.5) * each.count * UNITS[str(each.unit)].days * DAY
    ]
    # Of lengths that part the rows alike, the largest: plain dates are days, not stretches of six hours.
    found = ((length, clock.periods(length)[1]) for length in reversed(fitting or lengths[-1:]))
    return max(found, key=lambda pair: len(pair[1]))
