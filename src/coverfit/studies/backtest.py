"""Replay history: fit on the earliest rows, then predict and update as time passes."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from coverfit.errors import CoverfitError
from coverfit.estimator import BoundRegressor
from coverfit.evaluation.clustering import clustering_by_length
from coverfit.evaluation.periods import Clock
from coverfit.fitting.cut_labels import DURATION_UNITS
from coverfit.fitting.pipeline import fit_in_memory
from coverfit.fitting.settings import Settings
from coverfit.forecaster import Forecaster
from coverfit.frames.observed import Observed
from coverfit.nn.losses import Loss
from coverfit.outcomes.replay import replay
from coverfit.outcomes.scoring import loss_of
from coverfit.outcomes.updating import check_updatable
from coverfit.promise.arguments import exact, is_word
from coverfit.promise.bounds import covers
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.studies.backtest_result import Backtest, Stretch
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
    """
    if isinstance(model, Forecaster):
        timing = {"every": every, "update": update, "refit": refit, "start": start}
        refused = {"delay": delay, "sample_weight": sample_weight, "stock": stock}
        return backtest_forecaster(model, X, y, censored=censored, **timing, **refused)
    given = Observed.of(X, y, sample_weight, censored=censored)
    settings = _settings(model, given)
    clock, order = Clock.of(as_times(given.table.column(str(settings.time))))
    history, first = given[order], _first_replayed(clock, start)
    settings.promise.check_labels(float(history.labels.min()))
    replayed = clock.since(first)
    steps = NUMERIC_UPDATES if clock.dates is None else DAILY_FROM
    period = replayed.length_for(PERIODS, "year") if is_word(every, "auto") else clock.length("every", every)
    step = replayed.length_for(steps, "day") if is_word(update, "auto") else clock.length("update", update)
    late, ready = _delays(clock, delay, history.labels)
    renewal = None if refit is None else clock.length("refit", refit)
    if stock and (settings.promise.side != "upper" or settings.promise.shape != (1, 1)):
        raise CoverfitError(
            f"{setting('stock')} needs one upper bound to stock to. Leave out the other ends and shares."
        )

    fit_rows, fit_times = replayed.periods(renewal) if renewal else (np.zeros(1, int), replayed.times[:1])
    fit_known = [np.flatnonzero(ready < moment) for moment in np.maximum(fit_times, replayed.times[0])]
    if not len(fit_known[0]):
        raise CoverfitError(f"With a delay of {late}, no outcome is known at the start. Shorten it.")
    update_rows, update_times = replayed.periods(step)
    bounds = np.full((2, len(history), *settings.promise.shape), np.nan)  # updated, fixed
    for begin, end, known in zip(
        fit_rows + first, [*fit_rows[1:] + first, len(history)], fit_known, strict=True
    ):
        fitted = fit_in_memory(
            settings, _as_sold(history, bounds[0])[known] if stock else history[known]
        ).model
        assert fitted.history is not None
        since = min(int(np.searchsorted(clock.times, fitted.history.ledger.closed, side="right")), begin)
        later = history[since:end]
        rows, due = later.outcomes(fitted), (update_rows + first >= begin) & (update_rows + first < end)
        schedule = list(zip(update_rows[due] + first - since, update_times[due], strict=True))
        waits = np.where(clock.times[since:end] > fitted.history.ledger.closed, ready[since:end], np.inf)
        moved = replay(fitted, rows, schedule, waits, sells_from=begin - since if stock else None)
        fixed = fitted.history.current.bounds(fitted.promise, rows)
        bounds[:, begin:end] = moved[begin - since :], fixed[begin - since :]
        if begin == first:
            loss = loss_of(fitted, settings.learning.loss, later.labels)

    outcomes = history[first:]
    whole = with_whole_labels(
        settings.promise, Rows(bounds[0, first:], outcomes.labels, censored=outcomes.censored), raw=False
    )[0]
    scored = _Scored(settings.promise, loss, bounds[:, first:], replace(outcomes, labels=whole.labels))
    missed = ~covers(settings.promise, whole.bounds, whole.labels)
    period_rows, period_times = replayed.periods(period)
    periods = np.split(np.arange(len(replayed.times)), period_rows[1:])
    as_given = [fitted.promise.as_asked(_in_given_order(each, order, given)) for each in bounds]
    return Backtest(
        periods=scored.of(list(zip(clock.names(period_times, period.unit), periods, strict=True))),
        groups=scored.of(_groups(history[first:], settings.promise.by)),
        overall=scored.of([("All", np.arange(len(replayed.times)))]),
        bounds=as_given[0],
        fixed_bounds=as_given[1],
        loss_name=loss.name,
        fitted_rows=len(fit_known[0]),
        fits=len(fit_rows),
        misses=tuple(missed.sum(0).tolist()),
        in_runs=tuple((clustering_by_length(missed).max(0) > 1).tolist()),
        schedule={
            "every": str(period),
            "update": str(step),
            "delay": late,
            "refit": str(renewal) if renewal else None,
        },
    )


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
    return replace(
        history,
        labels=np.fmin(history.labels, bounds[:, 0, 0]),
        censored=censored,
    )


@dataclass(frozen=True)
class _Scored:
    promise: Promise
    loss: Loss
    bounds: np.ndarray  # updated, then fixed
    observed: Observed

    def of(self, parts: list[tuple[str, np.ndarray]]) -> tuple[Stretch, ...]:
        """The result on each named set of rows, share by share."""
        figures = [self._figures(rows) for _, rows in parts]
        return tuple(
            Stretch(name, share, len(rows), *map(float, found[:, index]))
            for index, share in enumerate(self.promise.shares)
            for (name, rows), found in zip(parts, figures, strict=True)
        )

    def _figures(self, rows: np.ndarray) -> np.ndarray:
        labels, weights = self.observed.labels[rows], self.observed.weights
        per_row = [
            values
            for bounds in self.bounds[:, rows]
            for values in (covers(self.promise, bounds, labels), self.loss.on_arrays(bounds, labels))
        ]
        return np.average(per_row, axis=1, weights=None if weights is None else weights[rows])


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


def _first_replayed(clock: Clock, start: Any) -> int:
    rows = len(clock.times)
    if (
        isinstance(start, bool)
        or not isinstance(start, Real)
        or not 0 < float(start) < (rows if isinstance(start, Integral) else 1)
    ):
        raise CoverfitError(
            f"{setting('start')} must be a share between 0 and 1, or a number of rows below {rows:,}; got "
            f"{start!r}."
        )
    wanted = int(start) if isinstance(start, Integral) else math.floor(exact(float(start)) * rows)
    # Equal times stay together.
    if first := int(np.searchsorted(clock.times, clock.times[wanted])):
        return first
    raise CoverfitError(
        f"The first {wanted + 1:,} rows share one time, so none comes before the replay. "
        "Raise start, or use a finer time column."
    )


def _groups(observed: Observed, by: tuple[str, ...]) -> list[tuple[str, np.ndarray]]:
    groups = Groups.fit(observed.table, by)
    return [
        (f"{column} {name}", rows)
        for column, names, codes in zip(by, groups.names, groups.codes(observed.table).T, strict=True)
        for name, rows in zip(
            names, np.split(np.argsort(codes), np.bincount(codes).cumsum()[:-1]), strict=True
        )
    ]


def _in_given_order(bounds: np.ndarray, order: np.ndarray, given: Observed) -> np.ndarray:
    """With NaN for the rows of weight 0, which `given` has left out."""
    kept = given.table.positions
    found = np.full((given.table.source.rows, *bounds.shape[1:]), np.nan)
    found[order if kept is None else kept[order]] = bounds
    return found
