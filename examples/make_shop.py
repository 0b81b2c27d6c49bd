"""Simulate the files in examples/data/shop, for two Mondays. Run it from the repository's root."""

from pathlib import Path

import numpy as np
import polars as pl

import coverfit

FOLDER = Path("examples/data/shop")
WEEKS, SUMMER = 104, {"coffee": -0.15, "juice": 0.35, "tea": -0.35}  # the season's swing, on the logarithm
random = np.random.default_rng(0)
skus = [f"{kind}-{number:02}" for kind in SUMMER for number in range(1, 11)]
products, weeks = np.arange(len(skus)), np.arange(WEEKS + 1)
level = random.normal(3, 1, (len(skus), 1)) + random.normal(0, 0.03, (len(skus), len(weeks))).cumsum(1)
mean = np.exp(level - np.repeat(list(SUMMER.values()), 10)[:, None] * np.cos(2 * np.pi * weeks / 52))
demand = random.poisson(mean * random.gamma(50, 1 / 50, mean.shape))
lead_time, pack = random.integers(1, 4, len(skus)), np.where(mean[:, 0] > 15, 12, 6)
on_hand, arrivals = np.ceil(mean[:, 0] * (lead_time + 2)).astype(int), np.zeros((len(skus), WEEKS + 5), int)


def stock(week: int) -> pl.DataFrame:
    columns = {
        "lead_time": lead_time,
        "on_hand": on_hand,
        "on_order": arrivals[:, week:].sum(1),
        "pack": pack,
    }
    return pl.DataFrame({"sku": skus, **columns})


def trade(week: int, orders: np.ndarray) -> pl.DataFrame:
    arrivals[products, week + lead_time] += orders.astype(int)
    units = np.minimum(demand[:, week], on_hand + arrivals[:, week])
    on_hand[:] += arrivals[:, week] - units
    dates = np.full(len(skus), np.datetime64("2023-01-02") + 7 * week)
    return pl.DataFrame({"week": dates, "sku": skus, "left": on_hand.copy(), "units": units})


def old_orders(week: int) -> np.ndarray:
    """Up to the demand of the lead time and the week, with one more week for safety."""
    usual = mean[:, max(week - 13, 0) : week + 1].mean(1)
    return np.ceil((usual * (lead_time + 2) - on_hand - arrivals[:, week:].sum(1)).clip(0) / pack) * pack


FOLDER.mkdir(exist_ok=True)
sales = pl.concat([trade(week, old_orders(week)) for week in range(WEEKS)])
sales.write_csv(FOLDER / "sales.csv")
stock(WEEKS).write_csv(FOLDER / "stock.csv")
X, y, sold_out = sales.select("week", "sku"), sales["units"], sales["left"] == 0
model = coverfit.Forecaster(
    fill_rate=0.98, horizon=4, total=True, time="week", series="sku", learner="linear"
)
orders = model.fit(X, y, censored=sold_out).orders(X, y, stock(WEEKS), censored=sold_out)
trade(WEEKS, orders["order"].to_numpy()).write_csv(FOLDER / "next_sales.csv", include_header=False)
stock(WEEKS + 1).write_csv(FOLDER / "next_stock.csv")
