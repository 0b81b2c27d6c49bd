from pathlib import Path

import numpy as np
import pandas as pd
import pytest

DATA = Path(__file__).parents[2] / "examples" / "data"


@pytest.fixture(scope="session")
def example():
    def read(name):
        frame = pd.read_csv(DATA / f"{name}.csv")
        return frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy()

    return read


@pytest.fixture(scope="session")
def parcels():
    """Delivery hours whose noise grows with the distance and differs by carrier."""

    def draw(rows, seed=0):
        random = np.random.default_rng(seed)
        X = pd.DataFrame(
            {
                "distance": random.uniform(0, 1, rows),
                "carrier": random.choice(["air", "rail", "road"], rows, p=[0.5, 0.35, 0.15]),
                "fragile": random.random(rows) < 0.3,
                "sent": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.uniform(0, 90, rows), "D"),
                "weight": np.where(random.random(rows) < 0.2, np.nan, random.random(rows)),
            }
        )
        noise = (0.5 + 2 * X.distance) * X.carrier.map({"air": 1, "rail": 1, "road": 3})
        return X, (40 + 10 * X.distance + noise * random.normal(size=rows)).to_numpy()

    return draw
