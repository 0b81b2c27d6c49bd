"""The default learner: networks, trees and a line, joined on their out-of-fold predictions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from coverfit.learners.blend import best_blend, remembers
from coverfit.learners.boosters import fit_centres
from coverfit.learners.cheapest import fit_policy
from coverfit.learners.distribution import Recipe, Start, fit_distribution
from coverfit.learners.folds import Fold, held_rows, make_folds
from coverfit.learners.ridge import fit_ridge
from coverfit.learners.task import Sample, Task
from coverfit.model.formulas.predictions import JOIN_OUTLINE, Join, Stack, opinions_of
from coverfit.model.formulas.quantiles import MASSES

NETWORK = Recipe("Training networks", width=64, depth=3, frequencies=16, effort=7)
JOIN = Recipe("Joining trees and networks", width=32, depth=2, frequencies=0, effort=3, pace=0.5)


def fit_stack(sample: Sample, task: Task, base: np.ndarray | None = None, *, joined: bool = True) -> Stack:
    """`base`, `(rows,)`, holds a user's regressor's predictions. Only the networks train unless `joined`."""
    folds = make_folds(sample, task.seed)
    distribution, quantiles = fit_distribution(sample, folds, task, NETWORK)
    join, held = None, sample[held_rows(folds)]
    if joined:
        join, quantiles, held = _fit_join(sample, folds, task, quantiles, base)
    return Stack(distribution, fit_policy(quantiles, held, task), join)


def _fit_join(
    sample: Sample, folds: list[Fold], task: Task, quantiles: np.ndarray, base: np.ndarray | None
) -> tuple[Join, np.ndarray, Sample]:
    """Also returns its own out-of-fold quantiles, and their rows."""
    trees, centres = fit_centres(sample, folds, task, rounds=500, rate=0.15)
    ridge, line = fit_ridge(sample, folds)
    held = held_rows(folds)
    sample, anchors = sample[held], np.column_stack([quantiles @ MASSES, centres, line])
    # Trees are the keenest witness against other trees, and the blend against the rest.
    witnesses = [centres, anchors @ best_blend(anchors, sample)]
    if base is not None and (task.honest_base or not remembers(base[held], witnesses, sample.labels)):
        anchors = np.column_stack([anchors, base[held]])
    blend, ordered = best_blend(anchors, sample), sample.times is not None
    opinions = replace(sample, features=opinions_of(sample.features, quantiles, anchors, blend, ordered))
    folds = make_folds(sample, task.seed)
    start = Start(anchors, blend, derived=len(blend) + len(JOIN_OUTLINE))
    distribution, quantiles = fit_distribution(opinions, folds, task, JOIN, start)
    return Join(trees, ridge, distribution, blend, ordered), quantiles, sample[held_rows(folds)]
