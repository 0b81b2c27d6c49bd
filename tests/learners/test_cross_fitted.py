"""The network, trees and stacked learners, on simulated data whose best bounds are known."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import norm

from coverfit.graphs.graph import Graph
from coverfit.learners.boosting import Count
from coverfit.learners.stack import fit_stack
from coverfit.learners.task import Sample, Task
from coverfit.learners.trees import NO_FLOOR, fit_trees
from coverfit.nn.losses import Loss, named_loss
from coverfit.promise.promise import Promise
from coverfit.tables.encoding import Features


def fit_network(sample, task):
    return fit_stack(sample, task, joined=False)


def run(formula, features, base=None):
    return Graph.of(formula, features, None if base is None else ())(features, base)


EACH = pytest.mark.parametrize("fit", [fit_network, fit_trees, fit_stack])


def task_for(loss="squared", side="upper", shares=(0.9,), holds_on="new"):
    promise = Promise.of(list(shares), side=side, holds_on=holds_on)
    return Task(promise, shares, named_loss(loss, side, shares))


def simulate(rows, seed=0):
    """A sample, and each row's true mean and spread."""
    random = np.random.default_rng(seed)
    numbers, codes = random.uniform(-1, 1, (rows, 2)), random.integers(0, 3, (rows, 1), np.int32)
    means, spreads = np.sin(3 * numbers[:, 0]) + (codes[:, 0] - 1) / 2, 0.3 * np.exp(1.5 * numbers[:, 1])
    labels = means + spreads * random.normal(size=rows)
    return Sample(Features(numbers, codes, (3,)), labels, np.zeros((rows, 0), np.int64)), means, spreads


def true_padding(margins, spreads):
    """The expected padding and each row's chance of cover, once a shift makes the true coverage 90%."""
    shift = brentq(lambda shift: norm.cdf((margins + shift) / spreads).mean() - 0.9, -50, 50)
    scores = (margins + shift) / spreads
    return np.mean(spreads * (scores * norm.cdf(scores) + norm.pdf(scores))), norm.cdf(scores)


def shifted_squares(bounds, labels):
    return np.mean((bounds + np.quantile(labels - bounds, 0.9) - labels) ** 2)


@pytest.mark.parametrize(("fit", "slack"), [(fit_network, 1.1), (fit_trees, 1.2), (fit_stack, 1.1)])
def test_padding_is_near_the_least_possible(fit, slack):
    new, means, spreads = simulate(4000, seed=1)
    # The best bounds by brute force: each row's best score at the multiplier where 90% are covered.
    scores = np.linspace(0, 4, 200)
    costs = spreads[:, None] * (scores * norm.cdf(scores) + norm.pdf(scores))

    def best(multiplier):
        return scores[(costs - multiplier * norm.cdf(scores)).argmin(1)]

    multiplier = brentq(lambda multiplier: norm.cdf(best(multiplier)).mean() - 0.9, 0.01, 100, xtol=1e-3)
    least, _ = true_padding(best(multiplier) * spreads, spreads)

    bounds = run(fit(simulate(2500)[0], task_for("padding")), new.features)[:, 0, 0]
    padding, chances = true_padding(bounds - means, spreads)
    assert least < padding < slack * least
    assert np.quantile(chances, 0.02) > 0.4
    assert np.mean(bounds >= new.labels) == pytest.approx(0.9, abs=0.03)


@EACH
def test_a_fit_is_repeatable_portable_and_leaves_no_trace(fit):
    sample, task, stages = simulate(60)[0], task_for("width", "both", (0.5, 0.9)), []
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), torch.get_num_threads()
    shape = fit(sample, replace(task, progress=lambda stage, done: stages.append(done)))
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == torch.get_num_threads()
    assert 0 <= min(stages) < max(stages) <= 1

    bounds = run(shape, sample.features)
    assert (bounds.shape, bounds.dtype) == ((60, 2, 2), np.float64)
    with torch.no_grad():
        np.testing.assert_array_equal(run(fit(sample, task), sample.features), bounds)
    np.testing.assert_allclose(run(shape, sample.features[7:8]), bounds[7:8], rtol=0, atol=1e-12)
    far = replace(sample.features, numbers=1e200 * sample.features.numbers)
    assert np.abs(run(shape, far)).max() < 10 * np.abs(sample.labels).max()


def awkward_samples():
    sample = simulate(24)[0]
    features = sample.features
    yield sample[:1]
    yield replace(sample[:3], times=np.array([0, 0, 1]), groups=np.arange(3)[:, None])
    yield replace(sample, labels=np.zeros(24), weights=np.linspace(0.5, 1.5, 24))
    yield replace(sample, features=Features(np.nan * features.numbers, features.categories[:, :0], ()))
    yield replace(sample, features=Features(features.numbers[:, :0], features.categories[:, :0], ()))


@pytest.mark.parametrize(
    "sample", list(awkward_samples()), ids=["one", "three", "constant", "missing", "bare"]
)
@pytest.mark.parametrize(
    ("fit", "holds_on"), [(fit_stack, "new"), (fit_trees, "new"), (fit_trees, "training")]
)
def test_awkward_samples_give_finite_bounds(fit, holds_on, sample):
    shape = fit(sample, task_for(side="lower", shares=(0.01, 0.999), holds_on=holds_on))
    assert np.isfinite(run(shape, sample.features)).all()
    assert run(shape, sample.features[:1]).shape == (1, 1, 2)


@EACH
def test_ordered_rows_teach_up_to_the_latest(fit):
    sample = simulate(400)[0]
    latest = np.arange(400) >= 360
    features = Features(latest[:, None] * 1.0, sample.features.categories, (3,))
    labels = 0.1 * sample.labels + 2 * latest
    shape = fit(Sample(features, labels, sample.groups, times=np.arange(400)), task_for(shares=(0.5,)))
    bounds = run(shape, features)
    assert bounds[latest].mean() - bounds[~latest].mean() > 1


@EACH
def test_weights_say_which_rows_matter(fit):
    sample = simulate(400)[0]
    heavy = np.arange(400) % 2 == 0
    sample = replace(sample, labels=0.1 * sample.labels + np.where(heavy, -1, 1), weights=0.02 + 1.96 * heavy)
    assert np.median(run(fit(sample, task_for(shares=(0.8,))), sample.features)) < -0.5


def test_trees_give_a_noisy_group_its_share():
    sample, new = simulate(1500)[0], simulate(4000, seed=1)[0]
    groups = (sample.features.numbers[:, 1:] > 0.5).astype(np.int64)
    bounds = run(fit_trees(replace(sample, groups=groups), task_for("padding")), new.features)[:, 0, 0]
    assert np.mean((bounds >= new.labels)[new.features.numbers[:, 1] > 0.5]) > 0.86


def test_an_honest_base_that_knows_more_is_followed():
    random = np.random.default_rng(2)
    (sample, hidden), (new, new_hidden) = ((simulate(n, n)[0], random.normal(size=n)) for n in (300, 2000))
    shape = fit_stack(replace(sample, labels=hidden + 0.1 * sample.labels), task_for(), base=hidden)
    labels, bounds = new_hidden + 0.1 * new.labels, run(shape, new.features, new_hidden)[:, 0, 0]
    assert shifted_squares(bounds, labels) < shifted_squares(new_hidden, labels)


def test_a_base_that_remembers_its_rows_does_not_mislead():
    sample, new = simulate(600)[0], simulate(3000, seed=1)[0]
    seen, unseen = (np.hstack([rows.features.numbers, rows.features.categories]) for rows in (sample, new))
    settings = {"min_data_in_leaf": 5, "num_threads": 1, "verbosity": -1}
    booster = lightgbm.train(settings, lightgbm.Dataset(seen, sample.labels), 100)
    base, new_base = (booster.predict(matrix, num_threads=1) for matrix in (seen, unseen))
    stack = fit_stack(sample, task_for(), base)
    assert not stack.join.uses_base
    bounds = run(stack, new.features)[:, 0, 0]
    assert shifted_squares(bounds, new.labels) < 0.9 * shifted_squares(new_base, new.labels)


def test_the_implicit_gradient_is_the_slope_of_the_loss_at_the_count():
    sample, means, spreads = simulate(200_000)
    count = Count(sample, means, spreads, np.full((1, 1), NO_FLOOR), task_for())
    scores = np.zeros((len(sample), 1, 1))
    _, slopes, _ = count.newton(scores, bandwidth=0.05)
    directions = [(sample.features.numbers[:, 1] > cut)[:, None, None] for cut in (-0.5, 0, 0.5)]
    truths = np.array([count.loss(0.1 * way) - count.loss(-0.1 * way) for way in directions])
    found = np.array([(slopes * way).sum() for way in directions])
    np.testing.assert_allclose(found / found.sum(), truths / truths.sum(), atol=0.02)
    assert found @ truths > 0


def test_trees_lower_a_whole_batch_loss_on_training_rows():
    sample = simulate(300)[0]

    def root(bounds, labels):
        return (bounds[:, 0] - labels[:, None]).square().mean(0).sqrt().expand(len(labels), -1)

    shape = fit_trees(sample, replace(task_for(holds_on="training"), loss=Loss("root", root, rowwise=False)))
    plain = shifted_squares(run(lambda rows, _: shape.centres(rows), sample.features), sample.labels)
    assert shifted_squares(run(shape, sample.features)[:, 0, 0], sample.labels) < 0.8 * plain
