"""Monotone bounds by distillation: a model that cannot break the order imitates the free one."""

from __future__ import annotations

from dataclasses import replace

import lightgbm
import numpy as np
from scipy.optimize import lsq_linear

from coverfit.graphs.formulas.forest import Forest
from coverfit.graphs.formulas.predictions import Imitation, Linear, Pinned
from coverfit.graphs.graph import Formula, Graph
from coverfit.learners.boosters import as_dataset, compact_text, fitted_to_size
from coverfit.learners.task import Sample, Task
from coverfit.tables.encoding import Features
from coverfit.tables.summaries import middle
from coverfit.threads import side_by_side

STAGE = "Keeping the order"
COPIES = 6, 30  # the fewest and most of each row
AMPLE_COPIES = 20_000
MOST_ROWS = 100_000
JITTERS = np.geomspace(0.003, 0.03, 5)  # how far a copy's numbers move, as a share of their column's order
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

    They start from the free bound with the ordered columns pinned, which keeps all its detail in the others.
    `base` comes from a regressor that keeps the order itself. It cannot be pinned, so the trees rise with it.
    """
    task.progress(STAGE, 0.0)
    random = np.random.default_rng(task.seed)
    rows = random.permutation(len(sample))[:MOST_ROWS]
    each = int(np.clip(AMPLE_COPIES / len(rows), *COPIES))
    copied = np.resize(rows, min(each * len(rows), MOST_ROWS - len(rows)))
    real, copies = sample.features[rows], _perturbed(sample.features[copied], random)
    features = replace(
        real,
        numbers=np.vstack([real.numbers, copies.numbers]),
        categories=np.vstack([real.categories, copies.categories]),
    )
    rows = np.r_[rows, copied]
    free_columns = features.numbers.shape[1] + len(features.cardinalities) - len(task.monotone)
    directions = np.r_[task.monotone, np.zeros(free_columns, int)]
    base = None if base is None else base[rows]
    bounds = Graph.of(free, features, None if base is None else ())(features, base).reshape(len(rows), -1)
    if base is None:
        start = _pinned(free, sample.features.numbers, directions)
        given = Graph.of(start, features)(features).reshape(bounds.shape)
        bounds = bounds - given
    else:
        start, given = None, np.broadcast_to(base[:, None], bounds.shape)
    size = float(np.clip(np.sqrt(len(rows)), 30, 300))
    settings = fitted_to_size(SETTINGS, len(rows)) | {
        "monotone_constraints": [int(base is not None), *directions.tolist()],
        "num_iterations": int(60 + size),
        "num_leaves": int(8 + size / 4),
        "seed": task.seed % 2**31,
    }

    def fit(place: int) -> Forest:
        inputs = features.with_numbers(given[:, place])
        targets = replace(sample[rows], features=inputs, labels=bounds[:, place].copy())
        return Forest([compact_text(lightgbm.train(settings, as_dataset(targets, settings)))])

    forests = side_by_side(fit, range(bounds.shape[1]), lambda done: task.progress(STAGE, done))
    return Imitation(forests, task.promise.shape, start)


def _pinned(free: Formula, numbers: np.ndarray, directions: np.ndarray) -> Pinned:
    """The free bound, with each ordered column at its median."""
    values = np.full(numbers.shape[1], np.nan)
    for column in np.flatnonzero(directions):
        known = numbers[:, column][np.isfinite(numbers[:, column])]
        values[column] = middle(known) if len(known) else 0
    return Pinned(free, values)


def with_signs(line: Linear, sample: Sample, task: Task) -> Linear:
    """The line with the right signs whose bounds on these rows are nearest to those of `line`."""
    design = line.scaler.with_flags(sample.thinned(MOST_ROWS).features.numbers)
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
    jitters = random.choice(JITTERS, rows)
    for column in numbers.T:
        order = np.argsort(column)[: np.count_nonzero(~np.isnan(column))]
        places = np.arange(len(order)) + np.rint(len(order) * random.normal(0, jitters[order]))
        column[order] = column[order[places.clip(0, len(order) - 1).astype(int)]]
    swapped = random.random(features.categories.shape) < SWAPS
    categories = np.where(swapped, features.categories[random.permutation(rows)], features.categories)
    return replace(features, numbers=numbers, categories=categories)
