"""A fitted model and a table with outcomes, turned into the arrays that evaluation works from."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from coverfit.errors import CoverfitWarning
from coverfit.evaluation.evaluation import Evaluation
from coverfit.evaluation.measuring import Outcomes, Times, measure
from coverfit.evaluation.slices import Cut
from coverfit.fitting.model import Model
from coverfit.fitting.observed import Observed
from coverfit.fitting.saving import AbsentLoss
from coverfit.fitting.scoring import loss_of
from coverfit.nn.losses import Loss
from coverfit.promise.certificate import Certificate
from coverfit.tables.encoding import Encoder, time_values
from coverfit.tables.groups import Groups

_WEEKDAYS = ("(missing)", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def evaluation_of(
    model: Model, certificate: Certificate, loss: Any, observed: Observed, target_name: str | None
) -> Evaluation:
    frame, encoder = observed.table.frame, model.predictor.encoder
    row_loss = _usable_loss(model, loss, observed.labels)
    bounds = model.bounds(observed.table)
    # The groups of these rows, so that one not seen in fitting is still shown by name.
    groups = Groups.fit(frame, model.promise.by)
    outcomes = Outcomes(
        bounds=bounds,
        labels=observed.labels,
        weights=observed.weights,
        losses=None if row_loss is None else row_loss.on_arrays(bounds, observed.labels),
        groups=dict(zip(groups.by, zip(groups.codes(frame).T, groups.names, strict=True), strict=True)),
        times=_times(frame, encoder, certificate.time),
        cuts=list(_cuts(frame, encoder)),
    )
    shares = model.promise.shares or (int(model.promise.count or 0) / certificate.rows,)
    return measure(
        model.promise,
        shares,
        outcomes,
        target=target_name,
        loss_name=None if row_loss is None else row_loss.name,
        promised_groups=frozenset(
            (str(tally.column), str(tally.group)) for tally in certificate.groups if not tally.pooled
        ),
    )


def _usable_loss(model: Model, loss: Any, labels: np.ndarray) -> Loss | None:
    """None where there is no loss to show. The counts do not need one."""
    if isinstance(loss, AbsentLoss):
        return None
    if model.promise.logarithmic and (rows := int((labels <= 0).sum())):
        message = (
            f"The relative loss is left out, since {rows:,} of {len(labels):,} outcomes are not positive."
        )
        warnings.warn(message, CoverfitWarning, stacklevel=4)
        return None
    return loss_of(model, loss, labels)


def _times(frame: pl.DataFrame, encoder: Encoder, time: str | None) -> Times | None:
    """The model's time column, or else its first date column."""
    dates = {column.name: column for column in encoder.fitted if column.kind == "date"}
    if time is not None:
        ordered = time_values(frame, time)  # refuses missing times
        if time not in dates:
            return Times(time, ordered.astype(float))
    elif not dates:
        return None
    name = time or next(iter(dates))
    column = dates[name].dates(frame[name])
    if getattr(column.dtype, "time_zone", None):
        column = column.dt.replace_time_zone(None)  # days as the user's calendar has them
    return Times(column.name, column.to_numpy().astype("datetime64[us]"))


def _cuts(frame: pl.DataFrame, encoder: Encoder) -> Iterator[Cut]:
    """A column at a time, so that only a byte or two a cell is kept."""
    values = dict(zip(encoder.category_names, encoder.category_values, strict=True))
    for column in encoder.fitted:
        if column.name in values:
            yield Cut.of_categories(column.name, column.codes(frame[column.name]), values[column.name])
        if not column.parts:
            continue
        for part, series in zip(column.parts, column.numbers(frame[column.name]), strict=True):
            numbers = series.cast(pl.Float64).to_numpy()
            if column.kind == "boolean":
                yield Cut.of_categories(
                    column.name, np.nan_to_num(numbers, nan=2), ("false", "true", "missing")
                )
            elif part == "weekday":
                yield Cut.of_categories(f"{column.name} (weekday)", np.nan_to_num(numbers), _WEEKDAYS)
            elif part != "year":  # a fraction of a year reads badly, and the periods show the same
                yield Cut.of_numbers(f"{column.name} ({part})" if part else column.name, numbers)
