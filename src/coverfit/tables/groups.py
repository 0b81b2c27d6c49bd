"""The groups within which a promise holds: the values of each `by` column, and each row's among them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError
from coverfit.tables.columns import as_text, require_columns

MOST_GROUPS = 200_000  # per column
MISSING = "(missing)"


@dataclass(frozen=True)
class Groups:
    by: tuple[str, ...]
    names: tuple[tuple[str, ...], ...]  # per column: numbers in their order, then text, then missing

    @classmethod
    def fit(cls, frame: pl.DataFrame, by: tuple[str, ...]) -> Groups:
        require_columns(frame.columns, by)
        return cls(tuple(by), tuple(_sorted_names(frame[column]) for column in by))

    def codes(self, frame: pl.DataFrame) -> np.ndarray:
        """Positions in `names`, of shape `(rows, columns)`; -1 for a group not seen in fitting."""
        require_columns(frame.columns, self.by)
        codes = np.empty((frame.height, len(self.by)), np.int64)
        for position, (column, names) in enumerate(zip(self.by, self.names, strict=True)):
            found = as_text(frame[column]).fill_null(MISSING).cast(pl.Enum(names), strict=False)
            codes[:, position] = found.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        return codes

    def state(self) -> dict[str, Any]:
        return {"by": list(self.by), "names": [list(names) for names in self.names]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Groups:
        return cls(tuple(state["by"]), tuple(map(tuple, state["names"])))


def _sorted_names(column: pl.Series) -> tuple[str, ...]:
    names = as_text(column).fill_null(MISSING).unique().alias("name")
    if len(names) > MOST_GROUPS:
        raise CoverfitError(
            f"Column {column.name!r} has {len(names):,} different values, and the limit for groups is "
            f"{MOST_GROUPS:,}. Group by a coarser column."
        )
    name = pl.col("name")
    order = [name == MISSING, name.cast(pl.Float64, strict=False), name]
    return tuple(names.to_frame().sort(order, nulls_last=True)["name"])
