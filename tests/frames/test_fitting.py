"""Durations, sizes, allowed values and sparse matrices, through the estimator."""

import datetime as dt

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import Ridge
from sklearn.preprocessing import OneHotEncoder

import coverfit
from coverfit import BoundRegressor, CoverfitError, InfeasibleError

X = pd.DataFrame({"a": np.random.default_rng(0).random(300)})
NOISE = np.random.default_rng(1).lognormal(0, 0.3, 300)
SPANS = pd.to_timedelta((90_000 * X.a * NOISE).round() + 1, "s")
MEGABYTES = 3000 * X.a * NOISE + 1
SIZES = [f"{size / 1024:.1f} GB" if size >= 1024 else f"{size:.1f} MB" for size in MEGABYTES]


def megabytes(texts):
    return np.array([float(text[:-3]) * {"MB": 1, "GB": 1024}[text[-2:]] for text in texts])


def linear(**parameters):
    if "holds_on" not in parameters:
        parameters.setdefault("calibration_size", 0.3)  # one fit in place of five
    return BoundRegressor(learner="linear", **parameters)


def test_durations_come_back_as_durations(tmp_path):
    model = linear(round_to=dt.timedelta(minutes=15), limits=("2h", None), holds_on="training").fit(X, SPANS)
    model.save(tmp_path / "model")
    bounds = coverfit.load(tmp_path / "model").predict(X)
    assert (bounds >= SPANS).sum() == model.certificate_.covered >= 270
    assert not (bounds % np.timedelta64(15, "m")).any() and bounds.min() >= np.timedelta64(2, "h")
    assert model.evaluate(X, SPANS.astype(str)).covered == model.certificate_.covered
    with pytest.raises(CoverfitError, match="durations in fitting, and these are numbers"):
        model.evaluate(X, MEGABYTES)
    with pytest.raises(CoverfitError, match="numbers in fitting, and these are durations"):
        linear().fit(X, MEGABYTES).check(X, SPANS)


@pytest.mark.parametrize("side", ["upper", "lower"])
def test_the_count_holds_for_the_sizes_as_written(side):
    model = linear(side=side, holds_on="training", limits=("1 MB", None)).fit(X, SIZES)
    room = megabytes(model.predict(X)) - megabytes(SIZES)
    assert ((room if side == "upper" else -room) >= 0).sum() == model.certificate_.covered
    assert 270 <= model.certificate_.covered <= 272


def test_text_features_that_are_sizes_count_as_numbers():
    model = linear().fit({"asked": SIZES}, megabytes(SIZES))
    assert model.predict({"asked": ["2 GB", "77 MB"]}) == pytest.approx([2048, 77], abs=20)


@pytest.mark.parametrize(("y", "round_to"), [(MEGABYTES, [64, 512, 2048, 8192]), (SIZES, None)])
def test_an_export_rounds_as_predict_does(tmp_path, y, round_to):
    model = linear(side="both", round_to=round_to).fit(X, y)
    model.export(tmp_path / "model.onnx")
    (bounds,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"a": X.a.to_numpy()})
    assert np.array_equal(bounds, model.predict(X, as_numbers=True))
    assert round_to is None or set(bounds.flat) == set(round_to)


def test_a_refusal_says_what_the_largest_allowed_value_can_keep():
    y = np.arange(300)
    with pytest.raises(InfeasibleError, match=r"2 to 239, .* at most 80%"):
        linear(round_to=[2, 239], holds_on="training").fit(X, y)
    model = linear(cover=0.8, round_to=[2, 239], holds_on="training").fit(X, y)
    assert model.certificate_.covered == 240
    assert np.isfinite(model.score(X, y + 100))


@pytest.mark.parametrize("learner", ["auto", Ridge()])
def test_a_wide_sparse_matrix_is_learned_from_in_full(tmp_path, learner):
    random = np.random.default_rng(0)
    shops = random.integers(0, 250, 3000)
    y = 5 * random.normal(size=250)[shops] + random.normal(size=3000)
    matrix = OneHotEncoder().fit_transform(shops[:, None])
    model = BoundRegressor(learner=learner, calibration_size=0.2).fit(matrix[:2000], y[:2000])
    model.save(tmp_path / "model")
    loaded = coverfit.load(tmp_path / "model", getattr(model, "regressor_", None))
    bounds = loaded.predict(matrix[2000:].tocoo())
    assert 0.85 < (bounds >= y[2000:]).mean() < 0.95
    assert np.mean((bounds - y[2000:]) ** 2) < 6  # knowing each shop gives 2.6, and knowing none 66
    assert loaded.predict(matrix[2000:2020].toarray()) == pytest.approx(bounds[:20])
    assert loaded.evaluate(matrix[2000:], y[2000:]).covered == (bounds >= y[2000:]).sum()


def test_a_narrow_sparse_matrix_is_an_ordinary_table():
    matrix = scipy.sparse.random(300, 5, 0.3, random_state=0)
    sparse, dense = (linear().fit(each, NOISE).predict(each) for each in (matrix, matrix.toarray()))
    assert np.array_equal(sparse, dense)


def test_copies_in_a_sparse_matrix_are_found():
    matrix = scipy.sparse.random(300, 400, 0.02, "csr", random_state=0)
    model = linear().fit(scipy.sparse.vstack([matrix, matrix]), np.r_[NOISE, NOISE])
    assert "copy another row" in str(model.certificate_)


def test_an_explanation_comes_before_the_allowed_values():
    model = linear(round_to=[64, 512, 8192]).fit(X, MEGABYTES)
    assert len(np.unique(model.explain(X[:20]).contributions)) == 20
