"""One fit of a forecaster: split in time, learn one global model, and count each step by itself.

Both halves use rolling-origin forecasts: those whose labels come before the cut, and those made after it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.fitting.cut_labels import check_showable, check_uncapped
from coverfit.fitting.learning import Learner
from coverfit.fitting.progress import progress_bar
from coverfit.fitting.sources import InMemory
from coverfit.forecasting.counting import AGES, WINSORIZED, count_steps
from coverfit.forecasting.plan import Plan
from coverfit.frames.observed import Observed
from coverfit.learners.task import Progress
from coverfit.model.model import Model, Roles
from coverfit.nn import processes
from coverfit.promise import findings
from coverfit.promise.bounds import Offsets
from coverfit.promise.calibration import calibrate
from coverfit.promise.certificate import Certificate
from coverfit.promise.link import IDENTITY, Link
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import rows_needed, share_for_fill_rate
from coverfit.promise.rows import Rows
from coverfit.series.closures import Closures, planned_closures
from coverfit.series.examples import (
    CELL,
    CENTRE,
    KIND,
    NO_FEATURES,
    OF_SERIES,
    PERIOD,
    PLANNED,
    SCALE,
    STEP,
    Examples,
    Grouping,
    Picks,
)
from coverfit.series.frequency import season_in
from coverfit.series.model import ForecastModel
from coverfit.series.panel import LongTable, Reading
from coverfit.series.smoothing import Smoother, wild_values
from coverfit.series.values import Panel
from coverfit.tables.encoding import Encoder
from coverfit.tables.groups import Groups
from coverfit.tables.table import Table, require_columns
from coverfit.wording import counted, percent, setting

# These were chosen on the forecasting benchmark, for its loss and its time.
COUNTED_SHARE = 0.25  # of the forecasts; the latest
MOST_COUNTED_SHARE = 0.4  # where they are few
AMPLE_MISSES = 300  # for each step
MOST_COUNTED_ROWS = 60_000
MOST_FITTED_ROWS = 20_000
MOST_SERIES = 4_000
NEW_ROWS = 2_000  # counted from series whose earlier values are hidden, so that they look new
NEW_SHARE = 0.05  # so many such rows are added to the fitted ones
BLOCKS = 15  # of time, for the learner's folds
BLUR = 0.05  # features are of order 1
SHARP = (
    "noise",
    "size",
    "zeros",
    "idle",
    "silence",
    "lift",
    "ahead",
    "change",
)  # the features that get only that


def read_history(plan: Plan, given: LongTable) -> tuple[Reading, Panel]:
    reading = Reading.fit(
        given, plan.time, plan.series, plan.horizon, plan.gaps, plan.known_ahead, plan.period
    )
    if given.censored is None and not plan.period and plan.settings.promise.side != "lower":
        check_uncapped(Observed(given.table, given.labels)[np.flatnonzero(np.isfinite(given.labels))])
    return reading, reading.panel(given)


def fit_panel(
    plan: Plan, reading: Reading, panel: Panel, given: LongTable
) -> tuple[ForecastModel, Certificate]:
    with processes.apart(), progress_bar(plan.settings.verbose) as progress:
        return _Fit(plan, reading, panel, given, progress).result()


class _Fit:
    """A cut is the number of periods to learn from. Forecasts from their last one on are counted."""

    def __init__(
        self, plan: Plan, reading: Reading, panel: Panel, given: LongTable, progress: Progress
    ) -> None:
        self.plan, self.reading, self.panel, self.given, self.progress = plan, reading, panel, given, progress
        self.settings = plan.settings.for_labels(given.notation)
        self.settings.promise.check_labels(float(np.nanmin(panel.values)))
        self.by = tuple(map(self._group_column, plan.by))
        self.random, self.periods = np.random.default_rng(self.settings.seed), panel.values.shape[1]
        self.seasons, side = self._seasons(), self.settings.promise.side
        self.closures = Closures.fit(panel, reading.frequency.seasons, self.seasons, side)
        self.panel, self.last = self.closures.marked(panel), panel.last_known()
        self.known, self.countable = np.isfinite(self.panel.values), self.panel.countable()

    def result(self) -> tuple[ForecastModel, Certificate]:
        cut, promise = self._cut(), self._promise()
        self.progress("Smoothing", 0)
        smoother = Smoother.fit(self.panel, self.seasons, cut)
        examples = self._examples(smoother)
        if promise.fill_rate:  # it is about all units together, so no kind needs a count of its own
            examples = replace(examples, mostly_zeros=math.inf, peak=math.inf)
        held = self._held_out(examples, promise, cut)
        forecaster, certificate = self._count(self._learn(examples, promise, cut), examples, held)
        forecaster = replace(forecaster, learned=int(self.panel.first[0]) + cut - 1)
        return forecaster, replace(
            certificate, time=self.reading.time, found=tuple(self._findings(smoother, cut))
        )

    def _group_column(self, name: str) -> str:
        """The examples' column for a `by` column."""
        reading = self.reading
        require_columns(self.given.table.names, [name])
        if name not in (*reading.series, *reading.fixed, *reading.known_ahead):
            raise CoverfitError(
                f"{setting('by', name)} must be fixed for a series, or be known ahead and given in "
                f"{setting('future')}. Otherwise nothing tells which value a forecast belongs to."
            )
        return name + (PLANNED if name in reading.known_ahead else OF_SERIES)

    def _examples(self, smoother: Smoother) -> Examples:
        reading, by, table = self.reading, self.plan.by, self.given.table
        groupings = tuple(Grouping.fit(reading, table, name) for name in by if name in reading.known_ahead)
        by_series = tuple(name for name in by if name in reading.series)
        return Examples(
            reading,
            smoother,
            self.plan.total,
            groupings=groupings,
            by_series=by_series,
            closures=self.closures,
        )

    def _held_out(self, examples: Examples, promise: Promise, cut: int) -> Picks:
        """The forecasts to count. A count of zeros shows, before training, if limits forbid the share."""
        horizon = self.plan.horizon
        misses = math.inf if self.by else AMPLE_MISSES  # a rare value needs all the rows that it has
        ample = int(min(misses / (1 - promise.shares[-1]), MOST_COUNTED_ROWS / horizon))
        held = self._picks(self.countable, cut - 1, self.periods, max(ample, 10 * rows_needed(promise)))
        zeros, labels = np.zeros((len(held.steps), *promise.shape)), examples.outcomes(self.panel, held)[0]
        calibrate(promise, [Rows(zeros, labels, held.steps[:, None] - 1)], [horizon])
        return held

    def _learn(self, examples: Examples, promise: Promise, cut: int) -> Model:
        """A model with offsets of 0: for each step, and within it for each kind of forecast."""
        horizon, table = self.plan.horizon, self.given.table
        fitted = self._picks(self.countable, 0, cut, MOST_FITTED_ROWS // horizon)
        rows = examples.rows(self.panel, table, fitted)
        if len(self.panel.values) > 1:
            rows += self._as_new(examples, fitted, int(NEW_SHARE * len(fitted.steps)))
        steps, cells = (
            tuple(map(str, range(1, horizon + 1))),
            tuple(map(str, range(examples.kinds * horizon))),
        )
        planned = {each.column: each.names for each in examples.groupings}
        values = Groups.of({name: planned.get(name) or table.column(name).counts() for name in self.plan.by})
        groups = Groups((STEP, *self.by, CELL), (steps, *values.names, cells))
        return replace(
            self._trained(Observed.joined(rows)),
            promise=replace(promise, by=groups.by, winsorized=WINSORIZED),
            groups=groups,
            offsets=Offsets.zeros(groups.sizes, len(promise.shares)),
            roles=Roles(target=self.given.target, scales=(CENTRE, SCALE)),
        )

    def _count(self, model: Model, examples: Examples, held: Picks) -> tuple[ForecastModel, Certificate]:
        self.progress("Counting", 0)
        rows = Observed.joined(examples.rows(self.panel, self.given.table, held))
        new = self._as_new(examples, held, max(NEW_ROWS, 10 * len(AGES) * rows_needed(model.promise)))
        model, certificate, clustering = count_steps(
            model, rows, Observed.joined(new) if new else None, self.plan.by, self.settings.learning.loss
        )
        forecaster = ForecastModel(model, examples, clustering).closed_at(self.panel.last_known())
        return forecaster, replace(certificate, censored=rows.cut_labels)

    def _promise(self) -> Promise:
        """Whole labels get whole bounds: a bound of 3.7 covers no more than one of 3."""
        promise = self.settings.promise_for(float(np.nanmin(self.panel.values)), weighted=False)
        grid, whole = promise.grid, bool((self.panel.values[self.known] % 1 == 0).all())
        if grid.is_free and whole and np.array_equal(np.floor(grid.limits), grid.limits):
            grid = replace(grid, step=1.0)
        # No one offset could make up for inward rounding in large and small series alike.
        grid = replace(grid, allowance=max((grid.step or 0) - whole, 0.0))
        return replace(promise, by=(STEP,), grid=grid, link=IDENTITY)

    def _has_label(self, step: int) -> np.ndarray:
        """For the origins from which `step` stays within the history."""
        return self.closures.telling(self.panel, step, total=self.plan.total)

    def _cut(self) -> int:
        """It leaves about `COUNTED_SHARE` to count, and on both sides enough forecasts of the last step."""
        horizon, promise, noun = self.plan.horizon, self.settings.promise, self.reading.frequency.noun
        needed, labelled = rows_needed(promise), self._has_label(horizon)
        by_origin = (labelled & self.countable[:, : labelled.shape[1]]).sum(0)
        before, total = np.r_[0, by_origin.cumsum()], by_origin.sum()
        cuts = np.arange(horizon + 1, len(before))
        to_learn, to_count = before[cuts - horizon], total - before[cuts - 1]
        if not (enough := np.minimum(to_learn, to_count) >= needed).any():
            least = 2 * horizon - 1 + 2 * math.ceil(needed / len(self.panel.values))
            raise TooFewRowsError(
                f"To cover {percent(promise.shares[-1])} at {counted(horizon, noun)} ahead, at least "
                f"{needed:,} past forecasts are needed to count, and as many earlier ones to learn from. For "
                f"{len(self.panel.values):,} series that takes {counted(least, noun)} without gaps, and the "
                f"history spans {self.periods:,}. Give a longer history or more series, shorten the "
                f"{setting('horizon')}, or promise less."
            )
        wanted = min(max(COUNTED_SHARE * total, 10 * needed), MOST_COUNTED_SHARE * total)
        return int(cuts[enough][np.abs(to_count[enough] - wanted).argmin()])

    def _seasons(self) -> tuple[int, ...]:
        """A season is of use once the history has held a whole one."""
        named = self.plan.seasons
        if named and named[-1] >= self.periods:
            raise CoverfitError(
                f"{setting('season', named[-1])} needs a longer history than these {self.periods:,} periods. "
                "Shorten it, or leave it out."
            )
        if named is None and not self.reading.frequency.dated:
            return season_in(self.panel.values[:, : math.ceil((1 - COUNTED_SHARE) * self.periods)])
        usual = tuple(season for season in self.reading.frequency.seasons if season * 1.1 < self.periods)
        return usual if named is None else named

    def _picks(self, origins: np.ndarray, start: int, stop: int, most: int) -> Picks:
        """For each step, `most` of the forecasts from `start` on whose labels are known before `stop`."""
        # Smoothing costs by the series, so all steps draw on the same few thousand.
        shuffled = self.random.permutation(np.flatnonzero(origins[:, start : stop - 1].any(1)))
        origins, found = origins.copy(), []
        origins[shuffled[max(most, MOST_SERIES) :]] = False
        for step in range(1, self.plan.horizon + 1):
            usable = (self._has_label(step) & origins[:, : self.periods - step])[:, start : stop - step]
            cells = np.flatnonzero(usable)
            cells = self.random.choice(cells, most, replace=False) if len(cells) > most else cells
            series, places = np.divmod(cells, usable.shape[1])
            found.append([series, places + start, np.full(len(cells), step)])
        picks = Picks(*np.concatenate(found, 1))
        return picks.take(np.lexsort(picks[::-1]))

    def _as_new(self, examples: Examples, picks: Picks, rows: int) -> list[Observed]:
        """Some of these forecasts again, each as if its series had begun only a few periods before."""
        planned = planned_closures(self.panel, self.closures.closings)[:, : self.periods]
        picks = picks.take((self.known & ~self.panel.closures() & ~planned)[picks.series, picks.origins])
        if not len(picks.steps) or not rows:
            return []
        picks = picks.take(self.random.choice(len(picks.steps), rows))
        bands = self.random.integers(len(AGES), size=rows)
        ages = self.random.integers(np.array([0, *AGES])[bands], np.array(AGES)[bands]) + 1
        panel, origin = self._windows(picks, ages), AGES[-1] - 1
        picks = Picks(np.arange(rows), np.full(rows, origin), picks.steps)
        usable = np.isfinite(panel.values[:, origin]) & ~panel.dormant()[:, origin]
        return examples.rows(panel, self.given.table, picks.take(usable))

    def _windows(self, picks: Picks, ages: np.ndarray) -> Panel:
        """A series for each forecast: the `AGES[-1]` periods up to its origin, and the horizon after it.

        Of those up to the origin, only the last `ages` are known.
        """
        panel, series, horizon = self.panel, picks.series, self.plan.horizon
        lags = np.arange(1 - AGES[-1], 2 * horizon + 1)
        places = picks.origins[:, None] + lags
        shown = (lags > -ages[:, None]) & (places >= 0) & (places < self.periods)
        cells = series[:, None], places.clip(0, self.periods - 1)
        values, censored = np.where(shown, panel.values[cells], np.nan), panel.censored[cells] & shown
        if self.reading.gaps == "zero":  # such a series starts with its first sale
            values[~np.logical_or.accumulate(np.nan_to_num(values) != 0, 1)] = np.nan
        first = panel.first[series] + places[:, 0]
        values, censored, closed = (
            each[:, :-horizon] for each in (values, censored, panel.closures()[cells])
        )
        return Panel(values, censored, panel.ahead[cells], first, panel.rows[series], closed)

    def _trained(self, rows: Observed) -> Model:
        """On labels in the scale of their links, with blocked folds: one period's errors are all alike."""
        given, table = self.settings.promise, rows.table
        centres, scales, periods = (table.column(name).values for name in (CENTRE, SCALE, PERIOD))
        link, shares = Link(centre=centres, scale=scales), given.shares
        loss = "absolute" if given.link.is_log else self.settings.learning.loss
        if given.fill_rate:  # the least stock puts every forecast at the same quantile
            shares, loss = (share_for_fill_rate(shares[0], rows.labels, link),), "pinball"
        promise = Promise(shares, side=given.side, by=(KIND, *self.by))
        # After a leap the features lie far outside their range, where a line could give any bound.
        settings = replace(self.settings, promise=promise).with_learning(loss=loss, extrapolates=False)
        rows = replace(
            rows, table=self._to_learn_from(table.without(NO_FEATURES)), labels=link.to_raw(rows.labels)
        )
        check_showable(promise, rows)
        blocks = np.searchsorted(np.sort(periods), periods) * BLOCKS // len(periods)
        source = replace(InMemory.of(rows, settings), subjects=np.unique(blocks, return_inverse=True)[1])
        learner = Learner(settings, Encoder.fit(rows.table), Groups.fit(rows.table, promise.by))
        return learner.learn(source, self.progress)

    def _to_learn_from(self, table: Table) -> Table:
        """A learner may not rely on what has hardly moved yet, as a season's features in its first round.

        So such features are left out, and slight noise hides the differences between those that are alike.
        Most features move with the shocks that all series share, of which a history has few. They get noise
        of their own spread, which shrinks their effects as a ridge penalty would.
        """
        columns = []
        for name, column in table.columns.items():
            if name in (KIND, STEP) or name.endswith((OF_SERIES, PLANNED)):
                columns.append(column)
            elif column.values.std() > BLUR:
                spread = 0 if name.startswith(SHARP) else np.ptp(np.quantile(column.values, [0.16, 0.84])) / 2
                noise = self.random.normal(0, max(spread, BLUR), len(table))
                columns.append(replace(column, values=column.values + noise))
        return Table.of(columns)

    def _findings(self, smoother: Smoother, cut: int) -> Iterator[findings.FitFinding]:
        reading, panel, frequency = self.reading, self.panel, self.reading.frequency
        first = int(panel.first[0])
        yield findings.HistoryRead(
            len(panel.values), self.periods, frequency.noun, smoother.seasons, frequency.text(first + cut - 1)
        )
        if self.plan.total:
            yield findings.TotalsBounded()
        if reading.gaps != "auto":
            yield findings.GapsRead(reading.gaps == "zero")
        if len(wild := np.argwhere(wild_values(panel, smoother.tuning))):
            series, place = wild[0]
            example = reading.place(self.given.table, panel.rows[series], first + place)
            yield findings.SkippedLabels(len(wild), smoother.tuning.wild, example)
        if len(closed := np.argwhere(panel.closures())):
            series, place = closed[0]
            yield findings.ClosedPeriods(
                len(closed), reading.place(self.given.table, panel.rows[series], first + place)
            )
        if panel.last_known() < self.last:
            yield findings.UnfinishedPeriod(f"{reading.time} {frequency.text(self.last)}")
        roles = {"fixed": reading.fixed, "ahead": reading.known_ahead, "unread": reading.unread}
        for role, names in roles.items():
            if names:
                yield findings.ColumnsRead(role, tuple(names))
