"""Rows as columns of NumPy values, and the conversions between kinds that lose nothing."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.tables import dates
from coverfit.units.notation import TIMEDELTA, Notation
from coverfit.units.quantities import EXAMPLES, KINDS, Quantities, UnclearError
from coverfit.wording import listed, suggestion

KIND_WORDS = {
    "number": "numbers",
    "boolean": "true or false values",
    "text": "text",
    "date": "dates",
    "time": "times of day",
    "duration": "durations",
    "size": "sizes",
    "decimal size": "sizes",
    "empty": "no values",
}

TRUTHS = {"true": True, "false": False}
_NUMERAL = re.compile(r"[+-]?\d{1,20}(\.\d+)?")


@dataclass(frozen=True)
class Column:
    """Build one of text with `of_text`, and any other with `of`.

    `values` holds numbers as they came (Python objects where a float would lose digits), truths as 0 and 1,
    times of day and durations in seconds, sizes in bytes, dates as `datetime64[us]` (in UTC if there is a
    `zone`), and text as positions in `words`. A missing value is NaN, NaT, None or position -1.
    """

    name: str
    kind: str  # a key of `KIND_WORDS`
    values: np.ndarray
    words: Sequence[str] = ()
    zone: str | None = None
    notation: Notation | None = None  # of durations or sizes that were read from text

    @classmethod
    def of(cls, name: str, kind: str, values: np.ndarray, zone: str | None = None) -> Column:
        column = cls(name, kind, values, zone=zone)
        return cls.empty(name, len(values)) if column.missing.all() else column

    @classmethod
    def of_text(cls, name: str, texts: Sequence[str | None]) -> Column:
        words = [word for word in dict.fromkeys(texts) if word is not None]
        positions = dict(zip([None, *words], count(-1)))
        codes = np.fromiter(map(positions.__getitem__, texts), np.int32, len(texts))
        return cls(name, "text", codes, words) if words else cls.empty(name, len(codes))

    @classmethod
    def empty(cls, name: str, rows: int) -> Column:
        return cls(name, "empty", np.full(rows, np.nan))

    @classmethod
    def joined(cls, parts: Sequence[Column]) -> Column:
        """The rows of one column's batches, of which some may be empty."""
        first = next((part for part in parts if part.kind != "empty"), parts[0])
        parts = [part.as_kind(first.kind) for part in parts]
        if first.kind == "text":
            return cls.of_text(first.name, [text for part in parts for text in part.texts()])
        return replace(first, values=np.concatenate([part.values for part in parts]))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> Column:
        values, words = self.values[rows], self.words
        if len(words) > len(values):  # a few rows must not carry the words of all
            used, values = np.unique(np.r_[-1, values], return_inverse=True)
            values, words = (values[1:] - 1).astype(np.int32), [words[position] for position in used[1:]]
        return Column(self.name, self.kind, values, words, self.zone, self.notation)

    @property
    def missing(self) -> np.ndarray:
        if self.kind == "text":
            return self.values < 0
        return np.isnan(self.floats() if self.values.dtype == object else self.values)

    def floats(self) -> np.ndarray:
        """Float64, with dates as microseconds. Text has none."""
        return (
            dates.as_floats(self.values)
            if self.kind == "date"
            else self.values.astype(np.float64, copy=False)
        )

    def looked_up(self, entry: Callable[[str | None], Any], dtype: Any) -> np.ndarray:
        """Each row's `entry` for its value as text, which is asked once for each value. None is missing."""
        text = self.as_text()
        return np.array([*map(entry, text.words), entry(None)], dtype)[text.values]

    def codes(self, code_of: Mapping[str | None, int], unknown: int, dtype: Any) -> np.ndarray:
        """Each row's code. The number 1 also finds a name that a file wrote as 1.0 or 001."""
        text = self.as_text()
        if self.kind == "number" and not all(word in code_of for word in text.words):
            numerals = (name for name in code_of if name and _NUMERAL.fullmatch(name))
            code_of = {**{spell_number(Decimal(name)): code_of[name] for name in numerals}, **code_of}
        return text.looked_up(lambda word: code_of.get(word, unknown), dtype)

    def texts(self) -> list[str | None]:
        return self.looked_up(lambda text: text, object).tolist()

    def counts(self) -> Counter[str | None]:
        """The number of rows with each value, as text. Blank text is missing."""
        text = self.as_text()
        found: Counter[str | None] = Counter()
        for word, rows in zip([None, *text.words], np.bincount(text.values + 1).tolist(), strict=False):
            if rows:
                found[word or None] += rows
        return found

    def as_text(self) -> Column:
        """Values as text that does not depend on how they were stored: 1, 1.0 and "1" all give "1"."""
        if self.kind == "text":
            return self
        known, codes = ~self.missing, np.full(len(self), -1, np.int32)
        distinct, codes[known] = np.unique(dates.on_clock(self.values[known], self.zone), return_inverse=True)
        return Column(self.name, "text", codes, [_SPELLINGS[self.kind](value) for value in distinct])

    def as_kind(self, kind: str, *, own_clock: bool = False) -> Column:
        """The column as `kind`, where no value is lost or guessed on the way.

        Dates written with offsets come in UTC, or as they are written with `own_clock`.
        """
        if self.kind == kind or {self.kind, kind} == {"number", "boolean"}:
            return self
        if kind == "text":
            return self.as_text()
        if self.kind == "empty":
            blank = np.full(len(self), "NaT", "datetime64[us]") if kind == "date" else self.values
            return Column(self.name, kind, blank)
        if self.kind == "number" and kind.endswith("size"):  # bytes, as an export takes them
            return replace(self, kind=kind)
        if self.kind != "text":
            raise CoverfitError(
                f"Column {self.name!r} holds {KIND_WORDS[self.kind]}, where {KIND_WORDS[kind]} are needed. "
                "Convert it first."
            )
        return self.as_quantity(Notation(kind)) if kind in KINDS else self._parsed(kind, own_clock)

    def quantity_kind(self) -> str | None:
        """The kind of a text column whose every value is clearly a duration or a size."""
        with suppress(CoverfitError):
            # Most text is neither, and its first words show that at no cost.
            if any(Quantities([word.strip() for word in self.words[:100]]).shapes):
                notation = self.as_quantity().notation
                return None if notation is None else notation.kind
        return None

    def as_quantity(self, fitted: Notation | None = None) -> Column:
        """Durations or sizes with their notation: as `fitted`, or as most values are. Others stay."""
        if self.kind == "duration" and self.notation is None:
            return replace(self, notation=TIMEDELTA)
        if self.kind != "text":
            return self
        rows = np.bincount(self.values + 1, minlength=len(self.words) + 1)[1:]
        texts = [word.strip() for word in self.words]
        used = np.flatnonzero((rows > 0) & np.array([bool(text) for text in texts], bool))
        cells = Quantities([texts[word] for word in used], rows[used])
        if (measure := cells.measure() if fitted is None else fitted.measure) is None:
            return self
        try:
            notation = cells.notation(measure, *(() if fitted is None else (fitted.pair, fitted.mark)))
        except UnclearError as error:
            raise CoverfitError(f"In column {self.name!r}, {error}") from None
        notation = notation if fitted is None else replace(notation, kind=fitted.kind)
        values = np.full(len(texts) + 1, np.nan)
        values[used] = cells.values(notation)
        if len(failed := np.flatnonzero(np.isin(self.values, used[np.isnan(values[used])]))):
            raise CoverfitError(
                f"Column {self.name!r} must hold {measure}s, but has {texts[self.values[failed[0]]]!r} at "
                f"position {failed[0]} ({len(failed):,} such in all). Write it as {EXAMPLES[measure]}."
            )
        return Column(self.name, notation.kind, values[self.values], notation=notation)

    def _parsed(self, kind: str, own_clock: bool) -> Column:
        texts = [word.strip() for word in self.words]
        found = [_parse(text, kind) for text in texts]
        zoned = kind == "date" and not own_clock and any(moment and moment.tzinfo for moment in found)
        if zoned:  # a date without an offset cannot be placed among those with one
            found = [moment if moment and moment.tzinfo else None for moment in found]
        unread = [value is None and text != "" for text, value in zip(texts, found, strict=True)]
        if len(failed := np.flatnonzero(np.array([*unread, False])[self.values])):
            example = (
                " Text is taken as a date only in the form 2024-01-31 or 2024-01-31 18:30."
                if kind == "date"
                else ""
            )
            raise CoverfitError(
                f"Column {self.name!r} must hold {KIND_WORDS[kind]}, but has "
                f"{texts[self.values[failed[0]]]!r} at position {failed[0]} ({len(failed):,} such in all). "
                f"Convert the column first.{example}"
            )
        if kind == "date":
            found = [moment and dates.microseconds(moment, own_clock=own_clock) for moment in found]
        values = np.array([*found, None], "datetime64[us]" if kind == "date" else np.float64)
        return Column(self.name, kind, values[self.values], zone="UTC" if zoned else None)


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]
    rows: int
    source: Any = None  # the user's own frame or array, which only their regressor reads
    positions: np.ndarray | None = None  # of these rows in `source`; None for all

    @classmethod
    def of(cls, columns: Sequence[Column], source: Any = None) -> Table:
        return cls({column.name: column for column in columns}, len(columns[0]), source)

    @classmethod
    def joined(cls, parts: Sequence[Table]) -> Table:
        return parts[0].followed_by(parts[1:])

    def followed_by(self, others: Sequence[Table]) -> Table:
        return Table.of(
            [Column.joined([part.column(name) for part in (self, *others)]) for name in self.names]
        )

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def column(self, name: str) -> Column:
        if name not in self.columns:
            require_columns(self.names, [name])
        return self.columns[name]

    def without(self, names: Collection[str]) -> Table:
        return replace(self, columns={name: each for name, each in self.columns.items() if name not in names})

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: np.ndarray | slice) -> Table:
        positions = (np.arange(self.rows) if self.positions is None else self.positions)[rows]
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Table(columns, len(positions), self.source, positions)


def require_columns(present: Sequence[str], needed: Iterable[str], source: str = "The data") -> None:
    known = set(present)
    if missing := [name for name in needed if name not in known]:
        columns = "columns" if missing[1:] else "column"
        raise CoverfitError(f"{source} has no {columns} {listed(missing)}. {suggestion(missing[0], present)}")


def _parse(text: str, kind: str) -> Any:
    """None where `text` is not of that kind."""
    try:
        if kind == "boolean":
            return TRUTHS.get(text.lower())
        if kind == "number":
            return None if "_" in text else float(text)
        return dates.parse_date(text) if kind == "date" else dates.seconds_of_day(dates.parse_time(text))
    except ValueError:
        return None


# Model files name their groups and categories by these spellings, so they must never change.
def spell_number(value: Any) -> str:
    if isinstance(value, Decimal):
        return format(value.normalize() + 0, "f")
    if isinstance(value, Integral):
        return str(value)
    low, high = (1e-6, 1e13) if isinstance(value, np.float32) else (1e-5, 1e16)
    if value == 0 or low <= abs(value) < high:
        return np.format_float_positional(value + 0, trim="-")
    return np.format_float_scientific(value, trim="-", exp_digits=1)


def _spell_date(value: np.datetime64) -> str:
    text = str(value).replace("T", " ").removesuffix("000").removesuffix(".000")
    return text.removesuffix(" 00:00:00")


def _spell_duration(seconds: float) -> str:
    sign, left, parts = "-" if seconds < 0 else "", round(abs(seconds) * 1e6), []
    for unit, size in (("d", 86_400), ("h", 3_600), ("m", 60), ("s", 1)):
        whole, left = divmod(left, size * 1_000_000)
        if whole:
            parts.append(f"{sign}{whole}{unit}")
    if left or not parts:
        parts.append(f"{sign}{left}µs" if left % 1000 or not left else f"{sign}{left // 1000}ms")
    return " ".join(parts)


_SPELLINGS: dict[str, Callable[[Any], str]] = {
    "number": spell_number,
    "boolean": lambda value: "true" if value else "false",
    "date": _spell_date,
    "time": lambda seconds: f"{seconds // 3600:02.0f}:{seconds // 60 % 60:02.0f}:{seconds // 1 % 60:02.0f}",
    "duration": _spell_duration,
    "size": spell_number,
    "decimal size": spell_number,
}
