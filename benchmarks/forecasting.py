"""`coverfit.Forecaster` beside AutoETS and Chronos-Bolt small, and its cost for many series.

    python -m benchmarks.forecasting quality DATA CACHE [--total] [--loss padding]
    python -m benchmarks.forecasting speed DATA CACHE
    python -m benchmarks.forecasting scale --series 30000

`forecasting_peers.py` fills CACHE first. The peers are fitted anew at every origin. The forecaster is fitted
once, at the first origin, and gets no updates. Times are processor time.
"""

import argparse
import resource
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import coverfit
from benchmarks.forecasting_peers import HORIZON, PANELS, SHARE


def padding(bounds, labels, levels):
    """In units of each series' level, once one shift in those units has made the coverage exact."""
    needs = (labels - bounds) / levels
    return float(np.maximum(np.quantile(needs, SHARE, method="inverted_cdf") - needs, 0).mean())


def forecaster(rows, **settings):
    return coverfit.Forecaster(
        SHARE, horizon=HORIZON, time=rows.columns[0], series=rows.columns[1], verbose=False, **settings
    )


def forecasts(rows, periods, ends, **settings):
    """`(origins, series, steps)`, with NaN for a series that is taken to have ended."""
    names, model, found = np.unique(rows[:, 1].to_numpy()), None, []
    for end in ends:
        X, y = (rows.filter(periods < end)[:, columns] for columns in ([0, 1], 2))
        model = model or forecaster(rows, **settings).fit(X, y)
        with warnings.catch_warnings(action="ignore"):
            frame = model.predict(X, y)
        found.append(np.full((len(names), HORIZON), np.nan))
        found[-1][np.searchsorted(names, frame[:, 0].to_numpy()), frame["step"] - 1] = frame["bound"]
    return np.array(found)


def quality(data, cache, total, **settings):
    ratios = []
    for panel in PANELS:
        rows, periods, grid = panel.read(data)
        ends = panel.ends(grid)
        labels = np.array([grid[:, end : end + HORIZON] for end in ends])
        labels = labels.cumsum(2) if total else labels
        levels = np.array([np.nanmean(grid[:, end - panel.recent : end], 1) for end in ends])[..., None]
        levels = np.broadcast_to(levels, labels.shape)
        bounds = forecasts(rows, periods, ends, total=total, **settings)
        kept = np.isfinite(labels + bounds) & (levels > 0)
        covered = np.ma.array(labels <= bounds, mask=~kept)
        order, tenth = np.argsort(levels.mean((0, 2))), round(len(grid) / 10)
        line = (
            f"{panel.name}: {kept.sum():,} of {kept.size:,} forecasts; covered {covered.mean():.1%}, "
            f"least at a step {covered.mean((0, 1)).min():.1%}, "
            f"largest tenth {covered[:, order[-tenth:]].mean():.1%}, "
            f"smallest tenth {covered[:, order[:tenth]].mean():.1%}"
        )
        if not total:
            ours, peers = padding(bounds[kept], labels[kept], levels[kept]), []
            for peer in ("ets", "chronos"):
                both = np.load(cache / f"{peer}-{panel.name}.npz")["forecasts"]
                peers.append(min(padding(each[kept], labels[kept], levels[kept]) for each in both))
            ratios.append(ours / np.array(peers))
            line += f"; padding {ours:.3f}, to AutoETS {ratios[-1][0]:.3f}, to Chronos {ratios[-1][1]:.3f}"
        print(line, flush=True)
    if ratios:
        print("Geometric mean: to AutoETS {:.3f}, to Chronos {:.3f}".format(*np.exp(np.log(ratios).mean(0))))


def speed(data, cache, **settings):
    panel = PANELS[1]
    rows, periods, grid = panel.read(data)
    start = time.process_time()
    forecasts(rows, periods, panel.ends(grid)[-1:], **settings)
    seconds, peer = time.process_time() - start, np.load(cache / f"ets-{panel.name}.npz")["seconds"]
    print(f"{panel.name}: {seconds:.0f} s, and AutoETS {peer:.0f} s; ratio {seconds / peer:.2f}")


def scale(series, **settings):
    """Weekly counts of very different levels, with a yearly season."""
    random, weeks = np.random.default_rng(0), np.arange(100)
    means = random.lognormal(2, 1.5, (series, 1)) * (1 + 0.3 * np.sin(2 * np.pi * weeks / 52))
    rows = pl.DataFrame(
        {
            "week": np.tile(np.datetime64("2024-01-01") + 7 * weeks, series),
            "sku": np.repeat(np.arange(series), len(weeks)),
        }
    )
    y = random.poisson(means * random.gamma(20, 0.05, means.shape)).ravel()
    model, start = forecaster(rows, **settings), time.process_time()
    model.fit(rows, y).predict(rows, y)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{series:,} series: {time.process_time() - start:.0f} s, and {peak:.2f} GB at the peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["quality", "speed", "scale"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("cache", type=Path, nargs="?")
    parser.add_argument("--total", action="store_true")
    parser.add_argument("--series", type=int, default=3000)
    parser.add_argument("--loss", default="auto")
    parser.add_argument("--learner", default="auto")
    given = parser.parse_args()
    settings = {"loss": given.loss, "learner": given.learner}
    if given.measure == "quality":
        quality(given.data, given.cache, given.total, **settings)
    elif given.measure == "speed":
        speed(given.data, given.cache, **settings)
    else:
        scale(given.series, **settings)


if __name__ == "__main__":
    main()
