"""The default learner: stacked generalisation of networks, trees and a ridge regression."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from coverfit.graphs.formulas.predictions import (
    JOIN_OUTLINE,
    Join,
    Ridge,
    Splines,
    Stack,
    for_networks,
    join_inputs,
)
from coverfit.graphs.formulas.quantiles import NO_ATOM, Atom
from coverfit.learners.blend import best_blend, remembers
from coverfit.learners.boosters import beside_trees, fit_centres, is_wide
from coverfit.learners.cheapest import fit_policy
from coverfit.learners.contrasts import fit_contrasts
from coverfit.learners.distribution import Fitted, Recipe, Start, fit_distribution
from coverfit.learners.folds import Fold, held_rows, make_folds, out_of_fold
from coverfit.learners.ridge import fit_ridge
from coverfit.learners.splines import MOST_NUMBERS, fit_splines
from coverfit.learners.tabular_network import Layers
from coverfit.learners.task import Sample, Task
from coverfit.threads import meanwhile

NETWORK = Recipe("Training networks", Layers(width=64, depth=4, frequencies=16), effort=7, pace=1.2)
JOIN = Recipe("Joining trees and networks", Layers(width=32, depth=2, frequencies=0), effort=2, pace=0.8)
ROUNDS, RATE = 350, 0.12
MOST_HEAD_START = 0.8
# On so few rows, networks pay only for an atom, or where the ridge earns less than this beside trees.
FEW_ROWS, AMPLE_SHARE = 400, 0.4
# Out of fold the ridge looks too good: its penalties saw all rows, and the others gain more from averaging.
RIDGE_TRUST = 0.6
LEAST_ATOM = 0.2  # of the rows
ATOM_ROWS = 20  # the fewest on an atom, and above it
QUANTILE_SCORES = (-3.0, -2.0, -1.4, -0.8, -0.4, 0.0, 0.4, 0.8, 1.2, 1.6, 2.0, 2.6, 3.4)
ATOM_DEPTH = 0.5  # in spreads of the labels


class _Level(NamedTuple):
    """The stack's first level, but for the trees."""

    ridge: Ridge | Splines
    lines: np.ndarray  # (folds, rows) the ridge's predictions
    networks: Fitted | None
    head_start: float  # the share of the networks' mean, or else of the ridge, that boosting starts from


def fit_stack(sample: Sample, task: Task, base: np.ndarray | None = None, *, joined: bool = True) -> Stack:
    """`base`, `(rows,)`, holds a user's regressor's predictions. Only the networks train unless `joined`."""
    atom, folds = _atom_of(sample.labels, task), make_folds(sample, task.seed)
    sample = replace(sample, labels=atom.closed(sample.labels))
    contrasts = fit_contrasts(sample)
    seen = replace(sample, features=for_networks(sample.features, contrasts))
    train = partial(fit_distribution, seen, folds, task, replace(NETWORK, for_centre=joined), atom=atom.value)
    if joined:
        level = _fit_level(sample, folds, task, train, atom)
        join, quantiles, held = _fit_join(sample, folds, task, level, base, atom.value)
        distribution = level.networks.distribution if level.networks else None
    else:
        (distribution, quantiles, _), join, held = train(), None, sample[held_rows(folds)]
    policy, scores = fit_policy(quantiles, held, task, atom), QUANTILE_SCORES if task.rungs else ()
    return Stack(distribution, policy, join, contrasts, scores)


def _atom_of(labels: np.ndarray, task: Task) -> Atom:
    """The point mass at the lowest label, if enough rows share it."""
    lowest = float(labels.min())
    others = labels[labels > lowest]
    if len(others) < ATOM_ROWS or len(labels) - len(others) < max(LEAST_ATOM * len(labels), ATOM_ROWS):
        return NO_ATOM
    # Under a limit, a bound on the atom lies so far below it that a small offset leaves it there.
    limit = task.promise.grid.limits[0]
    limited = limit > -np.inf and not task.scale.link.is_log and task.scale.scaled(np.array(limit)) >= lowest
    gap = float(f"{0.95 * (others.min() - lowest):.2g}")  # in full, it would give the next label away
    steps = np.diff(np.unique(others)[:2])
    return Atom(lowest, gap, ATOM_DEPTH if limited else 0.0, lattice=bool((steps > gap / 2).any()))


def _fit_level(
    sample: Sample, folds: list[Fold], task: Task, train: Callable[[], Fitted], atom: Atom
) -> _Level:
    if is_wide(sample):  # a network learns nothing from more numbers than rows
        return _Level(*fit_ridge(sample, folds), None, 0.0)

    def quick_models() -> tuple[Any, ...]:
        narrow = sample.features.numbers.shape[1] <= MOST_NUMBERS
        ridge, lines = fit_splines(sample, folds, task.seed) if narrow else fit_ridge(sample, folds)
        return ridge, lines, beside_trees(sample, folds)

    # The cores would idle while a card trains.
    with meanwhile(quick_models, task.device.type == "cuda") as quick:
        networks = train() if len(sample) >= FEW_ROWS or atom != NO_ATOM else None
        ridge, lines, share_of = quick()
    if networks is None and share_of(lines) < AMPLE_SHARE:
        networks = train()
    # Trees that start from another model spend their splits on what it misses, but they inherit its noise.
    head_start = MOST_HEAD_START * math.sqrt(share_of(networks.means if networks else lines))
    return _Level(ridge, lines, networks, head_start)


def _fit_join(
    sample: Sample, folds: list[Fold], task: Task, level: _Level, base: np.ndarray | None, atom: float
) -> tuple[Join, np.ndarray, Sample]:
    """The trees and the second level. Also returns its own out-of-fold quantiles, and their rows."""
    ridge, lines, networks, head_start = level
    # Trees without a head start best reveal a base of other trees that remembers its rows.
    head_start = head_start if base is None or task.honest_base else 0.0
    firsts = [networks.means, lines] if networks else [lines]
    trees, left = fit_centres(sample, folds, task, ROUNDS, RATE, head_start * firsts[0])
    first, *others = (out_of_fold(folds, each) for each in firsts)
    centres = head_start * first + left
    # From ordered rows' features the join would learn to repair what the chain's early models had not yet
    # seen. The final models have seen it, so the repair would be made twice.
    held, blind = held_rows(folds), sample.times is not None or is_wide(sample)
    sample, anchors = sample[held], np.column_stack([first, centres, *others])
    references = [centres, anchors @ best_blend(anchors, sample)]
    uses_base = False
    if base is not None and (task.honest_base or not remembers(base[held], references, sample.labels)):
        anchors, uses_base = np.column_stack([anchors, base[held]]), True
    blend = best_blend(anchors, sample)
    blend[2 if networks else 0] *= RIDGE_TRUST
    blend /= blend.sum()
    features = join_inputs(sample.features, networks.quantiles if networks else None, anchors, blend, blind)
    folds = make_folds(sample, task.seed)
    start = Start(anchors, blend, derived=len(blend) + (len(JOIN_OUTLINE) if networks else 1))
    distribution, quantiles, _ = fit_distribution(
        replace(sample, features=features), folds, task, JOIN, start, atom
    )
    join = Join(trees, ridge, distribution, blend, blind, atom, head_start, uses_base)
    return join, quantiles, sample[held_rows(folds)]
