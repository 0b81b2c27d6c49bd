"""Explanations against closed forms."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import coverfit
from coverfit import BoundRegressor


class Product(nn.Module):
    def forward(self, numbers):
        return numbers[:, 0] * numbers[:, 1]


def lines(rows=300):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"a": random.uniform(0, 1000, rows), "b": random.random(rows), "c": random.random(rows)})
    return X, 5 + 0.03 * X.a - 10 * X.b + 0.1 * random.normal(size=rows)


def test_a_line_is_explained_by_its_slopes():
    X, y = lines()
    model = BoundRegressor(learner="linear", limits=None).fit(X, y)
    np.testing.assert_allclose(model.coef_ * [1000, 1, 1], [30, -10, 0], atol=0.15)
    np.testing.assert_allclose(X @ model.coef_ + model.intercept_, model.predict(X), atol=1e-9)
    found = model.explain(X)
    assert found.columns == ("a", "b", "c")
    np.testing.assert_allclose(found.contributions, model.coef_ * (X - X.mean()), atol=0.5)
    np.testing.assert_allclose(np.diff(found.contributions, axis=0), model.coef_ * X.diff()[1:], atol=1e-9)
    np.testing.assert_allclose(model.feature_importances_, [0.75, 0.25, 0], atol=0.03)


def test_an_interaction_is_shared_equally_and_an_unread_column_gets_nothing():
    X = np.random.default_rng(0).uniform(-1, 1, (4000, 3))
    model = BoundRegressor(learner=Product(), holds_on="training").fit(X, X[:, 0] * X[:, 1])
    found = model.explain(X[:50])
    half = (model.predict(X[:50]) - found.base) / 2
    np.testing.assert_allclose(found.contributions[:, :2], np.c_[half, half], atol=0.03)
    np.testing.assert_allclose(found.contributions[:, 2], 0, atol=1e-12)
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize(
    "parameters",
    [
        {"cover": [0.8, 0.5], "side": "both", "by": "carrier", "learner": "linear"},
        {"loss": "relative", "time": "sent", "learner": "trees"},
    ],
    ids=["intervals", "relative"],
)
def test_contributions_add_up_in_any_batch_and_after_loading(parameters, parcels, tmp_path):
    X, y = parcels(200)
    model = BoundRegressor(**parameters).fit(X, y)
    found, bounds = model.explain(X[:9]), model.predict(X[:9])
    assert found.contributions.shape == (9, 5, *bounds.shape[1:])
    np.testing.assert_allclose(found.base + found.contributions.sum(1), bounds)
    model.save(tmp_path / "model")
    alone = coverfit.load(tmp_path / "model").explain(X.iloc[4].to_dict())
    np.testing.assert_allclose(alone.contributions[0], found.contributions[4], atol=1e-9)
    assert model.feature_importances_.argmax() == 0
    if "by" in parameters:
        assert model.coef_.shape == (2, 2, 5)
        assert np.isnan(model.coef_).all((0, 1)).tolist() == [False, True, False, True, False]


def test_a_users_regressor_gets_rows_that_it_can_read(parcels):
    X, y = parcels(120)
    columns = make_column_transformer((OneHotEncoder(), ["carrier"]), ("passthrough", ["distance"]))
    learner = make_pipeline(columns, LinearRegression())
    model = BoundRegressor(learner=learner, holds_on="training").fit(X, y)
    found = model.explain(X[:3])
    np.testing.assert_allclose(found.base + found.contributions.sum(1), model.predict(X[:3]))


def test_columns_that_are_not_features_get_nothing():
    X, y = lines()
    X.insert(0, "patient", np.arange(len(X)) // 2)
    model = BoundRegressor(learner="linear", cluster="patient", limits=None, calibration_size=0.2).fit(X, y)
    found = model.explain(X.drop(columns="patient"))
    assert found.columns == ("patient", "a", "b", "c")
    assert not found.contributions[:, 0].any() and model.feature_importances_[0] == 0
    np.testing.assert_allclose(X @ model.coef_ + model.intercept_, model.predict(X), atol=1e-9)
