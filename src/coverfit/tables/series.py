"""One column of NumPy, pandas or Python values as a Polars series."""

from __future__ import annotations

import datetime
import sys
import warnings
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.tables.columns import as_kind, as_text


def as_series(name: str, values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return _from_objects(name, values.to_list()) if values.dtype == pl.Object else values.alias(name)
    if is_pandas(values, "Series"):
        return _from_pandas(name, values)
    array = as_array(values, repr(name))
    if array.ndim != 1:
        raise CoverfitError(f"{name!r} should be a 1d array with one value per row; got shape {array.shape}.")
    return _from_array(name, array)


def _from_pandas(name: str, column: Any) -> pl.Series:
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        # Categories stay categories even where they are numbers. Code -1 picks the null at the end.
        values = as_text(_from_pandas(name, pandas.Series(dtype.categories))).extend_constant(None, 1)
        return values.gather(column.cat.codes.to_numpy().astype(np.int64))
    if isinstance(dtype, pandas.PeriodDtype):
        return _from_pandas(name, column.dt.to_timestamp())
    if isinstance(dtype, np.dtype | pandas.SparseDtype | pandas.IntervalDtype):
        return _from_array(name, np.asarray(column))
    if isinstance(dtype, pandas.DatetimeTZDtype) and _has_bare_offset(dtype.tz):
        return _from_array(name, column.dt.tz_localize(None).to_numpy())
    return pl.Series(name, column)


def _has_bare_offset(zone: datetime.tzinfo | None) -> bool:
    """Polars knows named zones only. At a fixed offset, the clock's reading keeps the order too."""
    return zone is not None and bool(zone.utcoffset(None)) and isinstance(zone, datetime.timezone)


def _from_array(name: str, array: np.ndarray) -> pl.Series:
    kind = array.dtype.kind
    if kind == "c":
        raise CoverfitError(f"Complex data not supported: split {name!r} into real and imaginary parts.")
    if kind in "OVT":
        return _from_objects(name, array.tolist())
    # Polars takes few of NumPy's time units, widths and byte orders.
    plain = {"M": "datetime64[us]", "m": "timedelta64[us]", "S": "U"}.get(kind, array.dtype.newbyteorder("="))
    if kind == "f" and array.itemsize != 4:
        plain = "float64"
    return pl.Series(name, np.ascontiguousarray(array, dtype=plain))


def _from_objects(name: str, values: list[Any]) -> pl.Series:
    if not set(map(type, values)) <= {str, type(None)}:
        values = [_plain(value) for value in values]
    types = set(map(type, values)) - {type(None)}

    def all_are(*bases: type) -> bool:
        return all(issubclass(found, bases) for found in types)

    if any(issubclass(found, complex) for found in types):
        return _from_array(name, np.zeros(0, complex))
    if all_are(str) or all_are(bool) or all_are(datetime.time) or all_are(datetime.timedelta):
        return pl.Series(name, values)
    if all_are(Integral) and all(abs(value or 0) < 2**63 for value in values):
        return pl.Series(name, [value if value is None else int(value) for value in values], pl.Int64)
    if all_are(Real, Decimal):
        return pl.Series(name, [value if value is None else float(value) for value in values], pl.Float64)
    if all_are(datetime.date):
        zones = {getattr(value, "tzinfo", None) for value in values if value is not None}
        if len(zones) == 1 and len(types) == 1 and not _has_bare_offset(*zones):
            return pl.Series(name, values)
        if len(zones) == 1 and _has_bare_offset(*zones):
            return pl.Series(name, [value and value.replace(tzinfo=None) for value in values])
        return as_kind(pl.Series(name, [value and value.isoformat() for value in values]), "date")
    if len(types) > 1:
        mixed = ", ".join(sorted(found.__name__ for found in types))
        warnings.warn(f"Column {name!r} mixes types ({mixed}), so it is read as text.", CoverfitWarning, 2)
    return pl.Series(name, [_spelled(value) for value in values], pl.String)


def _plain(value: Any) -> Any:
    """A Python value, or None for each way of writing 'missing'."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]")
    if isinstance(value, np.generic):
        value = value.item()
    if type(value).__name__ in ("NAType", "NaTType") or (
        isinstance(value, float | Decimal) and value != value
    ):
        return None
    return value


def _spelled(value: Any) -> str | None:
    if value is None:
        return None
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def refuse_sparse(data: Any, name: str) -> None:
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data):
        raise CoverfitError(f"{name} is sparse, and sparse data is not supported. Call .toarray() on it.")


def as_array(data: Any, name: str) -> np.ndarray:
    refuse_sparse(data, name)
    if isinstance(data, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(data), np.array(None), data.data.astype(object))
    # Left to itself, NumPy would turn a list of numbers and text into text.
    return np.asarray(data, dtype=object if isinstance(data, list | tuple) else None)


def is_pandas(data: Any, *classes: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, tuple(getattr(pandas, name) for name in classes))
