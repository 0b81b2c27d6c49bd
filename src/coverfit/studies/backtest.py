"""Replay history: fit on the earliest rows, then predict and update as time passes."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from coverfit.errors import CoverfitError
from coverfit.estimator import BoundRegressor
from coverfit.evaluation.periods import Clock, Length
from coverfit.fitting.cut_labels import DURATION_UNITS
from coverfit.fitting.pipeline import fit_in_memory
from coverfit.fitting.settings import Settings
from coverfit.forecaster import Forecaster
from coverfit.frames.observed import Observed
from coverfit.nn.losses import Loss
from coverfit.outcomes.replay import replay
from coverfit.outcomes.scoring import loss_of
from coverfit.outcomes.updating import check_updatable
from coverfit.promise.arguments import is_word
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.rows import Rows
from coverfit.studies.backtest_result import Backtest, NamedRows, Timing, scores
from coverfit.studies.forecast_backtest import backtest_forecaster
from coverfit.tables.encoding import as_times
from coverfit.tables.groups import Groups
from coverfit.wording import setting

DAILY_FROM = 10  # days of replay; a shorter one is updated more often
NUMERIC_UPDATES = 400
PERIODS = 5


def backtest(
    model: BoundRegressor | Forecaster,
    X: Any,
    y: Any,
    *,
    every: Any = "auto",
    update: Any = "auto",
    delay: Any = 0,
    refit: Any = None,
    start: float = 0.4,
    sample_weight: Any = None,
    censored: Any = None,
    stock: bool = False,
    items: Any = None,
    review: int = 1,
) -> Backtest:
    """What `model` would have done on these rows, with updates and without. No bound sees a later outcome.

    A length of time is "hour", "day", "week", "month", "quarter" or "year", a multiple such as "2 days", or
    a `timedelta`. For a time column of numbers it is a number in that column's units.

    Args:
        model: A `BoundRegressor` with `time`, or a `Forecaster`. Only copies of it are fitted.
        every: The period of the report. "auto" gives at least about five.
        update: The time between updates. "auto" is a day, or a few hundred steps through numbers.
        delay: How long after a row's time its outcome is known. "label in days" takes it from the label.
        refit: The time between fits on all the outcomes known by then. None fits once.
        start: The share or number of rows that come before the replay.
        censored: As for `fit`. The figures are then estimates.
        stock: Whether updates see each outcome only up to its own bound, as sales are cut by stock.
        items, review: As for `Forecaster.orders`. The result's `stock_replay` then has the stock and service
            that its orders would have given, beside those of two usual rules.
    """
    timing = Timing(start, every, update, delay, refit)
    if isinstance(model, Forecaster):
        for name, value in {"delay": delay, "sample_weight": sample_weight, "stock": stock}.items():
            if value is not None and np.any(value):
                raise CoverfitError(f"A forecaster's backtest takes no {setting(name)}. Leave it out.")
        return backtest_forecaster(model, X, y, censored, timing, items, review)
    if items is not None:
        raise CoverfitError(f"Only a Forecaster makes orders. Pass one, or leave {setting('items')} out.")
    given = Observed.of(X, y, sample_weight, censored=censored)
    return _backtest_regressor(_settings(model, given), given, timing, stock)


def _backtest_regressor(settings: Settings, given: Observed, timing: Timing, stock: bool) -> Backtest:
    clock, order = Clock.of(as_times(given.table.column(str(settings.time))))
    promise, history = settings.promise, given[order]
    promise.check_labels(float(history.labels.min()))
    schedule = _Schedule(clock, timing, history.labels)
    if stock and (promise.side != "upper" or promise.shape != (1, 1)):
        raise CoverfitError(
            f"{setting('stock')} needs one upper bound to stock to. Leave out the other ends and shares."
        )
    updated, fixed, loss = _replay(settings, history, schedule, stock)

    first, later = schedule.first, history[schedule.first :]
    rows = Rows(updated[first:], later.labels, censored=later.censored)
    rows = with_whole_labels(promise, rows, raw=False)[0]._replace(weights=later.weights)
    return Backtest(
        **scores(promise, loss, rows, fixed[first:], schedule.periods(), _groups(later, promise.by)),
        bounds=promise.as_asked(_in_given_order(updated, order, given)),
        fixed_bounds=promise.as_asked(_in_given_order(fixed, order, given)),
        fitted_rows=len(schedule.fits[0][2]),
        fits=len(schedule.fits),
        schedule=schedule.words,
    )


class _Schedule:
    """When a replay fits, updates and reports. Rows are positions in time order."""

    def __init__(self, clock: Clock, timing: Timing, labels: np.ndarray) -> None:
        self.clock, self.first = clock, _first_replayed(clock, timing)
        replayed = clock.since(self.first)

        def length(name: str, value: Any, periods: int, longest: str) -> Length:
            if is_word(value, "auto"):
                return replayed.length_for(periods, longest)
            return clock.length(name, value)

        self.period = length("every", timing.every, PERIODS, "year")
        step = length("update", timing.update, NUMERIC_UPDATES if clock.dates is None else DAILY_FROM, "day")
        late, self.ready = _delays(clock, timing.delay, labels)
        refit = None if timing.refit is None else clock.length("refit", timing.refit)
        renewal = str(refit) if refit else None
        self.words = {"every": str(self.period), "update": str(step), "delay": late, "refit": renewal}
        self.updates = replayed.periods(step)

        rows, times = replayed.periods(refit) if refit else (np.zeros(1, int), replayed.times[:1])
        known = [np.flatnonzero(self.ready < moment) for moment in np.maximum(times, replayed.times[0])]
        if not len(known[0]):
            raise CoverfitError(f"With a delay of {late}, no outcome is known at the start. Shorten it.")
        # For each fit: the first row that it bounds, one past the last, and the rows that it learns from.
        self.fits = list(zip(rows + self.first, [*rows[1:] + self.first, len(labels)], known, strict=True))

    def periods(self) -> NamedRows:
        """Of the replayed rows."""
        replayed = self.clock.since(self.first)
        firsts, starts = replayed.periods(self.period)
        rows = np.split(np.arange(len(replayed.times)), firsts[1:])
        return list(zip(replayed.names(starts, self.period.unit), rows, strict=True))


def _replay(
    settings: Settings, history: Observed, schedule: _Schedule, stock: bool
) -> tuple[np.ndarray, np.ndarray, Loss]:
    """Each row's bounds with updates and without (prequential evaluation), and the first fit's loss."""
    updated, fixed = np.full((2, len(history), *settings.promise.shape), np.nan)
    times, update_rows = schedule.clock.times, schedule.updates[0] + schedule.first
    for begin, end, known in schedule.fits:
        seen = _as_sold(history, updated) if stock else history
        model = fit_in_memory(settings, seen[known]).model
        assert model.history is not None
        closed = model.history.ledger.closed
        since = min(int(np.searchsorted(times, closed, side="right")), begin)
        later = history[since:end]
        rows, due = later.outcomes(model), (update_rows >= begin) & (update_rows < end)
        updates = list(zip(update_rows[due] - since, schedule.updates[1][due], strict=True))
        ready = np.where(times[since:end] > closed, schedule.ready[since:end], np.inf)
        moved = replay(model, rows, updates, ready, sells_from=begin - since if stock else None)
        updated[begin:end] = moved[begin - since :]
        fixed[begin:end] = model.history.current.bounds(model.promise, rows)[begin - since :]
        if begin == schedule.first:
            loss = loss_of(model, settings.learning.loss, later.labels)
    return updated, fixed, loss


def _delays(clock: Clock, delay: Any, labels: np.ndarray) -> tuple[str | None, np.ndarray]:
    """The delay in words, and when each outcome is known."""
    if isinstance(delay, str) and (found := re.fullmatch(r"label(?: in (\w+))?", delay.strip())):
        unit = 1.0 if clock.dates is None else DURATION_UNITS.get(found[1] or "")
        if unit is None:
            raise CoverfitError(
                f"{setting('delay')} must say what the label counts, as in 'label in days', with one of the "
                f"units {', '.join(DURATION_UNITS)}; got {delay!r}."
            )
        return "as long as their label", clock.times + np.maximum(labels, 0) * unit
    length = clock.length("delay", delay, zero=True)
    return str(length) if length.count else None, clock.later_by(length)


def _as_sold(history: Observed, bounds: np.ndarray) -> Observed:
    """The outcomes as a shop that stocks to the bounds would know them."""
    sold_out = history.labels >= bounds[:, 0, 0]
    censored = sold_out if history.censored is None else sold_out | history.censored
    return replace(history, labels=np.fmin(history.labels, bounds[:, 0, 0]), censored=censored)


def _settings(model: BoundRegressor, given: Observed) -> Settings:
    if not isinstance(model, BoundRegressor):
        raise CoverfitError(
            f"backtest takes a BoundRegressor or a Forecaster first; got {type(model).__name__}."
        )
    settings = Settings.of(model.get_params(deep=False), given.table.names)
    check_updatable(settings.promise, settings.time)
    if isinstance(settings.learning.learner, FrozenEstimator):
        raise CoverfitError(
            "A frozen regressor may have seen the rows to replay. Pass it unfrozen, so that it is fitted on "
            "earlier rows only."
        )
    return settings


def _first_replayed(clock: Clock, timing: Timing) -> int:
    wanted = timing.rows_before(len(clock.times))
    # Equal times stay together.
    if first := int(np.searchsorted(clock.times, clock.times[wanted])):
        return first
    raise CoverfitError(
        f"The first {wanted + 1:,} rows share one time, so none comes before the replay. "
        "Raise start, or use a finer time column."
    )


def _groups(observed: Observed, by: tuple[str, ...]) -> NamedRows:
    groups, found = Groups.fit(observed.table, by), []
    for column, names, codes in zip(by, groups.names, groups.codes(observed.table).T, strict=True):
        members = np.split(np.argsort(codes), np.bincount(codes).cumsum()[:-1])
        found += [(f"{column} {name}", rows) for name, rows in zip(names, members, strict=True)]
    return found


def _in_given_order(bounds: np.ndarray, order: np.ndarray, given: Observed) -> np.ndarray:
    """With NaN for the rows of weight 0, which `given` has left out."""
    kept = given.table.positions
    found = np.full((given.table.source.rows, *bounds.shape[1:]), np.nan)
    found[order if kept is None else kept[order]] = bounds
    return found
