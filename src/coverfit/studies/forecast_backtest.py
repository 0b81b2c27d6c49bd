"""Replay a forecaster: fit on the earliest periods, then forecast and update as time passes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.evaluation.verdict import Verdict
from coverfit.forecaster import Forecaster
from coverfit.forecasting.fit import fit_panel, read_history
from coverfit.forecasting.items import Items
from coverfit.forecasting.outcomes import MOST_UPDATES, later_forecasts, verdict_of
from coverfit.forecasting.plan import Plan
from coverfit.nn.losses import loss_in_own_units
from coverfit.outcomes.replay import replay
from coverfit.promise.arguments import is_word
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.rows import Rows
from coverfit.series.examples import Picks
from coverfit.series.frames import bound_columns, frame_of
from coverfit.series.model import ForecastModel
from coverfit.series.panel import LongTable
from coverfit.series.values import Panel
from coverfit.studies.backtest_result import Backtest, Timing, scores
from coverfit.studies.stock_replay import StockReplay, Stockroom
from coverfit.wording import counted, listed, percent, setting

PERIODS = 6
MOST_FORECASTS = 500_000  # beyond these, only some of the series are replayed


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ForecastBacktest(Backtest):
    """`groups` are the steps. `bounds` and `fixed_bounds` have a row for each row of `forecasts`."""

    forecasts: Any  # a frame as from `predict`, for every origin, with each `outcome`
    picks: Picks
    outcomes: np.ndarray
    verdict: Verdict  # on the updated bounds
    fill_rates: tuple[float, ...]  # by share, for an upper bound on amounts: the part that it would have met
    notes: tuple[str, ...]
    stock_replay: StockReplay | None  # with items

    def to_dict(self) -> dict[str, Any]:
        stock = {"stock_replay": self.stock_replay.to_dict()} if self.stock_replay else {}
        return (
            super().to_dict() | stock | {"fill_rates": list(self.fill_rates), "status": self.verdict.status}
        )

    def __repr__(self) -> str:
        rates = [
            f"Fill rate for {percent(overall.share)}: stock at the bound meets {rate:.1%} of the demand."
            for overall, rate in zip(self.overall, self.fill_rates, strict=False)
            if not self.fill_rate
        ]
        stock = [str(self.stock_replay)] if self.stock_replay else []
        return "\n".join([super().__repr__(), str(self.verdict), *rates, *self.notes, *stock])

    __str__ = __repr__


def backtest_forecaster(
    forecaster: Forecaster, X: Any, y: Any, censored: Any, timing: Timing, items: Any = None, review: int = 1
) -> ForecastBacktest:
    """`coverfit.backtest` for a forecaster: rolling-origin evaluation. Lengths are numbers of periods."""
    plan, given = Plan.of(forecaster.get_params(deep=False)), LongTable.of(X, y, censored)
    reading, panel = read_history(plan, given)
    periods, first = panel.values.shape[1], _first_replayed(panel, timing)
    left, noun = periods - first, reading.frequency.noun
    every = _length("every", timing.every, math.ceil(left / PERIODS))
    update = _length("update", timing.update, left // MOST_UPDATES + 1)
    renewal = _length("refit", timing.refit, left)
    replayed = np.argsort(-np.nansum(np.abs(panel.values), 1), kind="stable")
    replayed = np.sort(replayed[:: len(replayed) * left * plan.horizon // MOST_FORECASTS + 1])

    room = None
    if items is not None:
        room = Stockroom(Items.of(items, reading.series, review), reading, panel, given, first)

    parts = []
    for begin in range(first, periods, renewal):
        early = panel.until(begin)
        model, certificate = fit_panel(plan, reading, early.take(np.isfinite(early.values).any(1)), given)
        if room:
            room.order(model, begin, min(begin + renewal, periods), update)
        if found := _replay(model, panel.take(replayed), given, min(renewal, periods - begin), update):
            parts.append(found)
    if not parts:
        raise CoverfitError(
            f"No forecast after the first {counted(first, noun)} has an outcome. Lower start."
        )
    picks = Picks(*map(np.concatenate, zip(*(each[0] for each in parts), strict=True)))
    picks, promise, steps = picks._replace(series=replayed[picks.series]), model.promise, picks.steps
    forecasts, fixed = Rows.joined([each[1] for each in parts]), np.concatenate([each[2] for each in parts])
    whole = with_whole_labels(promise, forecasts, raw=False)[0]
    bounds, labels, spread = forecasts.bounds, whole.labels, float(whole.labels.std()) or 1
    loss = loss_in_own_units(plan.settings.learning.loss, promise.side, promise.shares, spread, labels)

    forecast_periods = int(panel.first[0]) + picks.origins + steps
    opening = int(panel.first[0]) + first
    starts = opening + (forecast_periods - opening) // every * every
    by_period = [(reading.frequency.text(each), np.flatnonzero(starts == each)) for each in np.unique(starts)]
    by_step = [(f"step {step}", np.flatnonzero(steps == step)) for step in np.unique(steps)]
    notes = [f"Taken as known ahead: {listed(reading.known_ahead)}."] if reading.known_ahead else []
    if len(replayed) < len(panel.values):
        notes.append(f"Replayed {len(replayed):,} of the {len(panel.values):,} series, of all sizes.")
    stocks = promise.side == "upper" and labels.min() >= 0 and labels.any()
    met = np.minimum(bounds[:, 0], labels[:, None]).sum(0) / labels.sum() if stocks else np.empty(0)
    columns = bound_columns(promise, bounds, forecasts.labels)
    return ForecastBacktest(
        **scores(promise, loss, Rows(bounds, labels), fixed, by_period, by_step),
        bounds=bounds,
        fixed_bounds=fixed,
        fitted_rows=int(np.isfinite(panel.values[:, :first]).sum()),
        fits=math.ceil(left / renewal),
        schedule={
            "every": counted(every, noun),
            "update": counted(update, noun),
            "delay": None,
            "refit": None if timing.refit is None else counted(renewal, noun),
        },
        forecasts=frame_of(model, given.table, panel, picks, columns),
        picks=picks,
        outcomes=labels,
        verdict=verdict_of(model, certificate, whole),
        fill_rates=tuple(met.tolist()),
        notes=tuple(notes),
        stock_replay=room.replay(model) if room else None,
    )


def _replay(
    model: ForecastModel, panel: Panel, given: LongTable, origins: int, update: int
) -> tuple[Picks, Rows, np.ndarray] | None:
    """The forecasts with an outcome from so many origins after the fit: updated, and their fixed bounds."""
    horizon, first, fitted = model.reading.horizon, int(panel.first[0]), model.closed
    panel = panel.until(min(fitted - first + origins + horizon, panel.values.shape[1]))
    if (found := later_forecasts(model, panel, given, fitted + 1 - horizon)) is None:
        return None
    picks, rows = found
    since, known = first + picks.origins - fitted, np.isfinite(rows.labels)
    order, moments = np.argsort(since, kind="stable"), np.arange(update, origins, update)
    schedule = list(zip(np.searchsorted(since[order], moments), moments + 0.5, strict=True))
    ready = np.where(known & (since + picks.steps > 0), since + picks.steps, np.inf)
    moved = np.empty_like(rows.bounds)
    moved[order] = replay(model.model, rows.take(order), schedule, ready[order])
    if not (wanted := known & (since >= 0) & (since < origins)).any():
        return None
    updated = rows._replace(bounds=model.in_order(moved))
    return picks.take(wanted), updated.take(wanted), model.bounds(rows)[wanted]


def _first_replayed(panel: Panel, timing: Timing) -> int:
    rows = np.isfinite(panel.values).sum(0).cumsum()
    return max(int(np.searchsorted(rows, timing.rows_before(int(rows[-1])), side="right")), 1)


def _length(name: str, value: Any, usual: int) -> int:
    if value is None or is_word(value, "auto"):
        return usual
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise CoverfitError(f"For a forecaster, {setting(name)} is a whole number of periods; got {value!r}.")
    return int(value)
