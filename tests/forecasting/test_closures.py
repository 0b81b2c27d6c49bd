"""Periods that say nothing about demand neither lower nor inflate later bounds."""

import copy

import numpy as np
import polars as pl
import pytest

import coverfit
from coverfit import CoverfitWarning
from coverfit.series.closures import Closures
from coverfit.series.values import Panel


def marked(values, seasons=(), longest=3):
    values = np.atleast_2d(values).astype(float)
    first = np.zeros(len(values), int)
    panel = Panel(values, np.zeros(values.shape, bool), np.zeros((*values.shape, 0)), first, first)
    return Closures(longest, seasons, (), 0.25).marked(panel)


@pytest.mark.parametrize("weeks", [np.s_[50:53], np.s_[35:55]])
def test_a_closure_is_as_a_gap_even_in_the_counted_weeks(shop, fitted, demand, weeks):
    closed, unknown = demand[:, :60].copy(), demand[:, :60].copy()
    closed[:, weeks], unknown[:, weeks] = 0, np.nan
    assert shop.bounds(fitted, closed) == pytest.approx(shop.bounds(fitted, unknown))
    model = shop.model().fit(*shop.rows(closed))
    assert np.median(shop.bounds(model, demand) / shop.bounds(fitted, demand)) == pytest.approx(1, abs=0.06)
    assert "zeros amid busy periods as closed, such as that for 's000'" in str(model.certificate_)


def test_a_series_that_was_never_in_stock_is_refused_and_not_given_0(shop, fitted, demand):
    values = demand[:, :60].copy()
    values[7] = 0
    X, y = shop.rows(values)
    with pytest.raises(coverfit.CoverfitError, match="'s007' has only periods without sales or stock"):
        fitted.predict(X, y, censored=y == 0)
    values[7, 50] = 12
    X, y = shop.rows(values)
    assert fitted.predict(X, y, censored=y == 0).filter(sku="s007")["bound"].min() > 12


def test_a_lower_bound_allows_for_the_next_closure(shop, demand):
    values = demand * (np.random.default_rng(0).random(demand.shape) > 0.06)
    model = shop.model(side="lower").fit(*shop.rows(values[:, :60]))
    bounds, outcomes = shop.replay(model, values, 60)
    assert np.mean(outcomes >= bounds) > 0.86  # a count of the open weeks alone gives 0.9 * 0.94


def test_zeros_are_believed_in_slow_movers_in_a_season_and_once_they_last():
    random = np.random.default_rng(0)
    lumpy = random.lognormal(5, 1, (50, 100)) * (random.random((50, 100)) < 0.6)
    counts = random.poisson(np.geomspace(0.1, 3, 50)[:, None], (50, 100))
    assert marked(np.vstack([lumpy, counts])).closures().mean() < 0.005
    week = np.tile([90, 100, 110, 100, 120, 150, 0], 10)
    week[[30, 52]] = 0
    assert np.flatnonzero(marked(week, (7,)).closures()).tolist() == [30, 52]
    assert np.flatnonzero(marked([100] * 20 + [0] * 9).closures()).tolist() == [20, 21, 22]
    assert marked([100] * 8 + [0]).closures().any() and not marked([100] * 7 + [0]).closures().any()


def test_slow_movers_are_closed_with_the_whole_shop():
    counts = np.random.default_rng(0).poisson(0.5, (100, 50))
    counts[:, 40] = 0
    assert np.array_equal(marked(counts).closures(), np.tile(np.arange(50) == 40, (100, 1)))


def test_a_holiday_gives_the_same_bounds_without_rows_with_zeros_and_beside_an_odd_hour(shop):
    hours = np.arange(14 * 60)
    means = 2000 + 1200 * np.sin(2 * np.pi * hours / 14)
    calls = np.random.default_rng(0).normal(means, 100).round()
    holiday, odd = np.isin(hours // 14, [20, 41, 58]), np.where(hours == 100, 3, calls)
    X, model, sums = pl.DataFrame({"week": hours}), shop.model(series=None, season=14, horizon=14), []
    for rows, labels in [(~holiday, calls), (~holiday, odd), (hours >= 0, calls * ~holiday)]:
        history = X.filter(rows), labels[rows]
        sums.append(model.fit(*history).predict(*history)["bound"].sum())
    assert sums == pytest.approx([14 * (2000 + 128)] * 3, rel=0.03)


def test_sold_out_weeks_without_a_sale_are_as_empty_labels(shop, fitted, demand):
    X, y = shop.rows(demand[:, :60])
    cut = (np.arange(2400) % 60 >= 54) & (np.arange(2400) < 1200)
    empty = fitted.predict(X, np.where(cut, np.nan, y))["bound"].to_numpy()
    for sold in (0, 0.05 * y):
        assert fitted.predict(X, np.where(cut, sold, y), censored=cut)["bound"].to_numpy() == pytest.approx(
            empty
        )


def test_an_unfinished_last_week_is_left_out_and_counted_once_it_is_over(shop, fitted, demand):
    values = demand[:, :70] * np.where(np.arange(70) == 69, 2 / 7, 1)
    with pytest.warns(CoverfitWarning, match="Left out week 2023-05-01: .* not to be over"):
        assert fitted.predict(*shop.rows(values)).equals(fitted.predict(*shop.rows(values[:, :-1])))
    assert "Left out week 2023-05-01" in str(shop.model().fit(*shop.rows(values)).certificate_)
    model = copy.deepcopy(fitted).update(*shop.rows(values))
    assert model.outcomes_ == 9 * 40 and model.update(*shop.rows(demand[:, :70])).outcomes_ == 10 * 40


def test_a_last_period_is_believed_if_chance_or_the_season_explains_it(demand):
    def is_left_out(values, seasons=()):
        return np.isnan(marked(values, seasons).values[:, -1]).all()

    assert not any(is_left_out(demand[:count, :end]) for end in range(12, 120) for count in (1, 40))
    last = np.arange(120) == 119
    assert is_left_out(demand * np.where(last, 5 / 7, 1)) and not is_left_out(
        demand * np.where(last, 0.95, 1)
    )
    januaries = demand[:, :25] * np.where(np.arange(25) % 12 == 0, 0.4, 1)
    assert not is_left_out(januaries, (12,))


@pytest.mark.parametrize("total", [False, True])
def test_a_planned_closure_gets_a_bound_of_zero(shop, tmp_path, total):
    random = np.random.default_rng(0)
    is_open, levels = random.random((30, 63)) > 0.1, np.linspace(200, 1000, 30)[:, None]
    X, y = shop.rows(levels * random.lognormal(0, 0.1, (30, 63)) * is_open, open=is_open.astype(int))
    past, model = np.tile(np.arange(63) < 60, 30), shop.model(total=total)
    model.fit(X.filter(past), y.filter(past)).save(tmp_path / "model")
    plan = X.filter(~past).with_columns(open=np.tile([0, 1, 0], 30))
    found = coverfit.load(tmp_path / "model").predict(X.filter(past), y.filter(past), plan, expected=True)
    bounds, means = (found[name].to_numpy().reshape(30, 3) / levels for name in ("bound", "expected"))
    assert not bounds[:, :: 3 if total else 2].any() and not means[:, 0].any()
    assert np.median(bounds[:, 1]) == pytest.approx(1.14, abs=0.1)
    assert model.check(X, y).status != "broken"
    assert coverfit.backtest(model, X, y).overall[0].coverage == pytest.approx(0.9, abs=0.035)


@pytest.mark.parametrize("weeks", [1, 4])
def test_zeros_before_a_launch_are_as_no_rows(shop, fitted, demand, weeks):
    zeros, absent = demand[:, :60].copy(), demand[:, :60].copy()
    zeros[:20, :-weeks], absent[:20, :-weeks] = 0, np.nan
    assert shop.bounds(fitted, zeros) == pytest.approx(shop.bounds(fitted, absent))


def test_a_slow_movers_first_zeros_are_kept():
    values = marked([[0] * 40 + [first] + [0] * 4 for first in (2, 3)]).values
    assert np.isnan(values[:, 0]).tolist() == [False, True]  # (1 / 41) ** (units - 1) is the chance
    assert not np.isnan(marked(np.random.default_rng(0).poisson(0.1, (40, 100))).values).any()


def test_a_steady_seller_that_has_died_gets_no_stock(shop, fitted, demand):
    values = demand[:, :60].copy()
    values[0, -9:], values[1, -3:], values[2, -9:] = 0, 0, np.nan
    X, y = shop.rows(np.nan_to_num(values, nan=-1))
    bounds = fitted.predict(X, np.where(y < 0, np.nan, y))["bound"].to_numpy().reshape(40, 3)
    assert not bounds[0].any() and bounds[1:3].min() > 10
