"""Labels that are cut short: sold out, still in transit, or killed at a limit."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from torch import nn

from coverfit import BoundRegressor, CoverfitError, InfeasibleError, backtest
from coverfit.promise.bounds import covers, finish
from coverfit.promise.calibration import calibrate
from coverfit.promise.censoring import completed, with_whole_labels
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows


class Level(nn.Module):
    def forward(self, inputs):
        return inputs.new_zeros(len(inputs))


def shop(rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.random(rows)
    X = pd.DataFrame(
        {"x": x, "stock": 20 * x + 15 + 25 * random.random(rows), "kind": random.choice(["a", "b"], rows)}
    )
    demand = 20 + 20 * x + 6 * random.normal(size=rows)
    return X, demand, np.minimum(demand, X.stock.to_numpy())


def parcels(first, last, seed=0):
    random = np.random.default_rng(seed)
    sent, x = random.uniform(first, last, 4000), random.normal(size=4000)
    X = pd.DataFrame({"sent": pd.Timestamp("2024-03-01") + pd.to_timedelta(sent, "D"), "x": x})
    return X, np.exp(1.3 + 0.2 * x + 0.6 * random.normal(size=4000)), last - sent


def test_completed_values_follow_scipys_kaplan_meier_estimate():
    random = np.random.default_rng(0)
    values, cuts = random.lognormal(size=3000), random.lognormal(0.7, size=3000)
    given, censored = np.minimum(values, cuts), values > cuts
    found = completed(given, censored).values
    curve = stats.ecdf(stats.CensoredData.right_censored(given, censored)).cdf
    for point in (0.5, 1, 2, 4):
        assert np.mean(found <= point) == pytest.approx(curve.evaluate(point), abs=0.005)
    assert (found[censored] > given[censored]).all() and np.array_equal(found[~censored], given[~censored])


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"side": "lower"},
        {"side": "both", "by": "kind", "round_to": 0.5},
        {"learner": "linear", "loss": "padding"},
    ],
    ids=str,
)
def test_sales_with_their_flags_cover_the_share_of_demand(parameters):
    (X, demand, sales), (new, new_demand, new_sales) = shop(3000), shop(4000, 1)
    weights = 1 + X.x if "by" in parameters else None
    model = BoundRegressor(**{"learner": "trees"} | parameters).fit(
        X, sales, weights, censored=sales < demand
    )
    truth = model.evaluate(new, new_demand)
    assert truth.coverage == pytest.approx(0.9, abs=0.04)
    estimate = model.evaluate(new, new_sales, censored=new_sales < new_demand)
    assert estimate.coverage == pytest.approx(truth.coverage, abs=0.02) and estimate.loss == pytest.approx(
        truth.loss, rel=0.12
    )
    assert model.certificate_.evidence == "estimated" and "cut short" in str(model.certificate_)


def test_check_sees_a_bound_that_only_covers_the_sales():
    (X, _, sales), (new, demand, new_sales) = shop(2000), shop(2000, 1)
    for strays in (0, 1, 20):
        with pytest.raises(CoverfitError, match=r"ever exceeds 'stock'.*censored=False"):
            BoundRegressor().fit(X, np.where(np.arange(2000) < strays, X.stock + 1, sales))
    model = BoundRegressor(learner="trees").fit(X, sales, censored=False)
    assert model.check(new, new_sales, censored=new_sales < demand).status == "broken"


def test_a_part_that_sometimes_equals_its_whole_is_not_a_cut_label():
    random = np.random.default_rng(0)
    price = random.uniform(100, 200, 1000)
    loan = price * np.where(random.random(1000) < 0.07, 1, random.uniform(0.5, 1, 1000))
    assert BoundRegressor(learner="linear").fit({"price": price}, loan).certificate_.evidence == "counted"
    with pytest.raises(CoverfitError, match="ever exceeds 'stock'"):  # as many rows, but really cut
        BoundRegressor().fit({"stock": price}, np.minimum(random.normal(95, 20, 1000), price))


@pytest.mark.parametrize("cut", [0.04, 0.11])
@pytest.mark.parametrize("relative", [False, True])
def test_a_stock_that_follows_demand_and_seldom_runs_out_is_refused(cut, relative):
    random = np.random.default_rng(0)
    level = random.uniform(50, 200, 2000)
    spread = level / 5 if relative else 10
    stock, demand = level + spread * stats.norm.isf(cut), level + spread * random.normal(size=2000)
    with pytest.raises(CoverfitError, match="ever exceeds 'stock'"):
        BoundRegressor().fit({"stock": stock}, np.minimum(demand, stock))


def test_a_share_beyond_every_cap_is_refused_with_the_highest_one():
    X, demand, _ = shop(2000)
    demand = pd.Series(demand + 15 * (X.kind == "a"))
    caps = demand.groupby(X.kind).transform("quantile", 0.75)
    with pytest.raises(InfeasibleError, match=r"at most 7[45]%"):
        BoundRegressor(0.95).fit(X, np.minimum(demand, caps), censored=demand > caps)


@pytest.mark.parametrize("flagged", [False, True])
def test_parcels_in_transit(flagged):
    (X, days, waited), (new, outcomes, _) = parcels(0, 30), parcels(30, 37, seed=1)
    model, arrived = BoundRegressor(time="sent", learner="linear"), days <= waited
    model.fit(X, np.minimum(days, waited), censored=~arrived) if flagged else model.fit(
        X[arrived], days[arrived]
    )
    assert 0.86 < model.evaluate(new, outcomes).coverage < 0.94
    assert re.search("from 2024-03-1.* immature: their labels are days", str(model.certificate_))
    later, days, waited = parcels(30, 60, seed=2)
    assert model.check(later[days <= waited], days[days <= waited]).immature_rows > 1000


def test_whole_outcomes_have_no_immature_period():
    X, days, _ = parcels(0, 30)
    assert BoundRegressor(time="sent", learner=Level()).fit(X, days).certificate_.findings == ()


def test_a_backtest_takes_each_delay_from_its_label():
    X, days, _ = parcels(0, 120)
    X, days = X.sort_values("sent"), days[np.argsort(X.sent.to_numpy())]
    model = BoundRegressor(time="sent", learner=Level())
    slower = np.where(np.arange(4000) == 3000, 1000, days)  # it never arrives, so it teaches nothing more
    first, second, third = (
        backtest(model, X, y, delay="label in days")
        for y in (days, slower, np.where(slower == 1000, 2000, days))
    )
    assert first.overall[0].coverage == pytest.approx(0.9, abs=0.03)
    assert np.array_equal(second.bounds, third.bounds, equal_nan=True)
    with pytest.raises(CoverfitError, match="label in days"):
        backtest(model, X, days, delay="label")


@pytest.mark.parametrize(("whole", "round_to"), [(False, None), (True, 1)])
def test_stocking_to_the_bound_keeps_the_service(whole, round_to):
    random, day = np.random.default_rng(0), np.arange(6000) // 10
    demand = random.poisson(20, 6000) if whole else random.normal(20, 4, 6000)
    model = BoundRegressor(0.95, time="day", learner=Level(), round_to=round_to)
    result = backtest(model, {"day": day, "x": np.zeros(6000)}, demand, update=7, stock=True)
    assert 0.93 < result.overall[0].coverage < 0.98


@pytest.mark.parametrize("mean", [0.5, 3, 20])
def test_whole_labels_that_tie_with_a_rounded_bound_do_not_push_it_up(mean):
    demand, day = np.random.default_rng(0).poisson(mean, 6000), np.arange(6000) // 10
    model = BoundRegressor(0.95, time="day", learner=Level(), round_to=1)
    bounds = backtest(model, {"day": day, "x": np.zeros(6000)}, demand, update=7).bounds
    assert np.nanmean(bounds) < stats.poisson.ppf(0.95, mean) + 0.5


def test_the_share_survives_cuts_that_gather_where_labels_are_large():
    def rows(count, seed):
        random = np.random.default_rng(seed)
        X = random.normal(size=(count, 3))
        return X, 5 * X[:, 0] + 2 * X[:, 1] + random.normal(size=count), random.normal(4 - 4 * X[:, 0], 4)

    (new, outcomes, _), found = rows(3000, 9), []
    for X, y, cuts in (rows(3000, seed) for seed in range(3)):
        model = BoundRegressor(learner="trees").fit(X, np.minimum(y, cuts), censored=y > cuts)
        found.append(np.mean(model.predict(new) >= outcomes))
    assert 0.87 < np.mean(found) < 0.95


@pytest.mark.parametrize("side", ["lower", "both"])
def test_a_lower_end_keeps_its_share_where_lives_are_cut_at_random(side):
    shares = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        x = random.normal(size=(2300, 1))
        lives, ends = np.exp(1 + 0.4 * x[:, 0] + 0.5 * random.normal(size=2300)), random.exponential(6, 2300)
        rows = Rows(
            np.exp(1 + 0.4 * x + [[-0.6, 0.6][: 1 + (side == "both")]])[:, :, None], np.minimum(lives, ends)
        )
        promise = Promise.of(0.9, side=side)
        whole = with_whole_labels(promise, rows._replace(censored=ends < lives), raw=True)[0]
        bounds = finish(promise, rows.bounds, calibrate(promise, [whole]).offsets.of_rows(None))
        shares.append(covers(promise, bounds, lives).mean())
    assert 0.897 < np.mean(shares) < 0.912


def test_a_streamed_fit_counts_the_cut_labels_of_its_counted_rows():
    random = np.random.default_rng(0)
    X, y, cut = random.random((3000, 2)), random.normal(size=3000), np.arange(3000) % 5 == 0
    y[cut] -= 2

    def read(start, stop):
        return [(X[start:stop], y[start:stop], None, cut[start:stop])]

    certificate = BoundRegressor(learner="linear").fit_batches(read, 3000).certificate_
    assert certificate.censored / certificate.rows == pytest.approx(0.2, abs=0.05)
