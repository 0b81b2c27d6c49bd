"""Coverage and tightness on simulated series, whose true quantiles are known."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from coverfit import CoverfitError, InfeasibleError, TooFewRowsError


def test_each_step_and_each_size_is_covered_near_its_true_quantile(shop, fitted, demand):
    bounds, outcomes = shop.replay(fitted, demand, 60)
    covered = outcomes <= bounds
    assert 0.88 < covered.mean() < 0.93 and covered.mean((0, 1)).min() > 0.87
    assert covered[:, :4].mean() > 0.83 and covered[:, -4:].mean() > 0.83
    ratios = bounds.mean((0, 2)) / (np.geomspace(10, 1e5, 40) * np.exp(0.2 * stats.norm.ppf(0.9)))
    assert ratios.min() > 0.9 and ratios.max() < 1.2


def test_the_certificate_counts_each_step(fitted):
    certificate = fitted.certificate_
    assert [tally.group for tally in certificate.groups] == ["1", "2", "3"]
    assert all(0.9 * tally.rows <= tally.required <= tally.covered for tally in certificate.groups)
    assert certificate.evidence == "estimated" and "40 series over 60 weeks" in str(certificate)


def test_a_total_is_covered_with_less_than_the_sum_of_its_steps(shop, fitted, demand):
    model = shop.model(total=True).fit(*shop.rows(demand[:, :60]))
    bounds, sums = shop.replay(model, demand, 60)
    assert 0.87 < (sums <= bounds).mean((0, 1)).min() <= (sums <= bounds).mean() < 0.94
    assert (np.diff(bounds) > 0).all()
    assert (bounds[0, :, -1] / shop.bounds(fitted, demand[:, :60]).sum(1)).mean() < 0.95


def test_bounds_widen_with_the_step_for_random_walks(shop):
    walks = np.random.default_rng(0).normal(size=(80, 90)).cumsum(1)
    bounds, outcomes = shop.replay(shop.model(horizon=4).fit(*shop.rows(walks[:, :50])), walks, 50)
    assert (outcomes <= bounds).mean((0, 1)) == pytest.approx([0.9] * 4, abs=0.045)  # three standard errors
    margins = (bounds - outcomes).mean((0, 1))
    assert margins == pytest.approx(stats.norm.ppf(0.9) * np.sqrt([1, 2, 3, 4]), rel=0.35)


def test_intervals_for_several_shares_nest_and_cover(shop, demand):
    model = shop.model([0.9, 0.5], side="both").fit(*shop.rows(demand[:, :60]))
    frames = [model.predict(*shop.rows(demand[:, :end])) for end in range(60, 120, 6)]
    assert frames[0].columns == ["sku", "week", "step", *model.bound_names_]
    ends = pl.concat(frames).select("lower_90", "lower_50", "upper_50", "upper_90").to_numpy()
    outcomes = np.concatenate([demand[:, end : end + 3].ravel() for end in range(60, 120, 6)])
    assert (np.diff(ends) >= 0).all()
    assert np.mean((ends[:, 0] <= outcomes) & (outcomes <= ends[:, 3])) == pytest.approx(0.91, abs=0.035)
    assert np.mean((ends[:, 1] <= outcomes) & (outcomes <= ends[:, 2])) == pytest.approx(0.52, abs=0.06)


@pytest.mark.parametrize("side", ["upper", "lower"])
def test_rounded_bounds_keep_the_promise(shop, side):
    sales = np.random.default_rng(0).poisson(np.geomspace(5, 300, 40)[:, None], (40, 90)).astype(float)
    model = shop.model(side=side, round_to=6).fit(*shop.rows(sales[:, :60]))
    bounds, outcomes = shop.replay(model, sales, 60)
    assert (bounds % 6 == 0).all() and bounds.min() >= 0
    assert 0.88 < np.mean(outcomes <= bounds if side == "upper" else outcomes >= bounds) < 0.96


def test_whole_labels_get_whole_bounds(shop):
    sales = np.random.default_rng(0).poisson(np.geomspace(1, 30, 40)[:, None], (40, 90)).astype(float)
    bounds, outcomes = shop.replay(shop.model(season=1).fit(*shop.rows(sales[:, :60])), sales, 60)
    assert (bounds % 1 == 0).all()
    assert np.mean(outcomes <= bounds) == pytest.approx(0.9, abs=0.035)  # three standard errors


def test_limits_hold_or_are_refused(shop, demand):
    model = shop.model(limits=(50, 8e4)).fit(*shop.rows(demand[:, :60]))
    bounds, outcomes = shop.replay(model, demand[:, :90], 60)
    assert bounds.min() == 50 and bounds.max() == 8e4 and np.mean(outcomes <= bounds) > 0.88
    with pytest.raises(InfeasibleError, match="limit"):
        shop.model(limits=(0, 1000)).fit(*shop.rows(demand))


def test_mostly_zeros_beside_large_series(shop, demand):
    random = np.random.default_rng(0)
    rare = (random.random((40, 120)) < 0.25) * (1 + random.poisson(3, (40, 120)))
    values = np.vstack([rare, demand.round()])
    bounds, outcomes = shop.replay(shop.model().fit(*shop.rows(values[:, :60])), values, 60)
    assert np.mean((outcomes <= bounds)[:, :40]) > 0.87 and np.mean((outcomes <= bounds)[:, 40:]) > 0.87
    assert bounds[:, :40].mean() < 6  # the true quantile is 4


@pytest.mark.parametrize("weeks", [1, 3, 10])
def test_new_series_are_covered(shop, fitted, weeks):
    values = shop.demand(400, 63, seed=1)
    values[:, : 60 - weeks] = np.nan
    bounds = shop.bounds(fitted, values[:, :60])
    assert np.mean(values[:, 60:] <= bounds) > 0.86 and np.median(bounds / values[:, 60:]) < 1.7


def test_a_single_series_with_a_season_that_its_numbers_do_not_name(shop):
    periods = np.arange(400)
    y = 100 + 50 * (periods % 5 == 0) + np.random.default_rng(0).normal(0, 2, 400)
    X = pl.DataFrame({"week": periods})
    model = shop.model(series=None, horizon=5).fit(X, y)
    forecasts = model.predict(X, y)
    assert "a season of 5" in str(model.certificate_) and forecasts["week"].to_list() == [*range(400, 405)]
    assert forecasts["bound"].to_numpy() == pytest.approx(np.array([150, 100, 100, 100, 100]) + 2.6, abs=2.5)


def test_sold_out_weeks_do_not_lower_the_bound(shop, demand):
    stock = np.geomspace(10, 1e5, 40)[:, None] * np.random.default_rng(1).uniform(0.8, 1.8, demand.shape)
    sales, sold_out = np.minimum(demand, stock), demand >= stock
    history = {end: (*shop.rows(sales[:, :end]), sold_out[:, :end].ravel()) for end in range(60, 120, 6)}
    model = shop.model().fit(*history[60][:2], censored=history[60][2])
    covered = [
        demand[:, end : end + 3].ravel() <= model.predict(X, y, censored=cut)["bound"].to_numpy()
        for end, (X, y, cut) in history.items()
    ]
    assert 0.87 < np.mean(covered) < 0.95 and model.certificate_.censored > 0


def test_the_default_learner_keeps_the_promise(shop, demand):
    model = shop.model(learner="auto", horizon=2).fit(*shop.rows(demand[::2, :40]))
    bounds, outcomes = shop.replay(model, demand[:, :70], 40)
    assert 0.87 < np.mean(outcomes <= bounds) < 0.96
    ratios = bounds.mean((0, 2)) / (np.geomspace(10, 1e5, 40) * np.exp(0.2 * stats.norm.ppf(0.9)))
    assert ratios.min() > 0.9 and ratios.max() < 1.2


def test_a_history_that_is_too_short_says_how_long_it_must_be(shop, demand):
    with pytest.raises(TooFewRowsError, match="takes 11 weeks without gaps, and the history spans 10"):
        shop.model().fit(*shop.rows(demand[:3, :10]))
    assert shop.model().fit(*shop.rows(demand[:3, :11])).certificate_.groups[-1].rows == 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"horizon": 0}, "horizon must be a number of periods"),
        ({"time": None}, "time must name the column"),
        ({"series": "skus"}, "skus"),
        ({"season": 200}, "needs a longer history"),
        ({"season": "year"}, "season must be"),
        ({"gaps": "none"}, "gaps"),
        ({"total": "yes"}, "True or False"),
    ],
)
def test_bad_settings_are_named(shop, demand, settings, message):
    with pytest.raises(CoverfitError, match=message):
        shop.model(**settings).fit(*shop.rows(demand))


@pytest.mark.parametrize("learner", ["auto", "trees"])
def test_series_that_fall_to_zero_do_not_pad_the_others(shop, learner):
    """The least padding is known: that of each living series' own Poisson quantile."""
    random = np.random.default_rng(0)
    levels = np.tile(random.uniform(5, 40, (60, 1)), 80)
    levels[:24] *= np.arange(80) < random.integers(15, 45, (24, 1))
    values = random.poisson(levels).astype(float)
    model = shop.model(learner=learner, horizon=1).fit(*shop.rows(values[:, :60]))
    bounds, outcomes = (each[:, 24:, 0] for each in shop.replay(model, values, 60))
    least = np.maximum(stats.poisson.ppf(0.9, levels[24:, 0]) - outcomes, 0).mean()
    assert 0.85 < (bounds >= outcomes).mean() < 0.95  # three standard errors of the count and the test
    assert np.maximum(bounds - outcomes, 0).mean() < 1.25 * least


def test_one_fit_gives_other_shares_at_every_step(shop, fitted, demand):
    ends, shares = range(60, 117, 3), [0.5, 0.9, 0.97]
    found = [fitted.predict(*shop.rows(demand[:, :end]), cover=shares) for end in ends]
    bounds = np.array(
        [each.select("bound_50", "bound_90", "bound_97").to_numpy().reshape(-1, 3, 3) for each in found]
    )
    outcomes = np.array([demand[:, end : end + 3] for end in ends])
    assert (bounds >= outcomes[..., None]).mean((0, 1)) == pytest.approx(np.tile(shares, (3, 1)), abs=0.07)
    assert (
        np.array_equal(bounds[0, ..., 1], shop.bounds(fitted, demand[:, :60])) and (np.diff(bounds) > 0).all()
    )


def test_a_fill_rate_holds_for_fast_and_slow_movers_together(shop):
    values = np.random.default_rng(0).poisson(np.geomspace(0.3, 20, 150)[:, None], (150, 100)).astype(float)
    model = shop.model(None, fill_rate=0.96, horizon=2).fit(*shop.rows(values[:, :60]))
    bounds, outcomes = shop.replay(model, values, 60)
    assert np.minimum(bounds, outcomes).sum((0, 1)) / outcomes.sum((0, 1)) == pytest.approx(
        [0.96] * 2, abs=0.01
    )
    assert model.check(*shop.rows(values)).status == "holds"
    assert model.update(*shop.rows(values)).outcomes_ == 6000


@pytest.mark.parametrize("total", [False, True])
def test_expected_is_the_mean(shop, total):
    rates = np.geomspace(0.3, 300, 150)
    X, y = shop.rows(np.random.default_rng(0).poisson(rates[:, None], (150, 60)).astype(float))
    model = shop.model(total=total, season=1).fit(X, y)
    found = model.predict(X, y, expected=True)
    assert found.drop("expected").equals(model.predict(X, y))
    ratios = found["expected"].to_numpy().reshape(3, 50, 3) / rates.reshape(3, 50, 1)
    assert ratios.mean(1) / ([1, 2, 3] if total else 1) == pytest.approx(1, abs=0.12)


def test_slow_movers_get_little_more_stock_than_their_true_distribution_needs(shop):
    rates = np.geomspace(0.05, 2, 200)[:, None]
    values = np.random.default_rng(0).poisson(rates, (200, 70)).astype(float)
    model = shop.model(0.95, total=True, learner="trees").fit(*shop.rows(values))
    bounds, truth = shop.bounds(model, values), stats.poisson(rates * [1, 2, 3])
    assert truth.cdf(bounds).mean(0).min() > 0.94
    assert bounds.sum() < 1.12 * truth.ppf(0.95).sum()


def test_the_second_yearly_peak_is_covered(shop):
    """No counted week has a peak, and it is less certain than the other weeks."""
    random, peak = np.random.default_rng(0), np.isin(np.arange(98) % 52, [42, 43, 44, 45])
    values = shop.demand(100, 98) * np.where(peak, 4 * random.lognormal(0, 0.1, (100, 98)), 1)
    bounds = shop.bounds(
        shop.model(0.95, horizon=4, total=True).fit(*shop.rows(values[:, :94])), values[:, :94]
    )
    outcomes = values[:, 94:].sum(1)
    assert np.mean(bounds[:, -1] >= outcomes) > 0.87 and np.median(bounds[:, -1] / outcomes) < 1.6


def test_a_new_series_alone_gets_the_shared_season(shop):
    values = shop.demand(40, 62) * (1 + 2 * (np.arange(62) % 4 == 1))
    model = shop.model(season=4).fit(*shop.rows(values[:, :60]))
    values[0, :59] = np.nan
    alone = shop.bounds(model, values[:1, :61])[0]
    assert alone == pytest.approx(shop.bounds(model, values[:, :61])[0]) and alone[0] > 2 * alone[1]
