"""Growth, changes of scale, and errors that the rows of a day share."""

import warnings
from contextlib import suppress

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import signal, stats
from torch import nn

from coverfit import BoundRegressor, CoverfitError, CoverfitWarning, TooFewRowsError, backtest
from coverfit.adjustments.unlike_rows import Trend


def series(days, per_day=1, seed=0):
    random, day = np.random.default_rng(seed), np.arange(days * per_day) // per_day
    X = pd.DataFrame(
        {"day": pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D"), "a": random.random(len(day))}
    )
    return X, day, random.normal(size=len(day))


class Level(nn.Module):
    def forward(self, inputs):
        return inputs.new_zeros(len(inputs))


@pytest.mark.parametrize(
    "growth", [lambda day: 100 + 0.2 * day, lambda day: 100 * 1.001**day], ids=["linear", "compound"]
)
def test_a_fit_continues_steady_growth(growth):
    X, day, noise = series(1090)
    model = BoundRegressor(time="day", learner="trees").fit(X[:1000], (growth(day) + 5 * noise)[:1000])
    chances = stats.norm.cdf((model.predict(X[1000:]) - growth(day[1000:])) / 5)
    assert 0.8 < chances.mean() < 0.97
    assert "trend" in str(model.certificate_) and model.certificate_.evidence == "estimated"


def test_a_season_is_not_taken_for_a_trend():
    X, day, noise = series(300)
    model = BoundRegressor(time="day", learner="linear").fit(X, 100 - 30 * np.cos(day / 58) + noise)
    assert model.model_.find(Trend) is None


@pytest.mark.parametrize("form", ["dates", "text", "numbers"])
def test_without_time_later_rows_get_room_by_their_own_distance(form, tmp_path):
    X, day, noise = series(690)
    X["day"] = {"dates": X.day, "text": X.day.dt.strftime("%Y-%m-%d"), "numbers": day}[form]
    y = 100 * 1.001**day + noise
    growing, level = (BoundRegressor(learner="trees").fit(X[:600], each[:600]) for each in (y, noise))
    with pytest.warns(CoverfitWarning, match="time='day'"):
        bounds, alone = growing.predict(X), growing.predict(X[-1:])
    assert np.mean(bounds[600:] >= y[600:]) > 0.85 and alone[0] == pytest.approx(bounds[-1])
    assert set(growing.diagnose(X[620:])) == {"later"} and "later" not in growing.diagnose(X[:600])
    with warnings.catch_warnings(action="ignore"):
        assert np.mean(level.predict(X[600:])) < 1.6 * np.quantile(noise, 0.9)
    growing.export(tmp_path / "model.onnx")
    times = day if form == "numbers" else pd.to_datetime(X.day).to_numpy("datetime64[s]")
    inputs = {"day": np.asarray(times).astype(float), "a": X.a.to_numpy()}
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0], bounds
    )


def test_before_any_update_a_random_walk_gets_room_by_the_distance():
    X, _, noise = series(480, per_day=4)
    coverages = []
    for seed in range(12):
        y = noise + np.random.default_rng(seed).normal(size=480).cumsum().repeat(4)
        model = BoundRegressor(side="both", time="day", learner=Level()).fit(X[:1600], y[:1600])
        low, high = model.predict(X[1600:]).T
        coverages.append(np.mean((low <= y[1600:]) & (y[1600:] <= high)))
    assert np.mean(coverages) > 0.8 and model.diagnose(X[-1:]) == ["later"]


@pytest.mark.parametrize(("side", "cover"), [("upper", 0.9), ("both", [0.5, 0.9])])
def test_weekly_updates_follow_prices_that_double_in_each_group(side, cover):
    X, day, noise = series(500, per_day=12)
    X["shop"] = np.arange(len(X)) % 2
    y = (10 + 10 * X.a + noise) * (1 + ((day > 300) & (X.shop == 1)))
    model = BoundRegressor(cover, side=side, time="day", by="shop", learner="linear")
    result = backtest(model, X, y, update="week")
    assert all(group.coverage == pytest.approx(group.share, abs=0.025) for group in result.groups)
    assert result.in_runs[-1] and result.misses[-1] == round(
        (1 - result.overall[-1].coverage) * result.overall[-1].rows
    )
    # A constant shift would leave the padding of rows with a small `a` at about 10.
    late = (day > 400) & (X.shop == 1) & (X.a < 0.2)
    assert np.mean(result.bounds[late].reshape(late.sum(), -1)[:, -1] - y[late]) < 5.5


def test_updates_cost_little_where_nothing_drifts():
    X, _, noise = series(400, per_day=20)
    bounds = backtest(BoundRegressor(time="day", learner=Level()), X, noise, update="2 days").bounds
    assert np.nanmean(1 + bounds**2) < 1.04 * (1 + stats.norm.ppf(0.9) ** 2)


def test_a_mistyped_year_is_named_in_a_fit_and_survived_in_an_update():
    X, _, noise = series(400, per_day=5)
    wrong = X.assign(day=X.day.mask(X.index.isin([17, 1100]), pd.Timestamp("2203-01-01")))
    model = BoundRegressor(time="day", learner=Level())
    with pytest.raises(CoverfitError, match=r"Row 17 .*2203"):
        model.fit(wrong[:1000], noise[:1000])
    model.fit(X[:1000], noise[:1000]).update(wrong[1100:1101], noise[1100:1101])
    for start in range(1200, 1900, 50):
        model.update(X[start : start + 50], noise[start : start + 50] + 5)
    assert model.predict(X[1900:1950]) == pytest.approx(6.3, abs=0.7)


def shared_days(days, seed, persistence=0.0, per_day=50):
    X, day, noise = series(days, per_day, seed)
    shocks = np.random.default_rng([seed, 1]).normal(size=days + 100)
    common = signal.lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], shocks)[100:]
    return X, np.sqrt(0.3) * common[day] + np.sqrt(0.7) * noise


def test_confidence_counts_days_where_their_rows_are_alike():
    model = BoundRegressor(time="day", confidence=0.95, learner=Level())
    with pytest.raises(TooFewRowsError, match="independent stretches"):
        model.fit(*shared_days(100, 0))
    reached = []
    for seed in range(20):
        X, y = shared_days(400, seed, per_day=8)
        with suppress(TooFewRowsError):
            reached.append(model.fit(X, y).predict(X[:1])[0] >= stats.norm.ppf(0.9))
    assert len(reached) >= 15 and np.mean(reached) >= 0.9


@pytest.mark.parametrize("time", ["day", None])
def test_one_crowded_day_seldom_raises_a_false_alarm(time):
    X, y = shared_days(200, 0)
    model, alarms = BoundRegressor(time=time, learner=Level()).fit(X, y), 0
    random, day = np.random.default_rng(1), X[:250].assign(day=pd.Timestamp("2021-07-25"))
    for _ in range(100):
        labels = np.sqrt(0.3) * random.normal() + np.sqrt(0.7) * random.normal(size=250)
        alarms += model.check(day, labels).status == "broken"
    assert alarms <= 7


def test_a_month_column_does_not_turn_a_rise_that_levels_off_into_a_plunge():
    X, day, noise = series(330, per_day=10)
    X["month"] = X.day.dt.month
    y = 20 + 200 * np.sin(np.minimum(day, 200) / 128) + 20 * noise
    model = BoundRegressor(time="day", learner="trees").fit(X[:2400], y[:2400])
    assert np.mean(model.predict(X[2400:]) >= y[2400:]) > 0.8


def test_long_spells_seldom_raise_a_false_alarm():
    alarms = 0
    for X, y in (shared_days(81, seed, persistence=0.9) for seed in range(30)):
        model = BoundRegressor(time="day", learner=Level(), calibration_size=2000).fit(X[:2050], y[:2050])
        alarms += model.check(X[2050:], y[2050:]).status == "broken"
    assert alarms <= 2


def garch(days, seed):
    """Returns with normal shocks, and each day's true standard deviation."""
    X, _, shocks = series(days, seed=seed)
    variances = np.ones(days)
    for day in range(1, days):
        variances[day] = 0.01 + (0.87 + 0.12 * shocks[day - 1] ** 2) * variances[day - 1]
    return X, np.sqrt(variances) * shocks, np.sqrt(variances)


def test_a_rare_floor_follows_the_true_volatility():
    X, returns, spread = garch(1600, seed=0)
    model = BoundRegressor(0.99, side="lower", time="day", learner=Level(), calibration_size=400)
    floor, spread = backtest(model, X, returns, start=800).bounds[800:], spread[800:]

    def pinball(scores):  # its expected value, for floors in standard deviations
        return np.mean(spread * (stats.norm.pdf(scores) + scores * (stats.norm.cdf(scores) - 0.01)))

    assert 0.005 < stats.norm.cdf(floor / spread).mean() < 0.015
    assert pinball(floor / spread) < 1.12 * pinball(stats.norm.ppf(0.01))


def test_an_offset_from_few_rows_goes_on_learning():
    X, _, noise = series(440)
    # The calibration rows lack their upper tail, as a few dozen rows may by chance.
    noise[100:140] = np.minimum(noise[100:140], 0.5)
    model = BoundRegressor(time="day", learner=Level(), calibration_size=40)
    bounds = backtest(model, X, noise, start=140).bounds[140:]
    assert np.mean(bounds >= noise[140:]) == pytest.approx(0.9, abs=0.015)


def test_a_bound_forgets_a_pattern_that_no_longer_tells_the_size_of_errors():
    X, day, noise = series(600, per_day=10)
    y = noise * np.where(day < 300, 0.4 + 1.2 * X.a, 1)
    model = BoundRegressor(time="day", loss="pinball", learner="linear")
    bounds = backtest(model, X, y, start=3000, update="5 days").bounds
    first, last = (np.polyfit(X.a[days], bounds[days], 1)[0] for days in (day // 5 == 60, day >= 500))
    assert first > 1 and abs(last) < 0.4  # truly 1.54, and then 0


@pytest.mark.parametrize("loss", ["squared", "relative"])
def test_the_room_for_later_rows_gives_way_to_outcomes_and_never_explodes(loss):
    X, day, noise = series(560, per_day=4)
    y = np.exp(0.1 * noise + 0.5 * (day > 250)) * 100
    model = BoundRegressor(time="day", loss=loss, learner="linear").fit(X[:1600], y[:1600])
    assert model.diagnose(X[1680:1681]) == ["later"]
    if loss == "relative":
        assert model.predict(X[:1].assign(day=pd.Timestamp("2040-01-01"))) < 3 * y.max()
    for start in range(1600, 2000, 20):
        model.update(X[start : start + 20], y[start : start + 20])
    assert model.diagnose(X[2080:2081]) != ["later"]
    assert model.predict(X[2080:2100]).mean() == pytest.approx(100 * np.exp(0.5 + 0.128), rel=0.1)
