"""Bounds for the coming periods of many series. Loading and predicting import nothing that trains."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.model.any_share import bounds_at, needs_paths, promise_at
from coverfit.promise.arguments import is_listed
from coverfit.promise.certificate import Certificate
from coverfit.series.examples import Picks
from coverfit.series.frames import bound_columns, frame_of
from coverfit.series.model import ForecastModel
from coverfit.series.panel import LongTable
from coverfit.storage.parameters import save_parameters
from coverfit.storage.records import Saved
from coverfit.storage.saving import Saving
from coverfit.wording import MOST_NAMES, listed

if TYPE_CHECKING:
    from coverfit.evaluation.verdict import Verdict


class Forecaster(Saving, BaseEstimator):
    """Bounds that cover a stated share of each series' coming values, at every step up to a horizon.

    Every method takes a history: `X` with one row for each series and period, and its labels `y`, which are
    NaN where they are unknown.

    Args:
        cover: The share, strictly between 0 and 1; None means 0.9. A list gives bounds that never cross.
        fill_rate: In place of `cover`: the share of each step's demand that stock at the bound meets.
        horizon: How many periods to forecast.
        time: The column of periods: dates, or numbers. It gives the frequency and the seasons.
        series: The column or columns that tell the series apart. None for a single series.
        period: Sum the rows of each "minute", "hour", "day", "week", "month", "quarter" or "year", as for
            order lines. A first or last period that the rows cover only in part is left out.
        total: Whether step `h` bounds the sum of steps 1 to `h`.
        season: The periods in a season, or in two, such as `[24, 168]`; 1 for none.
        gaps: What a period without a row means: "zero" or "unknown". "auto" asks if the labels do not tell.
        known_ahead: The columns that `future` will give. "auto" is all that change within a series.
        by: Columns that are fixed for a series or known ahead. The promise holds for each of their values.
        side, round_to, limits, device, random_state, verbose: As for `BoundRegressor`.
        loss: As for `BoundRegressor`, but in units of each series' usual error, so that all series count.
        learner: "auto", "network", "trees" or "linear".

    Attributes:
        certificate_: The promise, with the forecasts that were counted and covered at each step.
        bound_names_: The names of the columns of bounds.
        layout_: How the command line read the history's file; None after a fit in Python.
        target_name_: The name of the fit's labels, if they had one.
        outcomes_: How many outcomes `update` has counted.
    """

    model_: ForecastModel
    certificate_: Certificate
    layout_: dict[str, Any] | None

    def __init__(
        self,
        cover: Any = None,
        *,
        fill_rate: float | None = None,
        horizon: int = 1,
        time: str | None = None,
        series: Any = None,
        period: str | None = None,
        total: bool = False,
        season: Any = "auto",
        gaps: str = "auto",
        known_ahead: Any = "auto",
        by: Any = None,
        side: str = "upper",
        loss: Any = "auto",
        round_to: Any = None,
        limits: Any = "auto",
        learner: str = "auto",
        device: Any = "auto",
        random_state: Any = 0,
        verbose: Any = "auto",
    ) -> None:
        self.cover = cover
        self.fill_rate = fill_rate
        self.horizon = horizon
        self.time = time
        self.series = series
        self.period = period
        self.total = total
        self.season = season
        self.gaps = gaps
        self.known_ahead = known_ahead
        self.by = by
        self.side = side
        self.loss = loss
        self.round_to = round_to
        self.limits = limits
        self.learner = learner
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, *, censored: Any = None) -> Self:
        """Learn from the earlier periods, and count on the latest.

        `censored` is true where the real label is at least the given one, as when a product was sold out.
        """
        from coverfit.forecasting.fit import fit_panel, read_history
        from coverfit.forecasting.plan import Plan

        parameters = self.get_params(deep=False)
        plan, given = Plan.of(parameters), LongTable.of(X, y, censored)
        reading, panel = read_history(plan, given)
        self.model_, self.certificate_ = fit_panel(plan, reading, panel, given)
        self._parameters, self._files, self.layout_ = parameters, {}, None
        return self

    def predict(
        self,
        X: Any,
        y: Any,
        future: Any = None,
        *,
        cover: Any = None,
        expected: bool = False,
        censored: Any = None,
        as_numbers: bool = False,
    ) -> Any:
        """A frame with the series, the time, `step` and the bounds, for the periods after the history.

        `future` has the series, the time and the columns that are known ahead, for those periods. The frame
        is pandas' if `X` is, and otherwise Polars'. Series that have ended are left out, with a warning.
        `cover` asks for another share or list of shares than the fitted one. `expected` adds a column of
        that name, with the mean.
        """
        model, given = self._given(X, y, censored)
        panel, ended = model.to_forecast(given, future)
        if len(ended):
            names = listed([model.reading.name_of(given.table, row) for row in ended[:MOST_NAMES]])
            warnings.warn(
                f"{len(ended):,} of {len(ended) + len(panel.rows):,} series seem to have ended, and get no "
                f"forecast: {names}{' and more' if len(ended) > MOST_NAMES else ''}. To forecast one all the "
                "same, give it a row in the last period.",
                CoverfitWarning,
                stacklevel=2,
            )
        series, periods = panel.values.shape
        picks = Picks.every_step(np.arange(series), np.full(series, periods - 1), model.reading.horizon)
        promise = promise_at(model.model, cover)
        spans = expected or needs_paths(model.model, promise)
        forecasts = model.forecasts(panel, given.table, picks, spans=spans)
        bounds = model.in_order(bounds_at(model.model, forecasts, promise))
        columns = bound_columns(promise, bounds, as_numbers=as_numbers)
        if expected:
            notation, means = promise.grid.notation, model.means(forecasts)
            columns["expected"] = means if notation is None or as_numbers else notation.write(means)
        return frame_of(model, given.table, panel, picks, columns, by_the_clock=True)

    def orders(
        self, X: Any, y: Any, items: Any, future: Any = None, review: int = 1, *, censored: Any = None
    ) -> Any:
        """A frame with a row for each of the `items`: its series, `expected`, `bound` and `order`.

        `items` has the series' columns, `lead_time` in periods and `on_hand`. It may have `on_order`, `pack`,
        `minimum`, and a product's own `cover` or `fill_rate`. `review` is the periods between two orders.

        `expected` and `bound` are for the total demand of `lead_time + review` periods, so fit with
        `total=True` and a `horizon` of at least that. `order` lifts the stock on hand and on order to the
        bound. `cover` is then the share of cycles without a stock-out, and `fill_rate` the share of units
        served from the shelf. That is counted on the history's latest periods, so give the whole history.
        """
        from coverfit.forecasting.items import Items, orders_for

        model, given = self._given(X, y, censored)
        return orders_for(model, given, Items.of(items, model.reading.series, review), future)

    def tradeoff(self) -> Any:
        """As for `BoundRegressor`, over the counted forecasts of all steps."""
        check_is_fitted(self)
        return self.model_.model.counted_scores().table()

    def check(self, X: Any, y: Any, *, censored: Any = None) -> Verdict:
        """Whether the periods since the last fit or update show the promise to be broken, at any step."""
        from coverfit.forecasting.outcomes import verdict_on

        model, given = self._given(X, y, censored)
        return verdict_on(model, self.certificate_, given)

    def update(self, X: Any, y: Any, *, censored: Any = None) -> Self:
        """Move the offsets by the periods since the last fit or update. Each period counts once."""
        from coverfit.forecasting.outcomes import updated

        with self._lock:
            self.model_ = updated(*self._given(X, y, censored))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, whole or not at all. It holds no series and no code."""
        check_is_fitted(self)
        lists = {name: list(self._parameters[name]) for name in _LISTS if is_listed(self._parameters[name])}
        parameters = save_parameters(self._parameters | lists)
        parameters.pop("monotone", None)
        with self._lock:
            self._write(path, Saved(self.model_, self.certificate_, parameters, layout=self.layout_))

    @property
    def bound_names_(self) -> list[str]:
        return self.model_.promise.bound_names

    @property
    def target_name_(self) -> str | None:
        return self.model_.model.roles.target

    @property
    def outcomes_(self) -> int:
        return self.model_.model.outcomes

    def _restore(self, saved: Saved, learner: Any) -> Self:
        assert isinstance(saved.model, ForecastModel)
        self.model_, self.certificate_, self.layout_ = saved.model, saved.certificate, saved.layout
        self._parameters = self.get_params(deep=False)
        return self

    def _given(self, X: Any, y: Any, censored: Any) -> tuple[ForecastModel, LongTable]:
        check_is_fitted(self)
        if y is None:
            raise CoverfitError("A forecast is made from the history's labels. Give them as y.")
        return self.model_, LongTable.of(X, y, censored, self.model_.reading)


_LISTS = ("series", "season", "known_ahead", "by")
