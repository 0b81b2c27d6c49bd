"""The cheapest bounds for known distributions, against closed forms."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import expon, norm

from coverfit.graphs.formulas.quantiles import LEVELS, MASSES, SCORES, at_scores
from coverfit.learners.cheapest import cheapest_scores, fit_policy
from coverfit.learners.task import Sample, Task
from coverfit.nn.losses import named_loss
from coverfit.promise.promise import Promise
from coverfit.tables.encoding import Features

ROWS = 4000


def task_for(loss, side="upper", shares=(0.9,)):
    return Task(Promise.of(list(shares), side=side), shares, named_loss(loss, side, shares))


def known_law(spreads, groups=None, weights=None, law=norm):
    """Rows whose labels fill their law evenly, so that counts have next to no sampling error."""
    levels = (np.arange(1, ROWS + 1) * (5**0.5 - 1) / 2) % 1
    groups = np.zeros((ROWS, 0), np.int64) if groups is None else groups
    features = Features(np.zeros((ROWS, 0)), groups.astype(np.int32), (3,) * groups.shape[1])
    return spreads[:, None] * law.ppf(LEVELS), Sample(features, spreads * law.ppf(levels), groups, weights)


def spreads_between(low, high):
    return np.geomspace(low, high, ROWS)


def test_masses_give_the_moments_of_a_normal_law():
    assert MASSES.sum() == pytest.approx(1)
    assert pytest.approx(1, abs=0.01) == SCORES**2 @ MASSES


@pytest.mark.parametrize("side", ["upper", "lower"])
def test_squared_loss_meets_its_first_order_condition(side):
    # (z s)^2 - multiplier * Phi(z) is least where 2 z s^2 = multiplier * phi(z).
    spreads = spreads_between(0.3, 1.5)
    some = spreads[::100]

    def best(multiplier):
        return np.array([brentq(lambda z, s=s: 2 * z * s**2 - multiplier * norm.pdf(z), 0, 9) for s in some])

    truth = best(brentq(lambda multiplier: norm.cdf(best(multiplier)).mean() - 0.9, 0.1, 100))
    scores = cheapest_scores(*known_law(spreads), task_for("squared", side))
    np.testing.assert_allclose(scores[::100, 0, 0], truth, atol=0.06)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.9, 0.999])
@pytest.mark.parametrize("loss", ["squared", "padding"])
def test_like_rows_get_the_plain_quantile(loss, share):
    scores = cheapest_scores(*known_law(np.ones(ROWS)), task_for(loss, shares=(share,)))
    np.testing.assert_allclose(scores, norm.ppf(share), atol=0.1)


def test_pinball_loss_gives_conditional_quantiles():
    shares = (0.2, 0.9)
    scores = cheapest_scores(*known_law(spreads_between(0.5, 2)), task_for("pinball", shares=shares))
    np.testing.assert_allclose(scores[:, 0], np.tile(norm.ppf(shares), (ROWS, 1)), atol=0.13)


@pytest.mark.parametrize(("loss", "side"), [("padding", "upper"), ("width", "both")])
def test_the_noisiest_rows_keep_a_fair_chance(loss, side):
    spreads = np.where(np.arange(ROWS) < 200, 100.0, 1.0)
    scores = cheapest_scores(*known_law(spreads), task_for(loss, side))[..., 0]
    chances = 1 - norm.sf(scores).sum(1)
    np.testing.assert_allclose(chances[:200], 0.7, atol=0.02)
    assert chances.mean() == pytest.approx(0.9, abs=0.01)


def test_the_shortest_interval_of_a_skewed_law_starts_at_its_mode():
    quantiles, sample = known_law(np.ones(ROWS), law=expon)
    scores = cheapest_scores(quantiles, sample, task_for("width", "both"))[..., 0]
    lower, upper = at_scores(quantiles, scores * [-1, 1]).mean(0)
    assert lower < 0.01
    assert upper == pytest.approx(np.log(10), abs=0.1)


def test_every_group_of_two_columns_gets_its_share():
    groups = np.column_stack([np.arange(ROWS) * 3 // ROWS, np.arange(ROWS) % 2])
    spreads = 2.0 ** groups.sum(1)
    quantiles, sample = known_law(spreads, groups)
    bounds = fit_policy(quantiles, sample, task_for("squared"))(quantiles, sample.features)
    chances = norm.cdf(bounds[:, 0, 0] / spreads)
    for codes in groups.T:
        np.testing.assert_allclose(np.bincount(codes, chances) / np.bincount(codes), 0.9, atol=0.015)


def test_weights_decide_the_share():
    spreads = spreads_between(0.2, 2)
    weights = spreads**2 / np.mean(spreads**2)
    scores = cheapest_scores(*known_law(spreads, weights=weights), task_for("squared"))
    assert np.average(norm.cdf(scores[:, 0, 0]), weights=weights) == pytest.approx(0.9, abs=0.01)


def test_the_policy_imitates_the_cheapest_bounds():
    quantiles, sample = known_law(spreads_between(0.2, 2))
    task = task_for("padding", shares=(0.8, 0.95))
    wanted = at_scores(quantiles, cheapest_scores(quantiles, sample, task))
    bounds = fit_policy(quantiles, sample, task)(quantiles, sample.features)
    assert np.abs(bounds - wanted).mean() < 0.02
