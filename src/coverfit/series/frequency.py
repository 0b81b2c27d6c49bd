"""The periods of a history: their length, which of them exist, and the seasons that they repeat in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.series.clocks import from_clock, zone_of_offsets, zone_of_shifts
from coverfit.series.spellings import first_days, spelling_of
from coverfit.tables.dates import DAY as FLOAT_DAY
from coverfit.tables.dates import DAYS_PER_YEAR, on_clock
from coverfit.tables.encoding import as_times
from coverfit.tables.table import KIND_WORDS, Column
from coverfit.wording import counted, row_names, setting

DAY = int(FLOAT_DAY)
WEEK = 7 * DAY
MONDAY = 4 * DAY  # the first of 1970
NUMBER_TICKS = 1_000_000  # in 1, for a time column with fractions
LENGTHS = {"week": WEEK, "day": DAY, "hour": DAY // 24, "minute": 60_000_000, "second": 1_000_000}
MONTHS = {"month": 1, "quarter": 3, "year": 12}
PERIODS = ("minute", "hour", "day", "week", *MONTHS)
WEEKDAYS = ("Thu", "Fri", "Sat", "Sun", "Mon", "Tue", "Wed")  # from 1 January 1970
WORKDAYS = "Mon Tue Wed Thu Fri"
FISCAL_YEARS = ((4, 4, 5) * 4, (4, 5, 4) * 4, (5, 4, 4) * 4, (13,) * 4, (4,) * 13)  # weeks in each period
FEWEST_NEIGHBOURS = 0.1  # the part of the times that must lie one period after another
FEWEST_WEEKS = 4  # that show a day of the week to be always closed
MOST_STRAYS = 3  # rows; more of them are taken to be meant
MOST_MOVED = 0.2  # of the dates, which holidays may move off a rule for months
LONGEST_FOUND_SEASON = 60
SEASON_STRENGTH = 0.15


@dataclass(frozen=True)
class Frequency:
    """Numbers the periods, by the local clock. A period is `length` ticks of the `unit`."""

    unit: str  # "microsecond", "month", "half month", "fiscal"; for numbers, "whole" or "fraction"
    length: int = 1
    phase: int = 0  # the tick at which period 0 starts
    into_month: int = 0  # microseconds from a month's start to its time; negative from its end
    slots: tuple[int, ...] = ()  # the periods of a week that exist, if some never do
    zone: str | None = None  # that of the column
    in_utc: bool = False  # the times run evenly through a change of the clocks
    local: str | None = None  # the zone of the clock, for a column in UTC or with bare offsets
    second_half: int = 0  # as `into_month`, for the second of two periods in a month
    roll: tuple[str, ...] = ()  # a direction and weekdays, as `np.busday_offset` takes them
    weeks: tuple[int, ...] = ()  # from the start of a fiscal year to that of each of its periods
    spelling: str | None = None  # what a value such as 202405 stands for
    sums: bool = False  # a period takes the sum of all rows within it

    @classmethod
    def of(cls, given: Column, period: str | None = None) -> Frequency:
        """The calendar that most rows keep to, or else that of `period`. `periods` names the other rows."""
        spelling = spelling_of(given)
        times = as_times(first_days(given, spelling) if spelling else given)
        values, rows = np.unique(times.values, return_counts=True)
        times = replace(times, values=values)
        if len(times) < 2:
            raise CoverfitError(
                f"The time column {times.name!r} has a single value, so it shows no periods. Give a history."
            )
        base = cls("microsecond", zone=times.zone, spelling=spelling)
        if times.kind != "date":
            base = cls("fraction" if (times.floats() % 1).any() else "whole")
        elif given.kind == "text" and times.zone:
            base = replace(base, local=zone_of_offsets(given))
        if base.unit == "microsecond" and base.clock in (None, "UTC"):
            base = replace(base, local=zone_of_shifts(values))
        found = base._of_rows(times, rows) if period is None else base._summing(period, times.name)
        if found is None:
            raise CoverfitError(
                f"The values of {times.name!r} are not evenly spaced. If the rows are single orders or "
                f"events, sum them with {setting('period', 'week')}, or by hour, day or month."
            )
        return found._without_closed_hours(times, rows) if found.unit == "microsecond" else found

    @property
    def clock(self) -> str | None:
        """The zone in which periods are evenly spaced."""
        return None if self.in_utc else self.local or self.zone

    @property
    def dated(self) -> bool:
        return self.unit not in ("whole", "fraction")

    @property
    def noun(self) -> str:
        """What to call one period."""
        lengths = {"microsecond": LENGTHS, "month": MONTHS}.get(self.unit, {})
        if self.unit in ("fiscal", "half month"):
            return {4: "quarter", 12: "month"}.get(self._in_a_year, "period")
        return next((name for name, length in lengths.items() if length == self.length), "period")

    @property
    def seasons(self) -> tuple[int, ...]:
        """The periods in a day, a week and a year: the two shortest of those that hold several."""
        if not self.dated:
            return ()
        if self.unit != "microsecond":
            periods, rest = divmod(self._in_a_year, self.length)
            return (periods,) if periods > 1 and not rest else ()
        if WEEK % self.length:
            return tuple(year for year in [round(365.25 * DAY / self.length)] if 1 < year < 400)
        week = len(self.slots) or WEEK // self.length
        day = 1 if DAY % self.length else DAY // self.length
        if self.slots and day > 1:
            day = len({slot % day for slot in self.slots})
        return tuple(sorted({day, week, 52 * week} - {1}))[:2]

    def read(self, given: Column, source: str = "X") -> Column:
        """A column of the argument `source` as dates or numbers, like those of the fit."""
        if self.dated and given.kind != "date":
            is_iso = given.kind == "text" and given.words[0].count("-") > 1
            if not is_iso and (spelling := self.spelling or spelling_of(given)):
                given = first_days(given, spelling, source)
        times = as_times(given)
        is_fine = self.unit == "microsecond" and self.length <= LENGTHS["hour"]
        if given.kind == "text" and times.zone and "Etc/" in str(self.clock) and not is_fine:
            # The fit saw one offset, so it could not know that the clocks change.
            times = replace(
                times, values=from_clock(given.as_kind("date", own_clock=True).values, self.clock)
            )
        if (times.kind == "date") != self.dated or (times.zone is None) != (self.zone is None):
            was = ("dates" if self.dated else "numbers") + (f" in {self.zone}" if self.zone else "")
            now = KIND_WORDS[times.kind] + (f" in {times.zone}" if times.zone else "")
            raise CoverfitError(
                f"The time column {times.name!r} held {was} in fitting and holds {now} now. Give it as it "
                "was in fitting."
            )
        return times

    def periods(self, given: Column, source: str = "X") -> np.ndarray:
        """Each row's period. A time between two periods, or in one that is closed, is refused."""
        times = self.read(given, source)
        periods, stray = self._placed(times)
        if self.slots:
            weeks, slots = np.divmod(periods, WEEK // self.length)
            periods = weeks * len(self.slots) + np.searchsorted(self.slots, slots)
            stray = stray | ~np.isin(slots, self.slots)
        if len(off := np.flatnonzero(stray)):
            time = times[off[:1]]
            day = f", a {on_clock(time.values, self.clock).item():%A}" if self.dated else ""
            others = f" ({counted(len(off), 'such row')} in all)" * (len(off) > 1)
            raise CoverfitError(
                f"{row_names(off[:1], source)} has {times.name!r} {time.texts()[0]}{day}, which is no "
                f"{self.noun} like those of the history{others}. Correct it or leave it out. If the calendar "
                f"has changed, fit again, perhaps with a longer {setting('period')}."
            )
        return periods

    def starts(self, periods: np.ndarray) -> np.ndarray:
        """What the clock shows at these periods; for a column of numbers, the numbers."""
        if self.slots:
            weeks, places = np.divmod(periods, len(self.slots))
            periods = weeks * (WEEK // self.length) + np.array(self.slots)[places]
        ticks = periods * self.length + self.phase
        if not self.dated:
            return ticks if self.unit == "whole" else ticks / NUMBER_TICKS
        return ticks.astype("datetime64[us]") if self.unit == "microsecond" else self._by_rule(ticks)

    def times(self, name: str, periods: np.ndarray, fold: int = 0) -> Column:
        if not self.dated:
            return Column(name, "number", self.starts(periods))
        return Column(name, "date", from_clock(self.starts(periods), self.clock, fold), zone=self.zone)

    def occurrences(self, periods: np.ndarray) -> np.ndarray:
        """1 for each period, but 0 if the clocks skip it as they go forward, and 2 if they repeat it."""
        if self.unit != "microsecond" or self.length >= DAY or self.clock is None:
            return np.ones(len(periods), np.int64)
        first, second = (self.times("", periods, fold).values.view(np.int64) for fold in (0, 1))
        return 1 + np.sign(second - first) * (np.abs(second - first) >= self.length)

    def text(self, period: int) -> str:
        """As the local clock shows it."""
        start = self.starts(np.array([period]))
        shown = Column("", "date" if self.dated else "number", start, zone=self.zone if self.in_utc else None)
        return str(shown.texts()[0])

    @property
    def _in_a_year(self) -> int:
        """Ticks, for a unit that is part of a year."""
        return {"month": 12, "half month": 24}.get(self.unit, len(self.weeks))

    def _by_rule(self, ticks: np.ndarray) -> np.ndarray:
        """The dates of months or their like: a day of the month or year, rolled to one of some weekdays."""
        cycles, places = np.divmod(ticks, len(self.weeks) or self._in_a_year // 12)
        into = np.where(places * (self.unit == "half month"), self.second_half, self.into_month)
        days, time = np.divmod(into, DAY)
        if self.unit != "fiscal":
            first, following = ((cycles + each).astype("datetime64[M]").astype("M8[D]") for each in (0, 1))
            days = np.minimum(np.where(days < 0, following, first) + days, following - 1)
        elif self.roll:  # so a year has a 53rd week now and then
            days = cycles.astype("datetime64[Y]").astype("datetime64[D]") + days
        else:
            days = (364 * cycles + days).astype("datetime64[D]")
        if self.roll:
            direction: Any = self.roll[0]
            days = np.busday_offset(days, 0, direction, self.roll[1])
        if self.weeks:
            days = days + 7 * np.array(self.weeks)[places]
        return days.astype("datetime64[us]") + time

    def _ticks(self, times: Column) -> np.ndarray:
        if not self.dated:
            return np.rint(times.floats() * (1 if self.unit == "whole" else NUMBER_TICKS)).astype(np.int64)
        clock = on_clock(times.values, self.clock)
        if self.unit in ("month", "microsecond"):
            return (clock.astype("datetime64[M]") if self.unit == "month" else clock).astype(np.int64)
        year = DAY * (364 if self.weeks and not self.roll else DAYS_PER_YEAR)
        nearest = (clock.view(np.int64) - self.into_month) / year * self._in_a_year
        return np.rint(nearest).astype(np.int64)

    def _placed(self, times: Column) -> tuple[np.ndarray, np.ndarray]:
        """Each time's period, with the closed ones counted, and whether it lies between two."""
        periods, rest = np.divmod(self._ticks(times) - self.phase, self.length)
        if self.unit == "whole":
            rest = rest + times.floats() % 1
        if self.unit == "microsecond" and self.clock and not self.sums and rest.any():
            # Where the clocks skip midnight, that day starts at 01:00.
            off = np.flatnonzero(rest)
            starts = replace(self, slots=()).times("", periods[off]).values
            rest[off] = starts != times.values[off]
        return periods, (rest != 0) & (not self.sums)

    def _summing(self, period: str, name: str) -> Frequency:
        if not self.dated:
            raise CoverfitError(f"{setting('period')} needs dates, and {name!r} holds numbers. Leave it out.")
        if period in MONTHS:
            return replace(self, unit="month", length=MONTHS[period], sums=True)
        return replace(self, length=LENGTHS[period], phase=MONDAY % LENGTHS[period], sums=True)

    def _of_rows(self, times: Column, rows: np.ndarray) -> Frequency | None:
        """The simplest calendar with the fewest stray rows. `rows` has the number at each of the `times`."""
        clocks = [self, replace(self, in_utc=True)] if self.clock else [self]
        spaced = filter(None, (each._spaced(times, rows) for each in clocks))
        even = min(spaced, key=lambda each: rows[each._placed(times)[1]].sum(), default=None)
        if not self.dated or (step := np.median(np.diff(times.values)) / np.timedelta64(1, "D")) < 12:
            return even
        # A few months may be of one length, but then it is not a number of weeks.
        if even and even.length % WEEK == 0 and (step < 25 or not even._placed(times)[1].any()):
            return even
        shown = Column(times.name, "date", on_clock(times.values, self.clock))
        rules = list(replace(self, zone=None, local=None)._rules(shown.values, step))
        moved = np.array([rows[each._by_rule(each._ticks(shown)) != shown.values].sum() for each in rules])
        rule = rules[moved.argmin()]
        if even and moved.min() > 0 and rows[even._placed(times)[1]].sum() <= moved.min():
            return even
        if moved.min() > MOST_MOVED * rows.sum() and rule.unit != "month":  # any day may stand for a month
            return None
        found = rule._spaced(shown, rows)
        return found and replace(found, zone=self.zone, local=self.local)

    def _rules(self, clock: np.ndarray, step: float) -> Iterator[Frequency]:
        """The calendars to try for dates that lie about `step` days apart, the simplest first."""
        days, times = np.divmod(clock.view(np.int64), DAY)
        time, weekday = _most_common(times), WEEKDAYS[_most_common(days % 7)]
        rolls = [(), ("backward", WORKDAYS), ("forward", WORKDAYS)]
        if step < 25:
            halves = [(14, -1), *((day, day + apart) for day in range(15) for apart in (14, 15))]
            for roll, half in product(rolls, halves):
                first, second = (day * DAY + time for day in half)
                yield replace(self, unit="half month", into_month=first, second_half=second, roll=roll)
            return
        for roll, day in product(
            [*rolls, ("backward", weekday), ("forward", weekday)], [0, -1, *range(1, 30)]
        ):
            yield replace(self, unit="month", into_month=day * DAY + time, roll=roll)
        if np.mean(np.diff(days) % 7 == 0) < 1 - MOST_MOVED:
            return
        latest = clock[-16:-1].astype("datetime64[D]")
        in_year = (latest - latest.astype("datetime64[Y]")).astype(int)
        starts: list[tuple[tuple[str, ...], int]] = [((), day) for day in latest.astype(int) % 364]
        starts += [(("forward", weekday), day - early) for early in (3, 4, 2, 5, 1, 6, 0) for day in in_year]
        for (roll, day), lengths in product(starts, FISCAL_YEARS):
            weeks = tuple(np.cumsum([0, *lengths[:-1]]).tolist())
            yield replace(self, unit="fiscal", into_month=int(day) * DAY + time, roll=roll, weeks=weeks)

    def _spaced(self, times: Column, rows: np.ndarray) -> Frequency | None:
        """With the most common step, if all but a few rows keep to it, and otherwise with one that all do."""
        ticks = self._ticks(times)
        if not len(steps := np.diff(np.unique(ticks))):
            return None
        length = _most_common(steps)
        usual = replace(self, length=length, phase=_most_common(ticks % length))
        if rows[usual._placed(times)[1]].sum() <= max(min(MOST_STRAYS, rows.sum() / 10), rows.sum() / 100):
            return usual
        length = int(np.gcd.reduce(steps))
        if np.mean(steps == length) < FEWEST_NEIGHBOURS:
            return None
        return replace(self, length=length, phase=int(ticks[0] % length))

    def _without_closed_hours(self, times: Column, rows: np.ndarray) -> Frequency:
        """Days of the week and hours of the day that have no row, or only a stray one, are no periods."""
        if DAY % self.length or self.in_utc:
            return self
        periods, day = self._placed(times)[0], DAY // self.length
        span = int(np.ptp(periods)) * self.length

        def opened(places: np.ndarray) -> np.ndarray:
            places, codes = np.unique(places, return_inverse=True)
            counts = np.bincount(codes, rows)
            stray = counts <= min(MOST_STRAYS, np.median(counts) / FEWEST_WEEKS / 2)
            return places[~stray] if counts[stray].sum() <= MOST_STRAYS else places

        days = opened(periods // day % 7) if span >= FEWEST_WEEKS * WEEK else np.arange(7)
        hours = np.unique(periods % day) if self.sums else opened(periods % day)  # a late order is no slip
        hours = hours if span >= WEEK else np.arange(day)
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


def _most_common(values: np.ndarray) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])
