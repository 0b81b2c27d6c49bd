"""`learner="trees"`: LightGBM for each row's centre and spread, then boosting under the count."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

from coverfit.graphs.formulas.forest import Forest
from coverfit.graphs.formulas.predictions import Centres, Trees
from coverfit.graphs.graph import Graph
from coverfit.learners.boosters import cross_fit, fit_centres
from coverfit.learners.boosting import Count, boost
from coverfit.learners.cheapest import floor_scores
from coverfit.learners.folds import Fold, held_rows, make_folds
from coverfit.learners.task import Sample, Task

SPREAD_SETTINGS = {
    "objective": "gamma",
    "learning_rate": 0.12,
    "num_iterations": 100,
    "num_leaves": 12,
    "min_data_in_leaf": 40,
    "feature_fraction_bynode": 0.5,
    "max_bin": 63,
    "max_delta_step": 2.0,
}
COUNT_SETTINGS = {
    "learning_rate": 0.1,
    "num_leaves": 8,
    "min_data_in_leaf": 100,
    "max_bin": 63,
    "max_delta_step": 2.0,
}
ROUNDS = 100
TRAINING_SETTINGS = COUNT_SETTINGS | {"num_leaves": 31, "min_data_in_leaf": 20, "max_bin": 255}
TRAINING_ROUNDS = 200
NO_FLOOR = -1e8


def fit_trees(sample: Sample, task: Task) -> Trees:
    """Each stage learns from the out-of-fold predictions of the one before, which err as on new rows."""
    if task.promise.holds_on == "training":
        return _fit_for_training(sample, task)
    folds = make_folds(sample, task.seed)
    trees, centres = fit_centres(sample, folds, task, rounds=250, rate=0.2)
    sample = sample[held_rows(folds)].with_numbers(centres)

    errors = np.abs(sample.labels - centres)
    unit = max(float(errors.mean()), 1e-9)
    folds = make_folds(sample, task.seed)
    targets = np.tile(errors / unit + 1e-3, (len(folds), 1))
    log_spreads, logarithms = cross_fit(sample, targets, folds, task, SPREAD_SETTINGS, "Estimating the noise")
    held = held_rows(folds)
    centres, spreads = centres[held], unit * np.exp(logarithms)
    sample = sample[held].with_numbers(spreads)

    signs = task.promise.signs
    chances = ndtr(floor_scores(task.shares, len(signs)))
    reaches = np.outer(signs, (sample.labels - centres) / spreads)
    floors = np.quantile(reaches, chances, axis=1, weights=sample.weights, method="inverted_cdf").T.copy()

    def count_on(rows: np.ndarray | slice) -> Count:
        return Count(sample[rows], centres[rows], spreads[rows], floors, task)

    trial = [fold for fold in make_folds(sample, task.seed) if len(fold.held)][-1]
    _, rounds = boost(count_on(trial.fitted), COUNT_SETTINGS, ROUNDS, held=count_on(trial.held))
    count = count_on(slice(None))
    text, _ = boost(count, COUNT_SETTINGS, rounds)
    return _assemble(trees, log_spreads, unit, text, count)


def _fit_for_training(sample: Sample, task: Task) -> Trees:
    """Start from a plain fit of all rows, and narrow the kernel until it sees the count itself."""
    rows = np.arange(len(sample))
    trees, centres = fit_centres(sample, [Fold(rows, rows, kept=True)], task, rounds=100, rate=0.15)
    unit = max(float(np.abs(sample.labels - centres).mean()), 1e-9)
    spreads = np.full(len(sample), unit)
    floors = np.full((len(task.promise.signs), len(task.shares)), NO_FLOOR)
    count = Count(sample.with_numbers(spreads, centres), centres, spreads, floors, task)
    text, _ = boost(count, TRAINING_SETTINGS, TRAINING_ROUNDS, narrowing=0.1)
    return _assemble(trees, None, unit, text, count)


def _assemble(trees: Centres, log_spreads: Forest | None, unit: float, text: str, count: Count) -> Trees:
    forest, features = Forest([text]) if text else None, count.sample.features
    scores = np.zeros((len(features), count.floors.size))
    if forest is not None:
        scores = Graph.of(lambda traced, _: forest(traced), features)(features)
    offsets, _ = count.offsets(scores.reshape(-1, *count.floors.shape))
    return Trees(trees, log_spreads, unit, forest, offsets, count.floors, count.task.promise.signs)
