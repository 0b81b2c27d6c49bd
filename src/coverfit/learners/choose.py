"""Which learner serves a task."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from coverfit.learners.linear import fit_linear
from coverfit.learners.monotone import imitate, with_signs
from coverfit.learners.own_module import OwnModule, fit_module
from coverfit.learners.plain_network import fit_plain_network
from coverfit.learners.stack import fit_stack
from coverfit.learners.task import Sample, Task
from coverfit.learners.trees import fit_trees
from coverfit.model.formulas.forest import zeros
from coverfit.model.formulas.predictions import Linear, Stack, passing_on, traced
from coverfit.model.graph import Formula, Graph

LEARNERS = ("auto", "network", "trees", "linear")
SOLVERS = ("auto", "implicit", "alternating")


def learn(
    learner: Any, sample: Sample, task: Task, base: np.ndarray | None = None
) -> tuple[Graph, OwnModule | None]:
    """The graph, and the trained module if `learner` is one.

    `base` holds a user's regressor's predictions, in the label's units. The graph may leave them unread.
    """
    if np.ptp(sample.labels) == 0 and not isinstance(learner, torch.nn.Module):
        # Any training would only add noise, which would split rows that are all tied.
        level = np.full(task.promise.shape, sample.labels[0])
        return traced(
            lambda features, _: zeros(features)[:, None, None] + level, task.scale, sample.features
        ), None
    if isinstance(learner, torch.nn.Module):
        return passing_on(task.scale, sample.features, task.promise.shape), fit_module(sample, task, learner)
    base = None if base is None else task.scale.guess(base)
    formula = _fit(learner, sample, task, base)
    if isinstance(formula, Stack) and formula.join is not None and not formula.join.uses_base:
        base = None
    if task.monotone:
        formula = (
            with_signs(formula, sample, task)
            if isinstance(formula, Linear)
            else imitate(formula, sample, task, base)
        )
    return traced(formula, task.scale, sample.features, with_base=base is not None), None


def _fit(learner: str, sample: Sample, task: Task, base: np.ndarray | None) -> Formula:
    if learner == "linear":
        return fit_linear(sample, task)
    if learner == "trees":
        return fit_trees(sample, task)
    if task.promise.holds_on == "training" or task.solver != "auto" or not task.loss.rowwise:
        return fit_plain_network(sample, task, base)
    return fit_stack(sample, task, base, joined=learner != "network")
