import numpy as np
import polars as pl
import pytest

from coverfit import Forecaster
from coverfit.datafiles.histories import HistoryFile, Shape
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.reading import read_table

MONDAY = np.datetime64("2022-01-03")


class Shop:
    """Helpers for histories that are given as arrays `(series, weeks)`."""

    @staticmethod
    def demand(series=40, weeks=60, seed=0):
        """Levels from 10 to 100,000, with 20% noise."""
        return np.geomspace(10, 1e5, series)[:, None] * np.random.default_rng(seed).lognormal(
            0, 0.2, (series, weeks)
        )

    @staticmethod
    def rows(values, **columns):
        """`X` and `y`, without a row where a value is NaN."""
        series, weeks = np.nonzero(~np.isnan(values))
        X = pl.DataFrame({"week": MONDAY + 7 * weeks, "sku": [f"s{each:03}" for each in series]})
        others = {name: pl.Series(column[series, weeks]) for name, column in columns.items()}
        return X.with_columns(**others), pl.Series("units", values[series, weeks])

    @staticmethod
    def model(cover=0.9, **settings):
        usual = {"horizon": 3, "time": "week", "series": "sku", "learner": "linear", "verbose": False}
        return Forecaster(cover, **usual | settings)

    @classmethod
    def bounds(cls, model, values, name="bound"):
        """`(series, steps)` after these values."""
        return model.predict(*cls.rows(values))[name].to_numpy().reshape(-1, model.horizon)

    @classmethod
    def replay(cls, model, values, start, name="bound"):
        """Bounds and outcomes `(origins, series, steps)`, through `predict` alone."""
        ends = range(start, values.shape[1] - model.horizon + 1, model.horizon)
        outcomes = np.array([values[:, end : end + model.horizon] for end in ends])
        bounds = np.array([cls.bounds(model, values[:, :end], name) for end in ends])
        return bounds, outcomes.cumsum(2) if model.total else outcomes


@pytest.fixture(scope="session")
def shop():
    return Shop


@pytest.fixture(scope="session")
def demand():
    return Shop.demand(weeks=120)


@pytest.fixture(scope="session")
def fitted(demand):
    """On the first 60 weeks. Copy it before an update."""
    return Shop.model().fit(*Shop.rows(demand[:, :60]))


@pytest.fixture
def history_file(tmp_path):
    """Saves a frame as CSV, and reads it as the command would with these options."""

    def read(frame, **shape):
        frame.write_csv(tmp_path / "history.csv")
        return HistoryFile.read(read_table([tmp_path / "history.csv"], ReadOptions()), Shape(**shape))

    return read
