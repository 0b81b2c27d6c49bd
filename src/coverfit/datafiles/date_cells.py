"""Dates and times of day as people write them."""

from __future__ import annotations

from datetime import timedelta

import polars as pl

from coverfit.datafiles.cells import TextCells
from coverfit.tables.encoding import OWN_OFFSET

MONTHS = "january february march april may june july august september october november december"
MONTH_NUMBERS = {
    name[:length]: str(number) for number, name in enumerate(MONTHS.split(), 1) for length in (3, 4, 9)
}
CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
DATE = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<first>\d{4}|\d\d?|[a-z]{3,9})[-/. ]+(?P<middle>\d\d?|[a-z]{3,9})[-/., ]+(?P<last>\d{4}|\d\d?)"
    rf"(?:(?:t|,? +){CLOCK} ?(?P<offset>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?)?$"
)
# The fields that hold the year, the month and the day.
ORDERS = {
    "day-first": ("last", "middle", "first"),
    "month-first": ("last", "first", "middle"),
    "year-first": ("first", "middle", "last"),
}
LATEST_SHORT_YEAR = 68  # as in POSIX, 68 is 2068 and 69 is 1969
MONTH_AS_YEARS = 27  # days from 1 to 28 or more, taken for years, lie so far apart
GAP = timedelta(hours=3)  # longer than any jump of daylight saving
SERIAL_1970 = 25_569
SERIAL_DAYS = (32_874, 54_789)  # 1990 to 2050


def clock_times(cells: TextCells) -> pl.Series:
    """Times of day, and null for every other cell."""
    fields = cells.text.str.to_lowercase().str.extract_groups(f"^{CLOCK}$").struct.unnest()
    return fields.select(_clock()).to_series()


def serial_dates(text: pl.Series) -> pl.Series:
    """A spreadsheet's days since 1899, as text of dates. Other cells, and unlikely years, give null."""
    days = text.str.extract(r"^(\d{5}([.,]\d+)?)$").str.replace(",", ".").cast(pl.Float64, strict=False)
    days = days.set(~days.is_between(*SERIAL_DAYS).fill_null(False), None)
    milliseconds = ((days - SERIAL_1970) * 86_400).round().cast(pl.Int64) * 1000
    return milliseconds.cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%d %H:%M:%S")


def are_packed_dates(text: pl.Series) -> bool:
    """Whether every cell is a day in the form 20240131."""
    days = text.str.extract(r"^((19|20)\d{6})$").str.to_date("%Y%m%d", strict=False)
    return 0 < days.count() == text.count()


class Dates:
    """A column's cells split into fields, and the day that each order of the fields would give."""

    def __init__(self, cells: TextCells) -> None:
        self.cells = cells
        is_dated = cells.layout.get("kind") == "date"
        self.serials = serial_dates(cells.text) if is_dated else cells.text.clear(len(cells.text))
        spelled = _spelled_out(self.serials.fill_null(cells.text))
        self.fields = spelled.str.extract_groups(DATE).struct.unnest()
        self.days = self.fields.select(**{order: _day(order) for order in ORDERS})

    def are_dates(self) -> bool:
        return self.cells.are_mostly(self.days.select(pl.coalesce(pl.all())).to_series().is_not_null())

    def read(self) -> pl.Series:
        if len(serial := self.serials.is_not_null().arg_true()):
            self.cells.note(
                f"has a spreadsheet's serial numbers, read as dates: {self.cells.text[serial[0]]} is "
                f"{self.serials[serial[0]].removesuffix(' 00:00:00')}."
                + (" --number changes that." if self.cells.is_new else "")
            )
        clock = pl.when(pl.col("hour").is_null()).then(pl.time(0)).otherwise(_clock())
        days = self.days[self._order()]
        moments = self.fields.select(pl.lit(days).dt.combine(clock, time_unit="us")).to_series()
        return self.cells.checked(self._placed(moments), "a date such as 2024-01-31 or 31/01/2024 18:30")

    def _order(self) -> str:
        cells, days = self.cells, self.days
        by_day, by_month = days["day-first"], days["month-first"]
        open_cells = by_day.ne_missing(by_month) | by_day.ne_missing(days["year-first"])
        if not open_cells.any():
            return "day-first"
        order = cells.table.options.dates
        if order is None:
            fitted = cells.layout.get("order")
            most = max(column.count() for column in days)
            possible = [column.name for column in days if column.count() == most]
            if len(possible) > 1 and fitted != "year-first" and self._starts_with_days():
                possible = [name for name in possible if name != "year-first"]
            order = fitted if fitted in possible else self._only(possible)
            if fitted not in (None, order):
                cells.note(f"has {order} dates, though they were {fitted} in fitting.")
        # Days such as 01/01 read alike either way, and must not settle the order for later files.
        if cells.table.options.dates or order == "year-first" or not by_day.equals(by_month):
            cells.layout["order"] = order
        return order

    def _starts_with_days(self) -> bool:
        """31/01/24 could be a day of 2031, unless the first field runs through a month and the last lags."""
        years = self.days["year-first"].dt.year().drop_nulls().sort()
        last_lags = self.fields["last"].n_unique() <= self.fields["first"].n_unique()
        return len(years) > 0 and years[-1] - years[0] >= MONTH_AS_YEARS and last_lags

    def _only(self, possible: list[str]) -> str:
        first, second = self.days[possible[0]], self.days[possible[-1]]
        differing = first.ne_missing(second).arg_true()
        if len(differing):
            position = differing[0]
            days = (first[position], second[position])
            readings = [f"{day:%d %B %Y}" if day else "a mistake" for day in days]
            options = " or ".join(f"--dates {order}" for order in possible)
            raise self.cells.error(position, f"may be {' or '.join(readings)}. Settle it with {options}.")
        return possible[0]

    def _placed(self, clocks: pl.Series) -> pl.Series:
        """The clock's reading is what features need. Only a fitted zone, or ordering, needs the instant."""
        layout = self.cells.layout
        minutes = self.fields.select(_offset_minutes()).to_series()
        if zone := layout.get("zone"):
            local = clocks.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
            if len(skipped := (local.is_null() & clocks.is_not_null() & minutes.is_null()).arg_true()):
                self.cells.note(
                    f"has {self.cells.text[skipped[0]]!r}, which the clocks of {zone} skipped. Such times "
                    "are read as if the clocks had not yet been put forward."
                )
                before = (clocks - GAP).dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
                local = local.fill_null(before + GAP)
            instants = _shifted(clocks, -minutes).dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
            if minutes.count() < clocks.count():
                self.cells.note(f"has no time zone, and is read as {zone} time, as in fitting.")
            return instants.fill_null(local)
        if layout.get("keeps_offsets") and minutes.count():  # as ISO 8601, for a forecaster's local clock
            offsets = self.fields["offset"].str.replace("^[a-z]+$", "+00:00")
            if len(bare := (offsets.is_null() & clocks.is_not_null()).arg_true()):
                raise self.cells.error(bare[0], "has no offset from UTC, and other dates have. Add it.")
            return clocks.dt.to_string("%Y-%m-%dT%H:%M:%S%.f") + offsets
        if layout.get("orders_rows") and minutes.count():
            offset = layout.setdefault("offset", minutes.drop_nulls()[0])
            return _shifted(clocks, (offset - minutes).fill_null(0))
        if minutes.count():
            layout["offset"] = OWN_OFFSET
        return clocks


def _spelled_out(text: pl.Series) -> pl.Series:
    """Months become their first day, and 20240131 and 31st become what `DATE` matches."""
    text = text.str.to_lowercase().str.replace(r"(\d)(st|nd|rd|th)\b", "${1}")
    text = text.str.replace(r"^(\d{4})(\d\d)(\d\d)$", "${1}-${2}-${3}")
    text = text.str.replace(r"^(\d{4}[-/]\d\d)$", "${1}-01")
    return text.str.replace(r"^([a-z]{3,9}[- ]\d{4})$", "1 ${1}")


def _day(order: str) -> pl.Expr:
    """The date in `order`. A cell that opens with a full year or names its month has only one reading."""

    def reading(order: str) -> pl.Expr:
        year, month, day = map(pl.col, ORDERS[order])
        number = year.cast(pl.Int32, strict=False)
        short = number + pl.when(number <= LATEST_SHORT_YEAR).then(2000).otherwise(1900)
        full = pl.when(year.str.len_bytes() == 2).then(short).when(year.str.len_bytes() == 4).then(number)
        return pl.concat_str(full, month.replace(MONTH_NUMBERS), day, separator="-")

    text = (
        pl.when(pl.col("first").str.contains(r"^\d{4}"))
        .then(reading("year-first"))
        .when(pl.col("first").str.contains("^[a-z]"))
        .then(reading("month-first"))
        .when(pl.col("middle").str.contains("^[a-z]"))
        .then(reading("day-first"))
        .otherwise(reading(order))
    )
    return text.str.to_date("%Y-%m-%d", strict=False)


def _clock() -> pl.Expr:
    hour, half = pl.col("hour").cast(pl.Int32, strict=False), pl.col("half")
    hour = pl.when(half.is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * (half == "pm"))
    second = pl.col("second").fill_null("00").str.replace(",", ".")
    return pl.concat_str(hour, "minute", second, separator=":").str.to_time("%H:%M:%S%.f", strict=False)


def _offset_minutes() -> pl.Expr:
    offset = pl.col("offset").str.replace("^[a-z]+$", "+00").str.replace(":", "").str.pad_end(5, "0")
    number = offset.cast(pl.Int64, strict=False)
    return number.sign() * (number.abs() // 100 * 60 + number.abs() % 100)


def _shifted(moments: pl.Series, minutes: pl.Series) -> pl.Series:
    return moments + (minutes * 60_000_000).cast(pl.Duration("us"))
