"""Learning from right-censored labels by imputing them: the Buckley-James iteration, with draws for means."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from coverfit.learners.boosters import quick_predictions
from coverfit.learners.folds import fold_numbers
from coverfit.learners.task import Sample, Task
from coverfit.promise.censoring import completed

ROUNDS, FOLDS = 4, 3
INFORMATIVE = 0.15  # a cut is learned from once this share of like labels would lie below it
QUICK = {"num_leaves": 24, "min_data_in_leaf": 10, "max_bin": 127, "learning_rate": 0.15, "lambda_l2": 3.0}
SPREAD = {"num_leaves": 6, "min_data_in_leaf": 60, "max_bin": 31, "learning_rate": 0.15, "objective": "gamma"}
FEWEST_UNCUT = 30


def labels_to_learn(
    sample: Sample, labels: np.ndarray, censored: np.ndarray, task: Task
) -> tuple[np.ndarray, np.ndarray]:
    """The labels, with each cut one drawn from what small cross-fitted trees expect beyond it.

    Also returns the rows worth learning from. A cut far below the expected label says nothing, and its draw
    would only teach the learner the small trees' mistakes.
    """
    positive = bool(labels.min() > 0 and np.mean(labels) > 1.1 * np.median(labels)) or task.scale.link.is_log
    given = np.log(labels) if positive else labels
    folds = fold_numbers(sample, FOLDS, task.seed)
    droppable = censored & (np.count_nonzero(~censored) >= FEWEST_UNCUT)
    values, useful = completed(given, censored, sample.weights).values, ~droppable

    def out_of_fold(rows: Sample, settings: dict[str, Any], rounds: int) -> np.ndarray:
        found = np.full(len(rows), rows.labels[useful].mean())
        for held in (folds == fold for fold in range(FOLDS)):
            if held.any() and (learns := useful & ~held).any():
                found[held] = quick_predictions(rows[learns], rows.features[held], settings, rounds)
        return found

    trees = int(np.clip(np.sqrt(len(sample)), 20, 120))
    for done in range(ROUNDS):
        task.progress("Completing cut labels", done / ROUNDS)
        centres = out_of_fold(replace(sample, labels=values), QUICK, trees)
        errors = np.abs(values - centres)
        unit = max(float(errors[useful].mean()), 1e-12)
        sizes = replace(sample.with_numbers(centres), labels=errors / unit + 0.01)
        spreads = unit * out_of_fold(sizes, SPREAD, 20)
        scores = (given - centres) / spreads
        whole = completed(scores, censored, sample.weights).values
        values, useful = centres + spreads * whole, ~droppable | (scores > np.quantile(whole, INFORMATIVE))
    return np.where(censored, np.exp(values) if positive else values, labels), np.flatnonzero(useful)
