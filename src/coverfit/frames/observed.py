"""Rows with their outcomes."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import numpy as np

from coverfit.adjustments.history import History
from coverfit.errors import BadRowsError, CoverfitError
from coverfit.frames.series import as_array, as_column, is_from
from coverfit.frames.tables import as_table, has_names
from coverfit.model.model import Model
from coverfit.promise.arguments import is_listed
from coverfit.promise.rows import Rows
from coverfit.tables.groups import Groups
from coverfit.tables.table import KIND_WORDS, Column, Table
from coverfit.units.notation import Notation
from coverfit.wording import setting


@dataclass(frozen=True)
class Observed:
    """Rows in the user's units, with finite labels and positive weights."""

    table: Table
    labels: np.ndarray
    weights: np.ndarray | None = None
    target: str | None = None  # the labels' name
    named: bool = True  # whether the columns came with names
    censored: np.ndarray | None = None  # true where the real label is at least the given; None if not said
    notation: Notation | None = None  # of labels that are durations, in seconds here, or sizes, in bytes

    @classmethod
    def of(cls, X: Any, y: Any, sample_weight: Any = None, *, censored: Any = None) -> Observed:
        """Rows of weight 0 are left out."""
        return cls.of_batch((X, y, sample_weight, censored)).with_weight()

    @classmethod
    def of_argument(cls, name: str, value: Any, like: Observed | None = None) -> Observed | None:
        """From a parameter that is None or a batch, with the columns and the kind of labels of `like`."""
        if value is None:
            return None
        batch = _unpacked(name, value)
        found = cls.of_batch(batch, like.table.names, (), like.notation) if like else cls.of_batch(batch)
        return found.with_weight()

    @classmethod
    def for_model(cls, model: Model, batch: Any) -> Observed:
        """As `table_for`. A marker in place of a label is refused, as a missing label is."""
        found = cls.of_batch(batch, model.columns, model.unread, model.promise.grid.notation)
        _checked_labels(model.encoder.markers.blanked(Column("", "number", found.labels)), "label")
        return replace(found, table=model.encoder.blanked(found.table))

    @classmethod
    def of_batch(
        cls,
        batch: Any,
        fitted: Sequence[str] | None = None,
        optional: Collection[str] = (),
        notation: Notation | EllipsisType | None = ...,
    ) -> Observed:
        """From `(X, y)`, which `sample_weight` and `censored` may follow. Empty if all weights are 0.

        `fitted` and `optional` are as for `as_table`. `notation` is that of the fitted labels, if any.
        """
        X, y, sample_weight, censored = _unpacked("A batch", batch)
        table, target = as_table(X, fitted, optional), getattr(y, "name", None)
        quantities = label_column(y, X, len(table), notation)
        weights = None if sample_weight is None else as_labels(sample_weight, X, len(table), "weight")
        target = target if isinstance(target, str) and target else None
        mask = None if censored is None else _as_mask(censored, X, len(table))
        labels = _checked_labels(quantities, "label")
        observed = cls(table, labels, weights, target, has_names(X), mask, quantities.notation)
        return observed if weights is None or weights.all() else observed[np.flatnonzero(weights)]

    @classmethod
    def joined(cls, parts: Sequence[Observed]) -> Observed:
        weights = [part.weights for part in parts if part.weights is not None]
        masks = [np.zeros(len(part), bool) if part.censored is None else part.censored for part in parts]
        return replace(
            parts[0],
            table=Table.joined([part.table for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            weights=np.concatenate(weights) if weights else None,
            censored=None if all(part.censored is None for part in parts) else np.concatenate(masks),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> Observed:
        weights, censored = (None if each is None else each[rows] for each in (self.weights, self.censored))
        table, labels = self.table[rows], self.labels[rows]
        return replace(self, table=table, labels=labels, weights=weights, censored=censored)

    def with_weight(self) -> Observed:
        if not len(self):
            raise CoverfitError(
                f"{setting('sample_weight')} must not be zero for all rows. Correct the weights."
            )
        return self

    @property
    def cut_labels(self) -> int:
        return 0 if self.censored is None else int(self.censored.sum())

    def rows(self, bounds: np.ndarray, groups: Groups) -> Rows:
        """These rows as the counting layer takes them."""
        return Rows(bounds, self.labels, groups.codes(self.table), self.weights, censored=self.censored)

    def with_spans(self, model: Model, subjects: np.ndarray | None = None) -> Rows:
        """These rows with their raw bounds, and with all that other shares need."""
        rows = model.rows(self.table, spans=True)
        return rows._replace(
            labels=self.labels, weights=self.weights, censored=self.censored, subjects=subjects
        )

    def outcomes(self, model: Model, *, spans: bool = False) -> Rows:
        """These rows as a model's history learns from them: with times, and raw bounds from before it."""
        assert model.history is not None
        times = model.inputs(self.table).column(model.history.column)
        rows = model.without(History).rows(self.table, spans=spans)
        return rows._replace(labels=self.labels, weights=self.weights, censored=self.censored, times=times)


def as_values(values: Any, X: Any, rows: int, notation: Notation | None) -> np.ndarray:
    """One value for each row, or one for all, in the form of the labels. Numbers may stand for any form."""
    column = _aligned(values, X, rows, "value") if is_listed(values) else as_column("value", [values])
    column = column if column.kind == "number" else label_column(column, None, len(column), notation)
    found = (column if column.notation else column.as_kind("number")).floats()
    if (missing := np.isnan(found)).any():
        raise BadRowsError("value", "missing", int(missing.argmax()), int(missing.sum()), len(found))
    return np.broadcast_to(found, rows)


def as_labels(y: Any, X: Any, rows: int, what: str = "label") -> np.ndarray:
    """One finite float64 for each of the `rows` of `X`, whose pandas index is compared with that of `y`."""
    return _checked_labels(label_column(y, X, rows) if what == "label" else _aligned(y, X, rows, what), what)


def label_column(y: Any, X: Any, rows: int, fitted: Notation | EllipsisType | None = ...) -> Column:
    """Labels, which may be missing. `fitted` is the notation that they had in fitting, if there was a fit."""
    labels = _aligned(y, X, rows, "label")
    if fitted is ...:
        return labels.as_quantity()
    labels = labels.as_quantity(fitted)
    was, now = (each and f"{each.measure}s" for each in (fitted, labels.notation))
    if was != now and labels.kind != "empty":
        raise CoverfitError(
            f"The labels were {was or 'numbers'} in fitting, and these are {now or KIND_WORDS[labels.kind]}. "
            "Give them in the same form."
        )
    return labels


def _checked_labels(column: Column, what: str) -> np.ndarray:
    if column.notation is None and column.kind in ("date", "time", "duration"):
        durations = ", or to durations" if what == "label" else ""
        raise CoverfitError(
            f"The {what}s are {KIND_WORDS[column.kind]}. Convert them to numbers, such as minutes{durations}."
        )
    values = (column if column.notation else column.as_kind("number")).floats().copy()
    _refuse(~np.isfinite(values), what, "missing (NaN) or infinite")
    if what == "weight":
        _refuse(values < 0, what, "negative")
    return values


def _as_mask(censored: Any, X: Any, rows: int) -> np.ndarray:
    if censored is False or censored is np.False_:
        return np.zeros(rows, bool)
    flags = _aligned(censored, X, rows, "censored flag").as_kind("boolean").floats()
    _refuse(~np.isin(flags, (0, 1)), "censored flag", "missing or non-Boolean")
    return flags == 1


def _refuse(unusable: np.ndarray, what: str, problem: str) -> None:
    if unusable.any():
        raise BadRowsError(what, problem, int(unusable.argmax()), int(unusable.sum()), len(unusable))


def _aligned(y: Any, X: Any, rows: int, what: str) -> Column:
    """One column with a value for each row of `X`."""
    if y is None:
        raise CoverfitError("BoundRegressor requires y to be passed, but the target y is None.")
    column = _one_column(y, what)
    if len(column) != rows:
        raise CoverfitError(
            f"X has {rows:,} rows but there are {len(column):,} {what}s. Give one {what} for each row."
        )
    if is_from("pandas", X, "DataFrame") and is_from("pandas", y, "Series", "DataFrame"):
        _check_indexes(X.index, y.index, what)
    return column


def _one_column(y: Any, what: str) -> Column:
    if isinstance(y, Column):
        return y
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
            warnings.warn(message, DataConversionWarning, stacklevel=8)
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


def _unpacked(name: str, rows: Any) -> tuple[Any, ...]:
    if not isinstance(rows, tuple | list) or len(rows) not in (2, 3, 4):
        raise CoverfitError(
            f"{name} must be (X, y), (X, y, sample_weight) or (X, y, sample_weight, censored)."
        )
    return (*rows, None, None)[:4]
