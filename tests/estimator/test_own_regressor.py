"""A user's own regressor gets the rows as they were given, and stays the one that was counted."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import coverfit
from coverfit import BoundRegressor, CoverfitError


def shops(rows, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame({"shop": random.integers(0, 5, rows), "km": random.random(rows)})
    return X, (5 * X.shop + X.km + random.normal(size=rows)).to_numpy()


class Recording(RegressorMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        self.X_, self.weights_, self.mean_ = X, sample_weight, y.mean()
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


class Fussy(Recording):
    """As CatBoost does, it changes its parameters and raises errors of its own."""

    def __init__(self, cat_features=None):
        self.cat_features = cat_features and list(cat_features)

    def fit(self, X, y):
        if hasattr(X, "columns") and not self.cat_features:
            raise ArithmeticError("a category column is not listed")
        return super().fit(X, y)


def quick(learner, X, y, **arguments):
    return BoundRegressor(learner=learner, holds_on="training").fit(X, y, **arguments)


@pytest.mark.parametrize(
    "form", [lambda X: X, pl.from_pandas, np.array, lambda X: X.astype({"shop": "category"})]
)
def test_a_pipeline_retrained_on_an_integer_category_is_refused(tmp_path, form):
    def trained(labels):
        encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), [0]))
        return make_pipeline(encode, Ridge(fit_intercept=False)).fit(form(X), labels)

    X, y = shops(40)
    model = quick(FrozenEstimator(trained(y)), form(X), y)
    model.save(tmp_path / "model")
    assert np.array_equal(
        coverfit.load(tmp_path / "model", trained(y)).predict(form(X)), model.predict(form(X))
    )
    with pytest.raises(CoverfitError, match="differently"):
        coverfit.load(tmp_path / "model", trained(-y))


def test_a_regressor_that_refuses_made_up_rows_is_still_recognised(tmp_path):
    X, y = shops(20)
    X = pd.DataFrame({"order": list(map(str, range(20)))})
    first, other = (make_pipeline(OneHotEncoder(), Ridge()).fit(X, each) for each in (y, -y))
    quick(FrozenEstimator(first), X, y).save(tmp_path / "model")
    coverfit.load(tmp_path / "model", pickle.loads(pickle.dumps(first)))
    with pytest.raises(CoverfitError, match="differently"):
        coverfit.load(tmp_path / "model", other)


@pytest.mark.parametrize("wrap", [FrozenEstimator, lambda line: make_pipeline(FrozenEstimator(line))])
def test_fitting_a_frozen_regressor_again_moves_no_bound(tmp_path, wrap):
    X, y = shops(30)
    line = LinearRegression().fit(X, y)
    model = quick(wrap(line), X, y)
    model.save(tmp_path / "model")
    loaded, bounds = coverfit.load(tmp_path / "model", wrap(line)), model.predict(X)
    line.fit(X, -y)
    assert np.array_equal(model.predict(X), bounds) and np.array_equal(loaded.predict(X), bounds)


def test_a_pipeline_that_picks_columns_gives_its_own_error():
    X, y = shops(30)
    X = X.assign(shop=X.shop.astype(str), km=X.km.mask(X.index == 3))
    with pytest.raises(ValueError, match="Input X contains NaN"):
        quick(make_pipeline(make_column_transformer(("passthrough", [1])), Ridge()), X, y)


@pytest.mark.parametrize(("listed", "form"), [(["shop"], pd.DataFrame), (None, np.ndarray)])
def test_a_regressor_with_ways_of_its_own_fits(listed, form):
    X, y = shops(30)
    assert isinstance(quick(Fussy(listed), X.astype({"shop": "category"}), y).regressor_.X_, form)


@pytest.mark.parametrize(
    ("learner", "inner"),
    [
        (make_pipeline(StandardScaler(), make_pipeline(Recording())), lambda fitted: fitted[-1][-1]),
        (TransformedTargetRegressor(Recording()), lambda fitted: fitted.regressor_),
    ],
)
def test_weights_reach_a_regressor_inside_another(learner, inner):
    weights = np.tile([1, 3], 15)
    assert (
        inner(quick(learner, *shops(30), sample_weight=weights).regressor_).weights_.tolist()
        == (weights / 2).tolist()
    )


def test_mixed_rows_keep_their_types_and_a_dict_takes_the_fitted_form():
    rows = [[1.5, "a"], [2, "b"]] * 15
    assert quick(Recording(), rows, np.arange(30)).regressor_.X_.tolist() == rows
    X, y = shops(40)
    X = X.astype({"shop": "category"})
    model = quick(LGBMRegressor(n_estimators=5, min_child_samples=2, n_jobs=1, verbose=-1), X, y)
    assert model.predict({"km": X.km[0], "shop": X.shop[0]}) == pytest.approx(model.predict(X[:1]))


def test_with_time_the_bound_learns_from_the_earliest_rows_too():
    """Only they show what a sale adds, and the user's regressor is a constant."""
    day = np.arange(200)
    sale = (day < 60) & (day % 2 == 0)
    y = 50 + 20 * sale + np.random.default_rng(0).normal(size=200)
    model = BoundRegressor(learner=Recording(), time="day").fit({"day": day, "sale": sale}, y)
    usual, on_sale = model.predict({"day": [200, 200], "sale": [False, True]})
    assert on_sale - usual == pytest.approx(20, abs=3)


def test_a_regressor_that_is_set_aside_is_named_and_not_needed(tmp_path):
    X, y = shops(300)
    booster = LGBMRegressor(min_child_samples=1, n_jobs=1, verbose=-1).fit(X, y)
    model = BoundRegressor(learner=FrozenEstimator(booster)).fit(X, y, calibration=shops(50, 1))
    assert "Your regressor is set aside" in str(model.certificate_)
    model.save(tmp_path / "model")
    for learner in (model.regressor_, None):
        loaded = coverfit.load(tmp_path / "model", learner)
        assert np.array_equal(loaded.predict(X), model.predict(X))
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "model").read_bytes()
