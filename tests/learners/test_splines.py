"""The ridge regression on splines, against known functions."""

from dataclasses import replace

import numpy as np
import pytest

from coverfit.graphs.graph import Graph
from coverfit.learners import splines
from coverfit.learners.folds import make_folds, out_of_fold
from coverfit.learners.splines import fit_splines
from coverfit.learners.task import Sample
from coverfit.tables.encoding import Features


def features_of(rows, seed, columns=3, categories=4):
    random = np.random.default_rng(seed)
    codes = random.integers(0, categories, (rows, 1), np.int32)
    return Features(random.uniform(-1, 1, (rows, columns)), codes, (categories,))


def sample_of(features, labels):
    return Sample(features, labels, np.zeros((len(labels), 0), int))


TRUTHS = {
    "line": lambda x, codes: 5 + x[:, 0] - 2 * x[:, 1],
    "curve and category": lambda x, codes: np.sin(2 * x[:, 0]) + (codes[:, 0] == 2),
    "product": lambda x, codes: x[:, 0] * (1 + x[:, 1]) + x[:, 1] / 2,
    "slope by category": lambda x, codes: (x[:, 0] + 0.5) * (codes[:, 0] == 1),
}


@pytest.mark.parametrize("truth", TRUTHS.values(), ids=TRUTHS)
def test_a_function_is_found_to_within_half_the_noise_among_idle_columns(truth):
    fitted, new = features_of(400, 0, columns=12), features_of(2000, 1, columns=12)
    noise = 0.3 * np.random.default_rng(2).normal(size=400)
    sample = sample_of(fitted, truth(fitted.numbers, fitted.categories) + noise)
    formula, _ = fit_splines(sample, make_folds(sample, 0), seed=0)
    assert np.sqrt(np.mean((formula(new) - truth(new.numbers, new.categories)) ** 2)) < 0.15


@pytest.mark.parametrize("most_levels", [300, 5])
def test_the_graph_is_the_mean_of_the_folds_also_with_gaps_and_rare_categories(monkeypatch, most_levels):
    monkeypatch.setattr(splines, "MOST_LEVELS", most_levels)
    features = features_of(200, 0, categories=12)
    features.numbers[::9, 1], features.numbers[:, 2] = np.nan, 7.0
    sample = sample_of(features, np.nan_to_num(features.numbers[:, 1], nan=3) + features.categories[:, 0] % 2)
    formula, members = fit_splines(sample, make_folds(sample, 0), seed=0)
    graph = Graph.of(lambda rows, _: formula(rows)[:, None], features)
    np.testing.assert_allclose(graph(features)[:, 0], members.mean(0), atol=1e-9)
    assert members.mean(0)[::9].min() > 2.5


def test_out_of_fold_predictions_know_nothing_of_pure_noise():
    sample = sample_of(features_of(300, 0, columns=20), np.random.default_rng(1).normal(size=300))
    folds = make_folds(sample, 0)
    guesses = out_of_fold(folds, fit_splines(sample, folds, seed=0)[1])
    assert 0.95 < np.mean((guesses - sample.labels) ** 2) / sample.labels.var() < 1.1


def test_weights_say_which_rows_matter():
    heavy = np.arange(400) % 2 == 0
    sample = replace(sample_of(features_of(400, 0), np.where(heavy, -1.0, 1.0)), weights=0.02 + 1.96 * heavy)
    assert fit_splines(sample, make_folds(sample, 0), seed=0)[1].mean() < -0.9
