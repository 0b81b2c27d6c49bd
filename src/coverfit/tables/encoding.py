"""Tables to features: what is learned about each column in fitting, and applied ever after."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from coverfit.errors import BadRowsError, CoverfitError
from coverfit.tables import dates
from coverfit.tables.summaries import FEWEST_ROWS, outer_range, pooled
from coverfit.tables.table import KIND_WORDS, Column, Table, require_columns
from coverfit.tables.wild_values import are_wild
from coverfit.tables.words import frequent_words, spellings, word_counts
from coverfit.wording import in_full

MOST_COLUMNS = 20_000
MOST_CATEGORIES = 100_000  # per column; the less frequent values share code 0
COMMON_CATEGORIES = 1_000  # the most frequent have the first codes, and only they get flags or embeddings
FEWEST_ID_ROWS = 2  # among very many values, where the mean of two rows is worth having
FREE_TEXT = 0.2  # with this share of rare values, a text column is also read word by word
TYPICAL_VALUES = 64  # kept for each column; a wide table keeps an eighth of them
WIDE = 500
# Each calendar feature, with the number of days after which it repeats.
CYCLES = {"hour": 1, "weekday": 7, "day of month": 31, "day of year": 366}
# Over fewer turns, the rows before the tuning and calibration rows see a cycle only as a trend.
FEWEST_TURNS = 1.5
OWN_OFFSET = "own"  # in place of a number of minutes: each date is read on its own clock
UTC_YEAR = "year in UTC"  # a part that is taken from the instant, and not from the clock


@dataclass(frozen=True)
class Features:
    """All that a learner sees of a table."""

    numbers: np.ndarray  # (rows, number columns) float64 in their own units; NaN where missing
    categories: np.ndarray  # (rows, text columns) int32; 0 stands for a rare or unseen value
    cardinalities: tuple[int, ...]  # per text column, one more than its largest code

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray | slice) -> Features:
        return Features(self.numbers[rows], self.categories[rows], self.cardinalities)

    def with_numbers(self, *columns: np.ndarray) -> Features:
        """With more numbers in front, each `(rows,)` or `(rows, any number)`."""
        return replace(self, numbers=np.column_stack([*columns, self.numbers]))

    def without_columns(self) -> Features:
        return Features(self.numbers[:, :0], self.categories[:, :0], ())


@dataclass(frozen=True)
class FittedColumn:
    """What fitting learned about one input column."""

    name: str
    kind: str  # a key of `KIND_WORDS`
    parts: tuple[str, ...] = ()  # the number features that it gives: "" is the value itself; text gives words
    extremes: tuple[float, ...] = ()  # the finite values that stand in for -inf and inf
    zone: str | None = None  # the time zone whose calendar is used
    values: tuple[str | None, ...] | None = None  # the categories of codes 1, 2, ...; None if not a category
    rare_share: float = 0.0  # of the fitted rows, those with code 0
    offset: int | str | None = None  # for dates that had offsets: that of their clock, or OWN_OFFSET
    margins: tuple[float, ...] = ()  # how far beyond the extremes a number may lie by chance
    typical: tuple[float | str | None, ...] = ()  # each stands for an equal share of the rows

    def numbers(self, given: Column) -> list[np.ndarray]:
        if self.kind == "text":
            return list(word_counts(given, self.word_positions, len(self.parts)).T)
        if self.kind != "date":
            values = given.as_kind(self.kind).floats()
            # Wide tables and single rows spend most of their time here.
            is_plain = self.kind == "number" and not np.count_nonzero(np.isinf(values))
            return [values] if is_plain else self.parts_of(values)
        column = self.dates(given)
        clock = dates.as_floats(dates.on_clock(column.values, column.zone))
        clock = clock[0] if len(clock) == 1 else clock  # NumPy is several times as fast on a scalar
        return [
            dates.calendar(column.floats(), "year")
            if part == UTC_YEAR
            else dates.calendar(clock, part).reshape(-1)
            for part in self.parts
        ]

    def parts_of(self, values: np.ndarray) -> list[np.ndarray]:
        """The features of plain floats, with dates and times in seconds. An export traces this."""
        if self.kind == "date":
            moments = np.rint(values * 1e6)
            return [dates.calendar(moments, part) for part in self.parts]
        if self.extremes:
            low, high = self.extremes
            return [np.where(values == np.inf, high, np.where(values == -np.inf, low, values))]
        return [values / 3600 if self.kind == "time" else values]

    @cached_property
    def code_of(self) -> dict[str | None, int]:
        codes = {value: code for code, value in enumerate(self.values or (), start=1)}
        return {"": codes.get(None, 0), **codes}

    @cached_property
    def word_positions(self) -> dict[str, int]:
        return spellings(self.parts)

    def typical_column(self) -> Column:
        typical: Any = self.typical or [None]
        if self.kind == "text":
            return Column.of_text(self.name, typical)
        values = np.array(typical, np.float64)
        return Column(
            self.name,
            self.kind,
            values.astype("datetime64[us]") if self.kind == "date" else values,
            zone=self.zone,
        )

    def codes(self, given: Column) -> np.ndarray:
        return given.codes(self.code_of, 0, np.int32)

    def dates(self, given: Column) -> Column:
        """The dates in the time zone of fitting."""
        column = given.as_kind("date", own_clock=self.offset == OWN_OFFSET)
        if column.zone == self.zone or column.missing.all():
            return column
        if isinstance(self.offset, int):
            return replace(column, values=column.values + np.timedelta64(self.offset, "m"), zone=None)
        if self.offset == OWN_OFFSET:
            return replace(column, values=dates.on_clock(column.values, column.zone), zone=None)
        if column.zone is None or self.zone is None:
            raise CoverfitError(
                f"Column {self.name!r} had {_zone_words(self.zone)} in fitting and has "
                f"{_zone_words(column.zone)} now, so its hours cannot be compared. Give it as it was in "
                "fitting."
            )
        return replace(column, zone=self.zone)


@dataclass(frozen=True)
class Markers:
    """The values that stand for a missing one, such as -999, if the user has named any."""

    texts: tuple[str, ...] = ()  # in lower case
    numbers: tuple[float, ...] = ()

    @classmethod
    def of(cls, spellings: Sequence[str], decimal: str | None) -> Markers:
        numbers = []
        for spelling in spellings:
            with suppress(ValueError):
                numbers.append(float(spelling.replace(decimal or ".", ".")))
        return cls(tuple(spelling.lower() for spelling in spellings), tuple(numbers))

    def blanked(self, column: Column) -> Column:
        if column.kind == "text" and self.texts:
            marked = column.looked_up(lambda text: (text or "").strip().lower() in self.texts, bool)
            return replace(column, values=np.where(marked, -1, column.values))
        if (
            column.kind == "number"
            and self.numbers
            and (marked := np.isin(column.floats(), self.numbers)).any()
        ):
            return replace(column, values=np.where(marked, np.nan, column.values))
        return column


NO_MARKERS = Markers()


@dataclass(frozen=True)
class Encoder:
    """Turns tables into `Features`, matching columns by name."""

    fitted: tuple[FittedColumn, ...]
    markers: Markers = NO_MARKERS

    @classmethod
    def fit(cls, table: Table, time: str | None = None) -> Encoder:
        """`time` names the column that orders the rows. Dates then give cycles only, never a trend."""
        check_width(len(table.names))
        size = TYPICAL_VALUES if len(table.names) <= WIDE else TYPICAL_VALUES // 8
        fitted = []
        for column in table.columns.values():
            found = _fit_time(column) if column.name == time else _fit_column(column, trend=time is None)
            fitted.append(replace(found, typical=_typical(found, column, size)))
        return cls(tuple(fitted))

    def with_layout(self, layout: Mapping[str, Any]) -> Encoder:
        """Told how a command read the fitted file, the encoder reads frames alike: clocks and markers."""
        offsets = {name: column.get("offset") for name, column in layout["columns"].items()}
        fitted = tuple(replace(column, offset=offsets.get(column.name)) for column in self.fitted)
        return Encoder(fitted, Markers.of(layout.get("missing", ()), layout.get("decimal")))

    def blanked(self, table: Table) -> Table:
        """With missing values in place of the markers. Every table from a user passes through this."""
        if not self.markers.texts:
            return table
        read = (column for name, column in table.columns.items() if self.reads(name))
        return replace(
            table, columns=table.columns | {each.name: self.markers.blanked(each) for each in read}
        )

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.fitted)

    def reads(self, name: str) -> bool:
        return name in self._by_name

    def column(self, name: str) -> FittedColumn:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, FittedColumn]:
        return dict(zip(self.columns, self.fitted, strict=True))

    @cached_property
    def number_names(self) -> tuple[str, ...]:
        return tuple(
            f"{column.name} ({part})" if part else column.name
            for column in self.fitted
            for part in column.parts
        )

    @cached_property
    def categorical(self) -> list[FittedColumn]:
        return [column for column in self.fitted if column.values is not None]

    def transform(self, table: Table) -> Features:
        require_columns(table.names, self.columns)
        numbers = np.empty((len(table), len(self.number_names)))
        parts = (
            part
            for column in self.fitted
            if column.parts
            for part in column.numbers(table.column(column.name))
        )
        for position, part in enumerate(parts):
            numbers[:, position] = part
        categories = np.empty((len(table), len(self.categorical)), np.int32)
        for position, column in enumerate(self.categorical):
            categories[:, position] = column.codes(table.column(column.name))
        return Features(numbers, categories, self.cardinalities)

    @property
    def cardinalities(self) -> tuple[int, ...]:
        return tuple(len(column.values or ()) + 1 for column in self.categorical)

    def made_up(self, rows: int, seed: int = 0) -> Table:
        """A Latin hypercube: each column's typical values are spread evenly, and shuffled on their own."""
        random, columns = np.random.default_rng(seed), []
        for typical in (column.typical_column() for column in self.fitted):
            columns.append(typical[((random.permutation(rows) + 0.5) * len(typical) / rows).astype(int)])
        return Table.of(columns)

    def outside(self, table: Table) -> dict[str, tuple[int, str]]:
        """For each column with numbers clearly beyond the fitted ones: those rows, and what they have."""
        columns, lows, highs = self._ranges
        values = np.array([table.column(column.name).as_kind("number").floats() for column in columns])
        counts = ((values < lows) | (values > highs)).sum(1).tolist() if columns else []
        found = {}
        for column, rows in compress(zip(columns, counts, strict=True), counts):
            fitted = " to ".join(in_full(float(f"{end:.6g}")) for end in column.extremes)
            found[column.name] = rows, f"a value of {column.name!r} outside the fitted range, {fitted}"
        return found

    @cached_property
    def _ranges(self) -> tuple[list[FittedColumn], np.ndarray, np.ndarray]:
        """The number columns, and the least and the largest values `(columns, 1)` that chance explains."""
        columns = [column for column in self.fitted if column.margins and column.parts]
        lows = [[column.extremes[0] - column.margins[0]] for column in columns]
        highs = [[column.extremes[1] + column.margins[1]] for column in columns]
        return columns, np.array(lows), np.array(highs)

    def times(self, table: Table, name: str) -> Column:
        """The time column, if it is of the kind that it had in fitting."""
        fitted, given = self.column(name), table.column(name)
        if given.kind not in (fitted.kind, "text", "empty"):
            raise CoverfitError(
                f"The time column {name!r} held {KIND_WORDS[fitted.kind]} in fitting and holds "
                f"{KIND_WORDS[given.kind]} now, so the rows cannot be put in order. Give it as it was in "
                "fitting."
            )
        return as_times(fitted.dates(given) if fitted.kind == "date" else given.as_kind(fitted.kind))


def exceeds_chance(mask: np.ndarray, share: float) -> bool:
    """Whether clearly more rows are marked than their `share` in fitting foretold."""
    expected = share * len(mask)
    most = 2 * expected + 4 * math.sqrt(expected) + FEWEST_ROWS - 1 if expected else 0
    return bool(np.count_nonzero(mask) > most)


def check_width(columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise CoverfitError(f"Got {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Drop some.")


def as_times(column: Column) -> Column:
    """The one reading of a column that orders rows: dates, or else numbers, with none missing."""
    times = column.as_kind("date") if column.kind in ("text", "boolean") else column
    if len(missing := np.flatnonzero(~np.isfinite(times.floats()))):
        raise BadRowsError("time", "missing", int(missing[0]), len(missing), len(times))
    if times.kind in ("time", "duration"):  # model files hold these in nanoseconds and in microseconds
        return Column(times.name, "number", np.rint(times.values * (1e9 if times.kind == "time" else 1e6)))
    return replace(times, values=times.floats()) if times.values.dtype == object else times


def _fit_time(given: Column) -> FittedColumn:
    times = as_times(given)
    return _fit_date(times, trend=False) if times.kind == "date" else FittedColumn(given.name, given.kind)


def _fit_column(column: Column, trend: bool) -> FittedColumn:
    if column.missing.all():
        return FittedColumn(column.name, "empty")
    column = column.as_kind(column.quantity_kind() or column.kind)
    if column.kind == "text":
        with suppress(CoverfitError, ValueError):
            # Most text is no date, and its first word shows that at no cost.
            dates.parse_date(next(filter(None, map(str.strip, column.words)), ""))
            return _fit_date(column.as_kind("date"), trend)
        return _fit_text(column)
    if column.kind == "date":
        return _fit_date(column, trend)
    if column.kind == "number":
        return _fit_number(column)
    part = {"boolean": "", "time": "hour", "duration": "seconds"}.get(column.kind, "bytes")
    return FittedColumn(column.name, column.kind, (part,))


def _fit_number(column: Column) -> FittedColumn:
    values = column.floats()
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return FittedColumn(column.name, "number", ("",), (-1.0, 1.0))
    ordinary = values[~are_wild(values)]
    depth = min(10, len(ordinary) - 1)
    # Even in an exponential tail, hardly a new row passes the extreme by twice the span of the last ten.
    slack = 0.02 * (float(ordinary[-1]) - float(ordinary[0]))
    margins = (
        2 * (float(ordinary[depth]) - float(ordinary[0])) + slack,
        2 * (float(ordinary[-1]) - float(ordinary[-1 - depth])) + slack,
    )
    return FittedColumn(column.name, "number", ("",), outer_range(values), margins=margins)


def _fit_date(column: Column, trend: bool) -> FittedColumn:
    clock = dates.as_floats(dates.on_clock(column.values[~column.missing], column.zone))
    parts = [*CYCLES, "year"]
    if not trend:
        parts = [
            part for part, period in CYCLES.items() if np.ptp(clock) / dates.DAY >= FEWEST_TURNS * period
        ]
    varying = (part for part in parts if np.ptp(dates.calendar(clock, part)))
    return FittedColumn(column.name, "date", tuple(varying), zone=column.zone)


def _fit_text(column: Column) -> FittedColumn:
    counts = column.counts()
    frequent = [value for value, rows in counts.items() if rows >= FEWEST_ROWS]
    if len(frequent) >= COMMON_CATEGORIES:
        frequent = [value for value, rows in counts.items() if rows >= FEWEST_ID_ROWS]
    kept = sorted(frequent, key=lambda value: (-counts[value], value or ""))[:MOST_CATEGORIES]
    common, others = kept[:COMMON_CATEGORIES], kept[COMMON_CATEGORIES:]
    values = (*sorted(common, key=lambda value: (value is None, value)), *others)
    rare_share = 1 - sum(counts[value] for value in kept) / len(column)
    words = tuple(frequent_words(counts)) if rare_share >= FREE_TEXT else ()
    return FittedColumn(column.name, "text", words, values=values, rare_share=rare_share)


def _typical(fitted: FittedColumn, column: Column, size: int) -> tuple[float | str | None, ...]:
    """Summaries at evenly spaced ranks. Text gives only values and words that the encoder stores anyway."""
    places = (np.arange(size) + 0.5) / size
    if fitted.kind != "text":
        values = np.sort(column.as_kind(fitted.kind).floats()[:: len(column) // 100_000 + 1])
        values = values[~are_wild(values)].clip(*fitted.extremes or (-np.inf, np.inf))
        values = pooled(values, (places * len(values)).astype(int))
        return tuple(None if math.isnan(value) else value for value in values.tolist())
    if fitted.parts:
        shares = np.mean(fitted.numbers(column[:: len(column) // 10_000 + 1]), 1)
        held = np.random.default_rng(0).permuted(places < shares[:, None], axis=1)
        return tuple(" ".join(np.array(fitted.parts)[words]) for words in held.T)
    counts = np.bincount(fitted.codes(column))[1:].cumsum()
    return (
        tuple(fitted.values[code] for code in np.searchsorted(counts, places * counts[-1]))
        if fitted.values
        else ("",)
    )


def _zone_words(zone: str | None) -> str:
    return "no time zone" if zone is None else f"the time zone {zone}"
