"""Made-up rows that look like the fitted ones, for a model file that may hold none of those."""

from __future__ import annotations

from typing import Any

import numpy as np
import polars as pl

from coverfit.fitting.observed import Table
from coverfit.tables.encoding import Column, Encoder
from coverfit.tables.series import is_pandas

ROWS = 16


def form_of(table: Table) -> dict[str, Any]:
    """The library that a table came in, and which of its pandas columns are categorical."""
    if not is_pandas(table.native, "DataFrame"):
        return {"library": "numpy" if isinstance(table.native, np.ndarray) else "polars"}
    return {"library": "pandas", "categorical": [dtype == "category" for dtype in table.native.dtypes]}


def made_up_rows(encoder: Encoder, form: dict[str, Any]) -> Table:
    """Always the same rows, from each column's range or known values."""
    places = np.sin(np.arange(len(encoder.fitted) * ROWS).reshape(-1, ROWS) ** 2) * 0.45 + 0.5
    frame = pl.DataFrame(list(map(_column, encoder.fitted, places)))
    if form["library"] != "pandas":
        return Table(frame, frame.to_numpy() if form["library"] == "numpy" else frame)
    kinds = {
        name: "category" for name, chosen in zip(frame.columns, form["categorical"], strict=True) if chosen
    }
    return Table(frame, frame.to_pandas().astype(kinds))


def _column(column: Column, places: np.ndarray) -> pl.Series:
    if column.values:
        return pl.Series(column.name, column.values).gather((places * len(column.values)).astype(int))
    if column.kind == "date":
        return pl.Series(column.name, (places * 2e15).astype(np.int64)).cast(pl.Datetime("us", column.zone))
    if column.extremes:
        return pl.Series(column.name, np.interp(places, (0, 1), column.extremes))
    return pl.Series(column.name, places > 0.5 if column.kind == "boolean" else [None] * ROWS)
