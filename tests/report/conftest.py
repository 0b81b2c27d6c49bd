from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import coverfit
from coverfit.report import write_comparison, write_report

# Markup, a broken formula, a control character, another script, and a name with no place to break.
SHOPS = ["<script>alert(1)</script>", r"$\frac{ & $", "bell\x07", "東京", "w" * 90]
TARGET = "cost $_$ <b>"


def sales(rows, seed):
    random = np.random.default_rng(seed)
    X = pl.DataFrame(
        {
            "day": [date(2024, 1, 1) + timedelta(int(day)) for day in random.integers(0, 366, rows)],
            "shop": random.choice(SHOPS, rows),
            "size $^$": (size := random.uniform(1, 9, rows)),
        }
    )
    return X, pl.Series(TARGET, 2 * size + random.exponential(1, rows))


@pytest.fixture(scope="session")
def shops():
    return SHOPS


@pytest.fixture(scope="session")
def outcomes():
    return sales(600, 1)


@pytest.fixture(scope="session")
def model():
    return coverfit.BoundRegressor(learner="linear", by="shop").fit(*sales(600, 0))


@pytest.fixture(scope="session")
def report_page(model, outcomes, tmp_path_factory):
    path = tmp_path_factory.mktemp("pages") / "report.html"
    write_report(model, *outcomes, path=path)
    return path


@pytest.fixture(scope="session")
def comparison():
    return coverfit.compare(coverfit.BoundRegressor(learner="linear"), *sales(400, 0), shares=[0.8, 0.999])


@pytest.fixture(scope="session")
def comparison_page(comparison, tmp_path_factory):
    path = tmp_path_factory.mktemp("pages") / "comparison.html"
    write_comparison(comparison, path)
    return path
