"""Ordinary tables on which a flexible learner goes wrong, judged on fresh rows against the known truth."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.linear_model import LinearRegression

from coverfit import BoundRegressor, CoverfitWarning


def plain(rows, seed):
    random = np.random.default_rng(seed)
    X = random.random((rows, 3))
    return X, 10 + 10 * X[:, 0] + (0.5 + 2 * X[:, 1]) * random.normal(size=rows)


def squared(model, X, y):
    return np.mean((model.predict(X) - y) ** 2)


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
@pytest.mark.parametrize(
    "parameters",
    [{}, {"learner": "linear", "loss": "huber"}, {"learner": "trees", "loss": "relative"}],
    ids=["default", "linear", "trees"],
)
def test_wild_labels_and_numbers_do_not_shape_the_bound(parameters):
    # With few calibration rows, the luck of the offset would outweigh the shape.
    (X, y), new, held = plain(400, 0), plain(4000, 1), plain(2000, 2)
    clean = squared(BoundRegressor(**parameters).fit(X, y, calibration=held), *new)
    y[[7, 8]], X[[20, 21], 0] = [1e12, 999_999], [1e12, -9999]
    assert squared(BoundRegressor(**parameters).fit(X, y, calibration=held), *new) < 1.1 * clean


def test_a_users_regressor_does_not_learn_a_wild_label():
    X, y = plain(150, 0)
    y[:2] = 1e12
    model = BoundRegressor(learner=LinearRegression()).fit(X, y)
    assert model.regressor_.coef_[0] == pytest.approx(10, abs=2)


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
@pytest.mark.parametrize("kind", ["category", "line"])
def test_huge_labels_that_a_column_explains_are_learned(kind):
    X, y = plain(600, 0)
    X, huge = pd.DataFrame(X).assign(shop="small"), np.arange(600) < 10
    if kind == "category":
        X.loc[huge, "shop"] = "wholesale"
    else:
        X.loc[huge, 0] += 1000
    model = BoundRegressor(learner="linear").fit(X, y + 10_000 * huge)
    np.testing.assert_allclose(model.predict(X[huge]), 10_000, rtol=0.1)


@pytest.mark.parametrize(("spell", "learner", "most"), [("p{}".format, "auto", 4), (int, "trees", 4.3)])
def test_many_ids_do_as_well_as_a_mean_for_each(spell, learner, most, tmp_path):
    random = np.random.default_rng(0)
    effects = 5 * random.normal(size=1200).repeat(6)
    X = pd.DataFrame({"id": [spell(each) for each in np.arange(1200).repeat(6)]})
    model = BoundRegressor(learner=learner).fit(X, effects + random.normal(size=len(X)))
    assert squared(model, X, effects + random.normal(size=len(X))) < most
    model.export(tmp_path / "model.onnx")
    given = X.id.to_numpy(object if learner == "auto" else float)
    (bounds,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"id": given})
    np.testing.assert_allclose(bounds, model.predict(X), atol=1e-9)


@pytest.mark.parametrize("spell", ["p{}".format, int])
def test_an_ids_effect_is_found_beside_a_much_stronger_curve(spell):
    random = np.random.default_rng(0)
    ids, x = np.tile(np.arange(500), 16), random.random(8000)
    y = random.normal(size=500)[ids] + 10 * np.sin(12 * x) + 0.3 * random.normal(size=8000)
    X = pd.DataFrame({"id": [spell(each) for each in ids], "x": x})
    model = BoundRegressor(learner="trees").fit(X[:4000], y[:4000])
    assert np.var(model.predict(X[4000:]) - y[4000:]) < 0.4  # the effects alone have 1


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
def test_a_quantity_with_an_effect_for_each_value_keeps_its_slope():
    random = np.random.default_rng(0)
    areas, kind = random.choice(np.arange(400, 2400), 200, replace=False), random.integers(0, 200, 3000)
    X, y = pd.DataFrame({"area": areas[kind]}), (0.2 * areas + 3 * random.normal(size=200))[kind]
    y += random.normal(size=3000)
    bounds = BoundRegressor().fit(X[:1500], y[:1500]).predict(X[1500:])
    assert np.var(bounds - y[1500:]) < 2  # the noise has 1, and the effects 9


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
def test_a_proportion_goes_on_in_proportion_and_not_exponentially():
    random = np.random.default_rng(0)
    x = np.exp(random.uniform(0, 7, 1000))
    model = BoundRegressor(learner="trees").fit({"x": x}, x * np.exp(0.1 * random.normal(size=1000)))
    new = x.max() * np.array([1.5, 3, 6])
    assert not model.model_.promise.link.is_linear
    assert np.all((new < model.predict({"x": new})) & (model.predict({"x": new}) < 2.5 * new))


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
def test_one_far_row_makes_no_trend():
    random = np.random.default_rng(0)
    x, y = np.r_[random.exponential(size=599), 25], np.r_[random.normal(size=599), 20]
    model = BoundRegressor(learner="trees").fit(
        {"x": x}, y, calibration=({"x": x[:100]}, random.normal(size=100))
    )
    assert np.ptp(model.predict({"x": np.array([50.0, 200.0])})) < 0.1


@pytest.mark.parametrize(("learner", "side"), [("auto", "upper"), ("trees", "both")])
def test_a_trend_is_followed_outside_the_fitted_range_with_a_warning(learner, side):
    random = np.random.default_rng(0)
    x = random.random(600)
    model = BoundRegressor(learner=learner, side=side).fit({"x": x}, 100 * x + random.normal(size=600))
    new = np.linspace(1, 1.5, 200)
    with pytest.warns(CoverfitWarning, match=r"'x' outside the fitted range, 0 to 0\.99"):
        bounds = model.predict({"x": new}).reshape(200, -1)
    assert norm.cdf(bounds[:, -1] - 100 * new).mean() > 0.8
    assert (bounds[:, -1] < 100 * new + 15).all()
    assert side == "upper" or np.ptp(bounds[9:, 0]) == 0  # it covers, too, if the trend stops


def test_rows_that_are_nearly_always_zero_get_a_bound_near_zero():
    random = np.random.default_rng(0)
    X = random.random((6200, 2))
    y = np.where(random.random(6200) < 0.4 * X[:, 0], random.uniform(4, 14, 6200), 0)
    bounds = BoundRegressor().fit(X[:2400], y[:2400]).predict(X[2400:].clip(0.01, 0.99))
    assert bounds[X[2400:, 0] < 0.025].max() < 1.5
    assert np.mean(bounds >= y[2400:]) > 0.87


def test_the_words_of_a_note_are_used():
    random = np.random.default_rng(0)
    words = random.integers(0, 40, (2000, 6))
    X = pd.DataFrame({"note": [" ".join(f"w{word}" for word in row) for row in words]})
    y = 8 * (words < 4).sum(1) + random.normal(size=2000)
    assert squared(BoundRegressor().fit(X[:500], y[:500]), X[500:], y[500:]) < 10


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
def test_a_wide_table_gives_a_small_model_that_finds_its_signal():
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 600))
    y = 5 * X[:, 7] + random.normal(size=400)
    model = BoundRegressor(calibration_size=20).fit(X[:100], y[:100])
    assert np.corrcoef(model.predict(X[100:]), y[100:])[0, 1] > 0.8
    assert model.model_.predictor.graph.packed.nbytes < 1e6
