"""A fitted forecaster: a `Model` over the rows that `Examples` makes of a history."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.errors import CoverfitWarning
from coverfit.model.distribution import means
from coverfit.model.model import Model
from coverfit.promise.bounds import finished
from coverfit.promise.findings import UnfinishedPeriod
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.series.examples import Examples, Picks
from coverfit.series.panel import LongTable, Reading
from coverfit.series.values import Panel
from coverfit.tables.table import Table
from coverfit.threads import side_by_side

WEEKS = 52
# Chosen on the forecasting benchmark.
MOST_UNSEEN = 0.15  # of the misses; a larger cluster would give a short history a needless bound


@dataclass(frozen=True)
class ForecastModel:
    model: Model  # it is counted for each step, and within it for each of `Examples.kinds`
    examples: Examples
    clustering: np.ndarray  # (steps,): how many calibration rows tell as much as one
    learned: int | None = None  # the latest period that the learner saw; None in the files of format 2

    @property
    def reading(self) -> Reading:
        return self.examples.reading

    @property
    def promise(self) -> Promise:
        return self.model.promise

    @property
    def closed(self) -> int:
        """The latest period whose outcomes are counted."""
        assert self.model.history is not None
        return int(self.model.history.ledger.closed)

    def closed_at(self, period: int, outcomes: int = 0) -> ForecastModel:
        """Once the periods up to this one are counted, with so many more outcomes."""
        history = self.model.history
        assert history is not None
        ledger = replace(history.ledger, closed=period, rows=history.ledger.rows + outcomes)
        return replace(self, model=self.model.adjusted(replace(history, ledger=ledger)))

    def to_forecast(self, given: LongTable, future: Any) -> tuple[Panel, np.ndarray]:
        """As `Reading.to_forecast`, with closures marked. Forecasts start with an unfinished week or month.

        Those of days and hours keep their dates, since a low last day may also be a holiday.
        """
        reading, (whole, ended) = self.reading, self.reading.to_forecast(given, future)
        panel = self.examples.read(whole)
        if (np.isnan(panel.values) & ~whole.censored & np.isfinite(whole.values))[:, -1].any():
            period = f"{reading.time} {reading.frequency.text(whole.last_known())}"
            warnings.warn(str(UnfinishedPeriod(period)), CoverfitWarning, stacklevel=3)
            if len(reading.frequency.seasons) == 1 and reading.frequency.seasons[0] <= WEEKS:
                panel = panel.until(panel.values.shape[1] - 1)
        return panel, ended

    def forecasts(self, panel: Panel, table: Table, picks: Picks, *, spans: bool = False) -> Rows:
        """As `Model.after` takes them, with NaN for unknown labels. Their times are the periods forecast."""
        parts = self.examples.rows(panel, table, picks)
        rows = Rows.joined(side_by_side(lambda part: part.outcomes(self.model, spans=spans), parts))
        places = picks.origins + picks.steps
        return rows._replace(outcomes=picks.series * (places.max() + 1) + places)

    def bounds(self, forecasts: Rows) -> np.ndarray:
        """Final bounds `(rows, ends, shares)`, for every step of each origin."""
        return self.in_order(finished(self.promise, forecasts, self.model.offsets).bounds)

    def means(self, forecasts: Rows) -> np.ndarray:
        """Of forecasts with spans. The baseline serves where the learner gives no distribution.

        So it does for a new series, whose margin would pass for demand.
        """
        assert forecasts.scales is not None and forecasts.spans is not None
        if not self.model.predictor.scores:
            return forecasts.scales[:, 0]
        return np.where(forecasts.spans[:, 0, 0] > 1, forecasts.scales[:, 0], means(self.model, forecasts))

    def in_order(self, bounds: np.ndarray) -> np.ndarray:
        """Bounds for every step of each origin, widened so that a total never falls as it takes in more."""
        if not self.examples.total or self.promise.grid.limits[0] < 0:
            return bounds
        steps = bounds.reshape(-1, self.reading.horizon, *bounds.shape[1:])
        ends = [
            np.maximum.accumulate(end, 1) if sign > 0 else np.minimum.accumulate(end[:, ::-1], 1)[:, ::-1]
            for end, sign in zip(np.moveaxis(steps, 2, 0), self.promise.signs, strict=True)
        ]
        return np.stack(ends, 2).reshape(bounds.shape)
