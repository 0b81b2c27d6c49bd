"""A forecaster's later life: its file, `check`, `update` and `backtest`."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone

import coverfit
from coverfit import CoverfitError
from coverfit.series import smoothing


@pytest.fixture(scope="module")
def growing(demand):
    """From week 60 on, sales grow by 8% a week, which no fitted week has shown."""
    return demand * 1.08 ** np.maximum(np.arange(120) - 59, 0)


def test_a_file_and_a_pickle_give_the_same_bounds(shop, fitted, demand, tmp_path):
    X, y = shop.rows(demand)
    model = copy.copy(fitted).update(X, y)
    model.save(tmp_path / "sales.coverfit")
    for again in (coverfit.load(tmp_path / "sales.coverfit"), pickle.loads(pickle.dumps(model))):
        assert again.predict(X, y).equals(model.predict(X, y)) and again.outcomes_ == 40 * 60
        assert clone(again).get_params() == fitted.get_params()
        assert str(again.certificate_) == str(fitted.certificate_)


def test_new_defaults_do_not_change_a_saved_models_bounds(shop, fitted, demand, tmp_path, monkeypatch):
    values = demand[:, :60].copy()
    values[0, -2] *= 30  # wild for the saved model, and not under the new defaults
    before = shop.bounds(fitted, values)
    fitted.save(tmp_path / "sales.coverfit")
    doubled = [(2 * np.array(each)).tolist() for each in dataclasses.astuple(smoothing.Tuning())]
    monkeypatch.setattr(smoothing.Tuning.__init__, "__defaults__", tuple(doubled))
    loaded = coverfit.load(tmp_path / "sales.coverfit")
    assert loaded.model_.examples.smoother.tuning == fitted.model_.examples.smoother.tuning
    assert np.array_equal(shop.bounds(loaded, values), before)
    assert smoothing.Tuning().wild == 2 * loaded.model_.examples.smoother.tuning.wild


def test_a_saved_forecaster_predicts_without_the_learners_libraries(shop, fitted, demand, tmp_path):
    X, y = shop.rows(demand)
    X.with_columns(y).write_parquet(tmp_path / "sales.parquet")
    fitted.save(tmp_path / "sales.coverfit")
    script = """
import sys, coverfit, numpy, polars
sales = polars.read_parquet("sales.parquet")
forecasts = coverfit.load("sales.coverfit").predict(sales.drop("units"), sales["units"])
numpy.save("bounds.npy", forecasts["bound"])
assert not {"torch", "lightgbm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    assert np.array_equal(np.load(tmp_path / "bounds.npy"), fitted.predict(X, y)["bound"])


def test_check_tells_steady_sales_from_a_boom(shop, fitted, demand, growing):
    assert fitted.check(*shop.rows(demand)).status == "holds"
    assert fitted.check(*shop.rows(growing[:, :75])).status == "broken"
    assert fitted.check(*shop.rows(demand[:, :60])).status == "too few rows"


def test_each_period_counts_once_however_the_updates_are_cut(shop, fitted, growing):
    at_once, stepwise = copy.copy(fitted).update(*shop.rows(growing[:, :70])), copy.copy(fitted)
    for end in (63, 63, 61, 70):
        stepwise.update(*shop.rows(growing[:, :end]))
    assert at_once.outcomes_ == stepwise.outcomes_ == 400 and fitted.outcomes_ == 0
    assert shop.bounds(stepwise, growing[:, :70]) == pytest.approx(shop.bounds(at_once, growing[:, :70]))


def test_new_rows_alone_are_refused(shop, fitted, demand):
    with pytest.raises(CoverfitError, match="Give the whole history"):
        copy.copy(fitted).update(*shop.rows(np.where(np.arange(120) < 60, np.nan, demand)))


def test_updates_restore_the_promise_in_a_backtest(shop, growing):
    result = coverfit.backtest(shop.model(), *shop.rows(growing[:, :90]), start=40 * 60)
    bounds, outcomes = result.forecasts["bound"].to_numpy(), result.forecasts["outcome"].to_numpy()
    assert result.overall[0].coverage == np.mean(outcomes <= bounds) > 0.8
    assert result.periods[-1].coverage > 0.86 and np.mean(outcomes <= result.fixed_bounds[:, 0, 0]) < 0.6
    assert result.fill_rates[0] == pytest.approx(np.minimum(bounds, outcomes).sum() / outcomes.sum())
    assert [each.rows for each in result.groups] == [1200, 1160, 1120]


def test_sales_that_are_cut_by_the_bound_do_not_drag_it_down(shop, fitted, demand):
    model, sales = copy.copy(fitted), demand[:, :80].copy()
    for week in range(60, 80):
        sales[:, week] = np.minimum(demand[:, week], shop.bounds(model, sales[:, :week])[:, 0])
        model.update(*shop.rows(sales[:, : week + 1]))
    assert np.mean((sales == demand[:, :80])[:, 68:]) > 0.86


def test_a_backtest_refuses_what_it_would_ignore(shop, demand):
    with pytest.raises(CoverfitError, match="takes no delay"):
        coverfit.backtest(shop.model(), *shop.rows(demand), delay="2 days")
