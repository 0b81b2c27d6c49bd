"""Columns that are known ahead reach a bound, and nothing else from the future does."""

import numpy as np
import polars as pl
import pytest

import coverfit
from coverfit import CoverfitError
from coverfit.series.panel import LongTable, Reading
from coverfit.series.smoothing import Smoother


@pytest.fixture(scope="module")
def promoted(shop):
    """A promotion doubles the sales. Gives the model, and `X` and `y` for 60 past weeks and 3 more."""
    promo = np.random.default_rng(1).random((40, 63)) < 0.2
    kind = np.broadcast_to(np.array(["tea", "juice"] * 20)[:, None], promo.shape)
    X, y = shop.rows(shop.demand(weeks=63) * (1 + promo), promo=promo, kind=kind)
    past = X["week"] < X["week"].unique().sort()[60]
    history = X.filter(past), y.filter(past)
    return shop.model().fit(*history), history, X.filter(~past)


def test_a_planned_promotion_doubles_the_bound(promoted):
    model, history, future = promoted
    without, with_it = (model.predict(*history, future.with_columns(promo=flag)) for flag in (False, True))
    assert (with_it["bound"] / without["bound"]).median() == pytest.approx(2, rel=0.1)
    assert "Fixed for a series: 'kind'" in str(model.certificate_)
    assert "Taken as known ahead: 'promo'" in str(model.certificate_)


def test_the_future_is_matched_by_series_and_time_and_its_labels_are_not_read(promoted):
    model, (X, y), future = promoted
    expected = model.predict(X, y, future)
    assert model.predict(X, y, future.reverse().with_columns(units=1e9)).equals(expected)
    assert model.predict(pl.concat([X, future]), np.r_[y, np.full(len(future), np.nan)]).equals(expected)


def test_a_missing_plan_is_named(promoted):
    model, history, future = promoted
    with pytest.raises(CoverfitError, match=r"reads 'promo'.*Give those rows with future"):
        model.predict(*history)
    with pytest.warns(coverfit.CoverfitWarning, match="no row for 1 of 120 .* 's039' in week 2023-03-13"):
        model.predict(*history, future[:-1])


@pytest.mark.parametrize("total", [False, True])
def test_no_later_value_reaches_a_bound(shop, total):
    """Through the replay, which has the whole history at hand: seasons, gaps, cut labels and late starts."""
    random = np.random.default_rng(0)
    values = shop.demand(20, 60) * (1 + 0.5 * (np.arange(60) % 4 == 0))
    values[random.random(values.shape) < 0.05] = np.nan
    values[0, :43] = np.nan
    later = np.where(np.arange(60) < 45, 1, random.uniform(0.1, 9, values.shape))
    price, cut = random.uniform(1, 2, values.shape), random.random(values.shape) < 0.03
    model = shop.model(season=4, total=total, gaps="unknown")
    first, second = (
        coverfit.backtest(model, *shop.rows(each, price=price), start=0.6, censored=cut[np.isfinite(each)])
        for each in (values, values * later)
    )
    before = first.picks.origins < 45
    assert before.sum() > 300 and np.array_equal(first.bounds[before], second.bounds[before])
    assert (first.bounds[~before] != second.bounds[~before]).mean() > 0.9


def test_the_smoothers_read_no_later_value_even_a_whole_season_ahead(shop):
    values = shop.demand(3, 130)
    given = LongTable.of(*shop.rows(values))
    panel = Reading.fit(given, "week", ("sku",), 55, "auto", None).panel(given)
    smoother = Smoother.fit(panel, (52,), 100)
    for end in (30, 53, 110):
        steps = (smoother.steps(each, 55, total=False) for each in (panel, panel.until(end)))
        for whole, cut in zip(*steps, strict=True):
            for name in ("baseline", "scale"):
                assert np.allclose(getattr(whole, name)[:, :end], getattr(cut, name), rtol=1e-9)
            assert all(
                np.allclose(whole.features[name][:, :end], each) for name, each in cut.features.items()
            )


def test_a_series_own_yearly_wave_is_followed_after_one_round(shop):
    random = np.random.default_rng(0)
    means = 1000 + 400 * np.sin(2 * np.pi * np.arange(104) / 52 + random.uniform(0, 6, (20, 1)))
    given = LongTable.of(*shop.rows(random.normal(means, 100)))
    panel = Reading.fit(given, "week", ("sku",), 8, "auto", None).panel(given)
    errors = [
        np.abs(
            [*Smoother.fit(panel, seasons, 80).steps(panel, 8, total=False)][-1].baseline[:, 80:-8]
            - means[:, 88:]
        )
        for seasons in ((52,), ())
    ]
    assert errors[0].mean() < 0.4 * errors[1].mean()


def test_a_replay_gives_the_bounds_that_predict_would_have(shop, fitted, demand):
    result = coverfit.backtest(shop.model(), *shop.rows(demand), start=0.5)
    for end in (60, 100):
        replayed = result.fixed_bounds[result.picks.origins == end - 1].reshape(40, 3)
        assert replayed == pytest.approx(shop.bounds(fitted, demand[:, :end]), rel=1e-9)


@pytest.mark.parametrize("total", [False, True])
def test_the_promise_holds_for_each_value_of_a_planned_and_of_a_fixed_column(shop, tmp_path, total):
    """A display and a fresh product are erratic. One offset for all would cover them far less."""
    random = np.random.default_rng(0)
    display, fresh = random.random((120, 100)) < 0.1, np.arange(120)[:, None].repeat(100, 1) < 20
    values = 100 * random.lognormal(0, 0.1 + 0.4 * display + 0.3 * fresh)
    X, y = shop.rows(values, place=np.where(display, "display", "shelf"), fresh=fresh)
    weeks = np.tile(np.arange(100), 120)
    model = shop.model(by=["place", "fresh"], horizon=2, total=total)
    model.fit(X.filter(weeks < 60), y.filter(weeks < 60)).save(tmp_path / "model")
    model = coverfit.load(tmp_path / "model")
    bounds = [model.predict(X.filter(weeks < end), y.filter(weeks < end), X) for end in range(60, 100, 2)]
    bounds = np.hstack([each["bound"].to_numpy().reshape(120, 2) for each in bounds]).reshape(120, -1, 2)
    outcomes, shown = (each[:, 60:].reshape(bounds.shape) for each in (values, display))
    outcomes, shown = (outcomes.cumsum(2), shown.cumsum(2) > 0) if total else (outcomes, shown)
    covered = outcomes <= bounds
    assert 0.86 < covered[shown].mean() < 0.96 and 0.86 < covered[:20].mean() < 0.96
    assert "for each step, each place and each fresh" in str(model.certificate_)
    verdict = model.check(X, y)
    assert verdict.status != "broken" and "display" in [each.group for each in verdict.findings]
    assert model.update(X, y).outcomes_ == 120 * 40


def test_by_takes_a_column_of_the_series_and_refuses_one_that_is_not_known_ahead(shop):
    values = shop.demand(4, 80)
    X, y = shop.rows(values, rain=values > 1000 * np.random.default_rng(0).random(values.shape))
    assert "By sku: 4 of 4" in str(shop.model(by="sku", known_ahead=[]).fit(X, y).certificate_)
    with pytest.raises(CoverfitError, match="by='rain' must be fixed for a series, or be known ahead"):
        shop.model(by="rain", known_ahead=[]).fit(X, y)


def test_erratic_promotions_are_covered_without_by(shop):
    random = np.random.default_rng(0)
    promo = random.random((60, 120)) < 0.15
    X, y = shop.rows(100 * random.lognormal(promo * 1.0, 0.15 + 0.4 * promo), promo=promo)
    result = coverfit.backtest(shop.model(horizon=1), X, y, start=0.6)
    covered = result.outcomes <= result.fixed_bounds.ravel()
    assert covered[promo[result.picks.series, result.picks.origins + 1]].mean() > 0.86
