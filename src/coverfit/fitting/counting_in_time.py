"""The count of a model with a time column: the latest rows, with the bounds that updates would have given."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from coverfit.adjustments.correction import Correction
from coverfit.adjustments.history import Dependence, History, LagMargins, Snapshot, longest_ties
from coverfit.adjustments.ledger import Ledger
from coverfit.adjustments.tracking import Tracker
from coverfit.adjustments.unlike_rows import Later, growth
from coverfit.errors import TooFewRowsError
from coverfit.evaluation.clustering import clustering_by_length, day_clustering, day_effects
from coverfit.fitting.counting import Counter, Fit
from coverfit.fitting.cut_labels import completed_for_count
from coverfit.fitting.scores import with_scores
from coverfit.fitting.settings import Learning
from coverfit.frames.observed import Observed
from coverfit.model.model import Model
from coverfit.promise.bounds import covers, finished, needs
from coverfit.promise.order import quantile
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import risk_per_count, rows_needed
from coverfit.promise.rows import Rows
from coverfit.tables.dates import DAY
from coverfit.wording import setting

MOST_STEPS = 64  # in which the calibration rows are replayed
LINE_ROWS = 5_000  # of the fitted ones, which fix the correction's centre


def count_in_time(counter: Counter, model: Model, fitted: Observed, learning: Learning) -> Fit:
    """The model starts current. Its `fitted` rows all come before the counted ones."""
    later, model = model.find(Later), model.without(Later)
    (source,) = counter.sources
    promise, name, table = model.promise, str(model.roles.time), source.sample.table
    given = source.sample.with_spans(model, source.subjects)
    plain = rows = completed_for_count(promise, given)
    column, times = model.encoder.times(table, name), model.inputs(table).column(name)
    day = DAY / 1e6 if column.kind == "date" else 0.0
    days, placement, correction = times // day if day else times, counter.placement(model, None), None
    # The correction hides long runs of like days, but they return in rows that it has not been told of.
    effects = day_effects(needs(promise, plain.bounds[:, :, -1], plain.labels), days)
    if promise.confidence is not None and any(effects):
        rows = rows._replace(subjects=_independent_stretches(promise, effects[1], days))
    calibration = counter.calibration(promise, [rows], placement)
    span = float(np.ptp(times)) or float(np.ptp(np.r_[times, model.inputs(fitted.table).column(name)])) / 4
    if promise.confidence is None and span and len(fitted) > 2:
        some = fitted[:: len(fitted) // LINE_ROWS + 1]
        known = Rows(model.raw(some.table), promise.link.to_raw(some.labels))
        own = [decision.own for decision in calibration.decisions[0][1:]]
        correction = Correction.start(
            known, own, span, float(times.min()), keeps_order=bool(learning.monotone)
        )
        resolution, step = Tracker.start(calibration, rows).resolution(rows), day if span > 10 * day else 0.0
        correction, rows = _replayed(promise, correction, known, rows._replace(times=times), resolution, step)
        calibration = counter.calibration(promise, [rows], placement)
    final = finished(promise, rows, calibration.offsets)
    persistent = day_clustering(*effects, np.array(promise.shares), np.unique(days, return_counts=True)[1])
    missed = ~covers(promise, final.bounds, final.labels)
    dependence = Dependence(
        clustering_by_length(missed), effects, tuple(persistent.tolist()) if effects[1] else ()
    )
    tracker = Tracker.start(calibration, rows, corrected=correction is not None)
    ledger = Ledger.start(column.floats())
    closed = max(ledger.closed, float(model.encoder.times(fitted.table, name).floats().max()))
    lags = LagMargins.zeros(promise.shape[1])
    if later is not None:  # Distances now run from the latest outcome, which the history knows.
        lags = lags.with_rooms(later.rooms[0] * growth(span / later.horizons[0]), promise.link)
    current = Snapshot(tracker, correction, lags)
    history = History(name, current, replace(ledger, closed=closed), dependence, longest_ties(final))
    certificate = replace(counter.certify(calibration, [final]), censored=counter.cut_labels([given]))
    counted = replace(model, offsets=calibration.offsets)
    return Fit(with_scores(counted, rows, learning.loss, counter.heaviest).adjusted(history), certificate)


def _replayed(
    promise: Promise, correction: Correction, fitted: Rows, rows: Rows, resolution: np.ndarray, step: float
) -> tuple[Correction, Rows]:
    """The correction after these rows in time order, and each row's bounds from those before it."""
    times = rows.times
    assert times is not None and rows.spans is not None
    starts = np.flatnonzero(np.diff(times // max(step, correction.frame.span / MOST_STEPS))) + 1
    raw = rows._replace(labels=promise.link.to_raw(rows.labels))

    def run(state: Correction) -> tuple[Correction, np.ndarray, np.ndarray]:
        bounds, scales = np.empty_like(rows.bounds), np.empty(len(times))
        for part in np.split(np.arange(len(times)), starts):
            batch = raw.take(part)
            bounds[part] = state(batch.bounds, batch.groups, times[part])
            scales[part] = state.scale(batch.groups, times[part])
            state = state.after(batch, times[part], resolution[part])
        return state, bounds, scales

    # The first run shows how large the errors usually are, and the second scales by that.
    bounds = run(correction)[1]
    offsets = [
        quantile(needs(promise.unrounded(), bounds[:, :, index], rows.labels), share)[0]
        for index, share in enumerate(promise.shares)
    ]
    margins = np.outer(promise.signs, np.nan_to_num(offsets, posinf=0, neginf=0))
    correction, bounds, scales = run(correction.with_usual(margins, raw, bounds, fitted))
    return correction, rows._replace(bounds=bounds, spans=rows.spans * scales[:, None, None])


def _independent_stretches(promise: Promise, persistence: float, days: np.ndarray) -> np.ndarray:
    """For `confidence`: blocks of days whose errors have little in common."""
    stretches = np.unique(days, return_inverse=True)[1] // math.ceil((1 + persistence) / (1 - persistence))
    count, needed = len(np.unique(stretches)), rows_needed(promise, risk_per_count(promise))
    if count < needed:
        raise TooFewRowsError(
            f"Errors that are close in time are alike, so the latest rows count as only {count:,} "
            f"independent stretches, and {setting('confidence')} needs {needed:,}. Leave it out and "
            f"follow the outcomes with update, or raise {setting('calibration_size')}."
        )
    return stretches
