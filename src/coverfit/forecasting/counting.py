"""A forecaster's count: the offsets of each step, the margins of new series, and the recount."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from coverfit.adjustments.history import Dependence, History, LagMargins, Snapshot, longest_ties
from coverfit.adjustments.ledger import Ledger
from coverfit.adjustments.tracking import Tracker
from coverfit.adjustments.unlike_rows import Margins
from coverfit.evaluation.clustering import day_clustering, day_effects
from coverfit.fitting.cut_labels import completed_for_count
from coverfit.fitting.scores import with_scores
from coverfit.frames.observed import Observed
from coverfit.model.model import Model
from coverfit.promise.bounds import finished, needs
from coverfit.promise.calibration import calibrate
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.order import quantile, spread_of
from coverfit.promise.rows import Rows
from coverfit.series.examples import AGE, PERIOD, STEP
from coverfit.series.model import MOST_UNSEEN

# These were chosen on the forecasting benchmark.
AGES = (1, 2, 4, 8, 16)  # each band of new series has at most so many values
WINSORIZED = (-0.25, 10.0)  # in units of a series' usual error


def count_steps(
    model: Model, held: Observed, new: Observed | None, by: tuple[str, ...], loss: Any
) -> tuple[Model, Certificate, np.ndarray]:
    """`new` are some of the `held` forecasts as if their series had just begun. Also returns the clustering.

    `by` has the user's names for the groups between the step and the cell.

    Misses come in clusters: a period's series share shocks, and one shock spoils several origins. So the
    count leaves room for a whole unseen cluster, where independent rows leave room for one row.
    """
    promise, horizon = model.promise, model.groups.sizes[0]
    rows, periods = completed_for_count(promise, held.with_spans(model)), held.table.column(PERIOD).values
    assert rows.groups is not None
    steps, share, errors = rows.groups[:, 0], model.shares[-1], _needs(model, rows)[:, -1]
    clustering, days = np.empty(horizon), (0.0, 0.0)
    for step in range(horizon):
        days = day_effects(errors[steps == step], periods[steps == step])
        day_sizes = np.unique(periods[steps == step], return_counts=True)[1]
        clustering[step] = max(day_clustering(*days, np.array([share]), day_sizes)[0], 1 + step / 2)
    # A group has its part of each step's cluster.
    parts = np.minimum(clustering / np.bincount(steps), (1 - share) * MOST_UNSEEN)[steps]
    unseen = [
        np.maximum(np.bincount(codes, parts, size), 1)
        for codes, size in zip(rows.groups.T, model.groups.sizes, strict=True)
    ]
    weighted, heaviest = rows._replace(weights=np.ones(len(steps))), [unseen[0].max(keepdims=True), *unseen]
    calibration = calibrate(promise, [weighted], model.groups.sizes, heaviest=heaviest)
    current = Snapshot(Tracker.start(calibration, rows), None, LagMargins.zeros(len(promise.shares)))
    model = replace(model, offsets=current.tracker.offsets)

    margins = _margins(model, new, spread_of(errors))
    raw = margins.moved(rows.bounds, model.inputs(held.table))
    final = finished(promise, rows._replace(bounds=raw), model.offsets)
    model = with_scores(model, weighted._replace(bounds=raw), loss, heaviest)
    dependence = Dependence(np.ones((1, len(promise.shares))), days)
    history = History(
        PERIOD, current, Ledger.start(periods), dependence, longest_ties(final.take(steps == 0))
    )
    return model.adjusted(margins, history), _certificate(model, rows, final, by), clustering


def _certificate(model: Model, rows: Rows, final: Rows, by: tuple[str, ...]) -> Certificate:
    """The promise is about each step and value, and requires only what independent rows would."""
    promise = replace(model.promise, by=(STEP, *by), winsorized=(WINSORIZED[0], np.inf))
    calibration = calibrate(promise, [rows], model.groups.sizes[:-1])
    return certify(calibration, [final], model.groups.names[:-1])


def _margins(model: Model, new: Observed | None, usual_spread: float) -> Margins:
    """What the series that look new need beyond the offsets. An older one needs no more than a newer."""
    amounts, stretches = np.zeros((len(AGES) + 1, len(model.shares))), np.ones(len(AGES) + 1)
    margins = Margins(AGE, AGES, amounts)
    if new is None:
        return margins
    rows = with_whole_labels(model.promise, new.with_spans(model), raw=True)[0]
    left, bands = (
        _needs(model, rows) - model.offsets.of_rows(rows.groups),
        margins.bands(new.table.column(AGE).values),
    )
    for band in set(bands.tolist()):
        beyond = left[bands == band]
        levels = np.minimum(np.array(model.shares) * (1 + 1 / len(beyond)), 1)
        amounts[band] = [
            max(quantile(each, level)[0], 0) for each, level in zip(beyond.T, levels, strict=True)
        ]
        stretches[band] = max(spread_of(beyond[:, -1]) / (usual_spread or np.inf), 1)
    amounts, stretches = (np.maximum.accumulate(each[::-1])[::-1] for each in (amounts, stretches))
    return replace(margins, amounts=amounts, stretches=stretches)


def _needs(model: Model, rows: Rows) -> np.ndarray:
    """`(rows, shares)`."""
    promise = model.promise.on(rows)
    return np.column_stack([needs(promise, raw, rows.labels) for raw in np.moveaxis(rows.bounds, 2, 0)])
