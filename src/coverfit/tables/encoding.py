"""Frames to features: what is learned about each column in fitting, and applied ever after."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError
from coverfit.tables.columns import OWN_OFFSET, as_kind, as_text, kind_of, require_columns
from coverfit.tables.features import Features

MOST_COLUMNS = 20_000
MOST_CATEGORIES = 1_000  # per column; the less frequent values share code 0
FEWEST_ROWS = 3  # a value seen less often teaches little, and storing it would copy a training row
DAYS_PER_YEAR = 365.2425
NANOSECONDS_PER_HOUR = 3.6e12
# Each calendar feature, with the number of days after which it repeats.
CYCLES = {"hour": 1, "weekday": 7, "day of month": 31, "day of year": 366}
# Over fewer turns, the rows before the tuning and calibration rows see a cycle only as a trend.
FEWEST_TURNS = 1.5


@dataclass(frozen=True)
class Column:
    """What fitting learned about one input column."""

    name: str
    kind: str  # a key of `columns.KIND_WORDS`
    parts: tuple[str, ...] = ()  # the number features that it gives; "" is the value itself
    extremes: tuple[float, ...] = ()  # the finite values that stand in for -inf and inf
    zone: str | None = None  # the time zone whose calendar is used
    values: tuple[str | None, ...] | None = None  # the categories of codes 1, 2, ...; None if not a category
    rare_share: float = 0.0  # of the fitted rows, those with code 0
    offset: int | str | None = None  # for dates that had offsets: that of their clock, or OWN_OFFSET

    def numbers(self, given: pl.Series) -> list[pl.Series]:
        if self.kind == "date":
            dates = self.dates(given)
            return [_calendar(dates, part) for part in self.parts]
        column = as_kind(given, self.kind)
        if self.kind == "time":
            return [column.to_physical() / NANOSECONDS_PER_HOUR]
        if self.kind == "duration":
            return [column.dt.total_seconds(fractional=True)]
        if self.extremes and column.is_infinite().any():
            return [column.replace([-math.inf, math.inf], list(self.extremes))]
        return [column]

    def codes(self, given: pl.Series) -> np.ndarray:
        codes = {value: code for code, value in enumerate(self.values or (), start=1)}
        missing = codes.pop(None, 0)
        text = as_text(given)
        found = text.cast(pl.Enum(list(map(str, codes))), strict=False).to_physical().cast(pl.Int32) + 1
        return np.where(text.is_null().to_numpy(), missing, found.fill_null(0).to_numpy())

    def dates(self, given: pl.Series) -> pl.Series:
        """The dates on the clock of fitting."""
        if self.offset == OWN_OFFSET and kind_of(given) == "text":
            given = given.cast(pl.String).str.replace(r"(:[\d.]+)(Z|[+-][\d:]+)\s*$", "${1}")
        column = as_kind(given, "date")
        zone = _zone(column)
        if zone == self.zone or column.null_count() == len(column):
            return column
        if isinstance(self.offset, int):
            return column.dt.convert_time_zone("UTC").dt.replace_time_zone(None) + timedelta(
                minutes=self.offset
            )
        if self.offset == OWN_OFFSET:
            return column.dt.replace_time_zone(None)
        if zone is None or self.zone is None:
            raise CoverfitError(
                f"Column {self.name!r} had {_zone_words(self.zone)} in fitting and has {_zone_words(zone)} "
                "now, so its hours cannot be compared. Give it as it was in fitting."
            )
        return column.dt.convert_time_zone(self.zone)


@dataclass(frozen=True)
class Encoder:
    """Turns frames into `Features`, matching columns by name."""

    fitted: tuple[Column, ...]

    @classmethod
    def fit(cls, frame: pl.DataFrame, time: str | None = None) -> Encoder:
        """`time` names the column that orders the rows. Dates then give cycles only, never a trend."""
        check_columns(frame.columns)
        require_columns(frame.columns, [] if time is None else [time])
        return cls(
            tuple(
                _fit_time(column) if column.name == time else _fit_column(column, trend=time is None)
                for column in frame.iter_columns()
            )
        )

    def with_offsets(self, offsets: Mapping[str, int | str | None]) -> Encoder:
        """Told which clock a file's dates were put on, the encoder can put zoned dates on it too."""
        return Encoder(tuple(replace(column, offset=offsets.get(column.name)) for column in self.fitted))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.fitted)

    @property
    def number_names(self) -> tuple[str, ...]:
        return tuple(
            f"{column.name} ({part})" if part else column.name
            for column in self.fitted
            for part in column.parts
        )

    @property
    def category_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self._categorical)

    @property
    def category_values(self) -> tuple[tuple[str, ...], ...]:
        """Per category column, a readable name for each code."""
        return tuple(
            ("(other)", *("(missing)" if value is None else value for value in column.values or ()))
            for column in self._categorical
        )

    @property
    def _categorical(self) -> list[Column]:
        return [column for column in self.fitted if column.values is not None]

    def transform(self, frame: pl.DataFrame) -> Features:
        require_columns(frame.columns, self.columns)
        numbers = np.empty((frame.height, len(self.number_names)))
        parts = (
            part for column in self.fitted if column.parts for part in column.numbers(frame[column.name])
        )
        for position, part in enumerate(parts):
            numbers[:, position] = part.to_numpy()
        categories = np.empty((frame.height, len(self._categorical)), np.int32)
        for position, column in enumerate(self._categorical):
            categories[:, position] = column.codes(frame[column.name])
        return Features(numbers, categories, tuple(map(len, self.category_values)))

    def unseen(self, frame: pl.DataFrame) -> dict[str, int]:
        """The rows with unknown categories, for each column that has clearly more than fitting foretold."""
        require_columns(frame.columns, self.category_names)
        found = {}
        for column in self._categorical:
            rows = int((column.codes(frame[column.name]) == 0).sum())
            # Rare values are not stored, so they look unseen: allow for their share, and for chance.
            expected = column.rare_share * frame.height
            if rows > (2 * expected + 4 * math.sqrt(expected) + FEWEST_ROWS - 1 if expected else 0):
                found[column.name] = rows
        return found

    def state(self) -> dict[str, Any]:
        return {"columns": [_recast(asdict(column), tuple, list) for column in self.fitted]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Encoder:
        return cls(tuple(Column(**_recast(column, list, tuple)) for column in state["columns"]))


def check_columns(names: Sequence[str]) -> None:
    if len(names) > MOST_COLUMNS:
        raise CoverfitError(f"Got {len(names):,} columns, and the limit is {MOST_COLUMNS:,}. Drop some.")
    for name in names:
        if name.startswith("^") and name.endswith("$"):
            raise CoverfitError(f"Polars takes the column name {name!r} for a pattern. Rename the column.")


def time_values(frame: pl.DataFrame, column: str) -> np.ndarray:
    """Sortable times: datetime64[us] for dates (UTC where they have a zone), otherwise numbers."""
    require_columns(frame.columns, [column])
    times = _as_times(frame[column])
    missing = times.is_null()
    if times.dtype.is_float():
        missing |= ~times.is_finite().fill_null(False)
    if missing.any():
        raise CoverfitError(
            f"The time column {column!r} is missing in {missing.sum():,} of {len(times):,} rows; the "
            f"first is row {missing.arg_true()[0]}, counting from 0. Drop those rows or fill them in."
        )
    if kind_of(times) == "date":
        return times.to_numpy().astype("datetime64[us]")
    return (times.cast(pl.Float64) if times.dtype == pl.Decimal else times.to_physical()).to_numpy()


def _as_times(column: pl.Series) -> pl.Series:
    if kind_of(column) not in ("text", "boolean"):
        return column
    return as_kind(column, "date")


def _fit_time(given: pl.Series) -> Column:
    column = _as_times(given)
    kind = kind_of(column)
    return _fit_date(column, trend=False) if kind == "date" else Column(column.name, kind)


def _fit_column(column: pl.Series, trend: bool) -> Column:
    kind = kind_of(column)
    if kind == "text":
        return _fit_text(as_text(column))
    if kind == "date":
        return _fit_date(column, trend)
    if kind == "number":
        values = as_kind(column, kind).to_numpy()
        finite = values[np.isfinite(values)]
        extremes = (float(finite.min()), float(finite.max())) if len(finite) else (-1.0, 1.0)
        return Column(column.name, kind, ("",), extremes)
    parts = {"boolean": ("",), "time": ("hour",), "duration": ("seconds",), "empty": ()}
    return Column(column.name, kind, parts[kind])


def _fit_date(column: pl.Series, trend: bool) -> Column:
    parts = [*CYCLES, "year"]
    if not trend:
        days = np.ptp(_calendar(column, "year").drop_nulls().to_numpy()) * DAYS_PER_YEAR
        parts = [part for part, period in CYCLES.items() if days >= FEWEST_TURNS * period]
    varying = (part for part in parts if (values := _calendar(column, part)).min() != values.max())
    return Column(column.name, "date", tuple(varying), zone=_zone(column))


def _fit_text(text: pl.Series) -> Column:
    counts = text.alias("value").value_counts(name="rows").filter(pl.col("rows") >= FEWEST_ROWS)
    kept = counts.sort("rows", "value", descending=[True, False]).head(MOST_CATEGORIES)
    values = tuple(kept["value"].sort(nulls_last=True))
    return Column(text.name, "text", values=values, rare_share=1 - int(kept["rows"].sum()) / len(text))


def _calendar(dates: pl.Series, part: str) -> pl.Series:
    calendar = (dates.cast(pl.Datetime("us")) if dates.dtype == pl.Date else dates).dt
    if part == "hour":
        return calendar.time().to_physical() / NANOSECONDS_PER_HOUR
    if part == "year":
        return 1970 + calendar.epoch("us") / (86_400e6 * DAYS_PER_YEAR)
    if part == "weekday":
        return calendar.weekday()
    return calendar.day() if part == "day of month" else calendar.ordinal_day()


def _zone(dates: pl.Series) -> str | None:
    return getattr(dates.dtype, "time_zone", None)


def _zone_words(zone: str | None) -> str:
    return "no time zone" if zone is None else f"the time zone {zone}"


def _recast(fields: dict[str, Any], old: type, new: type) -> dict[str, Any]:
    return {name: new(value) if isinstance(value, old) else value for name, value in fields.items()}
