"""Line up a module's outputs with its labels, so that nothing broadcasts by accident."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coverfit.errors import CoverfitError
from coverfit.nn.losses import loss_name, named_loss, no_gradient


def aligned(prediction: Tensor, label: Tensor, ends: int, shares: int) -> tuple[Tensor, Tensor]:
    """Predictions as `(rows, ends, outputs)` and labels as `(rows, outputs or 1)`.

    There is an output for each label of a row, or for each share of a single label.
    """
    if not isinstance(prediction, Tensor):
        raise CoverfitError(f"The model must return one tensor; got {type(prediction).__name__}.")
    if not label.numel():
        raise CoverfitError("A batch has no rows. Skip empty batches.")
    rows = len(label) if label.ndim else 1
    per_row = label.numel() // rows
    outputs = max(per_row, shares)
    expected = [size for size in (rows, ends, *(label.shape[1:] if per_row > 1 else [shares])) if size != 1]
    if shares not in (1, outputs) and per_row > 1:
        raise CoverfitError(f"cover lists {shares} shares for {per_row} labels a row. Give one, or one each.")
    if [size for size in prediction.shape if size != 1] != expected or per_row not in (1, outputs):
        raise CoverfitError(
            f"Predictions of shape {tuple(prediction.shape)} do not fit labels of shape {tuple(label.shape)} "
            f"and {shares} share(s): expected {tuple(expected)}."
            + (" An interval has its lower and upper end on axis 1." if ends == 2 else "")
        )
    return prediction.reshape(rows, ends, outputs), label.reshape(rows, per_row)


def needs(bounds: Tensor, labels: Tensor, side: str) -> Tensor:
    """The offset that just covers each row, `(rows, outputs)`, with its gradient."""
    if side == "both":
        return torch.maximum(bounds[:, 0] - labels, labels - bounds[:, 1])
    return labels - bounds.squeeze(1) if side == "upper" else bounds.squeeze(1) - labels


def moved(bounds: Tensor, offsets: Tensor, side: str) -> Tensor:
    """Bounds `(rows, ends, outputs)` pushed toward the covered side by offsets `(rows, outputs)`."""
    offsets = offsets.unsqueeze(1)
    if side == "both":
        return bounds + torch.cat([-offsets, offsets], 1)
    return bounds + offsets if side == "upper" else bounds - offsets


def batch_loss(
    loss: Any, side: str, shares: Sequence[float]
) -> Callable[[Tensor, Tensor, torch.Size], Tensor]:
    """Any loss as one value, from aligned bounds and labels, and the labels' own shape."""
    name = loss_name(loss, side)
    if isinstance(loss, str):
        named = named_loss(name, side, shares)
        return lambda bounds, labels, shape: named(bounds, labels).mean()

    def own(bounds: Tensor, labels: Tensor, shape: torch.Size) -> Tensor:
        labels = labels.to(bounds.dtype)
        labels = (
            labels.reshape(shape) if labels.shape[1] == bounds.shape[2] else labels.expand_as(bounds[:, 0])
        )
        ends = [bounds] if bounds.shape[1] == 1 else bounds.unbind(1)
        values = [loss(end.reshape(labels.shape), labels) for end in ends]
        if not isinstance(values[0], Tensor) or (bounds.requires_grad and not values[0].requires_grad):
            raise no_gradient(name)
        total = sum(values[1:], values[0])
        return total.mean() if total.ndim else total

    return own
