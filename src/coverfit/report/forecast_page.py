"""The page of a forecast: how the latest periods would have been covered, and the series to look at."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from coverfit.errors import CoverfitError, CoverfitWarning, TooFewRowsError
from coverfit.evaluation.coverage import measure_name
from coverfit.forecaster import Forecaster
from coverfit.forecasting.items import Items
from coverfit.promise.bounds import covers, served
from coverfit.report import drawing
from coverfit.report.banner import verdict_banner
from coverfit.report.drawing import BLUE, GREY, INK, ORANGE
from coverfit.report.page_parts import Section, title_of, topic_of
from coverfit.report.rendering import picture, write_page
from coverfit.report.stock_page import write_stock
from coverfit.report.tradeoff import tradeoff_section
from coverfit.series.examples import Picks
from coverfit.series.model import ForecastModel
from coverfit.series.panel import LongTable
from coverfit.series.values import Panel
from coverfit.studies.backtest_result import Timing
from coverfit.studies.forecast_backtest import ForecastBacktest, backtest_forecaster
from coverfit.wording import counted, percent, share_text

REPLAYED = 0.2  # of the periods
MOST_REPLAYED = 120
SERIES_DRAWN = 3  # of the largest, and of the worst


def write_forecast(
    model: Forecaster,
    X: Any,
    y: Any,
    future: Any = None,
    *,
    path: str | os.PathLike[str],
    censored: Any = None,
    source: str | None = None,
    items: Any = None,
    review: int = 1,
) -> ForecastBacktest:
    """Write one self-contained HTML page on a fitted forecaster and a history. `source` names its file.

    A copy of the model is fitted without the latest periods, to replay them. The result is that backtest.
    With `items` and `review`, as for `orders`, the page is on the stock that those orders would have left.
    """
    if not isinstance(model, Forecaster) or not hasattr(model, "model_"):
        raise CoverfitError(f"Pass a fitted Forecaster; got {model!r:.60}.")
    fitted, reading = model.model_, model.model_.reading
    given = LongTable.of(X, y, censored, reading)
    panel = reading.panel(given)
    periods, noun = panel.values.shape[1], reading.frequency.noun
    replayed = max(min(int(REPLAYED * periods), MOST_REPLAYED), reading.horizon * (1 if items is None else 2))
    try:
        with warnings.catch_warnings(action="ignore", category=CoverfitWarning):
            start = max(int(np.isfinite(panel.values[:, :-replayed]).sum()), 1)
            result = backtest_forecaster(model, X, y, censored, Timing(start), items, review)
    except TooFewRowsError as error:
        raise TooFewRowsError(
            f"The page replays the last {counted(replayed, noun)}, which leaves too few to fit on. {error}"
        ) from None
    if result.stock_replay:
        products = Items.of(items, reading.series, review)
        write_stock(fitted, given, future, products, result.stock_replay, path, source)
        return result
    charts = _Charts(fitted, given, panel, fitted.to_forecast(given, future)[0], result)
    title = title_of(fitted.promise, fitted.model.roles.target)
    write_page(
        path,
        "forecast.html",
        title=f"{title}, {counted(reading.horizon, noun)} ahead",
        promise=model.certificate_.statement,
        about={"Data": source} if source else {},
        banner=verdict_banner(
            result.verdict,
            f"Estimated by replaying the last {counted(replayed, noun)} with a model that had "
            "not seen them. A row is one forecast of one series.",
        ),
        tiles=_tiles(result),
        sections=filter(None, [_steps(result, fitted), tradeoff_section(model), *charts.sections()]),
        certificate=[*model.certificate_.details, *result.notes],
    )
    return result


def _tiles(result: ForecastBacktest) -> list[tuple[str, str, str]]:
    overall = result.overall[-1]
    name = "Demand met" if result.fill_rate else "Covered"
    tiles = [(name, share_text(overall.coverage), f"for a promise of {percent(overall.share)}")]
    if result.fill_rates and not result.fill_rate:
        rate = share_text(result.fill_rates[-1])
        tiles.append(("Fill rate", rate, "of the demand is met by stock at the bound"))
    series = len(np.unique(result.picks.series))
    return [*tiles, ("Forecasts replayed", f"{overall.rows:,}", f"of {series:,} series")]


def _steps(result: ForecastBacktest, model: ForecastModel) -> Section:
    shares, name = model.promise.shares, measure_name(model.promise)
    coverage = np.array([each.coverage for each in result.groups]).reshape(len(shares), -1)
    steps = np.unique(result.picks.steps)

    def draw(ax: Axes) -> Axes:
        ax = drawing.prepared(ax, "y")
        for index, share in enumerate(shares):
            ax.axhline(share, color=GREY, linestyle=drawing.DASHED, label=None if index else "promise")
            label = None if index else name.lower()
            ax.plot(steps, coverage[index], "o-", color=BLUE, markersize=4, label=label)
        ax.set_ylim(min(coverage.min(), shares[0]) - 0.05, 1.005)
        ax.set_xlabel(f"{model.reading.frequency.noun}s ahead")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        drawing.percent_ticks(ax.yaxis)
        drawing.legend(ax)
        return ax

    worst = int(coverage[-1].argmin())
    rows = [
        [str(step), f"{result.groups[place].rows:,}", *map(share_text, coverage[:, place])]
        for place, step in enumerate(steps)
    ]
    return Section(
        f"{topic_of(model.promise)} by step",
        f"The least is {share_text(coverage[-1, worst])} at step {steps[worst]}, for {percent(shares[-1])}.",
        picture(f"{topic_of(model.promise)} at each step", draw, 3.0),
        "Each step bounds the sum up to it." if model.examples.total else "",
        [["Step", "Forecasts", *(f"{name}, for {percent(share)}" for share in shares)], *rows],
        "The numbers",
    )


@dataclass(frozen=True)
class _Charts:
    """Series with their bounds for the largest share: those replayed at the last step, and those to come."""

    model: ForecastModel
    given: LongTable
    panel: Panel
    going_on: Panel  # the series that get a forecast, with their future
    result: ForecastBacktest

    def sections(self) -> list[Section]:
        series, count = self.result.picks.series, len(self.panel.values)
        met, amounts = served(self.model.promise, self.result.bounds, self.result.outcomes)
        # Under a fill rate these are the demand and its unmet part.
        rows, misses = (np.bincount(series, each, count) for each in (amounts, amounts * (1 - met[:, -1])))
        sizes = np.bincount(series, np.abs(self.result.outcomes), count)
        largest = np.argsort(-sizes, kind="stable")[:SERIES_DRAWN]
        excess = misses - (1 - self.model.promise.shares[-1]) * rows
        ranked = np.argsort(-excess, kind="stable")
        worst = [each for each in ranked if excess[each] > 0 and each not in largest]
        return [
            self._section(kind, int(each), rows[each], misses[each])
            for kind, chosen in (
                ("Largest", largest),
                ("Furthest short" if self.result.fill_rate else "Least covered", worst[:SERIES_DRAWN]),
            )
            for each in chosen
            if rows[each]
        ]

    def _section(self, kind: str, series: int, rows: float, misses: float) -> Section:
        reading = self.model.reading
        name = drawing.clipped(reading.name_of(self.given.table, self.panel.rows[series]), 80)
        periods = counted(reading.horizon, reading.frequency.noun)
        shown = f"Each point is the sum of the {periods} up to it. " if self.model.examples.total else ""
        found = f"{rows - misses:,.0f} of its {rows:,.0f} replayed forecasts are covered"
        if self.result.fill_rate:
            found = f"{share_text(1 - misses / rows)} of its replayed demand is met"
        return Section(
            f"{kind}: {name}" if name else "History and bounds",
            f"{found}, over all steps.",
            picture("The series with its bounds", partial(self._draw, series, self._coming(series)), 2.8),
            f"{shown}The replayed bound was set {periods} before.",
        )

    def _coming(self, series: int) -> np.ndarray:
        """`(steps, ends)`, and empty for a series that has ended."""
        places = np.flatnonzero(self.going_on.rows == self.panel.rows[series])
        if not len(places):
            return np.empty((0, len(self.model.promise.signs)))
        origin = np.array([self.going_on.values.shape[1] - 1])
        picks = Picks.every_step(places, origin, self.model.reading.horizon)
        forecasts = self.model.forecasts(self.going_on, self.given.table, picks)
        return self.model.bounds(forecasts)[:, :, -1]

    def _draw(self, series: int, coming: np.ndarray, ax: Axes) -> Axes:
        model, picks, periods = self.model, self.result.picks, self.panel.values.shape[1]
        horizon, total, ax = model.reading.horizon, model.examples.total, drawing.prepared(ax, "y")
        rows = np.flatnonzero((picks.series == series) & (picks.steps == horizon))
        places = np.arange(max(periods - 3 * (periods - int(picks.origins.min())), horizon - 1), periods)
        history = Picks(np.full(len(places), series), places - horizon, np.full(len(places), horizon))
        values = model.examples.outcomes(self.panel, history)[0]
        size, unit = drawing.axis_unit(model.promise, float(np.nanmax(np.abs(values), initial=0)))

        def times(places: np.ndarray) -> np.ndarray:
            return model.reading.frequency.times("", self.panel.first[0] + places).values

        ax.plot(times(places), values / size, ".-", color=INK, linewidth=1, markersize=3, label="history")
        bounds, later = self.result.bounds[rows], np.arange(periods, periods + len(coming))
        kept = slice(-1, None) if total else slice(None)
        for end in range(bounds.shape[1]):
            at, label = times(picks.origins[rows] + horizon), None if end else "replayed bound"
            ax.plot(at, bounds[:, end, -1] / size, color=BLUE, alpha=0.6, linewidth=1.4, label=label)
            label = None if end or not len(coming) else "forecast"
            ax.plot(times(later[kept]), coming[kept, end] / size, "o-", color=BLUE, markersize=4, label=label)
        outcomes = self.result.outcomes[rows]
        if (missed := ~covers(model.promise, bounds, outcomes)[:, -1]).any():
            ax.plot(at[missed], outcomes[missed] / size, "o", color=ORANGE, markersize=4, label="missed")
        if at.dtype.kind == "M":
            drawing.date_ticks(ax.xaxis, 6)
        ax.set_ylabel(unit, **drawing.LITERAL)
        drawing.number_ticks(ax.yaxis)
        drawing.legend(ax)
        return ax
