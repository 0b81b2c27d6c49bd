"""What the order of the rows shows: outlying times, a trend, and drift along a date column."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from coverfit.adjustments.adjustment import plain_values
from coverfit.adjustments.unlike_rows import Drift, Trend
from coverfit.errors import CoverfitError
from coverfit.fitting.examination import MOST_COLUMNS, MOST_ROWS
from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.boosters import quick_predictions
from coverfit.learners.folds import latest_rows
from coverfit.learners.task import Sample
from coverfit.promise.link import Link
from coverfit.promise.promise import Promise
from coverfit.tables.encoding import Encoder, as_times

MOST_TREND_ROWS = 20_000
STRETCHES = 12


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


def trend_of(observed: Observed, encoder: Encoder, name: str, link: Link) -> Trend | None:
    """Straight or compound growth that no feature explains, and that every third of the rows shows."""
    rows = observed[:: len(observed) // MOST_TREND_ROWS + 1]
    times = plain_values(encoder, rows.table, name)
    labels = link.to_raw(rows.labels)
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
        growth = shape.at(times)
        along = (growth - growth.mean()) / growth.std()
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
            return unexplained, replace(shape, slope=float(fit[1] / growth.std()))
        return None

    straight, compound = supported(0.0), None
    if link.is_linear and means(labels).min() > 0:
        rate = float(np.polyfit(means(times), np.log(means(labels)), 1)[0])
        compound = supported(rate) if abs(rate) * np.ptp(times) > 0.1 else None
    best = compound if compound and (not straight or compound[0] < straight[0] / 2) else straight
    return None if best is None else best[1]


def without_trend(observed: Observed, encoder: Encoder, trend: Trend, link: Link) -> Observed:
    """The labels as they would be at the trend's origin."""
    shift = trend.at(plain_values(encoder, observed.table, trend.column))
    return replace(observed, labels=link.to_labels(link.to_raw(observed.labels) - shift))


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
