"""NumPy, pandas, Polars and plain Python data as one kind of frame, and labels as one kind of array."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError
from coverfit.tables.columns import KIND_WORDS, as_kind, kind_of, listed
from coverfit.tables.series import as_array, as_series, is_pandas, refuse_sparse


def has_names(X: Any) -> bool:
    """Whether `X` names its columns. The 0, 1, 2, ... of a bare pandas frame are not names."""
    if is_pandas(X, "DataFrame"):
        return list(X.columns) != list(range(X.shape[1]))
    return isinstance(X, pl.DataFrame | pl.LazyFrame | Mapping) or _is_records(X)


def as_frame(X: Any, columns: Sequence[str] | None = None) -> pl.DataFrame:
    """`X` as a frame with at least one row and column.

    Unnamed columns are x0, x1, ..., or take the fitted names in `columns` by position.
    """
    frame = _convert(X)
    for size, what in ((frame.width, "feature"), (frame.height, "sample")):
        if size == 0:
            raise CoverfitError(
                f"X is empty: it has 0 {what}(s) (shape={frame.shape}) while a minimum of 1 is required."
            )
    if columns is None:
        return frame
    fitted_unnamed = list(columns) == _default_names(len(columns)) and not set(columns) & set(frame.columns)
    if has_names(X) and not fitted_unnamed:
        return frame
    if frame.width != len(columns):
        raise CoverfitError(
            f"X has {frame.width} features, but BoundRegressor is expecting {len(columns)} features as "
            f"input: {listed(columns)}. Without names on both sides, columns are matched by position."
        )
    return frame.rename(dict(zip(frame.columns, columns, strict=True)))


def as_labels(y: Any, X: Any, what: str = "label") -> np.ndarray:
    """One finite float64 per row of `X`. Pass the user's own `X`, so that pandas indexes are compared."""
    if y is None:
        raise CoverfitError("BoundRegressor requires y to be passed, but the target y is None.")
    column = _one_column(y, what)
    rows = _row_count(X)
    if len(column) != rows:
        raise CoverfitError(
            f"X has {rows:,} rows but there are {len(column):,} {what}s. Give one {what} for each row."
        )
    if is_pandas(X, "DataFrame") and is_pandas(y, "Series", "DataFrame"):
        _check_indexes(X.index, y.index, what)
    if kind_of(column) in ("date", "time", "duration"):
        raise CoverfitError(
            f"The {what}s are {KIND_WORDS[kind_of(column)]}. Convert them to numbers, such as minutes."
        )
    values = as_kind(column, "number").to_numpy(writable=True)
    bad = np.flatnonzero(~np.isfinite(values))
    if len(bad):
        raise CoverfitError(
            f"{len(bad):,} of {rows:,} rows have a missing (NaN) or infinite {what}; the first is row "
            f"{bad[0]}, counting from 0. Drop those rows or fill them in."
        )
    return values


def _convert(X: Any) -> pl.DataFrame:
    refuse_sparse(X, "X")  # first, since one sparse format is also a dict
    if isinstance(X, pl.DataFrame | pl.LazyFrame):
        frame = X.collect() if isinstance(X, pl.LazyFrame) else X
        objects = [name for name, dtype in frame.schema.items() if dtype == pl.Object]
        return frame.with_columns(as_series(name, frame[name]) for name in objects)
    if _is_records(X):
        X = {name: [row.get(name) for row in X] for name in dict.fromkeys(key for row in X for key in row)}
    if isinstance(X, Mapping) or (is_pandas(X, "DataFrame") and X.shape[1]):
        return _from_named(list(X.items()))
    array = as_array(X, "X")
    if array.ndim != 2:
        raise CoverfitError(
            f"X must be a table with rows of equal length, but has shape {array.shape}. Reshape your data: "
            "X.reshape(-1, 1) for one feature, X.reshape(1, -1) for one row, or X[[name]] for a frame."
        )
    if array.shape[1] == 0:
        raise CoverfitError(f"X has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required.")
    return pl.DataFrame(list(map(as_series, _default_names(array.shape[1]), array.T)))


def _from_named(items: list[tuple[Any, Any]]) -> pl.DataFrame:
    numbered = {key for key, _ in items} == set(range(len(items)))
    names = [f"x{key}" if numbered else str(key) for key, _ in items]
    repeated = [name for name, times in Counter(names).items() if times > 1]
    if repeated:
        raise CoverfitError(
            f"X has more than one column named {listed(repeated)}. Rename or drop the others."
        )
    columns = [as_series(name, values) for name, (_, values) in zip(names, items, strict=True)]
    if len({len(column) for column in columns}) > 1:
        raise CoverfitError("The columns of X differ in length. Give each one a value for every row.")
    return pl.DataFrame(columns)


def _one_column(y: Any, what: str) -> pl.Series:
    if has_names(y) or is_pandas(y, "DataFrame"):
        frame = _convert(y)
        if frame.width != 1:
            raise CoverfitError(f"The {what}s must be one column, but {frame.width} were given.")
        return frame.to_series()
    if isinstance(y, pl.Series) or is_pandas(y, "Series"):
        return as_series(str(y.name or what), y)
    array = as_array(y, f"The {what} array")
    if array.ndim == 2 and array.shape[1] == 1:
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected. It is taken as one."
        if what == "label":
            warnings.warn(message, DataConversionWarning, stacklevel=4)
        array = array[:, 0]
    return as_series(what, array)


def _check_indexes(rows: Any, labels: Any, what: str) -> None:
    if rows.equals(labels):
        return
    # An index that was reset says nothing about the rows, unless the other one is a shuffle of it.
    was_reset = any(np.array_equal(index.to_numpy(), np.arange(len(index))) for index in (rows, labels))
    if not was_reset or set(rows) == set(labels):
        raise CoverfitError(
            f"The pandas indexes of X and the {what}s disagree, so rows would get the wrong {what}s. "
            "Align them with .loc[X.index], or pass .to_numpy() to match them by position."
        )


def _row_count(X: Any) -> int:
    if isinstance(X, pl.LazyFrame):
        return X.select(pl.len()).collect().item()
    if isinstance(X, Mapping):
        return len(next(iter(X.values()), ()))
    return len(X) if hasattr(X, "__len__") else len(np.asarray(X))


def _default_names(width: int) -> list[str]:
    return [f"x{position}" for position in range(width)]


def _is_records(X: Any) -> bool:
    return isinstance(X, list | tuple) and len(X) > 0 and all(isinstance(row, Mapping) for row in X)
