"""What a fitted forecaster does with a history that has grown: judge its forecasts, or follow them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from coverfit.adjustments.history import TIE_RISK
from coverfit.errors import CoverfitError
from coverfit.evaluation.clustering import day_clustering
from coverfit.evaluation.monitor import Monitor
from coverfit.evaluation.verdict import Verdict
from coverfit.promise.certificate import Certificate
from coverfit.promise.rows import Rows
from coverfit.series.model import ForecastModel, Forecasts, Picks
from coverfit.series.panel import LongTable, Panel
from coverfit.tables.table import Table

MOST_UPDATES = 400  # in one call; a longer stretch is taken several periods at a time
TAIL = 0.5  # in units: how far a cut label goes on, where no whole one can tell


def later_forecasts(model: ForecastModel, panel: Panel, table: Table, origins_from: int) -> Forecasts | None:
    """Every step from each origin since that period, if there is one before the last."""
    reading, first = model.reading, int(panel.first[0])
    if first > model.closed:
        raise CoverfitError(
            f"These rows start after {reading.frequency.text(model.closed)}, and a forecast is made from the "
            "periods before it, which the model does not store. Give the whole history, with the new "
            f"{reading.frequency.noun}s at its end."
        )
    wanted = panel.countable()[:, :-1] & (np.arange(panel.values.shape[1] - 1) >= origins_from - first)
    series, origins = np.nonzero(wanted)
    if not len(series):
        return None
    return model.forecasts(panel, table, Picks.every_step(series, origins, reading.horizon))


def verdict_on(model: ForecastModel, certificate: Certificate, given: LongTable) -> Verdict:
    """Test the forecasts that were made after the last fit or update."""
    if (forecasts := later_forecasts(model, model.reading.panel(given), given.table, model.closed)) is None:
        return Verdict((), can_update=True)
    bounds, known = model.in_order(model.bounds(forecasts)), np.flatnonzero(np.isfinite(forecasts.labels))
    if not len(known):
        return Verdict((), can_update=True)
    known = known[np.argsort(forecasts.periods[known], kind="stable")]
    forecasts, bounds = forecasts.take(known), bounds[known]
    marked = _with_sold_out(model, forecasts)[0] if given.censored is None else forecasts
    labels = model.completed(marked, TAIL)[0].labels
    return judged(model, certificate, forecasts._replace(labels=labels), bounds)


def judged(
    model: ForecastModel, certificate: Certificate, forecasts: Forecasts, bounds: np.ndarray
) -> Verdict:
    """The steps of one series share their outcomes, so together they count as no more than one step."""
    assert model.clustering is not None
    monitor, steps = Monitor(certificate), forecasts.picks.steps
    monitor.add(Rows(bounds, forecasts.labels, steps[:, None] - 1), {"time": forecasts.periods.astype(float)})
    shares, sizes = (
        np.array(model.promise.shares),
        np.unique(forecasts.periods[steps == 1], return_counts=True)[1],
    )
    alike = day_clustering(*model.days, shares, sizes) if len(sizes) else np.ones(len(shares))
    by_days = np.maximum(alike, (1 + steps.max()) / 2) * len(steps) / np.bincount(steps).max()
    rows = np.array([tally.rows for tally in certificate.groups[: len(model.clustering)]])
    support = np.repeat((rows / model.clustering)[:, None], len(shares), 1) + 1
    return Verdict(monitor.findings(None, np.vstack([support.mean(0), support]), by_days), can_update=True)


def updated(model: ForecastModel, given: LongTable) -> ForecastModel:
    """The model after the periods that it has not counted yet."""
    panel = model.reading.panel(given)
    forecasts = later_forecasts(model, panel, given.table, model.closed + 1 - model.reading.horizon)
    last = int(panel.first[0]) + panel.values.shape[1] - 1
    if forecasts is None or last <= model.closed:
        return model
    *_, model = following(
        model, forecasts, last, (last - model.closed) // MOST_UPDATES + 1, given.censored is not None
    )
    return model


def following(
    model: ForecastModel, forecasts: Forecasts, last: int, every: int, marked: bool
) -> Iterator[ForecastModel]:
    """The model after each update up to the period `last`. An update takes `every` periods."""
    known = np.flatnonzero(np.isfinite(forecasts.labels))
    known = known[np.argsort(forecasts.periods[known], kind="stable")]
    ends = np.r_[np.arange(model.closed, last, every), last]
    batches = np.split(known, np.searchsorted(forecasts.periods[known], ends, side="right"))[1:-1]
    for closed, rows in zip(ends[1:].tolist(), batches, strict=True):
        if len(rows):
            assert model.tracker is not None
            due, ties = (forecasts.take(rows), 0) if marked else _with_sold_out(model, forecasts.take(rows))
            tracker = model.tracker.after(model.in_units, model.as_needs(model.completed(due, TAIL)[0]))
            outcomes = model.outcomes + int(np.count_nonzero(due.picks.steps == 1))
            model = replace(model, tracker=tracker, outcomes=outcomes, ties=ties)
        yield (model := replace(model, closed=closed))


def _with_sold_out(model: ForecastModel, forecasts: Forecasts) -> tuple[Forecasts, int]:
    """Labels that meet the next period's bound and never exceed it are cut short, as sales are by stock.

    Also returns the ties so far.
    """
    rows = np.flatnonzero(forecasts.picks.steps == 1)
    if model.promise.side == "lower" or not len(rows):
        return forecasts, model.ties
    upper, labels = model.bounds(forecasts.take(rows))[:, -1, -1], forecasts.labels[rows]
    slack = 1e-3 * forecasts.units[rows]
    low, high = (np.floor(upper), np.ceil(upper)) if model.whole else (upper - slack, upper + slack)
    if (labels > high).any():
        return forecasts, 0
    tied = (labels >= low) & (labels > 0) & (upper < model.promise.limits[1])
    ties = model.ties + int(tied.sum())
    # Of the whole labels that reach a bound, a fifth or more exceed it.
    if (0.8 if model.whole else 0.1) ** ties > TIE_RISK:
        return forecasts, ties
    cells = forecasts.picks.series * (forecasts.periods.max() + 1) + forecasts.periods
    return forecasts._replace(censored=forecasts.censored | np.isin(cells, cells[rows[tied]])), ties
