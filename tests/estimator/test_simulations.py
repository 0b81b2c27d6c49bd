"""Many whole fits, split included, on rows whose true coverage has a closed form."""

import numpy as np
import pytest
from scipy import stats
from torch import nn

from coverfit import BoundRegressor

FREQUENCIES = np.array([0.8, 0.15, 0.05])
SPREADS = np.array([1.0, 2.0, 25.0])  # the rarest group is by far the noisiest


def true_coverage(rows, fits, weights=None, **parameters):
    """`(fits, groups, shares)`. The learner has nothing to train: a promise holds for any shape."""
    shape = nn.Linear(1, 1).requires_grad_(False)
    nn.init.constant_(shape.weight, 0.1)
    nn.init.zeros_(shape.bias)
    found = []
    for seed in range(fits):
        random = np.random.default_rng(seed)
        groups = random.choice(3, rows, p=FREQUENCIES)
        model = BoundRegressor(learner=shape, random_state=seed, **parameters)
        model.fit(
            groups[:, None], random.normal(size=rows) * SPREADS[groups], weights and np.take(weights, groups)
        )
        bounds = model.predict(np.arange(3)[:, None]).reshape(3, 1 + (model.side == "both"), -1)
        below = stats.norm.cdf(bounds / SPREADS[:, None, None])
        found.append(
            (1 if model.side == "lower" else below[:, -1]) - (0 if model.side == "upper" else below[:, 0])
        )
    return np.array(found)


def test_ten_calibration_rows_give_the_share_and_little_more():
    coverage = true_coverage(50, 300, cover=0.8)[:, :, 0] @ FREQUENCIES
    error = 3 * stats.sem(coverage)
    assert 0.8 - error < coverage.mean() < 0.8 + 1 / 11 + error


@pytest.mark.parametrize("side", ["lower", "both"])
def test_each_group_and_share_holds_after_rounding(side):
    coverage = true_coverage(800, 100, cover=[0.5, 0.9], by=0, side=side, round_to=0.05)
    error = 3 * stats.sem(coverage)
    assert (coverage.mean(0) > np.array([0.5, 0.9]) - error).all()
    assert (coverage.mean(0)[0] < np.array([0.5, 0.9]) + 0.01 + error[0]).all()


def test_with_confidence_nearly_every_model_reaches_every_share_in_every_group():
    coverage = true_coverage(2500, 100, cover=[0.5, 0.8], by=0, side="both", confidence=0.95)
    assert (coverage >= [0.5, 0.8]).all((1, 2)).mean() >= 0.95


def test_the_covered_weight_reaches_the_share():
    weights = [1, 2.5, 6]
    coverage = np.average(true_coverage(500, 100, weights, cover=0.8)[:, :, 0], 1, FREQUENCIES * weights)
    assert 0.8 - 3 * stats.sem(coverage) < coverage.mean() < 0.86
