"""A user's `X` as a `Table`."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.frames.series import as_array, as_column, is_from, is_sparse
from coverfit.model.model import Model
from coverfit.tables.encoding import check_width
from coverfit.tables.sparse import SparseTable
from coverfit.tables.table import Column, Table, require_columns
from coverfit.wording import listed


def has_names(X: Any) -> bool:
    """Whether `X` names its columns. The 0, 1, 2, ... of a bare pandas frame are not names."""
    if is_from("pandas", X, "DataFrame"):
        return X.columns.tolist() != list(range(X.shape[1]))
    if is_sparse(X):  # one sparse format is also a dict
        return False
    return isinstance(X, Mapping) or is_from("polars", X, "DataFrame", "LazyFrame") or _is_records(X)


def as_table(X: Any, fitted: Sequence[str] | None = None, optional: Collection[str] = ()) -> Table:
    """`X` with at least one row and column. Unnamed columns are x0, x1, and so on.

    With the `fitted` names, only those columns are read: by name, or by position if either side has no names.
    Those that are `optional` are left out if `X` has names and lacks them.
    """
    source, given = _sparse_columns(X) if is_sparse(X) else _columns_of(X)
    lengths = {len(values) for values in given.values()}
    if len(lengths) > 1:
        raise CoverfitError("The columns of X differ in length. Give each one a value for every row.")
    shape = (lengths.pop() if lengths else source.shape[0] if is_sparse(source) else len(source), len(given))
    for size, what in ((shape[1], "feature"), (shape[0], "sample")):
        if size == 0:
            raise CoverfitError(
                f"X is empty: it has 0 {what}(s) (shape={shape}) while a minimum of 1 is required."
            )
    if fitted is None:
        check_width(len(given))
    elif not has_names(X) or (given.keys().isdisjoint(fitted) and [*fitted] == _default_names(len(fitted))):
        if len(given) != len(fitted):
            raise CoverfitError(
                f"X has {len(given)} features, but BoundRegressor is expecting {len(fitted)} features as "
                f"input: {listed(fitted)}. Without names on both sides, columns are matched by position."
            )
        given = dict(zip(fitted, given.values(), strict=True))
    else:
        fitted = [name for name in fitted if name in given or name not in optional]
        require_columns(list(given), fitted)
    original = Given(source, list(given), shape[0])
    if is_sparse(source):
        return SparseTable.of_matrix(source, list(given), original)
    return Table.of([as_column(name, given[name]) for name in fitted or given], original)


def table_for(model: Model, X: Any) -> Table:
    """The columns that a fitted model reads, with its markers of missing values taken as missing."""
    return model.encoder.blanked(as_table(X, model.columns, model.unread))


class Given(NamedTuple):
    """A table as the user gave it."""

    data: Any  # a pandas or Polars frame, an array, a sparse matrix, or a dict of columns
    names: list[str]  # of its columns, by position
    rows: int


def date_columns(X: Any) -> list[Column]:
    """The columns of `X` that hold dates, or dates as text."""
    found = []
    for name, values in () if is_sparse(X) else _columns_of(X)[1].items():
        with suppress(CoverfitError), warnings.catch_warnings(action="ignore"):
            # Most columns are not dates, and their first rows show that at no cost.
            as_column(name, getattr(values, "iloc", values)[:100]).as_kind("date")
            found.append(as_column(name, values).as_kind("date"))
    return [column for column in found if not column.missing.all()]


def _sparse_columns(X: Any) -> tuple[Any, dict[str, Any]]:
    """A copy compressed by row, and for each column only something of its length."""
    if X.ndim != 2 or X.dtype.kind == "c":
        raise CoverfitError(f"A sparse X must have two axes of real numbers; got {X.shape} of {X.dtype}.")
    check_width(X.shape[1])  # before each column gets a name
    matrix = X.tocsr().astype(np.float64)
    matrix.sum_duplicates()
    return matrix, dict.fromkeys(_default_names(X.shape[1]), range(X.shape[0]))


def _columns_of(X: Any) -> tuple[Any, dict[str, Any]]:
    if is_from("polars", X, "DataFrame", "LazyFrame"):
        X = X.collect() if is_from("polars", X, "LazyFrame") else X
        return X, dict(zip(X.columns, X.get_columns(), strict=True))
    if _is_records(X):
        X = {name: [row.get(name) for row in X] for name in dict.fromkeys(key for row in X for key in row)}
    if isinstance(X, Mapping):
        columns = _named([(key, [value] if _is_single(value) else value) for key, value in X.items()])
        return columns, columns
    if is_from("pandas", X, "DataFrame"):
        return X, _named(list(X.items()))
    array = as_array(X, "X")
    if array.ndim != 2:
        raise CoverfitError(
            f"X must be a table with rows of equal length, but has shape {array.shape}. Reshape your data: "
            "X.reshape(-1, 1) for one feature, X.reshape(1, -1) for one row, or X[[name]] for a frame."
        )
    check_width(array.shape[1])
    return array, dict(zip(_default_names(array.shape[1]), array.T, strict=True))


def _named(items: list[tuple[Any, Any]]) -> dict[str, Any]:
    numbered = {key for key, _ in items} == set(range(len(items)))
    names = [f"x{key}" if numbered else str(key) for key, _ in items]
    if len(set(names)) < len(names):
        repeated = [name for name, times in Counter(names).items() if times > 1]
        raise CoverfitError(
            f"X has more than one column named {listed(repeated)}. Rename or drop the others."
        )
    return {name: values for name, (_, values) in zip(names, items, strict=True)}


def _is_single(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def _default_names(width: int) -> list[str]:
    return [f"x{position}" for position in range(width)]


def _is_records(X: Any) -> bool:
    return isinstance(X, list | tuple) and len(X) > 0 and all(isinstance(row, Mapping) for row in X)
