"""Forecasts as a frame of the kind that the history came in."""

from __future__ import annotations

from typing import Any

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.frames.series import as_array, is_from
from coverfit.series.examples import STEP, Picks
from coverfit.series.model import ForecastModel
from coverfit.series.panel import Panel
from coverfit.tables.table import Column, Table


def check_names(names: list[str], added: list[str]) -> None:
    if taken := [name for name in names if name in added]:
        raise CoverfitError(f"The forecasts get a column {taken[0]!r} of their own. Rename that column.")


def frame_of(
    model: ForecastModel,
    table: Table,
    panel: Panel,
    picks: Picks,
    bounds: np.ndarray,
    *,
    as_numbers: bool = False,
    labels: np.ndarray | None = None,
) -> Any:
    """The series, the time, the step and the bounds: in pandas for a pandas history, and otherwise Polars."""
    reading, (data, names, _), notation = model.reading, table.source, model.promise.grid.notation
    rows = panel.rows[picks.series]
    times = reading.frequency.times(reading.time, panel.first[picks.series] + picks.origins + picks.steps)
    asked = model.promise.as_asked(bounds).reshape(len(bounds), -1)
    added = dict(zip(model.promise.bound_names, asked.T, strict=True))
    if labels is not None:
        added["outcome"] = labels
    if notation is not None and not as_numbers:
        added = {name: notation.write(values) for name, values in added.items()}
    check_names([*reading.series, reading.time], [STEP, *added])
    added = {STEP: picks.steps, **added}
    if is_from("pandas", data, "DataFrame"):
        frame = data.iloc[rows, [names.index(name) for name in reading.series]].reset_index(drop=True)
        like = data.iloc[:, names.index(reading.time)]
        return frame.set_axis(reading.series, axis=1).assign(
            **{reading.time: _in_pandas(times, like)}, **added
        )
    import polars as pl

    def given(name: str) -> pl.Series:
        values = data[:, names.index(name)] if isinstance(data, np.ndarray) else data[name]
        return (
            values
            if isinstance(values, pl.Series)
            else pl.Series(as_array(values, name).tolist(), strict=False)
        )

    time = pl.Series(times.values)
    if times.zone is not None:
        time = time.dt.replace_time_zone("UTC").dt.convert_time_zone(times.zone)
    kind = table.column(reading.time).kind
    if (
        is_from("polars", data, "DataFrame")
        and kind in ("date", "number")
        and reading.frequency.unit != "fraction"
    ):
        time = time.cast(data[reading.time].dtype if kind == "date" else pl.Int64)
    return pl.DataFrame(
        {**{name: given(name).gather(rows) for name in reading.series}, reading.time: time, **added}
    )


def _in_pandas(times: Column, like: Any) -> Any:
    import pandas as pd

    found = pd.Series(times.values)
    if times.zone is not None:
        found = found.dt.tz_localize("UTC").dt.tz_convert(times.zone)
    elif isinstance(like.dtype, pd.DatetimeTZDtype):  # a fixed offset, which is read by the clock
        found = found.dt.tz_localize(like.dtype.tz)
    if isinstance(like.dtype, pd.PeriodDtype):
        return found.dt.to_period(like.dtype.freq)
    return found.astype(like.dtype) if like.dtype.kind == "M" else found
