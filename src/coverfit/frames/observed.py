"""Rows with their outcomes."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.errors import BadRowsError, CoverfitError
from coverfit.frames.series import as_array, as_column, is_from
from coverfit.frames.tables import as_table, has_names
from coverfit.model.groups import Groups
from coverfit.model.table import KIND_WORDS, Column, Table
from coverfit.promise.rows import Rows
from coverfit.wording import setting


@dataclass(frozen=True)
class Observed:
    """Rows in the user's units, with finite labels and positive weights."""

    table: Table
    labels: np.ndarray
    weights: np.ndarray | None = None
    target: str | None = None  # the labels' name
    named: bool = True  # whether the columns came with names
    censored: np.ndarray | None = None  # true where the real label is at least the given one

    @classmethod
    def of(cls, X: Any, y: Any, sample_weight: Any = None, fitted: Sequence[str] | None = None) -> Observed:
        """Rows of weight 0 are left out."""
        observed = cls.of_batch((X, y, sample_weight), fitted)
        if not len(observed):
            raise CoverfitError(
                f"{setting('sample_weight')} must not be zero for all rows. Correct the weights."
            )
        return observed

    @classmethod
    def of_argument(cls, name: str, value: Any, fitted: Sequence[str] | None = None) -> Observed | None:
        """From a parameter that is None, `(X, y)` or `(X, y, sample_weight)`."""
        return None if value is None else cls.of(*_unpacked(name, value), fitted)

    @classmethod
    def of_batch(cls, batch: Any, fitted: Sequence[str] | None = None) -> Observed:
        """From `(X, y)` or `(X, y, sample_weight)`. It is empty if every weight is 0."""
        X, y, sample_weight = _unpacked("A batch", batch)
        table, target = as_table(X, fitted), getattr(y, "name", None)
        labels = as_labels(y, X, len(table))
        weights = None if sample_weight is None else as_labels(sample_weight, X, len(table), "weight")
        observed = cls(
            table, labels, weights, target if isinstance(target, str) and target else None, has_names(X)
        )
        return observed if weights is None or weights.all() else observed[np.flatnonzero(weights)]

    @classmethod
    def joined(cls, parts: Sequence[Observed]) -> Observed:
        weights = [part.weights for part in parts if part.weights is not None]
        return replace(
            parts[0],
            table=Table.joined([part.table for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            weights=np.concatenate(weights) if weights else None,
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> Observed:
        weights, censored = (None if each is None else each[rows] for each in (self.weights, self.censored))
        return replace(
            self, table=self.table[rows], labels=self.labels[rows], weights=weights, censored=censored
        )

    def rows(self, bounds: np.ndarray, groups: Groups) -> Rows:
        """These rows as the counting layer takes them."""
        return Rows(bounds, self.labels, groups.codes(self.table), self.weights)


def as_labels(y: Any, X: Any, rows: int, what: str = "label") -> np.ndarray:
    """One finite float64 for each of the `rows` of `X`, whose pandas index is compared with that of `y`."""
    if y is None:
        raise CoverfitError("BoundRegressor requires y to be passed, but the target y is None.")
    column = _one_column(y, what)
    if len(column) != rows:
        raise CoverfitError(
            f"X has {rows:,} rows but there are {len(column):,} {what}s. Give one {what} for each row."
        )
    if is_from("pandas", X, "DataFrame") and is_from("pandas", y, "Series", "DataFrame"):
        _check_indexes(X.index, y.index, what)
    if column.kind in ("date", "time", "duration"):
        raise CoverfitError(
            f"The {what}s are {KIND_WORDS[column.kind]}. Convert them to numbers, such as minutes."
        )
    values = column.as_kind("number").floats().copy()
    for problem, unusable in (
        ("missing (NaN) or infinite", ~np.isfinite(values)),
        ("negative", (values < 0) & (what == "weight")),
    ):
        if unusable.any():
            raise BadRowsError(what, problem, int(unusable.argmax()), int(unusable.sum()), rows)
    return values


def _one_column(y: Any, what: str) -> Column:
    if has_names(y) or is_from("pandas", y, "DataFrame"):
        first, *others = as_table(y).columns.values()
        if others:
            raise CoverfitError(f"The {what}s must be one column, but {len(others) + 1} were given.")
        return first
    if is_from("polars", y, "Series") or is_from("pandas", y, "Series"):
        return as_column(str(y.name or what), y)
    array = as_array(y, f"The {what} array")
    if array.ndim == 2 and array.shape[1] == 1:
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected. It is taken as one."
        if what == "label":
            warnings.warn(message, DataConversionWarning, stacklevel=6)
        array = array[:, 0]
    return as_column(what, array)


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


def _unpacked(name: str, rows: Any) -> tuple[Any, Any, Any]:
    if not isinstance(rows, tuple | list) or len(rows) not in (2, 3):
        raise CoverfitError(f"{name} must be (X, y), or (X, y, sample_weight).")
    return rows[0], rows[1], rows[2] if len(rows) == 3 else None
