"""Which learner serves a task, and which class reads its state back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from coverfit.learners.linear import LinearShape, fit_linear
from coverfit.learners.module import ModuleShape, fit_module
from coverfit.learners.network import NetworkShape, fit_network
from coverfit.learners.plain_network import PlainNetworkShape, fit_plain_network
from coverfit.learners.stack import StackShape, fit_stack
from coverfit.learners.task import Sample, Shape, Task
from coverfit.learners.trees import TreesShape, fit_trees

NAMES = ("auto", "network", "trees", "linear")
SOLVERS = ("auto", "implicit", "alternating")
# These names are part of the model file's format.
_KINDS: dict[str, Any] = {
    "linear": LinearShape,
    "module": ModuleShape,
    "network": NetworkShape,
    "plain network": PlainNetworkShape,
    "stack": StackShape,
    "trees": TreesShape,
}


def fit_shape(learner: Any, sample: Sample, task: Task, base: np.ndarray | None = None) -> Shape:
    """`base` holds the predictions of a user's regressor, to build on."""
    if isinstance(learner, torch.nn.Module):
        return fit_module(sample, task, learner)
    if learner == "linear":
        return fit_linear(sample, task)
    if learner == "trees":
        return fit_trees(sample, task)
    if task.promise.holds_on == "training" or task.solver != "auto" or not task.loss.rowwise:
        return fit_plain_network(sample, task, base)
    return fit_network(sample, task) if learner == "network" else fit_stack(sample, task, base)


def shape_state(shape: Shape) -> dict[str, Any]:
    kind = next(kind for kind, shape_class in _KINDS.items() if type(shape) is shape_class)
    return {"kind": kind, "state": shape.state()}


def shape_from_state(saved: dict[str, Any], learner: Any) -> Shape:
    """`learner` is the user's own module, where the shape needs it."""
    if saved["kind"] == "module":
        return ModuleShape.from_state(saved["state"], learner)
    return _KINDS[saved["kind"]].from_state(saved["state"])
