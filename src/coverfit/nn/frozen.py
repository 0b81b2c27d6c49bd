"""A copy of a module that gives a row the same output whatever the batch, as a count requires."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from coverfit.errors import CoverfitError
from coverfit.nn.loaders import like_model


def copied(model: torch.nn.Module) -> torch.nn.Module:
    """A deep copy. Activations that a module keeps are part of a graph, which `deepcopy` alone refuses."""
    kept = (value for module in model.modules() for value in vars(module).values())
    memo: dict[int, Any] = {
        id(each): each.detach() for each in kept if isinstance(each, Tensor) and not each.is_leaf
    }
    return copy.deepcopy(model, memo)


def frozen_copy(model: torch.nn.Module, inputs: Any) -> torch.nn.Module:
    """In float64 if it can be: float32 outputs move with the batch size by enough to change a count."""
    try:
        frozen = copied(model).eval().requires_grad_(False).double()
        if inputs is not None:
            output_of(frozen, inputs)
    except (RuntimeError, TypeError):
        # Its forward casts to float32, or its device has no float64. The offset then keeps a wider margin.
        frozen = copied(model).eval().requires_grad_(False)
    return frozen


@torch.no_grad()
def output_of(frozen: torch.nn.Module, inputs: Any) -> Tensor:
    """The module's output in its own precision, even inside a caller's autocast."""
    with torch.autocast(next(frozen.parameters(), torch.empty(0)).device.type, enabled=False):
        return frozen(like_model(inputs, frozen))


def precision(frozen: torch.nn.Module) -> float:
    floats = (torch.finfo(each.dtype).eps for each in frozen.parameters() if each.is_floating_point())
    return max(floats, default=torch.finfo(torch.float64).eps)


def check_repeatable(first: Tensor, again: Tensor, epsilon: float) -> None:
    """Refuse a module whose outputs for the same rows, in two calls, differ by more than rounding."""
    if (first - again).abs().max() > epsilon**0.5 * first.abs().max():
        raise CoverfitError(
            "In evaluation mode, the module's output for a row changes between calls or with the rest of the "
            "batch, so no count can hold. Turn off its dropout there, and give batch norm running statistics."
        )
