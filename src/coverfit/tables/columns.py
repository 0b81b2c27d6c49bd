"""One column at a time: finding it, naming its kind, and the conversions that lose nothing."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

import polars as pl

from coverfit.errors import CoverfitError

KIND_WORDS = {
    "number": "numbers",
    "boolean": "true or false values",
    "text": "text",
    "date": "dates",
    "time": "times of day",
    "duration": "durations",
    "empty": "no values",
}
TRUTHS = {"true": True, "false": False}
OWN_OFFSET = "own"  # in place of a number of minutes: each date is read on its own clock


def kind_of(column: pl.Series) -> str:
    """One of the keys of `KIND_WORDS`. Dates with and without a time of day are one kind."""
    dtype = column.dtype
    if column.null_count() == len(column) or (dtype.is_float() and not column.is_not_nan().any()):
        return "empty"
    if dtype.is_numeric():
        return "number"
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return "text"
    if dtype in (pl.Date, pl.Datetime):
        return "date"
    for kind, expected in (("boolean", pl.Boolean), ("time", pl.Time), ("duration", pl.Duration)):
        if dtype == expected:
            return kind
    raise CoverfitError(
        f"Column {column.name!r} holds {dtype} values, which cannot be features. "
        "Drop it, or spread it over columns of numbers, text or dates."
    )


def require_columns(present: Sequence[str], needed: Iterable[str], source: str = "The data") -> None:
    known = set(present)
    missing = [name for name in needed if name not in known]
    if missing:
        raise CoverfitError(
            f"{source} has no column{'s' * (len(missing) > 1)} {listed(missing)}. "
            + suggestion(missing[0], present)
        )


def suggestion(name: str, present: Sequence[str]) -> str:
    """A sentence that offers the nearest name, or else lists the names."""
    folded = {other.casefold(): other for other in present}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.7)
    return f"Did you mean {folded[close[0]]!r}?" if close else f"Its columns are {listed(present)}."


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def as_text(column: pl.Series) -> pl.Series:
    """Values as text that does not depend on how they were stored: 1, 1.0 and "1" all give "1"."""
    kind = kind_of(column)
    if kind == "empty":
        return _nulls(column, pl.String())
    if kind == "date":
        text = column.cast(pl.Datetime("us")) if column.dtype == pl.Date else column
        return text.dt.to_string("%Y-%m-%d %H:%M:%S%.f").str.strip_suffix(" 00:00:00")
    if kind == "duration":
        return column.dt.to_string("polars")
    if kind != "number" or column.dtype.is_integer():
        return column.cast(pl.String)
    text = (column.fill_nan(None) if column.dtype.is_float() else column).cast(pl.String)
    return text.str.replace(r"\.0*$|(\.\d*[1-9])0+$", "${1}").replace("-0", "0")


def as_kind(column: pl.Series, kind: str) -> pl.Series:
    """The column as `kind`, where no value is lost or guessed on the way. Numbers come as float64."""
    found = kind_of(column)
    if kind == "text":
        return as_text(column)
    if kind in ("number", "boolean") and found in ("number", "boolean", "empty"):
        return _nulls(column, pl.Float64()) if found == "empty" else column.cast(pl.Float64)
    if found == kind:
        return column
    if found == "empty":
        return _nulls(column, {"date": pl.Date(), "time": pl.Time(), "duration": pl.Duration("us")}[kind])
    if found != "text" or kind == "duration":
        raise CoverfitError(
            f"Column {column.name!r} holds {KIND_WORDS[found]}, where {KIND_WORDS[kind]} are needed. "
            "Convert it first."
        )
    text = column.cast(pl.String).str.strip_chars().replace("", None)
    values = _parse(text, kind)
    failed = (values.is_null() & text.is_not_null()).arg_true()
    if len(failed):
        example = " Text is taken as a date only in the form 2024-01-31 or 2024-01-31 18:30." * (
            kind == "date"
        )
        raise CoverfitError(
            f"Column {column.name!r} must hold {KIND_WORDS[kind]}, but has {text[failed[0]]!r} at position "
            f"{failed[0]} ({len(failed):,} such in all). Convert the column first.{example}"
        )
    return values


def _parse(text: pl.Series, kind: str) -> pl.Series:
    if kind == "number":
        return text.cast(pl.Float64, strict=False)
    if kind == "boolean":
        return text.str.to_lowercase().replace_strict(TRUTHS, default=None).cast(pl.Float64)
    if kind == "time":
        return _with_seconds(text).str.to_time("%H:%M:%S%.f", strict=False)
    # Only ISO 8601, since any other order of day and month would be a guess.
    text = text.str.extract(r"^(\d{4}-.*)$").str.replace("T", " ").str.replace(r"^([\d-]+)$", "${1} 00:00")
    text = _with_seconds(text).str.replace("Z$", "+00:00")
    zone = "%#z" if text.str.contains(r":\d\d(\.\d+)?[+-]\d\d").any() else ""
    return text.str.to_datetime(f"%Y-%m-%d %H:%M:%S%.f{zone}", time_unit="us", strict=False)


def _with_seconds(text: pl.Series) -> pl.Series:
    return text.str.replace(r"(^| )(\d\d?:\d\d)($|[Z+-])", "${1}${2}:00${3}")


def _nulls(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    return pl.Series(column.name, dtype=dtype).extend_constant(None, len(column))
