"""The stock that `Forecaster.orders` holds, beside mean + z x sigma and exponential smoothing.

    python -m benchmarks.stock DATA [--sets simulated jewelry] [--rates 0.95 0.98]

Each run fits once for a fill rate, and replays the last periods with an update and an order before each.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import coverfit

# The series' columns, the periods replayed, and the most products.
SETS = {
    "simulated": (["sku"], 52, 100),
    "jewelry": (["sku"], 30, 100),
    "orange_juice": (["store", "brand"], 30, 100),
    "pizza_daily": (["sku"], 60, 100),
    "car_parts": (["sku"], 15, 600),
}
LEAD_TIMES = (1, 2, 3)  # the products take them in turn


def simulated(products=100, weeks=182):
    """Overdispersed counts with a yearly season, around a level that walks at random."""
    random, week = np.random.default_rng(0), np.arange(weeks)
    phases, sizes = random.normal(0, 0.5, (products, 1)), random.uniform(0.2, 0.6, (products, 1))
    season = 1 + sizes * np.sin(2 * np.pi * week / 52 + phases)
    drift = np.exp(random.normal(0, 0.02, (products, weeks)).cumsum(1))
    means = random.lognormal(3, 1, (products, 1)) * season * drift
    return pl.DataFrame(
        {
            "week": np.tile(np.datetime64("2022-01-03") + 7 * week, products),
            "sku": np.repeat(np.arange(products), weeks),
            "units": random.poisson(means * random.gamma(25, 1 / 25, means.shape)).ravel(),
        }
    )


def replayed(name, data, rate):
    series, periods, most = SETS[name]
    rows = simulated() if name == "simulated" else pl.read_parquet(data / f"{name}.parquet")
    items = rows.select(series).unique().sort(series)
    items = items[np.sort(np.random.default_rng(0).permutation(len(items))[:most])]
    items = items.with_columns(lead_time=np.resize(LEAD_TIMES, len(items)), on_hand=0)
    rows, when = rows.join(items, series, how="semi"), rows.columns[0]
    model = coverfit.Forecaster(
        fill_rate=rate, horizon=max(LEAD_TIMES) + 1, total=True, time=when, series=series, verbose=False
    )
    times = rows[when].unique().sort()
    # `start` counts the periods without a sale too, which `pizza_daily` has no rows for.
    before = int((rows[when] < times[-periods]).sum()) if name != "pizza_daily" else 1 - periods / len(times)
    with warnings.catch_warnings(action="ignore"):
        return coverfit.backtest(
            model, rows.drop("units"), rows["units"], start=before, items=items
        ).stock_replay


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--rates", nargs="+", type=float, default=[0.95, 0.98])
    given = parser.parse_args()
    for rate in given.rates:
        for name in given.sets:
            start, found = time.process_time(), replayed(name, given.data, rate)
            ratios = [
                f"to {rule} {found.stock / stock:.3f}" if stock else f"{rule} never serves as much"
                for rule, stock in found.rivals.items()
            ]
            print(
                f"{name}, {len(found.products)} products, {found.periods} periods, for {rate:.0%}: served "
                f"{found.service:.2%}; stock {', '.join(ratios)}; {time.process_time() - start:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
