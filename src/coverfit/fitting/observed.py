"""Rows with their outcomes, as a user gave them and as coverfit reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError
from coverfit.tables.frames import as_frame, as_labels, has_names
from coverfit.tables.series import is_pandas


@dataclass(frozen=True)
class Table:
    frame: pl.DataFrame
    native: Any  # a pandas or Polars frame or an array: the form in which a user's regressor gets the rows

    @classmethod
    def of(cls, X: Any, columns: Sequence[str] | None = None) -> Table:
        frame = as_frame(X, columns)
        if is_pandas(X, "DataFrame") or isinstance(X, np.ndarray):
            return cls(frame, X)
        return cls(frame, frame if has_names(X) else np.asarray(X))

    def __len__(self) -> int:
        return self.frame.height

    def __getitem__(self, rows: np.ndarray | slice) -> Table:
        return Table(self.frame[rows], getattr(self.native, "iloc", self.native)[rows])


@dataclass(frozen=True)
class Observed:
    table: Table
    labels: np.ndarray
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, X: Any, y: Any, sample_weight: Any = None, columns: Sequence[str] | None = None) -> Observed:
        """Rows of weight 0 are left out."""
        table, labels = Table.of(X, columns), as_labels(y, X)
        if sample_weight is None:
            return cls(table, labels)
        weights = as_labels(sample_weight, X, what="weight")
        if weights.min() < 0 or not weights.any():
            raise CoverfitError(
                "sample_weight must not be negative, nor zero for all rows. Correct the weights."
            )
        observed = cls(table, labels, weights)
        return observed if weights.all() else observed[np.flatnonzero(weights)]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> Observed:
        return Observed(
            self.table[rows], self.labels[rows], None if self.weights is None else self.weights[rows]
        )
