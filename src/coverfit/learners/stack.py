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
from coverfit.model.formulas.quantiles import NO_ATOM, Atom, mean_of

NETWORK = Recipe("Training networks", width=64, depth=3, frequencies=16, effort=7)
JOIN = Recipe("Joining trees and networks", width=32, depth=2, frequencies=0, effort=3, pace=0.5)
WIDE = 200
LEAST_ATOM = 0.2  # of the rows
ATOM_ROWS = 20  # the fewest on an atom, and above it
ATOM_DEPTH = 0.5


def fit_stack(sample: Sample, task: Task, base: np.ndarray | None = None, *, joined: bool = True) -> Stack:
    """`base`, `(rows,)`, holds a user's regressor's predictions. Only the networks train unless `joined`."""
    atom, folds = _atom_of(sample.labels, task), make_folds(sample, task.seed)
    sample = replace(sample, labels=atom.closed(sample.labels))
    wide = joined and _is_wide(sample)
    seen = replace(sample, features=sample.features.without_numbers()) if wide else sample
    distribution, quantiles = fit_distribution(seen, folds, task, NETWORK, atom=atom.value)
    join, held = None, sample[held_rows(folds)]
    if joined:
        join, quantiles, held = _fit_join(sample, folds, task, quantiles, base, atom.value)
    return Stack(distribution, fit_policy(quantiles, held, task, atom), join, wide)


def _atom_of(labels: np.ndarray, task: Task) -> Atom:
    lowest = float(labels.min())
    others = labels[labels > lowest]
    if len(others) < ATOM_ROWS or len(labels) - len(others) < max(LEAST_ATOM * len(labels), ATOM_ROWS):
        return NO_ATOM
    # Under a limit, a resting bound lies deep enough that a small offset leaves it there.
    limit = task.promise.limits[0]
    limited = limit > -np.inf and not task.scale.logarithmic and task.scale.scaled(np.array(limit)) >= lowest
    return Atom(lowest, 0.95 * (float(others.min()) - lowest), ATOM_DEPTH if limited else 0.0)


def _is_wide(sample: Sample) -> bool:
    """A network learns nothing from more numbers than rows, and would take most of the time and memory."""
    return sample.features.numbers.shape[1] > max(len(sample), WIDE)


def _fit_join(
    sample: Sample, folds: list[Fold], task: Task, quantiles: np.ndarray, base: np.ndarray | None, atom: float
) -> tuple[Join, np.ndarray, Sample]:
    """Also returns its own out-of-fold quantiles, and their rows."""
    trees, centres = fit_centres(sample, folds, task, rounds=500, rate=0.15)
    ridge, line = fit_ridge(sample, folds)
    # From ordered rows' features the join would learn to repair what the chain's early models had not yet
    # seen. The final models have seen it, so the repair would be made twice.
    held, blind = held_rows(folds), sample.times is not None or _is_wide(sample)
    sample, anchors = sample[held], np.column_stack([mean_of(quantiles, atom), centres, line])
    # Trees are the keenest witness against other trees, and the blend against the rest.
    witnesses = [centres, anchors @ best_blend(anchors, sample)]
    if base is not None and (task.honest_base or not remembers(base[held], witnesses, sample.labels)):
        anchors = np.column_stack([anchors, base[held]])
    blend = best_blend(anchors, sample)
    opinions = replace(sample, features=opinions_of(sample.features, quantiles, anchors, blend, blind))
    folds = make_folds(sample, task.seed)
    start = Start(anchors, blend, derived=len(blend) + len(JOIN_OUTLINE))
    distribution, quantiles = fit_distribution(opinions, folds, task, JOIN, start, atom)
    return Join(trees, ridge, distribution, blend, blind, atom), quantiles, sample[held_rows(folds)]
