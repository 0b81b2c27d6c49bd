"""The panels of `forecasting.py`, and its peers' forecasts. The peers come with the `benchmarks` extra."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

HORIZON = 6
SHARE = 0.9


class Panel(NamedTuple):
    name: str
    season: int
    recent: int  # the periods whose mean is a series' level
    origins: int
    apart: int  # periods between origins, chosen so that they fall on different parts of the season
    absent: float  # what a missing row stands for

    def read(self, folder):
        """The rows, with the time, series and label in that order, and the labels as `(series, periods)`."""
        rows = pl.read_parquet(Path(folder) / f"{self.name}.parquet")
        times, names, labels = (column.to_numpy() for column in rows)
        if times.dtype.kind == "M" and (times == (months := times.astype("datetime64[M]"))).all():
            times = months
        ticks, codes = (times - times.min()).astype(int), np.unique(names, return_inverse=True)[1]
        periods = ticks // np.gcd.reduce(ticks)
        grid = np.full((codes.max() + 1, periods.max() + 1), self.absent)
        grid[codes, periods] = labels
        return rows, periods, grid

    def ends(self, grid):
        """For each origin, the number of periods that are known."""
        return grid.shape[1] - HORIZON - self.apart * np.arange(self.origins)[::-1]


PANELS = [
    Panel("texas_sales", 12, 12, 8, 5, np.nan),
    Panel("tourism_monthly", 12, 12, 4, 7, np.nan),
    Panel("pizza_daily", 7, 28, 6, 9, 0.0),
]


def histories(grid, end):
    """Each series from its first value on, with a straight line through its gaps."""
    for values in grid[:, :end]:
        known = np.flatnonzero(np.isfinite(values))
        yield np.interp(np.arange(known[0], end), known, values[known])


def ets(panel, series):
    """The mean and the quantile, `(2, series, steps)`."""
    from statsforecast.models import AutoETS

    level = round(100 * (2 * SHARE - 1))
    found = [AutoETS(season_length=panel.season).forecast(each, HORIZON, level=[level]) for each in series]
    return np.array([[each[key] for each in found] for key in ("mean", f"hi-{level}")])


def chronos(panel, series):
    """The median and the quantile."""
    import torch
    from chronos import BaseChronosPipeline

    model = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-small")
    contexts = [torch.tensor(each, dtype=torch.float32) for each in series]
    quantiles = model.predict_quantiles(contexts, prediction_length=HORIZON, quantile_levels=[0.5, SHARE])[0]
    return quantiles.permute(2, 0, 1).double().numpy()


def peer_forecasts(peer, panel, grid, cache):
    """`(2, origins, series, steps)`, from a new fit at every origin. The folder `cache` keeps them."""
    if not (path := Path(cache) / f"{peer.__name__}-{panel.name}.npz").exists():
        forecasts = [peer(panel, list(histories(grid, end))) for end in panel.ends(grid)]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, forecasts=np.stack(forecasts, 1))
    return np.load(path)["forecasts"]
