"""One column of NumPy, pandas, Polars or Python values as a `Column`.

Neither pandas nor Polars is imported, and Polars only hands its values over: its threads hang after a fork.
"""

from __future__ import annotations

import datetime
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.tables import dates
from coverfit.tables.table import Column

_EXACT_WHOLE = 1e15  # a float may not hold every digit of a larger whole number
_POLARS_KINDS = {
    **dict.fromkeys(("String", "Categorical", "Enum"), "text"),
    **dict.fromkeys(("Date", "Datetime"), "date"),
    "Boolean": "boolean",
    "Time": "time",
    "Duration": "duration",
}


def as_column(name: str, values: Any) -> Column:
    if type(values) is list and len(values) == 1:  # a service's row, whose plain values need no search
        if type(values[0]) is str:
            return Column(name, "text", np.zeros(1, np.int32), values[:])
        if type(values[0]) in (int, float) and abs(values[0]) < _EXACT_WHOLE:
            return Column(name, "number", np.array(values, np.float64))
    if isinstance(values, Column):
        return replace(values, name=name)
    if is_from("polars", values, "Series"):
        return _from_polars(name, values)
    if is_from("pandas", values, "Series"):
        return _from_pandas(name, values)
    array = as_array(values, repr(name))
    if array.ndim != 1:
        raise CoverfitError(f"{name!r} should be a 1d array with one value per row; got shape {array.shape}.")
    return _from_array(name, array)


def polars_kind(series: Any) -> str:
    """A key of `KIND_WORDS`, by the type alone. Dates with and without a time of day are one kind."""
    if series.null_count() == len(series):
        return "empty"
    if series.dtype.is_numeric():
        return "number"
    if (kind := _POLARS_KINDS.get(type(series.dtype).__name__)) is None:
        raise CoverfitError(
            f"Column {series.name!r} holds {series.dtype} values, which cannot be features. "
            "Drop it, or spread it over columns of numbers, text or dates."
        )
    return kind


def _from_polars(name: str, series: Any) -> Column:
    dtype = series.dtype
    if dtype.is_object():
        return from_objects(name, series.to_list())
    kind = polars_kind(series)
    if kind == "empty":
        return Column.empty(name, len(series))
    if kind == "text":
        return Column.of_text(name, series.to_list())
    if kind == "time" or dtype.is_decimal() or type(dtype).__name__.endswith("128"):
        return from_objects(name, series.to_list())
    array = series.to_numpy()
    if kind == "boolean":
        return Column.of(name, kind, array.astype(np.float64))
    if dtype.is_integer() and series.null_count() and np.nanmax(np.abs(array)) >= _EXACT_WHOLE:
        return from_objects(name, series.to_list())
    return replace(_from_array(name, array), zone=getattr(dtype, "time_zone", None))


def _from_pandas(name: str, series: Any) -> Column:
    pandas, dtype = sys.modules["pandas"], series.dtype
    if isinstance(dtype, np.dtype):
        return _from_array(name, series.to_numpy())
    if isinstance(dtype, pandas.CategoricalDtype):
        # Categories stay categories even where they are numbers. Code -1 picks the None at the end.
        words = np.array([*_from_pandas(name, pandas.Series(dtype.categories)).texts(), None], object)
        return Column.of_text(name, words[series.array.codes].tolist())
    if isinstance(dtype, pandas.PeriodDtype):
        return _from_pandas(name, series.dt.to_timestamp())
    if isinstance(dtype, pandas.DatetimeTZDtype):
        zone = _zone_name(dtype.tz)
        naive = series.array.tz_localize(None) if zone is None else series.array.tz_convert(None)
        return replace(_from_array(name, naive.to_numpy()), zone=zone)
    if isinstance(dtype, pandas.SparseDtype | pandas.IntervalDtype):
        return _from_array(name, np.asarray(series))
    if dtype.kind == "f":
        return _from_array(name, series.to_numpy(dtype.numpy_dtype, na_value=np.nan))
    return from_objects(name, series.to_numpy(object, na_value=None).tolist(), nested=False)


def _zone_name(zone: datetime.tzinfo | None) -> str | None:
    """None also for a fixed offset, at which the clock's reading keeps the order too."""
    if zone is None or (isinstance(zone, datetime.timezone) and zone.utcoffset(None)):
        return None
    # zoneinfo, pytz and dateutil each keep the name in a place of their own.
    file = str(getattr(zone, "_filename", "")).partition("zoneinfo/")[2]
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or file or "UTC"


def _from_array(name: str, array: np.ndarray) -> Column:
    kind = array.dtype.kind
    if kind == "c":
        raise CoverfitError(f"Complex data not supported: split {name!r} into real and imaginary parts.")
    if kind in "OVT":
        return from_objects(name, array.tolist())
    if kind in "SU":
        return Column.of_text(name, array.astype(str).tolist())
    if kind == "M":
        return Column.of(name, "date", array.astype("datetime64[us]"))
    if kind == "m":
        return Column.of(name, "duration", array / np.timedelta64(1, "s"))
    if kind == "b":
        return Column.of(name, "boolean", array.astype(np.float64))
    widened = np.float64 if kind == "f" and array.itemsize != 4 else array.dtype.newbyteorder("=")
    return Column.of(name, "number", array.astype(widened, copy=False))


def from_objects(name: str, values: list[Any], *, nested: bool = True) -> Column:
    """Python values. Those of no known kind are read as text; lists and dicts only if `nested`."""
    if set(map(type, values)) <= {str, type(None)}:
        return Column.of_text(name, values)
    values = [_plain(value) for value in values]
    types = set(map(type, values)) - {type(None)}

    def all_are(*bases: type) -> bool:
        return all(issubclass(found, bases) for found in types)

    def converted(kind: str, convert: Callable[[Any], Any]) -> Column:
        return Column(name, kind, np.array([np.nan if value is None else convert(value) for value in values]))

    if all_are(str):
        return Column.of_text(name, values)
    if all_are(bool):
        return converted("boolean", float)
    if all_are(Real, Decimal):
        is_long = all_are(Integral) and any(abs(value or 0) >= _EXACT_WHOLE for value in values)
        exact = all_are(Decimal) or is_long
        return Column(name, "number", np.array(values, object if exact else np.float64))
    if all_are(datetime.time):
        return converted("time", dates.seconds_of_day)
    if all_are(datetime.timedelta):
        return converted("duration", datetime.timedelta.total_seconds)
    if all_are(datetime.date):
        return _from_dates(name, values)
    if any(issubclass(found, complex) for found in types):
        return _from_array(name, np.zeros(0, complex))
    if not nested and types & {list, dict}:
        raise CoverfitError(f"Column {name!r} holds lists or records, which cannot be features. Drop it.")
    if len(types) > 1:
        mixed = ", ".join(sorted(found.__name__ for found in types))
        warnings.warn(f"Column {name!r} mixes types ({mixed}), so it is read as text.", CoverfitWarning, 2)
    return Column.of_text(name, [_spelled(value) for value in values])


def _from_dates(name: str, values: list[Any]) -> Column:
    first, *others = (getattr(value, "tzinfo", None) for value in values if value is not None)
    if any(zone != first for zone in others):
        return Column.of_text(name, [value and value.isoformat() for value in values]).as_kind("date")
    zone = _zone_name(first)
    moments = [value and dates.microseconds(value, own_clock=zone is None) for value in values]
    return Column(name, "date", np.array(moments, "datetime64[us]"), zone=zone)


def _plain(value: Any) -> Any:
    """A Python value, or None for each way of writing 'missing'."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]")
    if isinstance(value, np.generic):
        value = value.item()
    is_nan = isinstance(value, float | Decimal) and value != value
    return None if is_nan or type(value).__name__ in ("NAType", "NaTType") else value


def _spelled(value: Any) -> str | None:
    if value is None:
        return None
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_sparse(data: Any) -> bool:
    return is_from("scipy.sparse", data, "sparray", "spmatrix")


def as_array(data: Any, name: str) -> np.ndarray:
    if is_sparse(data):
        raise CoverfitError(f"{name} is sparse, and only X as a whole may be. Call .toarray() on it.")
    if isinstance(data, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(data), np.array(None), data.data.astype(object))
    # Left to itself, NumPy would turn a list of numbers and text into text.
    return np.asarray(data, dtype=object if isinstance(data, list | tuple) else None)


def is_from(library: str, data: Any, *classes: str) -> bool:
    """Whether `data` is of one of the library's classes, without importing the library.

    Another thread may be half way through importing it, and then `data` is not from it.
    """
    module = sys.modules.get(library)
    return module is not None and isinstance(data, tuple(getattr(module, name, ()) for name in classes))
