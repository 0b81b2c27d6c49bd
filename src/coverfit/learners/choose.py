"""Which learner serves a task."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from coverfit.graphs.formulas.forest import zeros
from coverfit.graphs.formulas.predictions import Stack, passing_on, traced
from coverfit.graphs.formulas.surroundings import Effects, Surrounded
from coverfit.graphs.graph import Formula, Graph
from coverfit.learners.effects import fit_effects
from coverfit.learners.extension import fit_extension
from coverfit.learners.linear import fit_linear
from coverfit.learners.monotone import imitate, with_signs
from coverfit.learners.own_module import OwnModule, fit_module
from coverfit.learners.plain_network import fit_plain_network
from coverfit.learners.stack import fit_stack
from coverfit.learners.taming import winsorised
from coverfit.learners.task import Sample, Task
from coverfit.learners.trees import fit_trees
from coverfit.tables.summaries import outer_range

LEARNERS = ("auto", "network", "trees", "linear")
SOLVERS = ("auto", "implicit", "alternating")


def learn(
    learner: Any, sample: Sample, task: Task, base: np.ndarray | None = None
) -> tuple[Graph, OwnModule | None]:
    """The graph, and the trained module if `learner` is one.

    `base` holds a user's regressor's predictions, in the label's units. The graph may leave them unread.
    """
    sample = winsorised(sample)
    if isinstance(learner, torch.nn.Module):
        return passing_on(task.scale, sample.features, task.promise.shape), fit_module(sample, task, learner)
    base = None if base is None else task.scale.guess(base)
    formula: Formula
    if np.ptp(sample.labels) == 0:
        # Any training would only add noise, which would split rows that are all tied.
        level = np.full(task.promise.shape, sample.labels[0])
        formula, base = lambda features, _: zeros(features)[:, None, None] + level, None
    elif learner == "linear":
        formula = fit_linear(sample, task)
        formula = with_signs(formula, sample, task) if task.monotone else formula
        if not task.extrapolates:
            formula = Surrounded(formula, Effects((), (), ()), *_ranges(sample), None)
    else:
        formula, base = _fit_surrounded(learner, sample, task, base)
    return traced(formula, task.scale, sample.features, with_base=base is not None), None


def _fit_surrounded(
    learner: str, sample: Sample, task: Task, base: np.ndarray | None
) -> tuple[Surrounded, np.ndarray | None]:
    """Also returns `base`, or None if it is set aside."""
    effects, seen = fit_effects(sample, task)
    inner = _fit_flexible(learner, seen, task, base)
    if isinstance(inner, Stack) and inner.join is not None and not inner.join.uses_base:
        base = None
    if task.monotone:
        inner = imitate(inner, seen, task, base)
    (lows, highs), width = _ranges(seen), sample.features.numbers.shape[1]
    extension = fit_extension(sample, task, lows[:width], highs[:width]) if task.extrapolates else None
    return Surrounded(inner, effects, lows, highs, extension), base


def _ranges(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    lows, highs = np.array(list(map(outer_range, sample.features.numbers.T))).reshape(-1, 2).T
    return lows, highs


def _fit_flexible(learner: str, sample: Sample, task: Task, base: np.ndarray | None) -> Formula:
    if learner == "trees":
        return fit_trees(sample, task)
    if task.promise.holds_on == "training" or task.solver != "auto" or not task.loss.rowwise:
        return fit_plain_network(sample, task, base)
    return fit_stack(sample, task, base, joined=learner != "network")
