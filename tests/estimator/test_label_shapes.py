"""Labels whose sizes decide how the offsets must act."""

import numpy as np
import onnxruntime
import pytest
from scipy.stats import norm

import coverfit
from coverfit import BoundRegressor

LEVELS = np.geomspace(1, 10_000, 20)


def series(rows, seed):
    random = np.random.default_rng(seed)
    levels = random.choice(LEVELS, rows)
    return {"level": levels}, levels * (1 + 0.2 * random.normal(size=rows))


def test_small_and_large_series_each_get_a_bound_of_their_own_size(tmp_path):
    model = BoundRegressor().fit(*series(3000, 0), calibration=series(5000, 1))
    bounds = model.predict({"level": LEVELS})
    assert (bounds / LEVELS).max() < 3
    assert norm.cdf((bounds / LEVELS - 1) / 0.2)[-3:].mean() > 0.65
    assert "in proportion to their size" in str(model.certificate_)
    model.save(tmp_path / "model")
    coverfit.load(tmp_path / "model").export(tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"level": LEVELS})
    np.testing.assert_allclose(exported, bounds, rtol=1e-9)


def test_even_noise_on_labels_of_many_sizes_keeps_an_even_offset():
    X, _ = series(600, 0)
    model = BoundRegressor(learner="trees").fit(X, X["level"] + np.random.default_rng(1).normal(size=600))
    assert "in proportion" not in str(model.certificate_)


def test_nights_do_not_pay_for_misses_by_day():
    def solar(rows, seed):
        random = np.random.default_rng(seed)
        hours = random.uniform(0, 24, (rows, 1))
        return hours, np.sin((hours[:, 0] - 6) / 12 * np.pi).clip(0) * random.uniform(50, 100, rows)

    model = BoundRegressor(loss="pinball").fit(*solar(600, 0), calibration=solar(3000, 1))
    X, y = solar(5000, 2)
    assert np.mean((model.predict(X) >= y)[y > 0]) == pytest.approx(0.9, abs=0.03)


def test_solar_output_has_a_bound_near_zero_at_dawn_and_dusk():
    hours, random = np.arange(4800) % 24, np.random.default_rng(0)
    sun = np.where(np.abs(hours - 12) < 6, np.sin((hours - 6) / 12 * np.pi), 0)
    model = BoundRegressor(loss="pinball").fit({"hour": hours}, sun * random.uniform(200, 1000, 4800))
    assert model.predict({"hour": [0, 5, 6, 18, 19]}).max() < 15
    assert model.predict({"hour": [7, 12]}) == pytest.approx(920 * sun[[7, 12]], abs=25)


def test_a_wild_label_is_named_by_its_row(parcels):
    X, y = parcels(200)
    model = BoundRegressor(learner="linear", time="sent").fit(X, np.where(np.arange(200) == 17, 999_999, y))
    assert "Wild labels: 999999 in row 17 " in str(model.certificate_)


@pytest.mark.parametrize("learner", ["auto", "trees"])
def test_intervals_on_labels_of_many_sizes_grow_with_the_level(learner):
    model = BoundRegressor(side="both", learner=learner).fit(*series(700, 0), calibration=series(2000, 1))
    X, y = series(4000, 2)
    low, high = model.predict(X).T
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(0.9, abs=0.03)
    assert np.median((high - low) / X["level"]) < 1.2  # 0.66 gives every row 90%
