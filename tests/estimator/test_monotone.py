"""The final bound keeps the order that `monotone` asks for, exactly."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import coverfit
from coverfit import BoundRegressor, CoverfitError

pytestmark = pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
ORDER = {"km": 1, "stock": -1}
GRID = np.r_[-1e9, np.linspace(-1, 2, 120), 1e9]


def trips(rows, seed=0):
    """The truth has dips in `km` and a slight rise in `stock`, so a free fit breaks both orders."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.random((rows, 3)), columns=["km", "stock", "rain"])
    X["shop"], X["day"] = random.choice(["a", "b"], rows), np.arange(rows) + rows * seed
    y = 20 + 8 * X.km + np.sin(12 * X.km) + X.stock + 3 * X.rain + (0.5 + X.rain) * random.normal(size=rows)
    return X, y


def steps(model, X, column):
    """The changes of 12 rows' bounds as `column` grows, far past its fitted range."""
    swept = X.iloc[np.arange(12).repeat(len(GRID))].assign(**{column: np.tile(GRID, 12)})
    return np.diff(model.predict(swept).reshape(12, len(GRID), -1), axis=1)


@pytest.mark.parametrize(
    "parameters",
    [
        {"cover": [0.5, 0.8], "side": "both", "by": "shop", "round_to": 0.25, "calibration_size": 80},
        {"learner": "trees", "side": "lower", "loss": "relative", "time": "day"},
        {"learner": "linear", "side": "both"},
        {"learner": "trees", "holds_on": "training"},
    ],
    ids=lambda parameters: "-".join(parameters),
)
def test_the_order_holds_everywhere(parameters, tmp_path):
    (X, y), (new, labels) = trips(400), trips(400, seed=1)
    model = BoundRegressor(monotone=ORDER, **parameters).fit(X, y)
    if "time" in parameters:
        model.update(new, labels + 2)
    model.save(tmp_path / "model")
    model = coverfit.load(tmp_path / "model")
    assert model.monotone == ORDER
    assert steps(model, new, "km").min() >= 0
    assert steps(model, new, "km").sum(1).min() > 3
    assert steps(model, new, "stock").max() <= 0


def test_a_true_order_costs_little():
    def draw(rows, seed):
        random = np.random.default_rng(seed)
        X = random.random((rows, 3))
        return X, 10 + 10 * X[:, 0] + (0.5 + 2 * X[:, 1]) * random.normal(size=rows)

    free, ordered = (
        -BoundRegressor(loss="padding", monotone=order).fit(*draw(600, 0)).score(*draw(5000, 1))
        for order in (None, {0: 1})
    )
    assert ordered < 1.05 * free


@pytest.mark.parametrize(
    "regressor",
    [
        HistGradientBoostingRegressor(max_iter=20, monotonic_cst={"km": 1}),
        lightgbm.LGBMRegressor(n_estimators=20, monotone_constraints=[1, 0, 0], verbose=-1, n_jobs=1),
    ],
    ids=["by name", "by position"],
)
def test_a_regressors_own_constraints_are_kept(regressor):
    X, y = trips(300)
    model = BoundRegressor(learner=regressor, calibration_size=0.2).fit(X.iloc[:, :3], y)
    assert steps(model, X, "km").min() >= 0
    assert steps(model, X, "km").sum(1).min() > 3


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"monotone": ["km"]}, "must map columns"),
        ({"monotone": {"km": 2}}, "must map columns"),
        ({"monotone": {"kms": 1}}, "Did you mean 'km'"),
        ({"monotone": {"shop": 1}}, "'shop' holds text"),
        ({"monotone": {"day": 1}, "time": "day"}, "cannot hold for 'day'"),
        ({"monotone": ORDER, "learner": torch.nn.LazyLinear(1)}, "your own module"),
        (
            {"monotone": ORDER, "learner": HistGradientBoostingRegressor(max_iter=30)},
            "moves against monotone",
        ),
        (
            {"learner": make_pipeline(StandardScaler(), HistGradientBoostingRegressor(monotonic_cst=[1, 0]))},
            "Give monotone too",
        ),
    ],
)
def test_an_order_that_cannot_be_kept_is_refused(parameters, message):
    with pytest.raises(CoverfitError, match=message):
        BoundRegressor(**parameters).fit(*trips(200))
