import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from torch import nn

import coverfit
from coverfit import BoundRegressor, CoverfitError


@pytest.mark.parametrize(
    "parameters",
    [
        {
            "learner": "auto",
            "cover": [0.8, 0.5],
            "side": "both",
            "by": ["carrier", "fragile"],
            "round_to": 0.5,
        },
        {"learner": "network", "loss": "relative", "side": "lower", "confidence": 0.8, "time": "sent"},
        {"learner": "trees", "limits": (30, None), "loss": "padding"},
        {"learner": "trees", "count": 111, "holds_on": "training"},
        {"learner": "network", "count": np.int64(111), "holds_on": "training", "solver": "alternating"},
        {"learner": "linear", "cover": np.float32(0.7), "holds_on": "training", "by": "carrier"},
    ],
    ids=lambda parameters: "-".join(parameters),
)
def test_a_loaded_model_is_the_saved_one_at_any_batch_size(parcels, tmp_path, parameters):
    X, y = parcels(150)
    model = BoundRegressor(**parameters).fit(X, y)
    model.save(tmp_path / "model")
    loaded = coverfit.load(tmp_path / "model")
    assert np.array_equal(loaded.predict(X), model.predict(X))
    assert loaded.certificate_ == model.certificate_ and loaded.score(X, y) == model.score(X, y)
    assert loaded.get_params() == model.get_params() | {"cover": pytest.approx(model.cover)}
    in_pieces = np.concatenate([loaded.predict(X[start : start + 7]) for start in range(0, 150, 7)])
    assert in_pieces == pytest.approx(model.predict(X), rel=1e-13)
    if model.holds_on == "training":
        assert (in_pieces >= y).sum() == model.certificate_.covered
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "model").read_bytes()


def test_an_own_module_is_passed_again_and_checked(parcels, tmp_path):
    def design(activation=nn.ReLU, width=8):
        return nn.Sequential(
            nn.LazyLinear(width), nn.BatchNorm1d(width), nn.Dropout(0.1), activation(), nn.Linear(width, 1)
        )

    X, y = parcels(60)
    model = BoundRegressor(count=41, holds_on="training", learner=design()).fit(X, y)
    model.save(tmp_path / "model")
    loaded = coverfit.load(tmp_path / "model", learner=design())
    assert sum(loaded.predict(X[row : row + 1])[0] >= y[row] for row in range(60)) == 41
    for wrong, message in [
        (None, "own PyTorch"),
        (design(width=9), "not the module"),
        (design(nn.Tanh), "else"),
    ]:
        with pytest.raises(CoverfitError, match=message):
            coverfit.load(tmp_path / "model", learner=wrong)


def test_an_own_regressor_is_passed_again_and_checked(parcels, tmp_path):
    X, y = parcels(60)
    model, retrained = (
        BoundRegressor(learner=Ridge(), holds_on="training").fit(X, each) for each in (y, y + 1)
    )
    model.save(tmp_path / "model")
    assert np.array_equal(coverfit.load(tmp_path / "model", model.regressor_).predict(X), model.predict(X))
    for wrong, message in [
        (None, "own Ridge"),
        (Ridge(), "not fitted"),
        (retrained.regressor_, "differently"),
    ]:
        with pytest.raises(CoverfitError, match=message):
            coverfit.load(tmp_path / "model", learner=wrong)


def test_a_frozen_booster_on_categories_is_told_from_a_retrained_one(parcels, tmp_path):
    X, y = parcels(60)
    X = X.drop(columns="sent").astype({"carrier": "category"})
    booster, retrained = (LGBMRegressor(n_jobs=1, verbose=-1).fit(X, each) for each in (y, y + 1))
    model = BoundRegressor(learner=FrozenEstimator(booster)).fit(X[:30], y[:30], calibration=(X[30:], y[30:]))
    model.save(tmp_path / "model")
    assert np.array_equal(coverfit.load(tmp_path / "model", booster).predict(X), model.predict(X))
    with pytest.raises(CoverfitError, match="differently"):
        coverfit.load(tmp_path / "model", retrained)


def test_prediction_needs_no_loss_function(parcels, tmp_path):
    X, y = parcels(60)
    model = BoundRegressor(learner="linear", loss=nn.L1Loss(), calibration_size=12).fit(X, y)
    model.save(tmp_path / "model")
    loaded = coverfit.load(tmp_path / "model")
    assert np.array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(CoverfitError, match=r"L1Loss\(\).*loss="):
        loaded.score(X, y)
    assert coverfit.load(tmp_path / "model", loss=nn.L1Loss()).score(X, y) == model.score(X, y)
