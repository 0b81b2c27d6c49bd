"""The simple methods that a model is compared with. Each takes the learner's place in the same fit."""

from __future__ import annotations

from typing import Any

import lightgbm
import numpy as np

from coverfit.graphs.formulas.forest import Forest, zeros
from coverfit.graphs.graph import Formula, Graph
from coverfit.learners.boosters import QUIET_SETTINGS, as_dataset
from coverfit.learners.folds import latest_rows, shuffled_places
from coverfit.learners.task import Sample, Task
from coverfit.promise.order import quantile

STOPPING_SHARE = 0.15
MOST_ROUNDS = 2_000
PATIENCE = 50


def constant(sample: Sample, task: Task) -> Formula:
    constants = _constants(task, sample.labels, sample.weights)
    return lambda rows, _: zeros(rows)[:, None, None] + constants


def shifted_mean(sample: Sample, task: Task) -> Formula:
    mean = _boost(sample, task, objective="l2")
    residuals = sample.labels - Graph.of(lambda rows, _: mean(rows), sample.features)(sample.features)[:, 0]
    shifts = _constants(task, residuals, sample.weights)
    return lambda rows, _: mean(rows)[:, None] + shifts


def quantiles(sample: Sample, task: Task) -> Formula:
    levels = _levels(task)
    forests = [_boost(sample, task, objective="quantile", alpha=level) for level in levels.ravel()]
    return lambda rows, _: np.column_stack([each(rows) for each in forests]).reshape(-1, *levels.shape)


BASELINES = {"constant": constant, "shifted mean": shifted_mean, "quantile": quantiles}


def _boost(sample: Sample, task: Task, **objective: Any) -> Forest:
    """LightGBM as it comes, at a slow rate, until some rows that it does not learn from gain no more."""
    task.progress("Fitting the baselines", 0)
    stops = latest_or_random(len(sample), STOPPING_SHARE, sample.times, task.seed, sample.clusters)
    learns = stops if stops.all() else ~stops
    # The usual 20 rows a leaf would leave small data without a single split.
    leaf = int(np.clip(learns.sum() // 10, 2, 20))
    settings = QUIET_SETTINGS | {"learning_rate": 0.05, "min_data_in_leaf": leaf, "seed": task.seed}
    settings |= objective
    learning = as_dataset(sample[learns], settings)
    stopping = as_dataset(sample[stops], settings, reference=learning)
    callbacks: list[Any] = [lightgbm.early_stopping(PATIENCE, verbose=False)]
    booster = lightgbm.train(settings, learning, MOST_ROUNDS, [stopping], callbacks=callbacks)
    return Forest([booster.model_to_string()])


def latest_or_random(
    rows: int, share: float, times: np.ndarray | None, seed: int, subjects: np.ndarray | None = None
) -> np.ndarray:
    """A mask for `share` of the rows: the latest, with equal times kept together, or else random ones.

    Whole subjects are chosen at random.
    """
    size = max(round(share * rows), 1)
    if subjects is not None and np.ptp(subjects):
        places = shuffled_places(subjects, np.random.default_rng([seed, rows]))
        return latest_rows(places, size) & (places > 0)
    if times is None or times.min() == times.max():
        # A stream of its own, so that these rows are unrelated to those that a fit draws with this seed.
        return np.random.default_rng([seed, rows]).permutation(rows) < size
    return latest_rows(times, size) & (times > times.min())


def _levels(task: Task) -> np.ndarray:
    """The quantile that each output stands for, `(ends, shares)`. An interval leaves equal tails."""
    shares = np.array(task.shares)
    reach = (1 + shares) / 2 if task.promise.side == "both" else shares
    return np.array([reach if sign > 0 else 1 - reach for sign in task.promise.signs])


def _constants(task: Task, values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The tightest constants `(ends, shares)` that cover each share of `values`."""

    def at(level: float) -> float:
        return float(quantile(values, level, weights=weights)[0])

    if task.promise.side != "both":
        return np.array([[at(level) for level in _levels(task)[0]]])
    # On skewed labels, equal tails would make these baselines far wider than they need to be.
    intervals = [
        [(at(tail), at(tail + share)) for tail in (1 - share) * np.linspace(0.05, 0.95, 11)]
        for share in task.shares
    ]
    return np.array([min(choices, key=lambda ends: ends[1] - ends[0]) for choices in intervals]).T
