"""Forecasts as a frame of the kind that the history came in."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.frames.series import as_array, is_from
from coverfit.promise.promise import Promise
from coverfit.series.examples import STEP, Picks
from coverfit.series.model import ForecastModel
from coverfit.series.values import Panel
from coverfit.tables.table import Column, Table


def bound_columns(
    promise: Promise, bounds: np.ndarray, outcomes: np.ndarray | None = None, as_numbers: bool = False
) -> dict[str, Any]:
    """By name. Durations and sizes are written as the labels were, unless `as_numbers`."""
    columns = dict(zip(promise.bound_names, promise.as_asked(bounds).reshape(len(bounds), -1).T, strict=True))
    if outcomes is not None:
        columns["outcome"] = outcomes
    if (notation := promise.grid.notation) is None or as_numbers:
        return columns
    return {name: notation.write(values) for name, values in columns.items()}


def frame_of(
    model: ForecastModel,
    table: Table,
    panel: Panel,
    picks: Picks,
    columns: dict[str, Any],
    by_the_clock: bool = False,
) -> Any:
    """The series, the time, the step and `columns`: in pandas for a pandas history, and otherwise Polars.

    With `by_the_clock`, an hour that the clocks skip has no row, and one that they repeat has two.
    """
    reading, (data, names, _), rows = model.reading, table.source, panel.rows[picks.series]
    periods, frequency = panel.first[picks.series] + picks.origins + picks.steps, reading.frequency
    times, added = frequency.times(reading.time, periods), {STEP: picks.steps, **columns}
    if by_the_clock and not model.examples.total and ((repeats := frequency.occurrences(periods)) != 1).any():
        kept = np.repeat(np.arange(len(periods)), repeats)
        second = frequency.times(reading.time, periods[kept], fold=1).values
        moments = np.where(np.diff(kept, prepend=-1) == 0, second, times.values[kept])
        order = np.lexsort([moments, picks.series[kept]])
        times, kept = replace(times, values=moments[order]), kept[order]
        rows, added = rows[kept], {name: np.asarray(values)[kept] for name, values in added.items()}
    if table.column(reading.time).kind == "text" and times.zone:
        times = replace(times, zone=frequency.local or times.zone)
    if taken := [name for name in (*reading.series, reading.time) if name in added]:
        raise CoverfitError(f"The forecasts get a column {taken[0]!r} of their own. Rename that column.")
    if is_from("pandas", data, "DataFrame"):
        frame = data.iloc[rows, [names.index(name) for name in reading.series]].reset_index(drop=True)
        added = {reading.time: _in_pandas(times, data.iloc[:, names.index(reading.time)]), **added}
        return frame.set_axis(reading.series, axis=1).assign(**added)
    import polars as pl

    def given(name: str) -> pl.Series:
        values = data[:, names.index(name)] if isinstance(data, np.ndarray) else data[name]
        if isinstance(values, pl.Series):
            return values
        return pl.Series(as_array(values, name).tolist(), strict=False)

    time = pl.Series(times.values)
    if times.zone is not None:
        time = time.dt.replace_time_zone("UTC").dt.convert_time_zone(times.zone)
    if is_from("polars", data, "DataFrame") and table.column(reading.time).kind == "date":
        time = time.cast(data[reading.time].dtype)
    series = {name: given(name).gather(rows) for name in reading.series}
    return pl.DataFrame({**series, reading.time: time, **added})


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
