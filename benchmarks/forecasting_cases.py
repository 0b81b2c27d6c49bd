"""The forecaster on slow movers, peaks and closures.

python -m benchmarks.forecasting_cases DATA [--only parts simulated christmas promotions holiday new]
"""

import argparse
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

from benchmarks.forecasting import forecaster, forecasts, history, outcomes
from benchmarks.forecasting_peers import CAR_PARTS, PANELS, negative_binomial
from coverfit import Forecaster

SHARE = 0.95


def totals(rows, periods, horizon, ends):
    """`(origins, series)`: the bounds on the sum of `horizon` periods, from one fit at the first origin."""
    time, series = rows.columns[:2]
    model = Forecaster(SHARE, horizon=horizon, total=True, time=time, series=series, verbose=False)
    model.fit(*history(rows, periods, ends[0]))
    frames = (model.predict(*history(rows, periods, end)) for end in ends)
    return np.array([frame.filter(step=horizon).sort(series)["bound"] for frame in frames])


def parts(data):
    rows, periods, grid = CAR_PARTS.read(data)
    names, ends = np.unique(rows["sku"]), range(39, 49)
    samples = [np.sort(np.random.default_rng(seed).permutation(len(grid))[:200]) for seed in range(4)]
    for chosen in [np.arange(len(grid)), *samples]:
        kept, values = np.isin(rows["sku"], names[chosen]), grid[chosen]
        labels = np.array([values[:, end : end + 3].sum(1) for end in ends])
        peer = np.array([negative_binomial(values[:, :end], 3, SHARE) for end in ends])
        for name, bounds in {"ours": totals(rows.filter(kept), periods[kept], 3, ends), "peer": peer}.items():
            print(f"{len(chosen)} parts, {name}: {np.mean(bounds >= labels):.1%}, stock {bounds.mean():.2f}")


def simulated(_):
    random = np.random.default_rng(0)
    rates = np.exp(random.uniform(np.log(0.05), np.log(2), (400, 1)))
    kinds = {"Poisson": stats.poisson, "lumpy": lambda means: stats.nbinom(means / 3, 1 / 4)}
    for name, kind in kinds.items():
        series, weeks = np.divmod(np.arange(400 * 104), 104)
        values = kind(rates).rvs((400, 104), random_state=random).ravel()
        rows = pl.DataFrame({"week": np.datetime64("2022-01-03") + 7 * weeks, "sku": series, "units": values})
        bounds, truth = totals(rows, weeks, 3, [104])[0], kind(3 * rates[:, 0])
        stock = bounds.sum() / truth.ppf(SHARE).sum()
        print(f"{name}: {truth.cdf(bounds).mean():.1%}, with {stock:.2f} of the true quantiles' stock")


def christmas(data):
    (rows, periods, grid), ends = PANELS[5].read(data), range(93, 97)
    for end, bounds in zip(ends, totals(rows, periods, 4, ends), strict=True):
        labels = grid[:, end : end + 4].sum(1)
        print(
            f"After week {end}: {np.mean(bounds >= labels):.1%}, {bounds.sum() / labels.sum():.2f} of sales"
        )


def promotions(data):
    rows = pl.read_parquet(data / "orange_juice.parquet").with_columns(advertised=pl.col("feat") > 0)
    weeks, keys = rows["week"].unique().sort(), ["store", "brand"]
    for by in (None, "advertised"):
        X, found = rows.drop("units", *([] if by else ["advertised"])), []
        model = Forecaster(SHARE, time="week", series=keys, by=by, verbose=False)
        for place, week in enumerate(weeks[60:]):
            past = X.filter(pl.col("week") < week), rows.filter(pl.col("week") < week)["units"]
            if place % 21 == 0:
                model.fit(*past)
            found.append(model.predict(*past, X.filter(week=week)))
        joined = pl.concat(found).join(rows, on=["week", *keys])
        covered = joined["bound"] >= joined["units"]
        print(f"by={by}: {covered.mean():.1%}, advertised {covered.filter(joined['advertised']).mean():.1%}")


def holiday(data):
    """The day after a holiday, which has rows of 0, as the earlier ones have or have not."""
    rows = pl.read_parquet(data / "bank_calls.parquet")
    hours = pl.datetime_range(rows["hour"].min(), rows["hour"].max(), "1h", eager=True).alias("hour")
    hours = hours.filter(hours.dt.hour().is_between(7, 20) & (hours.dt.weekday() < 6)).to_frame()
    zeros = hours.join(rows, on="hour", how="left").fill_null(0)
    for day in (datetime(2003, 9, 2), datetime(2003, 10, 15)):
        past, calls = zeros.filter(pl.col("hour") < day), rows.filter(pl.col("hour").dt.date() == day.date())
        for name, given in {
            "zeros": past,
            "no rows": pl.concat([past[:-14].filter(pl.col("calls") > 0), past[-14:]]),
        }.items():
            known = given[:, :1], given["calls"]
            bounds = Forecaster(horizon=14, time="hour", verbose=False).fit(*known).predict(*known)["bound"]
            print(f"{day:%d %B}, {name}: {bounds.sum():,.0f} for {calls['calls'].sum():,} calls")


def new(data):
    panel = PANELS[0]
    rows, periods, grid = panel.read(data)
    ends, labels = panel.ends(grid), outcomes(panel, grid)[0]
    model = forecaster(rows).fit(*history(rows, periods, ends[0]))
    for shown in (1, 3, 10):
        bounds = forecasts(model, rows, periods, ends, shown=shown)
        print(f"{shown} values, for 90%: {np.mean((bounds >= labels)[np.isfinite(bounds + labels)]):.1%}")


def main():
    cases = {case.__name__: case for case in (parts, simulated, christmas, promotions, holiday, new)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(cases), default=list(cases))
    given = parser.parse_args()
    for name in given.only:
        cases[name](given.data)


if __name__ == "__main__":
    main()
