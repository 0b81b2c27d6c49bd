"""Line up a module's outputs with its labels, so that nothing broadcasts by accident."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from coverfit.errors import CoverfitError
from coverfit.nn.losses import loss_name, named_loss, no_gradient
from coverfit.promise.promise import SIGNS


def aligned(prediction: Tensor, label: Tensor, ends: int, shares: int) -> tuple[Tensor, Tensor]:
    """Predictions as `(rows, ends, outputs)` and labels as `(rows, outputs or 1)`."""
    rows, outputs = layout(prediction, label, ends, shares)
    return prediction.reshape(rows, ends, outputs), label.reshape(rows, -1)


def layout(prediction: Tensor, label: Tensor, ends: int, shares: int) -> tuple[int, int]:
    """The rows, and the outputs: one for each label of a row, or for each share of a single label."""
    if not isinstance(prediction, Tensor):
        raise CoverfitError(f"The model must return one tensor; got {type(prediction).__name__}.")
    return _layout(prediction.shape, label.shape, ends, shares)


@lru_cache(maxsize=256)
def _layout(prediction: torch.Size, label: torch.Size, ends: int, shares: int) -> tuple[int, int]:
    if not label.numel():
        raise CoverfitError("A batch has no rows. Skip empty batches.")
    rows, per_row = label[:1].numel(), label[1:].numel()
    expected = [size for size in (rows, ends, *(label[1:] if per_row > 1 else [shares])) if size != 1]
    if per_row > 1 and shares not in (1, per_row):
        raise CoverfitError(f"cover lists {shares} shares for {per_row} labels a row. Give one, or one each.")
    if [size for size in prediction if size != 1] != expected:
        raise CoverfitError(
            f"Predictions of shape {tuple(prediction)} do not fit labels of shape {tuple(label)} "
            f"and {shares} share(s): expected {tuple(expected)}."
            + (" An interval has its lower and upper end on axis 1." if ends == 2 else "")
        )
    return rows, max(per_row, shares)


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


def batch_loss(loss: Any, side: str, shares: Sequence[float], bounds: Tensor, label: Tensor) -> Tensor:
    """Any loss as one value. `bounds` is `(rows, ends, outputs)`, or shaped like the label."""
    if isinstance(loss, str):
        ends = bounds.reshape(len(bounds), len(SIGNS[side]), -1)
        return named_loss(loss, side, shares)(ends, label.reshape(len(bounds), -1)).mean()
    label = label if label.dtype == bounds.dtype else label.to(bounds.dtype)
    if bounds.shape == label.shape:
        value = loss(bounds, label)
    else:
        shared = label.numel() < bounds[:, 0].numel()  # several shares of one label
        label = label.reshape(-1, 1).expand_as(bounds[:, 0]) if shared else label
        value = sum(loss(end.reshape(label.shape), label) for end in bounds.unbind(1))
    if not isinstance(value, Tensor) or (bounds.requires_grad and not value.requires_grad):
        raise no_gradient(loss_name(loss, side))
    return value.mean() if value.ndim else value
