"""What the order of the rows shows: outlying times, a trend, and what later rows need."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy.stats import rankdata, ranksums

from coverfit.adjustments.adjustment import plain_values
from coverfit.adjustments.unlike_rows import Later, Trend, growth, most_growth
from coverfit.errors import CoverfitError
from coverfit.fitting.rooms import MOST_COLUMNS, MOST_ROWS, small_predictions, small_sample
from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.task import Sample
from coverfit.model.model import Model
from coverfit.promise.link import Link
from coverfit.promise.order import spread_of
from coverfit.tables.encoding import Encoder, as_times
from coverfit.tables.summaries import outer_range
from coverfit.tables.table import Table

MOST_TREND_ROWS = 20_000
STRETCHES = 12
MOST_CLOCKS = 2
FEWEST_PERIODS = 5
FEWEST_LATER = 10  # rows, on either side of an origin
ORIGINS = (0.4, 0.6, 0.8)  # as shares of the rows
HORIZON = 0.25  # of the fitted times' range
# Chosen on `benchmarks.unlike_rows`, and on series without drift.
FORESIGHT = 1.5  # one past understates how futures differ
OWN_NOISE = 0.3  # the stretch that the small model shows on later rows without any drift
BEYOND_CHANCE = (3.0, 5.0)  # standard errors of a rank-sum test, between which the room fades in
USUAL_REACH = 1.64  # of a 90% interval, in spreads of the errors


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


def later_of(model: Model, observed: Observed, fixed: Collection[str], seed: int) -> Later | None:
    """Room along the `time` column, or else along those that look like one. `fixed` columns get none."""
    encoder, time = model.encoder, model.roles.time
    rows = observed[np.random.default_rng(seed).permutation(len(observed))[:MOST_ROWS]]
    labels = model.promise.link.to_raw(rows.labels)
    if trend := model.find(Trend):
        labels = labels - trend.at(plain_values(encoder, rows.table, trend.column))
    names = [name for name in rows.table.columns if encoder.reads(name) and name not in fixed][:MOST_COLUMNS]
    clocks = {time: 1.0} if time else {name: _as_clock(encoder, rows.table, name, labels) for name in names}
    if not (
        names := sorted(filter(clocks.__getitem__, clocks), key=lambda name: -clocks[name])[:MOST_CLOCKS]
    ):
        return None
    ranges = np.array(
        [outer_range(_without_strays(plain_values(encoder, observed.table, name))) for name in names]
    )
    horizons, sample = HORIZON * np.ptp(ranges, 1), small_sample(encoder, rows.table, labels)
    horizons[horizons == 0] = 1
    rooms = [
        min(clocks[name], 1)
        * _room_ahead(model, sample, (plain_values(encoder, rows.table, name) - last) / horizon)
        for name, last, horizon in zip(names, ranges[:, 1], horizons, strict=True)
    ]
    most = most_growth(np.array(rooms), model.promise.link)
    return Later(tuple(names), ranges[:, 1], horizons, np.array(rooms), most) if np.any(rooms) else None


def _room_ahead(model: Model, sample: Sample, times: np.ndarray) -> np.ndarray:
    """A small model learns up to several origins, and shows what the next horizon needs."""
    # Times are in horizons.
    signs, found = model.promise.signs, np.zeros(len(model.shares) + 1)
    for origin in np.unique(np.nanquantile(times, ORIGINS, method="lower")):
        earlier, later = times <= origin, (times > origin) & (times <= origin + 1)
        learns = earlier & (np.arange(len(times)) % 3 > 0)
        if min(np.count_nonzero(usual := earlier & ~learns), later.sum()) < FEWEST_LATER:
            continue
        dated = replace(sample, features=sample.features.with_numbers(np.ceil(4 * (times - origin))))
        errors = sample.labels - small_predictions(dated[learns], dated.features)
        sizes, growths = np.outer(errors, signs).max(1), growth(times[later] - origin)
        beyond = [
            np.quantile((sizes[later] - np.quantile(sizes[usual], share)) / growths, share)
            for share in model.shares
        ]
        # The small model's own noise hides a shift of the level, which a better model feels in full.
        shift = max(np.multiply(signs, np.median(errors[later]) - np.median(errors[usual])))
        reach = USUAL_REACH * spread_of(errors[usual])
        rooms = np.maximum(beyond, shift / np.median(growths)) - OWN_NOISE * reach
        surprise = max(
            ranksums(each[later], each[usual])[0] for each in (np.abs(errors), *np.outer(signs, errors))
        )
        stretch = rooms[-1] / (reach or np.inf)
        found = np.maximum(found, np.interp(surprise, BEYOND_CHANCE, (0, FORESIGHT)) * np.r_[rooms, stretch])
    return found


def _without_strays(times: np.ndarray) -> np.ndarray:
    """The known times. A few beyond all others move to the ends, since they teach a model nothing."""
    if not len(times := times[np.isfinite(times)]):
        return times
    first, early, late, last = np.quantile(times, [0.01, 0.02, 0.98, 0.99], method="nearest")
    return times.clip(first - 2 * (early - first), last + 2 * (last - late))


def _as_clock(encoder: Encoder, table: Table, name: str, labels: np.ndarray) -> float:
    """How surely a column tells the time: 2 for dates, and up to 1 for whole numbers such as years.

    The labels' level moves smoothly along years, and jumps along IDs.
    """
    if (kind := encoder.column(name).kind) not in ("date", "number"):
        return 0.0
    times = plain_values(encoder, table, name)
    values, codes, counts = np.unique(_without_strays(times), False, True, True)
    if kind == "date" or len(values) < FEWEST_PERIODS:
        return 2.0 * (kind == "date" and len(values) > 1)
    if (values % 1).any() or np.ptp(values) > 2 * len(values):
        return 0.0
    levels = np.bincount(codes, rankdata(labels[np.isfinite(times)])) / counts
    smoothness = 1 - np.mean(np.diff(levels) ** 2) / (2 * levels.var() or np.inf)
    # Where the highest values are rare, as for an age, ordinary rows pass them too.
    tail = counts[-1] / np.count_nonzero(np.unique(times) >= values[-1])  # for each value that it stands for
    return float(np.clip(3 * smoothness - 1.2, 0, 1) * np.clip(8 * tail / counts.mean() - 1, 0, 1) ** 2)
