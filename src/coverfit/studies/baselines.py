"""The simple methods that a model is compared with. Each is calibrated to the model's own promise."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import lightgbm
import numpy as np

from coverfit.fitting.model import Model
from coverfit.fitting.observed import Observed
from coverfit.fitting.settings import Settings
from coverfit.fitting.split import calibration_rows
from coverfit.learners.task import Progress
from coverfit.promise.calibration import calibrate
from coverfit.promise.order import quantile
from coverfit.promise.rows import Rows
from coverfit.tables.encoding import time_values
from coverfit.tables.features import Features

STOPPING_SHARE = 0.15
MOST_ROUNDS = 2_000
PATIENCE = 50
_BOOSTING = {
    "learning_rate": 0.05,
    "num_threads": 1,  # several can crash beside PyTorch
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


@dataclass(frozen=True)
class _Shape:
    """Each output is a constant, plus a booster's prediction if it has one."""

    constants: np.ndarray  # (ends, shares)
    boosters: tuple[lightgbm.Booster, ...] = ()  # none, one for all outputs, or one for each

    def predict(self, features: Features) -> np.ndarray:
        raw = np.tile(self.constants.ravel(), (len(features), 1))
        if self.boosters:
            matrix = _matrix(features)
            raw += np.column_stack([_predict(booster, matrix) for booster in self.boosters])
        return raw.reshape(len(features), *self.constants.shape)


def fit_baselines(model: Model, settings: Settings, given: Observed, progress: Progress) -> dict[str, Model]:
    """Models that differ from `model` only in the bound's shape, from the rows that it was `given`."""
    frame = given.table.frame
    times = None if settings.time is None else time_values(frame, settings.time)
    counts = calibration_rows(settings, model.groups.codes(frame), given.weights, times)
    fitted, counted = given[np.flatnonzero(~counts)], given[np.flatnonzero(counts)]
    stops = latest_or_random(
        len(fitted), STOPPING_SHARE, None if times is None else times[~counts], settings.seed
    )
    features = model.predictor.encoder.transform(fitted.table.frame)
    labels = model.predictor.scale.scaled(fitted.labels)
    weights = np.ones(len(fitted)) if fitted.weights is None else fitted.weights / fitted.weights.mean()
    trainer = _Trainer(_matrix(features), len(features.cardinalities), labels, weights, stops, settings.seed)

    progress("Fitting the baselines", 0)
    mean = trainer.boost(objective="l2")
    residuals = labels - _predict(mean, trainer.matrix)
    levels = _levels(model)
    quantiles = []
    for done, level in enumerate(levels.ravel(), start=1):
        progress("Fitting the baselines", done / (levels.size + 1))
        quantiles.append(trainer.boost(objective="quantile", alpha=level))
    shapes = {
        "constant": _Shape(_constants(model, labels, weights)),
        "shifted mean": _Shape(_constants(model, residuals, weights), (mean,)),
        "quantile": _Shape(np.zeros(levels.shape), tuple(quantiles)),
    }
    return {name: _calibrated(model, shape, counted) for name, shape in shapes.items()}


def latest_or_random(rows: int, share: float, times: np.ndarray | None, seed: int) -> np.ndarray:
    """A mask for `share` of the rows: the latest, with equal times kept together, or else random ones."""
    size = max(round(share * rows), 1)
    if times is None or times.min() == times.max():
        # A stream of its own, so that these rows are unrelated to those that a fit draws with this seed.
        return np.random.default_rng([seed, rows]).permutation(rows) < size
    return (times >= np.partition(times, -size)[-size]) & (times > times.min())


@dataclass(frozen=True)
class _Trainer:
    matrix: np.ndarray
    categories: int  # the first columns of `matrix`
    labels: np.ndarray
    weights: np.ndarray
    stops: np.ndarray  # the rows that end the boosting
    seed: int

    def boost(self, **objective: Any) -> lightgbm.Booster:
        learns = self.stops if self.stops.all() else ~self.stops
        # The usual 20 rows a leaf would leave small data without a single split.
        leaf = {"min_data_in_leaf": int(np.clip(learns.sum() // 10, 2, 20)), "seed": self.seed}
        learning, stopping = (
            lightgbm.Dataset(
                self.matrix[rows],
                self.labels[rows],
                weight=self.weights[rows],
                categorical_feature=list(range(self.categories)),
            )
            for rows in (learns, self.stops)
        )
        return lightgbm.train(
            _BOOSTING | leaf | objective,
            learning,
            MOST_ROUNDS,
            valid_sets=[stopping],
            callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
        )


def _levels(model: Model) -> np.ndarray:
    """The quantile that each output stands for, `(ends, shares)`. An interval leaves equal tails."""
    shares = np.array(model.shares)
    reach = (1 + shares) / 2 if model.promise.side == "both" else shares
    return np.array([reach if sign > 0 else 1 - reach for sign in model.promise.signs])


def _constants(model: Model, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The tightest constants `(ends, shares)` that cover each share of `values`."""

    def at(level: float) -> float:
        return float(quantile(values, level, weights=weights)[0])

    if model.promise.side != "both":
        return np.array([[at(level) for level in _levels(model)[0]]])
    # On skewed labels, equal tails would make these baselines far wider than they need to be.
    intervals = [
        [(at(tail), at(tail + share)) for tail in (1 - share) * np.linspace(0.05, 0.95, 11)]
        for share in model.shares
    ]
    return np.array([min(choices, key=lambda ends: ends[1] - ends[0]) for choices in intervals]).T


def _calibrated(model: Model, shape: _Shape, counted: Observed) -> Model:
    predictor = replace(model.predictor, shape=shape, base=None)
    codes = model.groups.codes(counted.table.frame)
    rows = Rows(predictor.raw(counted.table), counted.labels, codes, counted.weights)
    offsets = calibrate(model.promise, [rows], [len(names) for names in model.groups.names]).offsets
    return replace(model, predictor=predictor, offsets=offsets)


def _matrix(features: Features) -> np.ndarray:
    # The last column keeps the matrix from being empty when the only feature is a time.
    return np.column_stack([features.categories, features.numbers, np.zeros(len(features))])


def _predict(booster: lightgbm.Booster, matrix: np.ndarray) -> np.ndarray:
    return np.asarray(booster.predict(matrix, num_threads=1))
