"""A forecaster's count: the offsets of each step, the margins of new series, and the recount."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from coverfit.adjustments.tracking import Tracker
from coverfit.errors import InfeasibleError
from coverfit.evaluation.clustering import day_clustering, day_effects
from coverfit.promise.bounds import covers
from coverfit.promise.calibration import calibrate
from coverfit.promise.certificate import Tally
from coverfit.promise.order import quantile
from coverfit.promise.ranks import rows_to_cover
from coverfit.series.model import STEP, ForecastModel, Forecasts
from coverfit.wording import percent

MOST_UNSEEN = 0.15  # of the misses; a larger cluster would give a short history a needless bound


def calibrated(model: ForecastModel, forecasts: Forecasts) -> ForecastModel:
    """Misses come in clusters: a period's series share shocks, and one shock spoils several origins.

    So the count leaves room for a whole unseen cluster, where independent rows leave room for one row.
    """
    rows, horizon, share = model.as_needs(forecasts), model.reading.horizon, model.promise.shares[-1]
    assert rows.groups is not None
    clustering, days = np.empty(horizon), (0.0, 0.0)
    for step in range(horizon):
        periods = forecasts.periods[chosen := rows.groups[:, 0] == step]
        days = day_effects(-rows.bounds[chosen, 0, -1], periods)
        alike = day_clustering(*days, np.array([share]), np.unique(periods, return_counts=True)[1])[0]
        clustering[step] = max(alike, 1 + step / 2)
    sizes = [np.bincount(codes, minlength=horizon * kinds) for kinds, codes in enumerate(rows.groups.T, 1)]
    unseen = [clustering, np.repeat(clustering / sizes[0], 2) * sizes[1]]
    unseen = [
        np.maximum(np.minimum(each, size * (1 - share) * MOST_UNSEEN), 1)
        for each, size in zip(unseen, sizes, strict=True)
    ]
    calibration = calibrate(
        model.in_units,
        [rows._replace(weights=np.ones(len(rows.labels)))],
        [horizon, 2 * horizon],
        heaviest=[unseen[0].max(keepdims=True), *unseen],
    )
    return replace(model, tracker=Tracker.start(calibration, rows), clustering=clustering, days=days)


def with_margins(model: ForecastModel, new: Forecasts) -> ForecastModel:
    """With what the series that look new need beyond the offsets. An older one needs no more than a newer."""
    assert model.tracker is not None
    rows, margins = model.as_needs(new), np.zeros_like(model.margins)
    left = -rows.bounds[:, 0] - model.tracker.offsets.of_rows(rows.groups)
    for band in set(new.ages.tolist()):
        for index, share in enumerate(model.promise.shares):
            needs = left[new.ages == band, index]
            margins[band, index] = max(quantile(needs, min(share * (1 + 1 / len(needs)), 1))[0], 0)
    return replace(model, margins=np.maximum.accumulate(margins[::-1])[::-1])


def recounted(model: ForecastModel, forecasts: Forecasts) -> tuple[Tally, ...]:
    """The recount, from final bounds and labels in their own units."""
    covered, steps = covers(model.promise, model.bounds(forecasts), forecasts.labels), forecasts.picks.steps
    tallies, sizes = [], np.bincount(steps)[1:].tolist()
    for share, hits in zip(model.promise.shares, covered.T, strict=True):
        by_step = [
            Tally(share, STEP, str(step), rows, rows_to_cover(rows, share), int(hits[steps == step].sum()))
            for step, rows in enumerate(sizes, 1)
        ]
        if short := [tally for tally in by_step if tally.covered < tally.required]:
            raise InfeasibleError(
                f"No bound within the limits covers {percent(share)} at step {short[0].group}, once the "
                "labels that are cut short are allowed for. Widen the limits, or promise less."
            )
        required = sum(tally.required for tally in by_step)
        tallies += [Tally(share, None, None, len(steps), required, int(hits.sum())), *by_step]
    return tuple(tallies)
