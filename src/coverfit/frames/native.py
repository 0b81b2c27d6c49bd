"""Rows in the form that a user's own regressor reads: their own library, and their own types."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from coverfit.frames.series import as_array, is_from, is_sparse
from coverfit.frames.tables import as_table
from coverfit.tables.encoding import FEWEST_ROWS
from coverfit.tables.table import TRUTHS, Column, Table

SAMPLE_ROWS = 64
SPARSE_SAMPLE_ROWS = 16


@dataclass(frozen=True)
class MadeUpColumn:
    name: str
    kind: str
    values: list[Any]  # dates as microseconds, and times and durations as seconds
    zone: str | None = None
    dtype: str | None = None  # as its library names it; "category:" is followed by that of its values


@dataclass(frozen=True)
class MadeUpRows:
    """Rows that look like the fitted ones, for a model file that may hold none of those."""

    library: str  # "numpy", "scipy", "pandas" or "polars"
    columns: tuple[MadeUpColumn, ...]

    @classmethod
    def like(cls, table: Table) -> MadeUpRows:
        """Each column on its own: its frequent values if most rows have one, or else points in its range."""
        data, random = as_given(table[:1000], table.names), np.random.default_rng(0)
        if isinstance(data, np.ndarray):
            library, dtypes = "numpy", [str(data.dtype)] * data.shape[1]
        elif is_sparse(data):
            return cls("scipy", _made_up_sparse(table, random))
        elif is_from("pandas", data, "DataFrame"):
            library = "pandas"
            dtypes = [
                f"category:{each.categories.dtype}" if each == "category" else str(each)
                for each in data.dtypes
            ]
        else:
            library, dtypes = "polars", [type(each).__name__ for each in data.dtypes]
        columns = (
            MadeUpColumn(column.name, column.kind, _made_up(column, random), column.zone, dtype)
            for column, dtype in zip(table.columns.values(), dtypes, strict=True)
        )
        return cls(library, tuple(columns))

    def table(self) -> Table:
        columns = {column.name: as_objects(column) for column in self.columns}
        return as_table(self.in_library(columns), list(columns))

    def in_library(self, columns: Mapping[str, Any]) -> Any:
        """Columns of Python values, in the library and with the types of the fitted rows."""
        dtypes = {column.name: column.dtype or "" for column in self.columns}
        if self.library == "scipy":
            return import_module("scipy.sparse").csr_matrix(np.array(list(columns.values()), np.float64).T)
        if self.library == "numpy":
            return _narrowest(np.array(list(columns.values()), object).T, dtypes[self.columns[0].name])
        library = import_module(self.library)
        typed = _pandas_series if self.library == "pandas" else _polars_series
        series = {name: typed(library, values, dtypes[name]) for name, values in columns.items()}
        return library.DataFrame(series)


def as_given(table: Table, names: Sequence[str], fitted: MadeUpRows | None = None) -> Any:
    """These rows and columns of the user's own data. A dict takes the form of the `fitted` rows."""
    data, order, _ = table.source
    rows = slice(None) if table.positions is None else table.positions
    if isinstance(data, dict):
        given = dict(zip(order, data.values(), strict=True))
        columns = {name: as_array(given[name], name)[rows].tolist() for name in names}
        if fitted is None:
            return import_module("polars").DataFrame(columns, strict=False)
        return fitted.in_library(columns)
    places = {name: place for place, name in enumerate(order)}
    positions = [places[name] for name in names]
    if is_sparse(data):
        return data[rows][:, positions]
    if isinstance(data, np.ndarray):
        return _narrowest(data[rows][:, positions])
    if is_from("pandas", data, "DataFrame"):
        return data.iloc[rows, positions]
    frame = data[:, positions]
    frame.columns = list(names)
    return frame if table.positions is None else frame[rows]


def _narrowest(array: np.ndarray, dtype: str = "") -> np.ndarray:
    """Objects that are all numbers as numbers. Mixed rows keep each value's own type."""
    if array.dtype != object or not all(isinstance(value, Real) for value in array.flat):
        return array
    return np.array(array.tolist(), "float32" if dtype == "float32" else None)


def _made_up_sparse(table: Table, random: np.random.Generator) -> tuple[MadeUpColumn, ...]:
    """Zeros and ones, about as many a row as a one-hot encoding of ten columns gives."""
    names = table.names
    ones = random.random((len(names), SPARSE_SAMPLE_ROWS)) < min(10 / len(names), 0.5)
    return tuple(
        MadeUpColumn(name, "number", values, dtype="float64")
        for name, values in zip(names, ones.astype(int).tolist(), strict=True)
    )


def _made_up(column: Column, random: np.random.Generator) -> list[Any]:
    known = column[~column.missing]
    if not len(known):
        return [None] * SAMPLE_ROWS
    values, counts = np.unique(known.values if column.kind == "text" else known.floats(), return_counts=True)
    frequent = values[counts >= FEWEST_ROWS]
    if column.kind == "text":
        if not len(frequent):
            return [""] * SAMPLE_ROWS
        return [known.words[code] for code in random.choice(frequent, SAMPLE_ROWS)]
    if counts[counts >= FEWEST_ROWS].sum() > len(known) / 2:
        return random.choice(frequent, SAMPLE_ROWS).tolist()
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    drawn = np.quantile(finite, random.uniform(0.05, 0.95, SAMPLE_ROWS))
    return (drawn.round() if (finite % 1 == 0).all() else drawn).tolist()


def as_objects(column: MadeUpColumn) -> list[Any]:
    epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC if column.zone else None)
    if column.kind == "date":
        moments = [epoch + datetime.timedelta(microseconds=value) for value in column.values]
        return [moment.astimezone(ZoneInfo(column.zone)) for moment in moments] if column.zone else moments
    if column.kind in ("time", "duration"):
        spans = [datetime.timedelta(seconds=value) for value in column.values]
        return spans if column.kind == "duration" else [(epoch + span).time() for span in spans]
    is_float = "float" in (column.dtype or "float").lower()
    if column.kind == "number" and not is_float and all(value % 1 == 0 for value in column.values):
        return list(map(int, column.values))
    return list(map(bool, column.values)) if column.kind == "boolean" else column.values


def _pandas_series(pandas: Any, values: list[Any], dtype: str) -> Any:
    series = pandas.Series(values)
    for step in reversed(dtype.split(":", 1) if dtype.startswith("category") else [dtype]):
        with suppress(ValueError, TypeError):  # the regressor says best what it cannot read
            if step == "bool" and series.dtype != bool:
                series = series.map(lambda value: TRUTHS.get(value, value))
            # A cast to whole numbers would cut fractions off.
            elif step and not (series.dtype.kind == "f" and "int" in step.lower()):
                series = series.astype(step)
    return series


def _polars_series(polars: Any, values: list[Any], dtype: str) -> Any:
    series = polars.Series(values, strict=False)
    if dtype in ("Categorical", "Enum"):
        return series.cast(polars.String).cast(polars.Categorical)
    if dtype in ("Date", "Float32", "Float64"):
        return series.cast(getattr(polars, dtype), strict=False)
    return series
