import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def parcels():
    random = np.random.default_rng(0)
    size = random.uniform(1, 9, 200).round(2)
    return pl.DataFrame(
        {
            "zip": random.choice(["00123", "10001"], 200),
            "sent": [f"{day % 28 + 1:02}/{day // 28 + 1:02}/2024" for day in range(200)],
            "carrier": random.choice(["post", "[bold]van"], 200),
            "size": size,
            "days": (2 * size + random.exponential(1, 200)).round(1),
        }
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, parcels):
    monkeypatch.chdir(tmp_path)
    parcels.write_csv("parcels.csv")
    return tmp_path


@pytest.fixture(scope="session")
def model_file(tmp_path_factory, run, parcels):
    """An upper bound on `days`, fitted once through the command."""
    folder = tmp_path_factory.mktemp("fitted")
    parcels.write_csv(folder / "parcels.csv")
    run(f"fit '{folder}/parcels.csv' -t days --by carrier --learner linear -o '{folder}/days.coverfit'")
    return folder / "days.coverfit"
