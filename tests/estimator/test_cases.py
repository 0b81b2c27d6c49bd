"""Small inputs on which other tools go wrong."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn

from coverfit import BoundRegressor, CoverfitError, CoverfitWarning, TooFewRowsError


def linear(*cover, **parameters):
    return BoundRegressor(*cover, learner="linear", **parameters)


@pytest.fixture(scope="module")
def fitted(parcels):
    X, y = parcels(600)
    return linear(by="carrier").fit(X, y), X, y


@pytest.mark.parametrize("holds_on", ["new", "training"])
@pytest.mark.parametrize("loss", ["squared", "huber", nn.L1Loss()])
def test_bounds_scale_and_shift_with_the_labels(parcels, holds_on, loss):
    X, y = parcels(100)
    size = "auto" if holds_on == "training" or loss == "squared" else 20  # one loss shows it for folds
    model = linear(holds_on=holds_on, loss=loss, limits=None, calibration_size=size)
    bounds, covered = model.fit(X, y).predict(X), model.certificate_.covered
    for scale, origin in [(1e6, 0), (1e-6, 0), (1, 1.7e9)]:
        labels = y * scale + origin
        moved = model.fit(X, labels).predict(X)
        assert model.certificate_.covered == covered
        assert holds_on == "new" or (moved >= labels).sum() == 90
        if origin:
            assert np.maximum(moved - labels, 0).mean() == pytest.approx(
                np.maximum(bounds - y, 0).mean(), rel=0.03
            )
        else:
            assert moved / scale == pytest.approx(bounds, rel=0.01)


def test_too_few_rows_say_how_many_are_needed(parcels):
    with pytest.raises(TooFewRowsError, match=r"9 calibration rows.*18 rows in all"):
        linear(0.9).fit(*parcels(6))
    assert linear(0.9).fit(*parcels(18)).certificate_.rows == 18


def test_the_rank_is_computed_in_decimals(parcels):
    certificate = linear(0.68, calibration_size=74).fit(*parcels(150)).certificate_
    assert (certificate.rows, certificate.required, certificate.covered) == (74, 51, 51)


@pytest.mark.parametrize("learner", ["linear", "auto"])
def test_mostly_zero_labels_give_finite_bounds_from_zero_up(parcels, learner):
    X, y = parcels(400)
    y = np.where(np.arange(400) % 25 == 0, y * 100, 0)
    model = BoundRegressor(learner=learner).fit(X, y)
    assert 0 <= model.predict(X).min() <= model.predict(X).max() < y.max()
    assert model.certificate_.tied and "A limit alone" in str(model.certificate_)


def test_ties_in_the_labels_are_named():
    y = np.repeat([3.0, 4, 5, 6, 7, 8], 10)
    model = linear(count=25, holds_on="training").fit(np.ones((60, 1)), y)
    assert model.certificate_.covered == 30 and "Ties decide" in str(model.certificate_)


def test_missing_labels_and_misaligned_indexes_are_refused(parcels):
    X, y = parcels(40)
    with pytest.raises(CoverfitError, match=r"2 of 40 rows.*row 5"):
        linear().fit(X, np.where(np.isin(np.arange(40), [5, 9]), np.nan, y))
    with pytest.raises(CoverfitError, match="indexes"):
        linear().fit(X, pd.Series(y).sample(frac=1, random_state=0))


def test_columns_are_matched_by_name_in_any_kind_of_frame(fitted):
    model, X, _ = fitted
    bounds = model.predict(X)
    assert np.array_equal(model.predict(X.iloc[:, ::-1].assign(extra="x")), bounds)
    assert model.predict(pl.from_pandas(X)) == pytest.approx(bounds, rel=1e-9)
    with pytest.raises(CoverfitError, match="'distance'"):
        model.predict(X.drop(columns="distance"))


def test_an_unseen_group_gets_a_finite_bound_and_a_warning(fitted):
    model, X, _ = fitted
    with pytest.warns(CoverfitWarning, match=r"4 of 4 rows.*'carrier'"):
        assert np.isfinite(model.predict(X[:4].assign(carrier="drone"))).all()


def test_a_tiny_group_is_pooled_and_a_small_one_gets_the_rows_it_needs(parcels):
    X, y = parcels(2000)
    X.loc[:2, "carrier"], X.loc[3:22, "carrier"] = "bike", "boat"
    certificate = linear(by="carrier").fit(X, y).certificate_
    assert certificate.pooled == (("carrier", "bike"),)
    assert [tally.rows for tally in certificate.groups if tally.group == "boat"] == [9]


@pytest.mark.parametrize("learner", ["linear", "auto"])
def test_shares_never_cross_far_outside_the_data(learner):
    random = np.random.default_rng(0)
    X = random.normal(size=(32, 2))
    model = BoundRegressor([0.5, 0.05], learner=learner).fit(X, X[:, 0] * random.normal(size=32))
    bounds = model.predict(random.normal(size=(500, 2)) * 1e4)
    assert bounds.shape == (500, 2) and (bounds[:, 1] <= bounds[:, 0]).all()


def test_an_interval_on_nearly_noiseless_rows_never_inverts():
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 1))
    y = X[:, 0] + random.normal(size=200) * np.where(X[:, 0] > 1, 1, 1e-9)
    lower, upper = linear(0.5, side="both").fit(X, y).predict(np.r_[X, X * 1e3]).T
    assert (lower <= upper).all()


def test_whole_weights_count_as_repeated_training_rows(parcels):
    X, y = parcels(90)
    weights = np.tile([1, 2, 3], 30)
    model = linear(0.8, holds_on="training").fit(X, y, sample_weight=weights)
    certificate = model.certificate_
    assert (certificate.rows, certificate.required) == (180, 144)
    assert 144 <= weights[model.predict(X) >= y].sum() == certificate.covered <= 146


def test_equal_weights_change_nothing_for_new_rows(fitted):
    model, X, y = fitted
    weighted = linear(by="carrier").fit(X, y, sample_weight=np.full(600, 50))
    assert (
        np.array_equal(weighted.predict(X), model.predict(X)) and weighted.certificate_ == model.certificate_
    )


@pytest.mark.parametrize(("step", "digits"), [(1, 0), (0.1, 1)])
@pytest.mark.parametrize("side", ["upper", "lower"])
def test_rounded_bounds_are_clean_and_counted_after_rounding(parcels, step, digits, side):
    X, y = parcels(200)
    y = y.round(digits)
    bounds = linear(holds_on="training", round_to=step, side=side).fit(X, y).predict(X)
    assert np.array_equal(bounds, bounds.round(digits))
    assert (bounds >= y if side == "upper" else bounds <= y).sum() == 180


def test_a_steep_line_is_not_shrunk():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 1))
    bounds = linear().fit(x, 100 * x[:, 0] + random.normal(size=500)).predict([[0.0], [1.0]])
    assert bounds[1] - bounds[0] == pytest.approx(100, abs=0.5)


def not_a_number(prediction, label):
    return (prediction - label).sqrt()


def flat(prediction, label):
    return (prediction - label).round().abs()


def detached(prediction, label):
    return torch.tensor(np.abs(prediction.detach().numpy() - label.numpy()))


@pytest.mark.parametrize(
    ("loss", "fault"), [(not_a_number, "NaN"), (flat, "no gradient"), (detached, "no gradient")]
)
def test_a_broken_loss_is_named(parcels, loss, fault):
    with pytest.raises(CoverfitError, match=f"{loss.__name__}.*{fault}"):
        linear(loss=loss).fit(*parcels(50))


def test_relative_bounds_are_in_proportion_to_the_price():
    random = np.random.default_rng(0)
    prices = np.geomspace(10, 1e6, 1000)
    X = np.log(prices)[:, None]
    ratios = (
        linear(side="lower", loss="relative").fit(X, prices * random.lognormal(0, 0.2, 1000)).predict(X)
        / prices
    )
    assert ratios == pytest.approx(np.exp(-0.2 * 1.2816), rel=0.1)
