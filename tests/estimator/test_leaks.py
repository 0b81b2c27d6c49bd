"""Ways in which rows could end up both learned and counted, or unlike new ones."""

import zlib

import numpy as np
import pytest
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from torch import nn

from coverfit import BoundRegressor, CoverfitError


def test_a_users_shuffle_with_the_same_seed_is_not_undone():
    x = np.random.default_rng(0).permutation(1000) / 1000
    constant = nn.Linear(1, 1, bias=False).requires_grad_(False)
    constant.weight.zero_()
    assert BoundRegressor(learner=constant).fit(x[:, None], x).predict([[0]]) == pytest.approx(0.9, abs=0.06)


def test_fitted_rows_are_refused_for_calibration_but_honest_repeats_are_not(parcels):
    X, y = parcels(200)
    with pytest.raises(CoverfitError, match="60 of the 60 calibration rows"):
        BoundRegressor().fit(X, y, calibration=(X[:60], y[:60]))
    X, y = X[["carrier"]], y.round()
    model = BoundRegressor(learner="linear").fit(X[:100], y[:100], calibration=(X[100:], y[100:]))
    assert model.certificate_.rows == 100


def test_a_frozen_step_inside_a_pipeline_needs_calibration_rows(parcels):
    with pytest.raises(CoverfitError, match="calibration="):
        BoundRegressor(learner=make_pipeline(FrozenEstimator(Ridge()))).fit(*parcels(50))


def test_a_module_that_depends_on_its_batch_is_refused(parcels):
    module = nn.Sequential(nn.LazyLinear(2), nn.BatchNorm1d(2, track_running_stats=False), nn.Linear(2, 1))
    with pytest.raises(CoverfitError, match="rest of the batch"):
        BoundRegressor(learner=module).fit(*parcels(50))


def test_a_weighted_promise_says_so(parcels):
    with torch.inference_mode():
        model = BoundRegressor(learner="linear").fit(*parcels(500), sample_weight=np.tile([1, 2], 250))
    assert "90% of the weight of new rows" in str(model.certificate_)


def test_a_float32_regressor_keeps_its_count_row_by_row():
    X = np.random.default_rng(1).normal(size=(30, 9)).astype(np.float32)
    y = X.sum(1) + X[:, 0] ** 2
    model = BoundRegressor(count=20, holds_on="training", learner=Ridge()).fit(X, y)
    assert sum(model.predict(X[[row]].astype(float))[0] >= y[row] for row in range(30)) == 20


def test_regressors_read_rows_with_a_stray_gap_or_a_column_they_do_not_know(parcels):
    (X, y), (held, labels) = parcels(40), parcels(60, seed=1)
    gapped = held[["distance"]].mask(held.distance > 0.9)
    model = BoundRegressor(learner=Ridge()).fit(X[["distance"]], y, calibration=(gapped, labels))
    # The gapped rows get more room after the count, since no fitted row had a gap.
    assert (model.predict(gapped) >= labels).sum() >= model.certificate_.covered == 55
    frozen = FrozenEstimator(Ridge().fit(X[["distance"]], y))
    model = BoundRegressor(learner=frozen, by="fragile").fit(X, y, calibration=(held, labels))
    assert not model.certificate_.pooled


def test_subjects_whose_names_share_a_crc32_are_told_apart(parcels):
    (X, y), (held, labels) = parcels(60), parcels(60, seed=1)
    assert zlib.crc32(b"plumless") == zlib.crc32(b"buckeroo")
    X["who"], held["who"] = ["plumless", *map(str, range(59))], ["buckeroo", *map(str, range(100, 159))]
    model = BoundRegressor(learner="linear", cluster="who")
    assert model.fit(X, y, calibration=(held, labels)).certificate_.subjects == 60
    with pytest.raises(CoverfitError, match="share 9 subjects"):
        model.fit(X, y, calibration=(held.assign(who=range(50, 110)), labels))
