"""An exported file gives the bounds of `predict` in a bare ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.linear_model import Ridge

import coverfit
from coverfit import BoundRegressor, CoverfitError


def rows(size, seed):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "km": np.where(random.random(size) < 0.1, np.nan, random.uniform(0, 9, size)),
            "shop name": random.choice(np.array(["a", "é", None], object), size),
            "zone": random.choice([1, 2.5, np.nan], size),
            "open": random.random(size) < 0.5,
            "sent": pd.Timestamp("2023-12-01", tz="Europe/Paris")
            + pd.to_timedelta(random.integers(0, 1e7, size), "s"),
            "wait": pd.to_timedelta(random.integers(0, 500, size), "s"),
            "nothing": None,
        }
    )
    return X, 20 + X.km.fillna(3) + X.sent.dt.day_of_week + 3 * X.open * random.random(size) + random.normal(
        size=size
    )


def bare(path, X):
    def plain(column):
        if isinstance(column.dtype, pd.DatetimeTZDtype):
            column = column.dt.tz_localize(None) - pd.Timestamp(0)
        if column.dtype.kind == "m":
            column = column.dt.total_seconds()
        return column.fillna("").to_numpy(object) if column.dtype.kind == "O" else column.to_numpy(float)

    session = onnxruntime.InferenceSession(path)
    (bounds,) = session.run(["bounds"], {given.name: plain(X[given.name]) for given in session.get_inputs()})
    return bounds, session


@pytest.mark.parametrize(
    "parameters",
    [
        {
            "cover": [0.8, 0.5],
            "side": "both",
            "by": ["shop name", "zone"],
            "round_to": 0.1,
            "limits": (21, 34),
        },
        {"learner": "network", "loss": "relative", "side": "lower", "time": "sent"},
        {"learner": "trees", "cover": [0.7], "by": "open"},
        {"learner": "linear", "count": 111, "holds_on": "training"},
        {"learner": "network", "side": "both", "holds_on": "training"},
    ],
    ids=lambda parameters: "-".join(parameters),
)
@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
def test_the_same_bounds_and_the_same_count(tmp_path, parameters):
    (X, y), (new, _) = rows(200, 0), rows(300, 1)
    new.loc[::5, ["shop name", "zone", "km"]] = "unseen", 7.0, np.inf
    new.loc[::7, ["sent", "wait"]] = pd.NaT
    model = BoundRegressor(**parameters).fit(X, y)
    model.export(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    for frame in (new, new[:1], X):
        bounds, session = bare(tmp_path / "model.onnx", frame)
        np.testing.assert_allclose(bounds, model.predict(frame), rtol=1e-9, atol=1e-9, strict=True)
    if "count" in parameters:
        assert (bounds >= y).sum() == 111
    assert [given.name for given in session.get_inputs()] == list(X.columns[:-1])
    assert session.get_modelmeta().custom_metadata_map["certificate"] == str(model.certificate_)


@pytest.mark.parametrize("column", ["km", "shop name", "nothing"])
def test_a_model_of_one_column(tmp_path, column):
    X, y = rows(60, 0)
    model = BoundRegressor(learner="network").fit(X[[column]], y)
    model.export(tmp_path / "model.onnx")
    np.testing.assert_allclose(
        bare(tmp_path / "model.onnx", X.astype({"nothing": float}))[0], model.predict(X), rtol=1e-9
    )


@pytest.mark.parametrize(
    ("learner", "name", "message"),
    [
        (Ridge(), "km", "your own module or regressor"),
        (torch.nn.Linear(1, 1).requires_grad_(False), "km", "your own module or regressor"),
        ("trees", "bounds", "cannot be named 'bounds'"),
    ],
)
def test_what_cannot_be_exported_says_why(tmp_path, learner, name, message):
    X, y = rows(30, 0)
    model = BoundRegressor(learner=learner, holds_on="training").fit({name: X.km}, y)
    with pytest.raises(CoverfitError, match=message):
        model.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_missing_markers_of_a_command_hold_in_python_and_in_an_export(run, tmp_path):
    random = np.random.default_rng(0)
    x, shop = random.random(800), random.choice(["north", "south", "XX"], 800)
    rows = pl.DataFrame({"x": np.where(random.random(800) < 0.2, -999, x), "shop": shop})
    y = 10 * x + 5 * (shop == "XX") + random.normal(size=800)
    rows.with_columns(y=y).write_csv(data := tmp_path / "rows.csv")
    run(f"fit {data} --target y --learner linear --missing -999 --missing XX -o {tmp_path}/model")
    expected = pl.read_csv(run(f"predict {tmp_path}/model {data}").stdout_bytes)["bound"].to_numpy()
    model = coverfit.load(tmp_path / "model")
    assert model.predict(rows) == pytest.approx(expected)
    assert model.check(rows, y).findings[0].covered == (expected >= y).sum()
    model.export(tmp_path / "model.onnx")
    inputs = {"x": rows["x"].to_numpy(), "shop": shop.astype(object)}
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0] == pytest.approx(
        expected
    )
    with pytest.raises(coverfit.CoverfitError, match="1 of 800 rows have a missing"):
        model.check(rows, np.r_[-999, y[1:]])
