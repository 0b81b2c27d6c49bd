"""What a fitted forecaster does with a history that has grown: judge its forecasts, or follow them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.evaluation.clustering import day_clustering
from coverfit.evaluation.monitor import Monitor
from coverfit.evaluation.verdict import Verdict
from coverfit.outcomes.checking import judged
from coverfit.promise.certificate import Certificate
from coverfit.promise.rows import Rows
from coverfit.series.examples import Picks
from coverfit.series.model import ForecastModel
from coverfit.series.panel import LongTable
from coverfit.series.values import Panel

MOST_UPDATES = 400  # in one call; a longer stretch is taken several periods at a time


def later_forecasts(
    model: ForecastModel, panel: Panel, given: LongTable, since: int
) -> tuple[Picks, Rows] | None:
    """Every step from each origin `since` that period, if there is one before the last."""
    reading, first = model.reading, int(panel.first[0])
    if first > model.closed:
        raise CoverfitError(
            f"These rows start after {reading.frequency.text(model.closed)}, and a forecast is made from the "
            "periods before it, which the model does not store. Give the whole history, with the new "
            f"{reading.frequency.noun}s at its end."
        )
    panel = model.examples.read(panel)
    wanted = panel.countable()[:, :-1] & (np.arange(panel.values.shape[1] - 1) >= since - first)
    series, origins = np.nonzero(wanted)
    if not len(series):
        return None
    picks = Picks.every_step(series, origins, reading.horizon)
    rows = model.forecasts(panel, given.table, picks)
    if closures := model.examples.closures:
        for step in range(1, reading.horizon + 1):
            due = np.flatnonzero((picks.steps == step) & np.isfinite(rows.labels))
            telling = closures.telling(panel, step, total=model.examples.total)
            rows.labels[due[~telling[picks.series[due], picks.origins[due]]]] = np.nan
    return picks, rows._replace(censored=None) if given.censored is None else rows


def verdict_on(model: ForecastModel, certificate: Certificate, given: LongTable) -> Verdict:
    """Test the forecasts that were made after the last fit or update."""
    found = later_forecasts(model, model.reading.panel(given), given, model.closed)
    if found is None or not (known := np.isfinite(found[1].labels)).any():
        return Verdict((), can_update=True)
    rows = judged(model.model, found[1].take(known))
    return verdict_of(model, certificate, rows._replace(bounds=model.bounds(found[1])[known]))


def verdict_of(model: ForecastModel, certificate: Certificate, rows: Rows) -> Verdict:
    """From final bounds. A series' steps share their outcomes, so together they count as one step at most."""
    history = model.model.history
    assert (
        history is not None and history.dependence.days and rows.times is not None and rows.groups is not None
    )
    monitor, order, steps = Monitor(certificate), np.argsort(rows.times, kind="stable"), rows.groups[:, 0]
    monitor.add(rows.take(order), {"time": rows.times[order]})
    shares, sizes = np.array(model.promise.shares), np.unique(rows.times[steps == 0], return_counts=True)[1]
    alike = day_clustering(*history.dependence.days, shares, sizes) if len(sizes) else np.ones(len(shares))
    by_days = np.maximum(alike, 1 + steps.max() / 2) * len(steps) / np.bincount(steps).max()
    counted = np.array([tally.rows for tally in monitor.cells])
    clustering = np.full(len(counted), model.clustering.sum())  # for the groups that span all steps
    clustering[1 : 1 + len(model.clustering)] = model.clustering
    effective = np.repeat((counted / clustering)[:, None], len(shares), 1) + 1
    return Verdict(monitor.findings(None, effective, by_days), can_update=True)


def updated(model: ForecastModel, given: LongTable) -> ForecastModel:
    """The model after the periods that it has not counted yet."""
    panel, closed = model.reading.panel(given), model.closed
    found = later_forecasts(model, panel, given, closed + 1 - model.reading.horizon)
    last = model.examples.read(panel).last_known()
    if found is None or last <= closed:
        return model
    (picks, rows), inner = found, model.model
    assert rows.times is not None
    due = np.flatnonzero(np.isfinite(rows.labels) & (rows.times > closed))
    batches = (rows.times[due] - closed - 1) // ((last - closed) // MOST_UPDATES + 1)
    order = np.argsort(batches, kind="stable")
    for batch in np.split(due[order], np.unique(batches[order], return_index=True)[1])[1:]:
        inner = inner.after(rows.take(batch))
    return replace(model, model=inner).closed_at(last, int(np.count_nonzero(picks.steps[due] == 1)))
