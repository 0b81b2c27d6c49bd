"""Simulate sales.csv and sales_plan.csv in examples/data. Run it from the repository's root."""

from pathlib import Path

import numpy as np
import polars as pl

FOLDER = Path("examples/data")
WEEKS, PLANNED = 120, 4
SUMMER = {"coffee": -0.15, "juice": 0.35, "tea": -0.35}  # the season's swing, on the logarithm
random = np.random.default_rng(0)


def product(kind: str, number: int) -> pl.DataFrame:
    weeks = np.arange(WEEKS + PLANNED)
    promo = random.random(len(weeks)) < 0.08
    level = random.normal(2.5, 1.5) + random.normal(0, 0.03, len(weeks)).cumsum()
    mean = np.exp(level - SUMMER[kind] * np.cos(2 * np.pi * weeks / 52) + 0.5 * promo)
    rows = pl.DataFrame(
        {
            "week": np.datetime64("2023-01-02") + 7 * weeks,
            "sku": f"{kind}-{number:02}",
            "promo": promo.astype(int),
            "units": random.poisson(mean * random.gamma(50, 1 / 50, len(weeks))),
        }
    )
    return rows[WEEKS - 5 :] if (kind, number) == ("tea", 10) else rows  # a new product


rows = pl.concat(product(kind, number) for kind in SUMMER for number in range(1, 11)).sort("week", "sku")
past = pl.col("week") < pl.col("week").min() + pl.duration(weeks=WEEKS)
rows.filter(past).write_csv(FOLDER / "sales.csv")
rows.filter(~past).drop("units").write_csv(FOLDER / "sales_plan.csv")
