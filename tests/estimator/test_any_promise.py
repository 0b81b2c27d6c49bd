"""Other shares, chances, means and fill rates from one fit, against the known laws of simulated rows."""

import copy
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
from scipy import stats
from scipy.optimize import brentq

import coverfit
from coverfit import BoundRegressor, CoverfitError, CoverfitWarning, InfeasibleError, TooFewRowsError

SHARES = [0.1, 0.3, 0.5, 0.7, 0.8, 0.89, 0.9, 0.905, 0.95, 0.99]


def draw(rows, seed=0):
    """Normal labels whose mean grows with `a`, and whose spread grows with `b` and by shop."""
    random = np.random.default_rng(seed)
    a, b, shop = random.random(rows), random.random(rows), random.integers(0, 3, rows)
    X = pl.DataFrame({"a": a, "b": b, "shop": np.array(list("xyz"))[shop], "day": np.arange(rows) // 20})
    law = stats.norm(30 + 20 * a, (0.5 + 3 * b) * (1 + shop / 2))
    return X, law.rvs(random_state=random), law


def covered(side, bounds, y):
    if side == "both":
        return (bounds[:, 0] <= y[:, None]) & (y[:, None] <= bounds[:, 1])
    return bounds >= y[:, None] if side == "upper" else bounds <= y[:, None]


@pytest.fixture(scope="module")
def new():
    X, y, law = draw(20_000, seed=1)
    return X.drop("day"), y, law


@pytest.fixture(scope="module")
def default():
    (X, y, _), (held, labels, _) = draw(2000), draw(5000, seed=2)
    return BoundRegressor(loss="padding").fit(X.drop("day"), y, calibration=(held.drop("day"), labels))


@pytest.fixture(scope="module")
def line():
    X, y, _ = draw(5000)
    return BoundRegressor(learner="linear").fit(X.drop("day"), y)


def test_every_share_is_kept_and_costs_less_than_a_shift(default, new):
    X, y, _ = new
    bounds, own = default.predict(X, cover=SHARES), default.predict(X)
    assert covered("upper", bounds, y).mean(0) == pytest.approx(SHARES, abs=0.02)
    for share in (0.5, 0.99):
        needs = [y - bounds[:, SHARES.index(share)], y - own]
        ours, shifted = (np.maximum(np.quantile(each, share) - each, 0).mean() for each in needs)
        assert ours < 0.9 * shifted


def test_chances_and_means_are_each_rows_own(default, new):
    X, _, law = new
    for score in (-1.5, 0, 1):
        errors = default.chance(X, law.mean() + score * law.std()) - stats.norm.cdf(score)
        assert abs(errors.mean()) < 0.02 and np.abs(errors).mean() < 0.07
    assert np.abs(default.expected(X) - law.mean()).mean() < 0.45
    assert default.chance(X[:2], [-1, np.inf]).tolist() == [0, 1]
    assert np.array_equal(default.chance(X[:50], 40), default.chance(X[:50], np.full(50, 40)))


def test_rows_with_a_gap_keep_other_shares_too(default, new):
    X, y, _ = new
    with pytest.warns(CoverfitWarning, match="no value of 'a'"):
        bounds = default.predict(X.with_columns(a=None), cover=[0.6, 0.99])
    assert covered("upper", bounds, y).mean(0) == pytest.approx([0.6, 0.99], abs=0.08)
    assert (bounds[:, 1] >= y).mean() > 0.98


@pytest.mark.parametrize(
    "parameters",
    [
        {
            "side": "both",
            "round_to": 0.5,
            "cover": [0.9, 0.6],
            "learner": "network",
            "calibration_size": 1800,
        },
        {"side": "lower", "by": "shop", "limits": (22, 60)},
        {"round_to": [30, 40, 44, 48, 52, 56, 60, 90], "loss": "relative"},
        {"time": "day", "by": "shop", "side": "both"},
        {"monotone": {"a": 1}, "learner": "trees"},
        {"confidence": 0.9, "cluster": "day", "calibration_size": 0.9},
    ],
    ids=lambda parameters: "-".join(parameters),
)
def test_shares_never_cross_and_are_the_same_alone_saved_and_exported(parameters, tmp_path):
    (X, y, _), (later, labels, _) = draw(3000), draw(6000, seed=1)
    model = BoundRegressor(**{"learner": "linear", "calibration_size": 0.6} | parameters).fit(X, y)
    side, shares = model.side, SHARES[:-2] if model.confidence else SHARES
    later = later.with_columns(day=149)
    bounds = model.predict(later, cover=shares)
    signs = {"upper": 1, "lower": -1, "both": np.array([[-1], [1]])}[side]
    assert (signs * np.diff(bounds) >= 0).all()
    assert (covered(side, bounds, labels).mean(0) > np.array(shares) - 0.035).all()
    assert np.array_equal(model.predict(later, cover=model.cover or 0.9), model.predict(later))
    assert np.array_equal(model.predict(later, cover=[0.7, 0.3]), bounds[..., [3, 1]])
    model.save(tmp_path / "model")
    assert np.array_equal(coverfit.load(tmp_path / "model").predict(later, cover=0.7), bounds[..., 3])
    model.export(tmp_path / "model.onnx", cover=shares)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {each.name: later[each.name].to_numpy() for each in session.get_inputs()}
    inputs = {name: values if name == "shop" else values.astype(float) for name, values in inputs.items()}
    assert session.run(None, inputs)[0] == pytest.approx(bounds, rel=1e-9)
    if model.monotone:
        assert (
            np.diff(model.predict(later[[0] * 50].with_columns(a=np.linspace(0, 1, 50)), cover=0.6)) >= 0
        ).all()
    if model.by:
        for shop in "xyz":
            rows = (later["shop"] == shop).to_numpy()
            assert covered(side, bounds, labels)[rows, 3].mean() == pytest.approx(0.7, abs=0.08)


def test_another_share_has_its_conformal_rank():
    """With 19 counted rows, 70% takes the 14th, which covers 14 in 20 new rows on average."""
    model, shares = BoundRegressor(learner="linear").fit(np.zeros((600, 1)), np.arange(600) % 7 - 3.0), []
    for labels in np.random.default_rng(0).normal(size=(150, 19)):
        bound = model.recalibrate(np.zeros((19, 1)), labels).predict([[0]], cover=0.7)[0]
        assert 0 <= bound - np.sort(labels)[13] < 0.04
        shares.append(stats.norm.cdf(bound))
    assert np.mean(shares) == pytest.approx(0.7, abs=0.025)
    model.predict([[0]], cover=0.95)
    with pytest.raises(TooFewRowsError, match="needs at least 20 calibration rows, but there are 19"):
        model.predict([[0]], cover=0.951)


def test_a_share_beyond_the_limits_or_a_small_groups_rows_is_named():
    X, y, _ = draw(2000)
    model = BoundRegressor(0.8, learner="linear", limits=(0, 52), by="shop").fit(X, y)
    with pytest.raises(InfeasibleError, match="limits covers 98%"):
        model.predict(X, cover=0.98)
    with pytest.warns(CoverfitWarning, match="too few rows for its own promise at 99.5%"):
        model.set_params(limits=None).fit(X, y).predict(X, cover=0.995)


def test_the_tradeoff_is_that_of_new_rows(default, new):
    X, y, _ = new
    table = default.tradeoff()
    assert table.columns == ["cover", "loss", "mean_bound", "fill_rate"] and 0.9 in table["cover"]
    bounds = default.predict(X, cover=table["cover"].to_list())
    assert table["mean_bound"].to_numpy() == pytest.approx(bounds.mean(0), rel=0.01)
    assert table["loss"].to_numpy() == pytest.approx(np.maximum(bounds - y[:, None], 0).mean(0), rel=0.06)
    assert table["fill_rate"].to_numpy() == pytest.approx(
        np.minimum(bounds, y[:, None]).sum(0) / y.sum(), abs=0.003
    )


@pytest.mark.parametrize("learner", ["linear", "network"])
def test_whole_labels_and_zeros_get_their_chances(learner):
    random = np.random.default_rng(0)
    X = random.random((4000, 1))
    law = stats.poisson(0.5 + 1.5 * X[:, 0])
    y = law.rvs(random_state=random)
    model = BoundRegressor(learner=learner).fit(X[:2000], y[:2000], calibration=(X[2000:], y[2000:]))
    for value in (0, 1, 2.7):
        assert model.chance(X[2000:], value).mean() == pytest.approx(np.mean(y[2000:] <= value), abs=0.04)
        assert np.abs(model.chance(X, value) - law.cdf(value)).mean() < 0.07
    assert model.expected(X[2000:]).mean() == pytest.approx(y[2000:].mean(), rel=0.025)


def test_recalibrating_follows_new_rows_and_new_groups(line, new):
    X, y, _ = new
    model = copy.deepcopy(line).recalibrate(X[:5000], y[:5000] + 10)
    assert (model.certificate_.rows, model.certificate_.covered) == (5000, 4501)
    assert (model.predict(X, cover=0.6) >= y + 10).mean() == pytest.approx(0.6, abs=0.02)
    grouped = BoundRegressor(learner="linear", by="shop").fit(
        X[:900].filter(pl.col("shop") != "z"), y[:900][X["shop"][:900] != "z"]
    )
    assert [tally.group for tally in grouped.recalibrate(X, y).certificate_.groups] == ["x", "y", "z"]
    with pytest.raises(CoverfitError, match="Give these rows to update"):
        BoundRegressor(learner="linear", time="day").fit(*draw(600)[:2]).recalibrate(*draw(600)[:2])


def test_an_older_file_keeps_its_share_and_asks_for_a_new_fit():
    model = coverfit.load(Path(__file__).parents[1] / "formats/2/relative.coverfit")
    X = {"a": [0.5], "b": [0.5]}
    assert model.predict(X, cover=0.9) == model.predict(X)
    for ask in (lambda: model.predict(X, cover=0.8), lambda: model.expected(X), model.tradeoff):
        with pytest.raises(CoverfitError, match="need a new fit"):
            ask()


def fill_rate(bounds, y):
    return np.minimum(bounds, y).sum() / y.sum()


def demand(rows, seed):
    random = np.random.default_rng(seed)
    X = random.random((rows, 2))
    law = stats.gamma(3, scale=np.exp(3 * X[:, 0]))
    return X, law.rvs(random_state=random), law


def test_a_fill_rate_is_met_with_about_the_least_stock():
    (X, y, _), (later, labels, law) = demand(3000, 0), demand(40_000, 1)
    model = BoundRegressor(fill_rate=0.95).fit(X, y, calibration=demand(8000, 2)[:2])
    bounds = model.predict(later)
    assert fill_rate(bounds, labels) == pytest.approx(0.95, abs=0.008)
    level = brentq(lambda level: fill_rate(law.ppf(level), labels) - fill_rate(bounds, labels), 0.1, 0.999)
    assert bounds.mean() < 1.02 * law.ppf(level).mean()
    assert model.certificate_.evidence == "estimated" and "95% of the demand" in str(model.certificate_)
    assert (
        model.check(later, labels).status == "holds" and model.check(later, 1.3 * labels).status == "broken"
    )


def test_fill_rates_hold_on_average_and_exactly_on_the_training_rows():
    (X, y, _), (later, labels, _) = demand(1000, 0), demand(100_000, 1)
    model = BoundRegressor(fill_rate=0.97, learner="linear", round_to=1).fit(X, y)
    rates = [
        fill_rate(model.recalibrate(*demand(300, seed)[:2]).predict(later), labels) for seed in range(2, 42)
    ]
    assert np.mean(rates) == pytest.approx(0.97, abs=0.005)
    model = BoundRegressor(fill_rate=0.9, holds_on="training", learner="linear").fit(X, y)
    assert 0.9 <= fill_rate(model.predict(X), y) < 0.9001


def test_updates_restore_a_fill_rate_in_each_group():
    random = np.random.default_rng(0)
    X = pl.DataFrame({"day": np.arange(24_000) // 80, "shop": random.choice(["x", "y"], 24_000)})
    # The mean stays, and one shop's noise grows.
    shapes = np.where((X["day"] >= 50) & (X["shop"] == "x"), 2, 20)
    y = random.poisson(random.gamma(shapes, 10 / shapes))
    model = BoundRegressor(fill_rate=0.95, learner="linear", time="day", by="shop", round_to=1).fit(
        X[:4000], y[:4000]
    )
    bounds = np.zeros(len(y))
    for start in range(4000, 24_000, 400):
        rows = slice(start, start + 400)
        bounds[rows] = model.predict(X[rows])
        model.update(X[rows], y[rows])
    for shop in "xy":
        rows = ((X["shop"] == shop) & (X["day"] >= 120)).to_numpy()
        assert fill_rate(bounds[rows], y[rows]) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize(
    ("parameters", "shift", "cause"),
    [
        ({"cover": 0.9}, 0, "two different promises"),
        ({}, -1, "none may be negative"),
        ({"side": "both"}, 0, "upper bound"),
        ({"loss": "squared"}, 0, "least padding"),
        ({"confidence": 0.9}, 0, "no count of rows"),
        ({"fill_rate": 98}, 0, "write 0.98"),
        ({"limits": (0, 5)}, 0, "Widen the limits"),
    ],
)
def test_a_fill_rate_without_a_meaning_is_refused(parameters, shift, cause):
    X, y, _ = demand(600, 0)
    with pytest.raises(CoverfitError, match=cause):
        BoundRegressor(**{"fill_rate": 0.98} | parameters).fit(X, y + shift)


@pytest.mark.parametrize(("mean", "spread"), [(0, 2), (0, 0.5), (-3, 1)])
@pytest.mark.parametrize("batch", [100, 1500])
def test_bounds_chances_and_means_follow_updates_of_any_size(mean, spread, batch):
    random, X = np.random.default_rng(0), pl.DataFrame({"day": np.arange(3520), "x": np.arange(3520) % 2})
    model = BoundRegressor(time="day", learner="linear").fit(X[:2000], random.normal(size=2000))
    for start in range(2000, 3500, batch):
        model.update(X[start : start + batch], random.normal(mean, spread, batch))
    bounds = model.predict(X[3500:], cover=[0.5, 0.9])
    assert stats.norm.cdf(bounds, mean, spread).mean(0) == pytest.approx([0.5, 0.9], abs=0.1)
    assert stats.norm.cdf(bounds[:, 1], mean, spread).mean() == pytest.approx(0.9, abs=0.05)
    assert model.expected(X[3500:]).mean() == pytest.approx(mean, abs=0.3 * spread)


def test_chances_do_not_depend_on_how_far_the_labels_lie_from_zero():
    X, y = np.zeros((1000, 1)), 1.7e9 + np.random.default_rng(0).normal(0, 600, 1000)
    assert BoundRegressor(learner="linear").fit(X, y).chance([[0]], 1.7e9) == pytest.approx(0.5, abs=0.08)
