"""The parts that the cross-fitted learners are built from."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest
import torch

from coverfit.graphs.formulas.forest import Forest
from coverfit.graphs.formulas.networks import Distribution
from coverfit.graphs.formulas.quantiles import SHAPE_OUTPUTS
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.graphs.graph import Graph
from coverfit.learners.blend import best_blend
from coverfit.learners.boosters import COMMON_SETTINGS, beside_trees, compact_text, fit_centres
from coverfit.learners.contrasts import fit_contrasts
from coverfit.learners.distribution import Quantiles
from coverfit.learners.folds import held_rows, in_row_order, make_folds
from coverfit.learners.ridge import fit_ridge
from coverfit.learners.tabular_network import Layers, TabularNetwork, batches, network_inputs, orthogonalise
from coverfit.learners.task import Sample, Task
from coverfit.tables.encoding import Features


def numbers_only(numbers):
    return Features(numbers, np.zeros((len(numbers), 0), np.int32), ())


def blank_sample(rows, times=None):
    return Sample(numbers_only(np.zeros((rows, 1))), np.zeros(rows), np.zeros((rows, 0), int), times=times)


@pytest.mark.parametrize("rows", [2, 7, 103])
def test_random_folds_hold_every_row_once(rows):
    folds = make_folds(blank_sample(rows), seed=0)
    assert held_rows(folds).tolist() == list(range(rows))
    assert in_row_order(folds, [fold.held for fold in folds]).tolist() == list(range(rows))
    assert all(sorted([*fold.fitted, *fold.held]) == list(range(rows)) for fold in folds)


@pytest.mark.parametrize("times", [np.arange(100), np.arange(100) // 30, np.arange(100) > 0, np.arange(2)])
def test_ordered_folds_only_predict_the_future(times):
    *chain, last = make_folds(blank_sample(len(times), times), seed=0)
    assert all(times[fold.fitted].max() < times[fold.held].min() and not fold.kept for fold in chain)
    assert chain[-1].held[-1] == len(times) - 1
    assert last.kept
    assert len(last.fitted) == len(times)


def test_scaled_inputs_ignore_units_and_stay_bounded():
    numbers = np.random.default_rng(0).normal(size=(50, 3))
    numbers[:5, 0], numbers[:, 2] = np.nan, np.nan
    scaler, moved = Scaler.robust(numbers), 1e6 * numbers + 1.7e9
    np.testing.assert_allclose(scaler.squashed(numbers), Scaler.robust(moved).squashed(moved), atol=1e-9)
    far = scaler.squashed(np.array([[np.nan, 1e308, 5.0], [np.inf, -np.inf, np.nan]]))
    np.testing.assert_allclose(far, [[0, 3, 0, 1], [3, -3, 0, 0]], atol=1e-6)


def test_members_learn_nothing_from_each_other():
    body = TabularNetwork(2, (3, 4), outputs=2, layers=Layers(width=8), members=3)
    torch.nn.init.ones_(body.weights[-1])
    body(torch.ones(5, 2), torch.tensor([[2, 3]] * 5))[1].sum().backward()
    for parameter in body.parameters():
        first, second, third = parameter.grad.chunk(3)
        assert second.any()
        assert not first.any()
        assert not third.any()


def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values():
    left, _, right = torch.linalg.svd(torch.randn(9, 4, generator=torch.Generator().manual_seed(0)), False)
    result = orthogonalise((left * torch.tensor([20.0, 5, 2, 1]) @ right)[None])[0]
    values = left.T @ result @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < values.diag().min() < values.diag().max() < 1.3


def test_batches_show_every_row_equally_often():
    stream = batches(np.arange(7), 10, np.random.default_rng(0))
    assert np.bincount(np.concatenate([next(stream) for _ in range(7)])).tolist() == [10] * 7


def test_the_graph_of_a_booster_predicts_like_lightgbm():
    random = np.random.default_rng(0)
    numbers, codes = random.normal(size=(900, 2)), random.integers(0, 70, (900, 1), np.int32)
    numbers[:90, 0] = np.nan
    labels = np.nan_to_num(numbers[:, 0], nan=3) + np.sin(3 * numbers[:, 1]) + codes[:, 0] % 3
    table = lightgbm.Dataset(np.hstack([numbers, codes]), labels, categorical_feature=[2])
    booster = lightgbm.train(COMMON_SETTINGS | {"min_data_in_leaf": 3}, table, 20)
    numbers[::7, 1] = np.nan  # in a column that had none
    features, expected = (
        Features(numbers, codes, (70,)),
        booster.predict(np.hstack([numbers, codes]), num_threads=1),
    )
    for text, slack in ((booster.model_to_string(), 1e-12), (compact_text(booster), 2e-4)):
        graph = Graph.of(lambda rows, _, text=text: Forest([text])(rows), features)
        np.testing.assert_allclose(graph(features)[:, 0], expected, atol=slack, rtol=0)


@pytest.mark.parametrize(("columns", "cardinalities"), [(2, (3, 4)), (2, ()), (0, (3,))])
def test_the_graph_of_a_network_computes_what_was_trained(columns, cardinalities):
    random = np.random.default_rng(0)
    codes = random.integers(0, 3, (9, len(cardinalities)), np.int32)
    features, anchors = (
        Features(random.normal(size=(9, columns)), codes, cardinalities),
        random.normal(size=(9, 2)),
    )
    scaler = Scaler.robust(features.numbers)
    network = TabularNetwork(columns, cardinalities, SHAPE_OUTPUTS + 2, layers=Layers(width=8), members=3)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += torch.tensor(random.normal(0, 0.1, parameter.shape))
        expected = Quantiles(0.7)(
            network(*network_inputs(scaler, features)), torch.tensor(anchors).float()
        ).mean(0)
    graph = Graph.of(Distribution(network.trained(scaler), 0.7), features, (2,))
    np.testing.assert_allclose(graph(features, anchors), expected, atol=1e-5)


def test_independent_errors_are_blended_by_their_precision():
    errors = np.random.default_rng(0).normal(size=(20_000, 2)) * [1, 2]
    # The third model only magnifies the first one's errors, and would need a negative share.
    anchors = np.column_stack([errors, 3 * errors[:, 0]])
    np.testing.assert_allclose(best_blend(anchors, blank_sample(20_000)), [0.8, 0.2, 0], atol=0.035)


def test_the_ridge_finds_a_line_and_ignores_a_constant_column():
    numbers = np.column_stack([np.linspace(0, 50, 90), np.full(90, 0.1)])
    sample = replace(blank_sample(90), features=numbers_only(numbers), labels=1 - numbers[:, 0] / 25)
    ridge, members = fit_ridge(sample, make_folds(sample, seed=0))
    np.testing.assert_allclose(members, np.tile(sample.labels, (5, 1)), atol=1e-3)
    np.testing.assert_allclose(ridge(numbers_only(np.array([[75.0, 7.0]]))), -2, atol=1e-3)


def numbers_sample(numbers, labels):
    return Sample(numbers_only(numbers), labels, np.zeros((len(labels), 0), int))


def test_a_ratio_of_two_sizes_is_found_beside_a_copy_and_a_constant():
    random = np.random.default_rng(0)
    households, ratio = np.exp(random.normal(size=2000)), np.exp(0.2 * random.normal(size=2000))
    numbers = np.c_[households, 3 * households, households * ratio, np.ones(2000), random.random(2000)]
    numbers[:20, 0] = np.nan
    contrasts = fit_contrasts(numbers_sample(numbers, np.log(ratio) + 0.2 * random.normal(size=2000)))
    found = contrasts(numbers)
    assert np.isnan(found[:20]).all()
    assert abs(np.corrcoef(found[20:, -1], np.log(ratio[20:]))[0, 1]) > 0.95
    numbers[20, 2] = -5
    graph = Graph.of(lambda rows, _: contrasts(rows.numbers), numbers_only(numbers))
    np.testing.assert_allclose(graph(numbers_only(numbers)), contrasts(numbers), atol=1e-12)


@pytest.mark.parametrize("columns", [0, 1, 5])
def test_independent_columns_give_no_contrast(columns):
    numbers = np.random.default_rng(0).normal(size=(500, columns))
    assert fit_contrasts(numbers_sample(numbers, numbers.sum(1))) is None


def test_each_folds_trees_learn_only_what_its_start_leaves_over():
    random = np.random.default_rng(0)
    numbers, starts = random.random((500, 1)), random.normal(size=500)
    step = 1.0 * (numbers[:, 0] > 0.5)
    sample = numbers_sample(numbers, starts + step)
    folds, shifts = make_folds(sample, 0), np.arange(5)[:, None]
    _, left = fit_centres(sample, folds, Task(None, (0.9,), None), 40, 0.3, starts + shifts)
    for shift, fold in enumerate(folds):
        assert np.median(np.abs(left[fold.held] - (step[fold.held] - shift))) < 0.01
    assert beside_trees(sample, folds)(np.tile(starts + step, (5, 1))) > 0.9
    assert beside_trees(numbers_sample(numbers, step), folds)(np.tile(starts, (5, 1))) < 0.1


def test_trees_on_a_wide_table_find_a_bend_and_a_category_in_their_own_columns(monkeypatch):
    random = np.random.default_rng(0)
    features = Features(random.normal(size=(600, 900)), random.integers(0, 3, (600, 1), np.int32), (3,))
    labels = np.abs(features.numbers[:, 777]) + (features.categories[:, 0] == 1)
    sample = Sample(features[:200], labels[:200], np.zeros((200, 0), int))

    def error():
        trees, _ = fit_centres(sample, make_folds(sample, 0), Task(None, (0.9,), None), 20, 0.3)
        guesses = Graph.of(lambda rows, _: trees(rows), features)(features[200:])
        return np.mean((guesses - labels[200:]) ** 2)

    screened = error()
    monkeypatch.setattr("coverfit.learners.boosters.WIDE", 1000)
    assert screened < min(1.1 * error(), 0.4 * labels.var())
