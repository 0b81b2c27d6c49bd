"""The solver against brute force and published values."""

import numpy as np
import pytest
import torch
from torch import nn

from coverfit import BoundRegressor


@pytest.mark.parametrize("count", [1, 2, 7, 24, 59, 118, 176, 212, 234, 235])
def test_a_line_reaches_the_global_optimum_on_engel(example, count):
    X, y = example("engel")
    residuals = np.sort(y - np.linspace(0, 1.5, 6001)[:, None] * X.iloc[:, 0].to_numpy(), axis=1)
    following = residuals[:, count] if count < len(y) else np.inf
    intercepts = np.clip(residuals.mean(1), residuals[:, count - 1], following)
    optimum = np.sqrt(((residuals - intercepts[:, None]) ** 2).mean(1)).min()
    bounds = BoundRegressor(count=count, holds_on="training", learner="linear").fit(X, y).predict(X)
    assert (bounds >= y).sum() == count
    assert np.sqrt(np.mean((bounds - y) ** 2)) <= 1.005 * optimum


@pytest.mark.parametrize(
    ("share", "intercept", "slope"),
    # From R's quantreg.
    [(0.1, 110.14157, 0.40177), (0.5, 81.48225, 0.56018), (0.9, 67.35087, 0.68630)],
)
@pytest.mark.parametrize("side", ["upper", "lower"])
def test_pinball_loss_gives_quantile_regression(example, share, intercept, slope, side):
    def pinball(bounds):
        return np.maximum(share * (y - bounds), (share - 1) * (y - bounds)).mean()

    X, y = example("engel")
    cover = share if side == "upper" else round(1 - share, 2)
    model = BoundRegressor(cover, side=side, loss="pinball", holds_on="training", learner="linear").fit(X, y)
    assert pinball(model.predict(X)) <= 1.005 * pinball(intercept + slope * X.iloc[:, 0].to_numpy())


@pytest.mark.parametrize(
    ("count", "solver", "most"),
    [(13, "auto", 29.8), (100, "auto", 23.22), (120, "auto", 31.6), (120, "alternating", 31.6)],
)
def test_the_papers_network_on_the_motorcycle_data(example, count, solver, most):
    X, y = example("mcycle")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 50), nn.Tanh(), nn.Linear(50, 10), nn.ReLU(), nn.Linear(10, 1))
    before = network[0].weight.clone()
    bounds = (
        BoundRegressor(count=count, holds_on="training", learner=network, solver=solver).fit(X, y).predict(X)
    )
    assert (bounds >= y).sum() == count
    assert np.sqrt(np.mean((bounds - y) ** 2)) <= most
    assert torch.equal(network[0].weight, before)
