"""A model's loss in the label's own units, and its evaluation on rows with outcomes."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from coverfit.errors import CoverfitWarning
from coverfit.evaluation.evaluation import Evaluation
from coverfit.evaluation.measuring import Breakdown, measure
from coverfit.evaluation.slices import cuts_of
from coverfit.frames.observed import Observed
from coverfit.model.model import Model
from coverfit.nn.losses import Loss, loss_in_own_units
from coverfit.outcomes.checking import verdict_on
from coverfit.promise.bounds import finish
from coverfit.promise.calibration import calibrate
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.certificate import Certificate
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.storage.parameters import Absent
from coverfit.tables.groups import Groups
from coverfit.tables.table import Column, Table


def loss_of(model: Model, loss: Any, labels: np.ndarray) -> Loss:
    """The `loss` parameter of a fitted model, in the label's own units."""
    if isinstance(loss, Absent):
        raise loss.error()
    model.promise.check_labels(float(labels.min()))
    loss = "padding" if model.promise.fill_rate else loss
    return loss_in_own_units(loss, model.promise.side, model.shares, model.label_spread, labels)


def loss_at_equal_coverage(model: Model, loss: Any, observed: Observed) -> float:
    """The mean over rows and shares, after one shift for each share that makes it exact on these rows."""
    row_loss = loss_of(model, loss, observed.labels)
    bounds = at_equal_coverage(model.promise, model.shares, model.unfinished(observed.table), observed)
    return float(np.average(row_loss.on_arrays(bounds, observed.labels).mean(1), weights=observed.weights))


def at_equal_coverage(
    promise: Promise, shares: tuple[float, ...], raw: np.ndarray, observed: Observed
) -> np.ndarray:
    """Final bounds from `raw` ones, shifted so that they cover exactly `shares` of these rows.

    A limit that these labels overstep is dropped, since the share could then be out of reach.
    """
    grid = promise.grid.reaching(float(observed.labels.min()), float(observed.labels.max()))
    exact = Promise(shares, side=promise.side, holds_on="training", grid=grid, link=promise.link)
    exact = replace(exact, shares=promise.shares, fill_rate=True) if promise.fill_rate else exact
    offsets = calibrate(exact, [Rows(raw, observed.labels, None, observed.weights)]).offsets
    return finish(exact, raw, offsets.of_rows(None))


def evaluation_of(model: Model, certificate: Certificate, loss: Any, observed: Observed) -> Evaluation:
    table, row_loss = observed.table, _usable_loss(model, loss, observed.labels)
    # The groups of these rows, so that one not seen in fitting is still shown by name.
    groups, bounds = Groups.fit(table, model.promise.by), model.bounds(table)
    rows = observed.rows(bounds, groups)._replace(subjects=model.subjects_of(table))
    rows = with_whole_labels(model.promise, rows, raw=False)[0]
    shares = model.promise.shares or (int(model.promise.count or 0) / certificate.rows,)
    losses = None if row_loss is None else row_loss.on_arrays(rows.bounds, rows.labels)
    breakdown = Breakdown(groups, _times(model, table), list(cuts_of(table, model.encoder)))
    evaluation = replace(
        measure(model.promise, shares, rows, losses, breakdown),
        statement=certificate.statement,
        censored=observed.cut_labels,
        target=model.roles.target,
        loss_name=None if row_loss is None else row_loss.name,
        promised_groups=frozenset(
            (str(tally.column), str(tally.group)) for tally in certificate.groups if not tally.pooled
        ),
    )
    if model.promise.holds_on == "training":
        return evaluation
    return replace(evaluation, verdict=verdict_on(model, certificate, [observed], bounds))


def _usable_loss(model: Model, loss: Any, labels: np.ndarray) -> Loss | None:
    """None where there is no loss to show. The counts do not need one."""
    if isinstance(loss, Absent):
        return None
    if model.promise.link.is_log and (rows := int((labels <= 0).sum())):
        message = (
            f"The relative loss is left out, since {rows:,} of {len(labels):,} outcomes are not positive."
        )
        warnings.warn(message, CoverfitWarning, stacklevel=4)
        return None
    return loss_of(model, loss, labels)


def _times(model: Model, table: Table) -> Column | None:
    """The model's time column, or else its first date column."""
    if model.roles.time is not None:
        return model.encoder.times(table, model.roles.time)
    dates = (
        column.dates(table.column(column.name)) for column in model.encoder.fitted if column.kind == "date"
    )
    return next(dates, None)
