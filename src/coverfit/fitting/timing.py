"""What a fit does with the order of its rows: trends, mistyped times, and starting current."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from coverfit.adjustments.correction import Correction
from coverfit.adjustments.history import LAGS, TIE_RISK, History, Snapshot
from coverfit.adjustments.ledger import Ledger
from coverfit.adjustments.tracking import CORRECTED_GAIN, GAIN, Tracker
from coverfit.adjustments.unlike_rows import Drift, Trend, plain_values
from coverfit.errors import CoverfitError
from coverfit.evaluation.clustering import clustering_by_length, day_clustering, day_effects
from coverfit.fitting.examination import MOST_COLUMNS, MOST_ROWS, quick_predictions
from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.folds import latest_rows
from coverfit.learners.task import Sample
from coverfit.promise.bounds import covers, finish, from_raw, needs, to_raw
from coverfit.promise.calibration import Calibration
from coverfit.promise.order import quantile
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.encoding import Encoder, as_times

MOST_TREND_ROWS = 20_000
STRETCHES = 12
MOST_STEPS = 64  # in which the calibration rows are replayed


def check_times(observed: Observed, name: str) -> None:
    """Refuse a few rows that are later than all others by twice the time that those span."""
    column = as_times(observed.table.column(name))
    times = column.floats()
    few = max(len(times) // 200, 1 + (len(times) > 100) * 2)
    if len(times) < 20:
        return
    body = np.sort(times)[few:-few]
    stray = np.flatnonzero(times - body[-1] > 2 * np.ptp(body))
    if len(stray) and np.ptp(body):
        row = stray[-1] if observed.table.positions is None else observed.table.positions[stray[-1]]
        raise CoverfitError(
            f"Row {row} (counting from 0) has {name!r} {column[stray[-1:]].texts()[0]}, far later than "
            "nearly all others, so no outcome before that would ever be counted. Correct it, or drop the row."
        )


def trend_of(observed: Observed, encoder: Encoder, name: str, promise: Promise) -> Trend | None:
    """Straight or compound growth that no feature explains, and that every third of the rows shows."""
    rows = observed[:: len(observed) // MOST_TREND_ROWS + 1]
    times = plain_values(encoder, rows.table, name)
    labels = to_raw(promise, rows.labels)
    labels = np.clip(labels, *np.quantile(labels, [0.002, 0.998]))
    parts = np.array_split(np.arange(len(times)), STRETCHES)

    def means(values: np.ndarray) -> np.ndarray:
        """By stretch, since the rows of one day are not independent."""
        return np.array([values[part].mean() for part in parts])

    if len(times) < 2 * STRETCHES or np.diff(means(times)).min() <= 0:
        return None
    numbers = encoder.transform(rows.table).numbers[:, :MOST_COLUMNS]
    numbers = Scaler.standard(numbers).scaled(numbers, 4)

    def supported(rate: float) -> tuple[float, Trend] | None:
        """With the variance that it leaves between the stretches."""
        shape = Trend(name, 1.0, float(times.max()), rate)
        along = (shape(times) - shape(times).mean()) / shape(times).std()
        design = np.column_stack([np.ones(len(times)), along, numbers])
        penalties = np.diag([0, 0, *[0.01 * len(times)] * numbers.shape[1]])
        fit = np.linalg.solve(design.T @ design + penalties, design.T @ labels)
        places, left = means(along), means(labels - numbers @ fit[2:])
        slopes = np.array(
            [np.polyfit(x, y, 1)[0] for x, y in zip(np.split(places, 3), np.split(left, 3), strict=True)]
        )
        unexplained = float(np.var(left - fit[1] * places))
        # Features that rise with time can leave a trend that the labels themselves do not have.
        in_labels = np.polyfit(places, means(labels), 1)[0]
        if (np.r_[slopes, in_labels] * fit[1] > fit[1] ** 2 / 3).all() and unexplained < 0.19 * left.var():
            return unexplained, replace(shape, slope=float(fit[1] / shape(times).std()))
        return None

    straight, compound = supported(0.0), None
    if not promise.logarithmic and promise.knee is None and means(labels).min() > 0:
        rate = float(np.polyfit(means(times), np.log(means(labels)), 1)[0])
        compound = supported(rate) if abs(rate) * np.ptp(times) > 0.1 else None
    best = compound if compound and (not straight or compound[0] < straight[0] / 2) else straight
    return None if best is None else best[1]


def without_trend(observed: Observed, encoder: Encoder, trend: Trend, promise: Promise) -> Observed:
    """The labels as they would be at the trend's origin."""
    shift = trend(plain_values(encoder, observed.table, trend.column))
    return replace(observed, labels=from_raw(promise, to_raw(promise, observed.labels) - shift))


def replayed(
    promise: Promise, correction: Correction, rows: Rows, times: np.ndarray, step: float
) -> tuple[Correction, Rows]:
    """The correction after these rows in time order, and each row's bounds from those before it."""
    rows_of_steps = np.split(
        np.arange(len(times)), np.flatnonzero(np.diff(times // max(step, correction.span / MOST_STEPS))) + 1
    )
    raw = rows._replace(labels=to_raw(promise, rows.labels))

    def run(state: Correction) -> tuple[Correction, np.ndarray]:
        bounds = np.empty_like(rows.bounds)
        for part in rows_of_steps:
            batch = raw.take(part)
            bounds[part], state = (
                state(batch.bounds, batch.groups, times[part]),
                state.after(batch, times[part]),
            )
        return state, bounds

    # The first run shows how large the errors usually are, and the second scales by that.
    bounds = run(correction)[1]
    offsets = [
        quantile(needs(promise.unrounded(), bounds[:, :, index], rows.labels), share)[0]
        for index, share in enumerate(promise.shares)
    ]
    correction = replace(
        correction, margins=np.outer(promise.signs, np.nan_to_num(offsets, posinf=0, neginf=0))
    )
    correction, bounds = run(replace(correction, usual_ratio=correction.ratio_of(raw, bounds)))
    return correction, rows._replace(bounds=bounds)


def started(
    calibration: Calibration,
    correction: Correction | None,
    rows: Rows,
    plain: Rows,
    times: np.ndarray,
    days: np.ndarray,
) -> History:
    """From the calibration rows in time order, with their corrected raw bounds and their `plain` ones."""
    promise = calibration.targets.promise
    bounds = finish(promise, rows.bounds, calibration.offsets.of_rows(rows.groups))
    upper = bounds[:, -1, -1]
    ties, beyond = (
        np.count_nonzero((rows.labels == np.floor(upper)) & (rows.labels != 0)),
        np.count_nonzero(rows.labels > np.ceil(upper)),
    )
    # The correction hides long spells, but they return in rows that it has not been told of.
    effects = day_effects(needs(promise, plain.bounds[:, :, -1], plain.labels), days)
    spells = day_clustering(*effects, np.array(promise.shares), np.unique(days, return_counts=True)[1])
    tracker = Tracker.start(calibration, rows, GAIN if correction is None else CORRECTED_GAIN)
    return History(
        Snapshot(tracker, correction, np.zeros((len(LAGS), promise.shape[1]))),
        Ledger.start(times),
        clustering_by_length(~covers(promise, bounds, rows.labels)),
        effects,
        math.ceil(math.log(TIE_RISK) / math.log((ties + 1) / (ties + beyond + 2))),
        spells=tuple(spells.tolist()) if effects[1] else (),
    )


def independent_stretches(promise: Promise, rows: Rows, days: np.ndarray) -> np.ndarray | None:
    """For `confidence`: stretches of days whose errors have little in common. None if single rows do."""
    shared, persistence = day_effects(needs(promise, rows.bounds[:, :, -1], rows.labels), days)
    codes = np.unique(days, return_inverse=True)[1]
    return codes // math.ceil((1 + persistence) / (1 - persistence)) if shared or persistence else None


def drift_along(observed: Observed, promise: Promise, seed: int) -> Drift | None:
    """A date column along which a small model of the earlier rows fails the latest ones."""
    for column in [each for each in observed.table.columns.values() if each.kind == "date"][:2]:
        known = np.random.default_rng(seed).permutation(np.flatnonzero(~column.missing))[:MOST_ROWS]
        rows, times = observed[known], column.floats()[known]
        if len(rows) < 100 or (latest := latest_rows(times, len(rows) // 5)).mean() > 0.5:
            continue
        encoder = Encoder.fit(rows.table)
        sample = Sample(encoder.transform(rows.table), rows.labels, np.zeros((len(rows), 0), np.int64))
        learns = ~latest & (np.arange(len(rows)) % 4 > 0)
        settings = {"num_leaves": 15, "min_data_in_leaf": 10, "max_bin": 63, "learning_rate": 0.25}
        errors = rows.labels - quick_predictions(sample[learns], sample.features, settings, 30)
        sizes = np.abs(errors) if promise.side == "both" else promise.signs[0] * errors
        covered = float(np.mean(sizes[latest] <= np.quantile(sizes[~latest & ~learns], 0.9)))
        if covered < 0.75 - 1.5 / np.sqrt(latest.sum()):
            seconds = plain_values(encoder, observed.table, column.name)
            return Drift(
                column.name, float(np.nanmax(seconds) + 0.01 * (np.nanmax(seconds) - np.nanmin(seconds)))
            )
    return None
