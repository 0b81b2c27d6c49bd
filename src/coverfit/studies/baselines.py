"""The simple methods that a model is compared with. Each is calibrated to the model's own promise."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np

from coverfit.fitting.pipeline import Fit
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import as_sample
from coverfit.learners.boosters import QUIET_SETTINGS, as_dataset
from coverfit.learners.folds import latest_rows
from coverfit.learners.task import Progress, Sample
from coverfit.model.formulas.forest import Forest, zeros
from coverfit.model.formulas.predictions import traced
from coverfit.model.formulas.scalers import LabelScale
from coverfit.model.graph import Formula, Graph
from coverfit.model.model import Model, Predictor
from coverfit.promise.calibration import calibrate
from coverfit.promise.order import quantile

STOPPING_SHARE = 0.15
MOST_ROUNDS = 2_000
PATIENCE = 50


def fit_baselines(fit: Fit, settings: Settings, progress: Progress) -> dict[str, Model]:
    """Models that differ from the fit's only in their graph. They learn from and count the same rows."""
    model, fitted, counted = fit.model, fit.split.fitted, fit.split.counted.sample
    scale = LabelScale.fit(fitted.sample.labels, model.promise.logarithmic)
    sample = as_sample(fitted.sample, model.encoder, model.groups, scale, fitted.survey)
    stops = latest_or_random(len(sample), STOPPING_SHARE, settings.times(fitted.sample.table), settings.seed)
    levels, features = _levels(model), sample.features

    progress("Fitting the baselines", 0)
    mean = _boost(sample, stops, seed=settings.seed, objective="l2")
    residuals = sample.labels - Graph.of(lambda rows, _: mean(rows), features)(features)[:, 0]
    quantiles = []
    for done, level in enumerate(levels.ravel(), start=1):
        progress("Fitting the baselines", done / (levels.size + 1))
        quantiles.append(_boost(sample, stops, seed=settings.seed, objective="quantile", alpha=level))
    constants, shifts = (_constants(model, values, sample.weights) for values in (sample.labels, residuals))

    def calibrated(formula: Formula) -> Model:
        predictor = Predictor(model.encoder, traced(formula, scale, features))
        rows = counted.rows(predictor.raw(counted.table), model.groups)
        return replace(
            model, predictor=predictor, offsets=calibrate(model.promise, [rows], model.groups.sizes).offsets
        )

    return {
        "constant": calibrated(lambda rows, _: zeros(rows)[:, None, None] + constants),
        "shifted mean": calibrated(lambda rows, _: mean(rows)[:, None] + shifts),
        "quantile": calibrated(
            lambda rows, _: np.column_stack([each(rows) for each in quantiles]).reshape(-1, *levels.shape)
        ),
    }


def _boost(sample: Sample, stops: np.ndarray, **objective: Any) -> Forest:
    """LightGBM as it comes, at a slow rate, until the rows `stops` gain no more."""
    learns = stops if stops.all() else ~stops
    # The usual 20 rows a leaf would leave small data without a single split.
    leaf = int(np.clip(learns.sum() // 10, 2, 20))
    settings = QUIET_SETTINGS | {"learning_rate": 0.05, "min_data_in_leaf": leaf} | objective
    learning = as_dataset(sample[learns], settings)
    stopping = as_dataset(sample[stops], settings, reference=learning)
    callbacks: list[Any] = [lightgbm.early_stopping(PATIENCE, verbose=False)]
    return Forest(
        [lightgbm.train(settings, learning, MOST_ROUNDS, [stopping], callbacks=callbacks).model_to_string()]
    )


def latest_or_random(rows: int, share: float, times: np.ndarray | None, seed: int) -> np.ndarray:
    """A mask for `share` of the rows: the latest, with equal times kept together, or else random ones."""
    size = max(round(share * rows), 1)
    if times is None or times.min() == times.max():
        # A stream of its own, so that these rows are unrelated to those that a fit draws with this seed.
        return np.random.default_rng([seed, rows]).permutation(rows) < size
    return latest_rows(times, size) & (times > times.min())


def _levels(model: Model) -> np.ndarray:
    """The quantile that each output stands for, `(ends, shares)`. An interval leaves equal tails."""
    shares = np.array(model.shares)
    reach = (1 + shares) / 2 if model.promise.side == "both" else shares
    return np.array([reach if sign > 0 else 1 - reach for sign in model.promise.signs])


def _constants(model: Model, values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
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
