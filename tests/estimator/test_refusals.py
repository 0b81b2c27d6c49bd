"""What has no meaning is refused before any training, for rows in memory and on disk alike."""

import numpy as np
import pytest
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from torch import nn

from coverfit import BoundRegressor, CoverfitError

TRAINING = {"holds_on": "training"}
UNEVEN = {"sample_weight": np.arange(1, 61)}


def in_memory(model, X, y, sample_weight=None, calibration=None):
    model.fit(X, y, sample_weight, calibration)


def streamed(model, X, y, sample_weight=None, calibration=None):
    def read(start, stop):
        for rows in (slice(start, min(stop, 25)), slice(max(start, 25), stop)):
            yield X[rows], y[rows], None if sample_weight is None else sample_weight[rows]

    model.fit_batches(read, len(y), calibration)


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    monkeypatch.setattr(torch.optim, "Adam", None)


@pytest.mark.parametrize("fit", [in_memory, streamed])
@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"cover": 90}, {}, "write 0.9"),
        ({"cover": 0.999}, {}, "needs at least 999"),
        ({"count": 61} | TRAINING, {}, "between 1 and the number of rows, 60"),
        ({"count": 5} | TRAINING, UNEVEN, "cannot be weighted"),
        ({"cover": 0.5, "confidence": 0.9}, UNEVEN, "equal weight"),
        ({}, {"sample_weight": np.arange(-1, 59)}, "negative"),
        (
            {"loss": lambda bounds, y: (bounds - y).square().mean().sqrt()} | TRAINING,
            UNEVEN,
            "no value per row",
        ),
        ({"loss": "width"}, {}, "side='both'"),
        ({"loss": "mse"}, {}, "'squared'"),
        ({"loss": nn.MSELoss}, {}, r"L1Loss\(\)"),
        ({"learner": "forest"}, {}, "'trees'"),
        ({"learner": "trees", "solver": "alternating"}, {}, "network or linear"),
        ({"side": "both", "solver": "alternating"}, {}, "one bound"),
        ({"by": "carier"}, {}, "Did you mean 'carrier'"),
        ({"limits": (None, 30)}, {}, "Widen the limits"),
        ({"calibration_size": 60}, {}, "leaves none"),
        ({"calibration_size": 5}, {}, "at least 9"),
        ({"calibration_size": 0.3} | TRAINING, {}, "leave calibration_size out"),
        ({"device": "abacus"}, {}, "'cpu'"),
        ({}, {"calibration": "rows"}, r"\(X, y\)"),
    ],
)
def test_settings(parcels, fit, parameters, arguments, message):
    with pytest.raises(CoverfitError, match=message):
        fit(BoundRegressor(**parameters), *parcels(60), **arguments)


@pytest.mark.parametrize("fit", [in_memory, streamed])
def test_calibration_rows(parcels, fit):
    (X, y), (held, labels) = parcels(60), parcels(30, seed=1)
    X, held = X.assign(floor=np.arange(60)), held.assign(floor=3)
    for calibration, weights, message in [
        (
            (X[::-2].astype({"floor": float, "distance": "float32"}), y[::-2]),
            None,
            "30 of the 30 calibration rows",
        ),
        ((held.drop(columns="floor"), labels), None, "no column 'floor'"),
        ((held, labels), np.arange(1, 61), "weighted calibration rows"),
    ]:
        with pytest.raises(CoverfitError, match=message):
            fit(BoundRegressor(), X, y, weights, calibration)


@pytest.mark.parametrize(
    ("learner", "message"), [(FrozenEstimator(Ridge()), "calibration="), (nn.Linear(2, 1), r"\(rows, 11\)")]
)
def test_own_learners(parcels, learner, message):
    with pytest.raises(CoverfitError, match=message):
        BoundRegressor(learner=learner).fit(*parcels(60))
