"""The parts that the cross-fitted learners are built from."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest
import torch

from coverfit.learners.blend import best_blend
from coverfit.learners.body import Body
from coverfit.learners.descent import batches, orthogonalise
from coverfit.learners.folds import held_rows, in_row_order, make_folds
from coverfit.learners.forest import COMMON_SETTINGS, Forest, compact_text
from coverfit.learners.inputs import Inputs
from coverfit.learners.ridge import fit_ridge
from coverfit.learners.task import Sample
from coverfit.tables.features import Features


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
    plain, moved = (numbers_only(values) for values in (numbers, 1e6 * numbers + 1.7e9))
    inputs = Inputs.fit(plain)
    torch.testing.assert_close(inputs.tensors(plain)[0], Inputs.fit(moved).tensors(moved)[0])
    far, _ = inputs.tensors(numbers_only(np.array([[np.nan, 1e308, 5.0], [np.inf, -np.inf, np.nan]])))
    np.testing.assert_allclose(far, [[0, 3, 0, 1], [3, -3, 0, 0]], atol=1e-6)


def test_members_learn_nothing_from_each_other():
    body = Body(2, (3, 4), outputs=2, members=3, width=8)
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


def test_a_compact_booster_predicts_like_the_original():
    random = np.random.default_rng(0)
    numbers, codes = random.normal(size=(400, 1)), random.integers(0, 40, (400, 1), np.int32)
    numbers[:40] = np.nan
    matrix, labels = np.hstack([numbers, codes]), np.nan_to_num(numbers[:, 0], nan=3) + codes[:, 0] % 3
    booster = lightgbm.train(COMMON_SETTINGS, lightgbm.Dataset(matrix, labels, categorical_feature=[1]), 20)
    forest = Forest.from_state(Forest([compact_text(booster)]).state())
    expected = booster.predict(matrix, num_threads=1)
    np.testing.assert_allclose(forest.predict(Features(numbers, codes, (40,))), expected, atol=2e-4)


def test_independent_errors_are_blended_by_their_precision():
    errors = np.random.default_rng(0).normal(size=(20_000, 2)) * [1, 2]
    # The third model only magnifies the first one's errors, and would need a negative share.
    anchors = np.column_stack([errors, 3 * errors[:, 0]])
    np.testing.assert_allclose(best_blend(anchors, blank_sample(20_000)), [0.8, 0.2, 0], atol=0.035)


def test_the_ridge_finds_a_line_and_ignores_a_constant_column():
    numbers = np.column_stack([np.linspace(0, 50, 90), np.full(90, 0.1)])
    sample = replace(blank_sample(90), features=numbers_only(numbers), labels=1 - numbers[:, 0] / 25)
    ridge, held = fit_ridge(sample, make_folds(sample, seed=0))
    np.testing.assert_allclose(held, sample.labels, atol=1e-3)
    np.testing.assert_allclose(ridge.predict(numbers_only(np.array([[75.0, 7.0]]))), -2, atol=1e-3)
