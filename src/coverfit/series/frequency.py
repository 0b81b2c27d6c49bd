"""The periods of a history: their length, which of them exist, and the seasons that they repeat in."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.tables.dates import DAY as FLOAT_DAY
from coverfit.tables.dates import on_clock
from coverfit.tables.encoding import as_times
from coverfit.tables.table import KIND_WORDS, Column

DAY = int(FLOAT_DAY)
WEEK = 7 * DAY
NUMBER_TICKS = 1_000_000  # in 1, for a time column with fractions
LENGTHS = {"week": WEEK, "day": DAY, "hour": DAY // 24, "minute": 60_000_000, "second": 1_000_000}
FEWEST_NEIGHBOURS = 0.1  # the part of the times that must lie one period after another
FEWEST_WEEKS = 4  # that show a day of the week to be always closed
LONGEST_FOUND_SEASON = 60
SEASON_STRENGTH = 0.15


@dataclass(frozen=True)
class Frequency:
    """Numbers the periods. A tick is a month, a microsecond, or a unit of a column of numbers."""

    unit: str  # "month", "microsecond", "whole" or "fraction"
    length: int  # of a period, in ticks
    phase: int  # the tick at which period 0 starts
    into_month: int = 0  # microseconds from a month's start to its time; negative from its end
    slots: tuple[int, ...] = ()  # the periods of a week that exist, if some never do
    zone: str | None = None
    in_utc: bool = False  # hours run evenly through a change of the clocks

    @classmethod
    def of(cls, given: Column) -> Frequency:
        times = as_times(given)
        times = replace(times, values=np.unique(times.values))
        if len(times) < 2:
            raise CoverfitError(
                f"The time column {times.name!r} has a single value, so it shows no periods. Give a history."
            )
        found = _of_dates(times) if times.kind == "date" else _of_numbers(times)
        ticks = np.unique(found._ticks(times))
        length = int(np.gcd.reduce(np.diff(ticks)))
        if np.mean(np.diff(ticks) == length) < FEWEST_NEIGHBOURS:
            raise CoverfitError(
                f"The values of {times.name!r} are not evenly spaced. Sum the rows by hour, day, week or "
                "month first, so that each series has one row for a period."
            )
        found = replace(found, length=length, phase=int(ticks[0] % length))
        return found._without_closed_hours(ticks) if found.unit == "microsecond" else found

    @property
    def noun(self) -> str:
        """What to call one period."""
        if self.unit == "month":
            return {1: "month", 3: "quarter", 12: "year"}.get(self.length, "period")
        lengths = LENGTHS.items() if self.unit == "microsecond" else ()
        return next((name for name, length in lengths if length == self.length), "period")

    @property
    def seasons(self) -> tuple[int, ...]:
        """The periods in a day, a week and a year: the two shortest of those that hold several."""
        if self.unit == "month":
            return (12 // self.length,) if self.length in (1, 2, 3, 4, 6) else ()
        if self.unit != "microsecond":
            return ()
        if WEEK % self.length:
            return tuple(year for year in [round(365.25 * DAY / self.length)] if 1 < year < 400)
        week = len(self.slots) or WEEK // self.length
        day = 1 if DAY % self.length else DAY // self.length
        if self.slots and day > 1:
            day = len({slot % day for slot in self.slots})
        return tuple(sorted({day, week, 52 * week} - {1}))[:2]

    def periods(self, given: Column) -> np.ndarray:
        """Each row's period. A time between two periods is refused."""
        times = as_times(given)
        dated = self.unit in ("month", "microsecond")
        if (times.kind == "date") != dated or (times.zone is None) != (self.zone is None):
            was = ("dates" if dated else "numbers") + (f" in {self.zone}" if self.zone else "")
            now = KIND_WORDS[times.kind] + (f" in {times.zone}" if times.zone else "")
            raise CoverfitError(
                f"The time column {times.name!r} held {was} in fitting and holds {now} now. Give it as it "
                "was in fitting."
            )
        periods, stray = np.divmod(self._ticks(times) - self.phase, self.length)
        if self.unit == "whole":
            stray = stray + times.floats() % 1
        if self.slots:
            weeks, slots = np.divmod(periods, WEEK // self.length)
            periods = weeks * len(self.slots) + np.searchsorted(self.slots, slots)
            stray = stray + ~np.isin(slots, self.slots)
        if len(off := np.flatnonzero(stray)):
            raise CoverfitError(
                f"Row {off[0]} (counting from 0) has {times.name!r} {times[off[:1]].texts()[0]}, which is no "
                f"{self.noun} like those of the fit. Correct it, or fit again with it."
            )
        return periods

    def times(self, name: str, periods: np.ndarray) -> Column:
        if self.slots:
            weeks, places = np.divmod(periods, len(self.slots))
            periods = weeks * (WEEK // self.length) + np.array(self.slots)[places]
        ticks = periods * self.length + self.phase
        if self.unit in ("whole", "fraction"):
            return Column(name, "number", ticks if self.unit == "whole" else ticks / NUMBER_TICKS)
        if self.unit == "month":
            months = (ticks + (self.into_month < 0)).astype("datetime64[M]")
            ticks = months.astype("datetime64[us]").view(np.int64) + self.into_month
        moments = clock = ticks.astype("datetime64[us]")
        for _ in range(0 if self.in_utc else 2):  # the second time with the offset of the moment itself
            moments = clock - (on_clock(moments, self.zone) - moments)
        return Column(name, "date", moments, zone=self.zone)

    def text(self, period: int) -> str:
        return str(self.times("", np.array([period])).texts()[0])

    def _ticks(self, times: Column) -> np.ndarray:
        if times.kind != "date":
            return np.rint(times.floats() * (1 if self.unit == "whole" else NUMBER_TICKS)).astype(np.int64)
        clock = times.values if self.in_utc else on_clock(times.values, self.zone)
        return (clock.astype("datetime64[M]") if self.unit == "month" else clock).astype(np.int64)

    def _without_closed_hours(self, ticks: np.ndarray) -> Frequency:
        """Days of the week and hours of the day that never have a row are no periods."""
        if DAY % self.length or self.in_utc:
            return self
        day, span = DAY // self.length, int(np.ptp(ticks))
        days, hours = np.divmod((ticks - self.phase) // self.length, day)
        days = np.unique(days % 7) if span >= FEWEST_WEEKS * WEEK else np.arange(7)
        hours = np.unique(hours) if span >= WEEK else np.arange(day)
        if len(days) * len(hours) == 7 * day:
            return self
        return replace(self, slots=tuple((days[:, None] * day + hours).ravel().tolist()))


def season_in(values: np.ndarray) -> tuple[int, ...]:
    """For periods without dates: the lag at which the changes of `(series, periods)` repeat most clearly."""
    changes = np.sign(np.diff(values[:: len(values) // 500 + 1, -2000:], axis=1))
    known, changes = np.isfinite(changes) & (changes != 0), np.nan_to_num(changes)
    lags = np.arange(2, min(LONGEST_FOUND_SEASON, changes.shape[1] // 2) + 1)
    pairs = np.array([np.count_nonzero(known[:, lag:] & known[:, :-lag]) + 1 for lag in lags])
    alike = np.array([np.sum(changes[:, lag:] * changes[:, :-lag]) for lag in lags]) / pairs
    clear = alike > np.maximum(3.5 / np.sqrt(pairs), SEASON_STRENGTH)
    # The changes of a smooth series are alike at every short lag, so a season must come after a trough.
    clear &= alike > np.minimum.accumulate(np.r_[np.mean(changes[:, 1:] * changes[:, :-1]), alike])[:-1] + 0.1
    if not clear.any():
        return ()
    best = int(lags[np.where(clear, alike, 0).argmax()])
    parts = clear & (best % lags == 0) & (alike > 0.8 * alike[best - 2])
    return (int(lags[parts.argmax()]),)


def _of_numbers(times: Column) -> Frequency:
    values = times.floats()
    if (values % 1).any():
        return Frequency("fraction", 1, 0)
    packed = 190_000 < values[0] < values[-1] < 220_000 and np.isin(values % 100, range(1, 54)).all()
    if packed or (19_000_000 < values[0] < values[-1] < 22_000_000 and (values % 100 <= 31).all()):
        raise CoverfitError(
            f"The values of {times.name!r}, such as {values[0]:.0f}, look like dates written as numbers, "
            "which leap at the end of a year. Convert them to dates."
        )
    return Frequency("whole", 1, 0)


def _of_dates(times: Column) -> Frequency:
    clock = on_clock(times.values, times.zone)
    months, steps = clock.astype("datetime64[M]"), np.diff(clock).view(np.int64)
    if steps.min() >= 25 * DAY and (steps % WEEK).any() and np.diff(months).astype(int).min() > 0:
        from_start, from_end = ((clock - each).view(np.int64) for each in (months, months + 1))
        at_end = np.median(from_start) >= 28 * DAY or np.ptp(from_end) < np.ptp(from_start)
        into = int(from_end.max() if at_end else from_start.min())
        return Frequency("month", 1, 0, into, zone=times.zone)
    # Round the clock, a change of the clocks would skip an hour or repeat one.
    hours = np.unique(clock.view(np.int64) % DAY)
    in_utc = (
        times.zone is not None and len(hours) > 2 and np.diff(hours, append=hours[0] + DAY).max() <= DAY / 24
    )
    return Frequency("microsecond", 1, 0, zone=times.zone, in_utc=bool(in_utc))
