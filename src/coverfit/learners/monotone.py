"""Bounds that keep an order along some columns: a model that cannot break it imitates the free one."""

from __future__ import annotations

from dataclasses import replace

import lightgbm
import numpy as np
from scipy.optimize import lsq_linear

from coverfit.learners.boosters import as_dataset, compact_text, fitted_to_size, side_by_side
from coverfit.learners.task import Sample, Task
from coverfit.model.encoding import Features
from coverfit.model.formulas.forest import Forest
from coverfit.model.formulas.predictions import Imitation, Linear
from coverfit.model.graph import Formula, Graph

STAGE = "Keeping the order"
COPIES = 6
MOST_ROWS = 100_000
JITTER = 0.04  # how far a copy's numbers move, as a share of the rows in their column's order
SWAPS = 0.1  # the share of a copy's categories that come from another row
SETTINGS = {
    "objective": "l2",
    "learning_rate": 0.15,
    "min_data_in_leaf": 10,
    "max_bin": 255,
    "monotone_constraints_method": "basic",
    "feature_fraction_bynode": 0.6,
}


def imitate(free: Formula, sample: Sample, task: Task, base: np.ndarray | None) -> Imitation:
    """Monotone trees for each end and share, on the rows and on copies that fill the space between them.

    `base` comes from a regressor that keeps the order itself, so the bound may rise with it.
    """
    task.progress(STAGE, 0.0)
    random = np.random.default_rng(task.seed)
    rows = random.permutation(len(sample))[:MOST_ROWS]
    copied = np.resize(rows, min(COPIES * len(rows), MOST_ROWS - len(rows)))
    real, copies = sample.features[rows], _perturbed(sample.features[copied], random)
    features = replace(
        real,
        numbers=np.vstack([real.numbers, copies.numbers]),
        categories=np.vstack([real.categories, copies.categories]),
    )
    rows = np.r_[rows, copied]
    free_columns = features.numbers.shape[1] + len(features.cardinalities) - len(task.monotone)
    directions = [*task.monotone, *[0] * free_columns]
    base = None if base is None else base[rows]
    bounds = Graph.of(free, features, None if base is None else ())(features, base)
    if base is not None:
        features, directions = features.with_numbers(base), [1, *directions]
    lessons = replace(sample[rows], features=features)
    size = float(np.clip(np.sqrt(len(lessons)), 30, 300))
    settings = fitted_to_size(SETTINGS, len(lessons)) | {
        "monotone_constraints": directions,
        "num_iterations": int(60 + size),
        "num_leaves": int(8 + size / 4),
        "seed": task.seed % 2**31,
    }

    def fit(targets: np.ndarray) -> Forest:
        table = as_dataset(replace(lessons, labels=targets), settings)
        return Forest([compact_text(lightgbm.train(settings, table))])

    targets = list(bounds.reshape(len(bounds), -1).T.copy())
    return Imitation(side_by_side(fit, targets, lambda done: task.progress(STAGE, done)), task.promise.shape)


def with_signs(line: Linear, sample: Sample, task: Task) -> Linear:
    """The line with the right signs whose bounds on these rows are nearest to those of `line`."""
    design = line.scaler.with_flags(sample.features.numbers[:: len(sample) // MOST_ROWS + 1])
    directions = np.r_[task.monotone, np.zeros(len(line.scaler.flagged))]
    limits = np.where(directions > 0, 0, -np.inf), np.where(directions < 0, 0, np.inf)
    means = design.mean(0)
    root = np.linalg.qr(design - means, mode="r")
    slopes, levels = line.slopes.copy(), line.levels.copy()
    for end, share in np.ndindex(task.promise.shape):
        free = line.slopes[:, end, share]
        if (directions * free < 0).any():
            slopes[:, end, share] = lsq_linear(root, root @ free, limits, method="bvls").x.clip(*limits)
            levels[0, end, share] += means @ (free - slopes[:, end, share])
    return Linear(line.scaler, slopes, levels)


def _perturbed(features: Features, random: np.random.Generator) -> Features:
    """Each number moves a little along its column's order, so it stays a value that occurs."""
    rows, numbers = len(features), features.numbers.copy()
    for column in numbers.T:
        order = np.argsort(column)[: np.count_nonzero(~np.isnan(column))]
        places = np.arange(len(order)) + np.rint(JITTER * len(order) * random.normal(size=len(order)))
        column[order] = column[order[places.clip(0, len(order) - 1).astype(int)]]
    swapped = random.random(features.categories.shape) < SWAPS
    categories = np.where(swapped, features.categories[random.permutation(rows)], features.categories)
    return replace(features, numbers=numbers, categories=categories)
