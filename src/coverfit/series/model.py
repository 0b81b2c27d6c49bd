"""A fitted forecaster: from a series, an origin and a step to final bounds.

A learner sees a label as its distance from the series' baseline, in units of the series' usual error. Offsets
are in those units too. Rounding and limits are not: `promise/` applies and counts them in the label's own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from coverfit.adjustments.tracking import Tracker
from coverfit.model.model import Predictor
from coverfit.promise.bounds import finish_share, needs
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.series.panel import Panel, Reading
from coverfit.series.smoothing import Smoother, parts_of
from coverfit.tables.table import Column, Table

AGES = (1, 2, 4, 8, 16)  # each band of new series has at most so many values
MOSTLY_ZEROS = 0.5
# In units. A row that rounding or a limit covers for free may not pull the offset of the others below this.
LOWEST_CREDIT = -0.25
BEYOND_REACH = 10.0  # the least need that stands for a label beyond a limit
KIND, STEP, OF_SERIES = "kind", "step", " of the series"


class Picks(NamedTuple):
    """Forecasts, each by its series, origin and step. Series and origins are places in a panel."""

    series: np.ndarray
    origins: np.ndarray
    steps: np.ndarray

    @classmethod
    def every_step(cls, series: np.ndarray, origins: np.ndarray, horizon: int) -> Picks:
        steps = np.tile(np.arange(1, horizon + 1), len(series))
        return cls(np.repeat(series, horizon), np.repeat(origins, horizon), steps)

    def take(self, rows: np.ndarray) -> Picks:
        return Picks(*(each[rows] for each in self))


class Forecasts(NamedTuple):
    """Arrays with one entry for each forecast."""

    picks: Picks
    periods: np.ndarray  # that are forecast
    baselines: np.ndarray
    units: np.ndarray
    ages: np.ndarray  # the band of `AGES`, or one more for an established series
    sparse: np.ndarray
    labels: np.ndarray  # NaN where they are not known
    censored: np.ndarray
    scores: np.ndarray  # (rows, ends, shares) the learner's raw bounds, in units from the baseline

    @classmethod
    def joined(cls, parts: list[Forecasts]) -> Forecasts:
        picks = Picks(*map(np.concatenate, zip(*(part.picks for part in parts), strict=True)))
        return cls(picks, *map(np.concatenate, zip(*(part[1:] for part in parts), strict=True)))

    def take(self, rows: np.ndarray) -> Forecasts:
        return Forecasts(self.picks.take(rows), *(each[rows] for each in self[1:]))

    @property
    def scaled_labels(self) -> np.ndarray:
        return (self.labels - self.baselines) / self.units


@dataclass(frozen=True)
class Examples:
    """Makes the rows that a learner sees."""

    reading: Reading
    smoother: Smoother
    total: bool

    def parts(self, panel: Panel, table: Table, picks: Picks) -> Iterator[tuple[Forecasts, Table]]:
        """The forecasts without their scores, and their features. `picks` are in the order of the series."""
        chosen, codes = np.unique(picks.series, return_inverse=True)
        for part in parts_of(panel, len(chosen)):
            rows = np.arange(*np.searchsorted(codes, [part.start, part.stop]))
            yield self._part(panel.take(chosen[part]), table, picks.take(rows), codes[rows] - part.start)

    def outcomes(self, panel: Panel, picks: Picks) -> tuple[np.ndarray, np.ndarray]:
        """The labels, and which are cut short."""
        series, origins, steps = picks
        labels, censored = np.zeros(len(steps)), np.zeros(len(steps), bool)
        for back in range(self.reading.horizon if self.total else 1):
            rows, places = steps > back, np.minimum(origins + steps - back, panel.values.shape[1] - 1)
            labels += np.where(rows, panel.values[series, places], 0)
            censored |= rows & panel.censored[series, places]
        # A sum of decimals must not end up just above the multiple of `round_to` that it equals.
        labels = np.where(np.abs(labels - labels.round(9)) < 1e-14 * np.abs(labels), labels.round(9), labels)
        return np.where(origins + steps < panel.values.shape[1], labels, np.nan), censored

    def _part(self, panel: Panel, table: Table, picks: Picks, series: np.ndarray) -> tuple[Forecasts, Table]:
        origins, steps = picks.origins, picks.steps
        baselines, units, features = np.empty(len(steps)), np.empty(len(steps)), dict[str, np.ndarray]()
        past = panel.until(int(origins.max()) + 1)
        for number, step in enumerate(self.smoother.steps(past, int(steps.max()), total=self.total), 1):
            rows = np.flatnonzero(steps == number)
            cells = series[rows], origins[rows]
            baselines[rows], units[rows] = step.baseline[cells], step.scale[cells]
            for name, values in step.features.items():
                features.setdefault(name, np.empty(len(steps)))[rows] = values[cells]
        periods, sparse = panel.first[series] + origins + steps, features["zeros"] > MOSTLY_ZEROS
        ages = np.searchsorted(AGES, np.isfinite(panel.values).cumsum(1)[series, origins])
        features |= {f"place in {season}": periods % season for season in self.smoother.repeated}
        features |= {STEP: steps, KIND: sparse}
        columns = [Column(name, "number", values.astype(np.float64)) for name, values in features.items()]
        columns += [
            replace(table.column(name)[panel.rows[series]], name=name + OF_SERIES)
            for name in self.reading.fixed
        ]
        labels, censored = self.outcomes(panel, picks._replace(series=series))
        scores = np.empty((len(steps), 0, 0))
        forecasts = Forecasts(picks, periods, baselines, units, ages, sparse, labels, censored, scores)
        return forecasts, Table.of(columns)


@dataclass(frozen=True)
class ForecastModel:
    promise: Promise  # in the label's units, and by step
    listed_shares: tuple[float, ...] | None
    bound_names: tuple[str, ...]
    target: str | None
    examples: Examples
    predictor: Predictor
    whole: bool  # whether the fitted labels were whole numbers
    margins: np.ndarray  # (bands of `AGES` + 1, shares): what a new series needs more
    closed: int  # the latest period whose outcomes are counted
    tracker: Tracker | None = None  # it holds the offsets; None only while fitting
    clustering: np.ndarray | None = None  # (steps,): how many calibration rows tell as much as one
    days: tuple[float, float] = (0.0, 0.0)  # how alike a period's errors were, and those of successive ones
    outcomes: int = 0
    ties: int = 0  # labels on the bound since the last one beyond it

    @property
    def reading(self) -> Reading:
        return self.examples.reading

    @property
    def in_units(self) -> Promise:
        """The promise on `as_needs`: for each step, and within it for the series that are mostly zeros."""
        return Promise(self.promise.shares, by=(STEP, KIND))

    def forecasts(self, panel: Panel, table: Table, picks: Picks) -> Forecasts:
        parts = self.examples.parts(panel, table, picks)
        return Forecasts.joined([part._replace(scores=self.predictor.raw(rows)) for part, rows in parts])

    def bounds(self, forecasts: Forecasts) -> np.ndarray:
        """Final bounds `(rows, ends, shares)`."""
        assert self.tracker is not None
        raw, bounds = self._raw(forecasts), list[np.ndarray]()
        offsets = self.tracker.offsets.of_rows(self._cells(forecasts)) * forecasts.units[:, None]
        for share in range(raw.shape[2]):
            previous = bounds[-1] if share else None
            bounds.append(finish_share(self.promise, raw[:, :, share], offsets[:, share], previous))
        return np.stack(bounds, 2)

    def in_order(self, bounds: np.ndarray) -> np.ndarray:
        """Bounds for every step of each origin, widened so that a total never falls as it takes in more."""
        if not self.examples.total or self.promise.limits[0] < 0:
            return bounds
        steps = bounds.reshape(-1, self.reading.horizon, *bounds.shape[1:])
        ends = [
            np.maximum.accumulate(end, 1) if sign > 0 else np.minimum.accumulate(end[:, ::-1], 1)[:, ::-1]
            for end, sign in zip(np.moveaxis(steps, 2, 0), self.promise.signs, strict=True)
        ]
        return np.stack(ends, 2).reshape(bounds.shape)

    def as_needs(self, forecasts: Forecasts) -> Rows:
        """Rows that an offset covers under `in_units` only if it covers these labels, in their own units."""
        raw, labels, units = self._raw(forecasts), forecasts.labels, forecasts.units[:, None]
        plain = self.promise.unrounded()
        found, unrounded = (
            np.column_stack([needs(promise, each, labels) for each in np.moveaxis(bounds, 2, 0)]) / units
            for promise, bounds in ((self.promise, raw), (plain, self._raw(forecasts, rounded=False)))
        )
        found = np.maximum(found, np.minimum(unrounded, LOWEST_CREDIT))
        found = np.minimum(found, np.max(found, where=np.isfinite(found), initial=BEYOND_REACH))
        noise = 1e-12 * (np.abs(labels)[:, None] + np.abs(raw).max(1)) / units
        return Rows(-(found + noise)[:, None], np.zeros(len(labels)), self._cells(forecasts))

    def completed(self, forecasts: Forecasts, tail: float = 0.0) -> tuple[Forecasts, np.ndarray]:
        """With an estimate for each label that is cut short, and which of those are guesses."""
        rows = Rows(forecasts.scores, forecasts.scaled_labels, censored=forecasts.censored)
        whole, guessed = with_whole_labels(Promise(side=self.promise.side), rows, raw=True, tail=tail)
        labels = forecasts.baselines + forecasts.units * whole.labels
        labels = np.maximum(np.rint(labels), forecasts.labels + 1) if self.whole else labels
        return forecasts._replace(labels=np.where(forecasts.censored, labels, forecasts.labels)), guessed

    def _raw(self, forecasts: Forecasts, *, rounded: bool = True) -> np.ndarray:
        signs, step = np.array(self.promise.signs)[:, None], self.promise.round_to
        scores = forecasts.scores + signs * self.margins[forecasts.ages][:, None]
        raw = forecasts.baselines[:, None, None] + forecasts.units[:, None, None] * scores
        # Rounding goes inward, and no one offset could make up for that in large and small series alike.
        return raw + signs * max(step - self.whole, 0) if rounded and step else raw

    def _cells(self, forecasts: Forecasts) -> np.ndarray:
        steps = forecasts.picks.steps - 1
        return np.column_stack([steps, 2 * steps + forecasts.sparse])
