import copy
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from coverfit import BoundRegressor


@pytest.fixture(scope="session")
def orders():
    """Hourly rows for 125 days. From row 1,500 on, `minutes` is two standard deviations higher."""
    random, rows = np.random.default_rng(0), 3000
    size = random.uniform(1, 9, rows)
    return pl.DataFrame(
        {
            "placed": [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in range(rows)],
            "shop": random.choice(["north", "south"], rows),
            "size": size,
            "minutes": 20 + 3 * size + random.normal(size=rows) + 2 * (np.arange(rows) >= 1500),
        }
    )


@pytest.fixture(scope="session")
def fitted(orders):
    model = BoundRegressor(time="placed", by="shop", learner="linear")
    return model.fit(orders[:1000].drop("minutes"), orders[:1000]["minutes"])


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)
