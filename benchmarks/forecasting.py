"""`coverfit.Forecaster` beside AutoETS and Chronos-2, and its cost for many series.

    python -m benchmarks.forecasting quality DATA [--held-out] [--total] [--loss pinball]
    python -m benchmarks.forecasting speed DATA
    python -m benchmarks.forecasting scale --series 30000

The peers are fitted anew at every origin. The forecaster is fitted once, at the first origin, and is scored
both without updates and with one at each origin. Times are processor time.
"""

import argparse
import resource
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import coverfit
from benchmarks.forecasting_peers import (
    HELD_OUT,
    HORIZON,
    PANELS,
    SHARE,
    chronos,
    ets,
    histories,
    peer_forecasts,
    scored,
)

RATIOS = "to AutoETS {:.3f}, to Chronos {:.3f} (with the peers at exactly the share {:.3f} and {:.3f})"


def padding(bounds, labels, levels, share=SHARE):
    """In units of each series' level, once one shift in those units has made the coverage exact."""
    needs = (labels - bounds) / levels
    return float(np.maximum(np.quantile(needs, share, method="inverted_cdf") - needs, 0).mean())


def made_whole(bounds, labels, levels, share=SHARE):
    """Shifted as for `padding`, and rounded down, which loses no cover."""
    shift = np.quantile((labels - bounds) / levels, share, method="inverted_cdf")
    return np.floor(bounds + shift * levels + 1e-9)


def whole_padding(bounds, labels, levels, share=SHARE):
    return float((np.maximum(made_whole(bounds, labels, levels, share) - labels, 0) / levels).mean())


def forecaster(rows, **settings):
    return coverfit.Forecaster(
        SHARE, horizon=HORIZON, time=rows.columns[0], series=rows.columns[1], verbose=False, **settings
    )


def forecasts(model, rows, periods, ends, *, update=False, shown=np.inf):
    """`(origins, series, steps)`, with NaN for a series that is taken to have ended.

    The model sees the last `shown` periods before each origin.
    """
    names, found = np.unique(rows[:, 1].to_numpy()), []
    for end in ends:
        X, y = history(rows, periods, end, shown)
        with warnings.catch_warnings(action="ignore"):
            frame = (model.update(X, y) if update else model).predict(X, y)
        # A last period that looks unfinished is forecast again, and the last step then has no bound.
        again = int(frame[rows.columns[0]].min() <= X[:, 0].cast(frame[rows.columns[0]].dtype).max())
        frame = frame.with_columns(pl.col("step") - again).filter(pl.col("step") > 0)
        found.append(np.full((len(names), HORIZON), np.nan))
        found[-1][np.searchsorted(names, frame[:, 0].to_numpy()), frame["step"] - 1] = frame["bound"]
    return np.array(found)


def history(rows, periods, end, shown=np.inf):
    known = rows.filter((periods < end) & (periods >= end - shown))
    return known[:, :2], known[:, 2]


def outcomes(panel, grid):
    """The labels `(origins, series, steps)`, and each one's recent level."""
    ends = panel.ends(grid)
    labels = np.array([grid[:, end : end + HORIZON] for end in ends])
    levels = np.array([np.nanmean(np.abs(grid[:, end - panel.recent : end]), 1) for end in ends])
    return labels, np.broadcast_to(levels[..., None], labels.shape)


def coverage(bounds, labels, levels, kept):
    covered = np.ma.array(labels <= bounds, mask=~kept)
    order = np.argsort(levels.mean((0, 2)))
    tenth = round(len(order) / 10)
    return (
        f"covered {covered.mean():.1%}, least at a step {covered.mean((0, 1)).min():.1%}, "
        f"largest tenth {covered[:, order[-tenth:]].mean():.1%}, "
        f"smallest tenth {covered[:, order[:tenth]].mean():.1%}"
    )


def padding_ratios(bounds, labels, levels, peers):
    """To the better of each peer's two forecasts: at exactly the share, and at equal coverage.

    These differ for whole labels. There all bounds are whole, and ties keep the forecaster's above the share.
    """
    measure, reached = padding, SHARE
    if not (labels % 1).any():
        measure, reached = whole_padding, np.mean(made_whole(bounds, labels, levels) >= labels)
    return [
        measure(bounds, labels, levels) / min(measure(each, labels, levels, share) for each in both)
        for share in (reached, SHARE)
        for both in peers
    ]


def quality(data, cache, total, panels, **settings):
    ratios = {"fixed": [], "updated": []}
    for panel in panels:
        rows, periods, grid = panel.read(data)
        ends, chosen, (labels, levels) = panel.ends(grid), scored(grid), outcomes(panel, grid[scored(grid)])
        labels = labels.cumsum(2) if total else labels
        model = forecaster(rows, total=total, gaps="zero" if panel.absent == 0 else "auto", **settings)
        model.fit(*history(rows, periods, ends[0]))
        for name, found in ratios.items():
            bounds = forecasts(model, rows, periods, ends, update=name == "updated")[:, chosen]
            kept = np.isfinite(labels + bounds) & (levels > 0)
            line = f"{panel.name}, {name}: {kept.sum():,} of {kept.size:,} forecasts; "
            line += coverage(bounds, labels, levels, kept)
            if not total:
                peers = [peer_forecasts(peer, panel, grid, cache)[:, kept] for peer in (ets, chronos)]
                found.append(padding_ratios(bounds[kept], labels[kept], levels[kept], peers))
                line += f"; padding {RATIOS.format(*found[-1])}"
            print(line, flush=True)
    for name, found in () if total else ratios.items():
        print(f"Geometric mean, {name}:", RATIOS.format(*np.exp(np.log(found).mean(0))))


def speed(data, **settings):
    panel = PANELS[1]
    rows, periods, grid = panel.read(data)
    end = panel.ends(grid)[-1]
    series = list(histories(grid, end))
    ets(panel, series[:2])  # neither side pays for imports or compiling
    model, known, start = forecaster(rows, **settings), history(rows, periods, end), time.process_time()
    model.fit(*known).predict(*known)
    middle = time.process_time()
    ets(panel, series)
    ours, peer = middle - start, time.process_time() - middle
    print(f"{panel.name}: {ours:.0f} s, and AutoETS {peer:.0f} s; ratio {ours / peer:.2f}")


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
    parser.add_argument("--cache", type=Path, default="out/forecasting", help="keeps the peers' forecasts")
    parser.add_argument("--total", action="store_true")
    parser.add_argument("--held-out", action="store_true", help="the panels that no tuning has seen")
    parser.add_argument("--series", type=int, default=3000)
    parser.add_argument("--loss", default="auto")
    parser.add_argument("--learner", default="auto")
    given = parser.parse_args()
    settings = {"loss": given.loss, "learner": given.learner}
    if given.measure == "quality":
        quality(given.data, given.cache, given.total, HELD_OUT if given.held_out else PANELS, **settings)
    elif given.measure == "speed":
        speed(given.data, **settings)
    else:
        scale(given.series, **settings)


if __name__ == "__main__":
    main()
