"""Named losses and users' own, behind one signature."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coverfit.errors import CoverfitError
from coverfit.promise.promise import SIGNS
from coverfit.wording import setting

# Each takes the margin (how far an end lies on the covered side of the label) and the label.
_BY_MARGIN: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "squared": lambda margin, label: margin.square(),
    "absolute": lambda margin, label: margin.abs(),
    "relative": lambda margin, label: margin.abs() / label,
    "padding": lambda margin, label: margin.relu(),
}
NAMES = ("auto", *_BY_MARGIN, "huber", "pinball", "width")
_DEFINED_EVERYWHERE = (
    *(str, nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss),
    *(functional.mse_loss, functional.l1_loss, functional.huber_loss, functional.smooth_l1_loss),
)

_ADVICE = "Write it with torch operations on two tensors, f(prediction, label)."

Pairwise = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Loss:
    """Maps bounds `(rows, ends, shares)` and labels `(rows,)` to losses `(rows, shares)`.

    Some losses, such as a root of a mean, exist only for a whole batch. Then `rowwise` is false and every
    row holds the batch's value, so that the mean over rows and its gradient are still right.
    """

    name: str
    function: Pairwise
    rowwise: bool = True

    def __call__(self, bounds: Tensor, labels: Tensor) -> Tensor:
        return self.function(bounds, labels)

    def mean(self, bounds: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """The weighted mean over rows, `(shares,)`."""
        losses = self(bounds, labels)
        return losses.mean(0) if weights is None else (losses * weights[:, None]).sum(0) / weights.sum()

    def on_arrays(self, bounds: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if not len(labels):
            return np.zeros((0, bounds.shape[2]))
        with torch.no_grad():
            return self(torch.tensor(bounds), torch.tensor(labels)).numpy()


def loss_name(loss: Any, side: str) -> str:
    """What to call `loss` in messages. Refuses one that is unknown, or has no meaning for `side`."""
    if callable(loss) and not isinstance(loss, type):
        return getattr(loss, "__name__", type(loss).__name__) + "()"
    if not isinstance(loss, str) or loss not in NAMES:
        raise CoverfitError(
            f"{setting('loss')} must be one of {', '.join(map(repr, NAMES))}, a torch loss such as "
            f"torch.nn.L1Loss(), or a function f(prediction, label); got {loss!r}."
        )
    if loss == "width" and side != "both":
        raise CoverfitError(
            f"{setting('loss', 'width')} measures an interval. Use {setting('side', 'both')}, or "
            f"{setting('loss', 'padding')}."
        )
    return loss if loss != "auto" else "width" if side == "both" else "squared"


def named_loss(name: str, side: str, shares: Sequence[float], huber_delta: float = 1.0) -> Loss:
    """One of `NAMES`. An interval's loss is its width, or else the sum over its two ends."""
    name = loss_name(name, side)
    # An interval's pinball loss leaves equal tails.
    levels = [(1 + share) / 2 if side == "both" else share for share in shares]

    def of_end(margin: Tensor, labels: Tensor) -> Tensor:
        if name == "huber":
            return functional.huber_loss(margin, torch.zeros_like(margin), "none", huber_delta)
        if name == "pinball":
            # Filled on the device, since a CUDA graph cannot copy from the host.
            return margin.relu() - torch.cat([margin.new_full((1,), level) for level in levels]) * margin
        return _BY_MARGIN[name](margin, labels)

    def function(bounds: Tensor, labels: Tensor) -> Tensor:
        if name == "width":
            return (bounds[:, 1] - bounds[:, 0]).relu()
        labels = labels.reshape(len(labels), -1)  # or a label for each output
        ends = [
            of_end(end - labels if sign > 0 else labels - end, labels)
            for end, sign in zip(bounds.unbind(1), SIGNS[side], strict=True)
        ]
        return sum(ends[1:], ends[0])

    return Loss(name, function)


def has_domain(loss: Any) -> bool:
    """Whether the loss may be undefined for some predictions, as one with a logarithm is."""
    return not any(each is loss or each is type(loss) for each in _DEFINED_EVERYWHERE)


def unreduced(loss: Any) -> Any:
    """The loss with a value for each label, if it has PyTorch's switch for that."""
    if hasattr(loss, "reduction"):
        loss = copy.copy(loss)
        loss.reduction = "none"
        return loss
    with suppress(ValueError):  # a built-in function has no signature
        if "reduction" in inspect.signature(loss).parameters:
            return partial(loss, reduction="none")
    return loss


def own_loss(loss: Pairwise, labels: Tensor) -> Loss:
    """A user's `loss(prediction, label)`, which may return a value per row, or one for the batch.

    It is tried on a few of `labels` first, so that a broken loss is named before any training.
    """
    name = loss_name(loss, "upper")
    if isinstance(loss, nn.Module):
        loss = unreduced(copy.deepcopy(loss).double().requires_grad_(False))
    predictions, labels = _trial_rows(labels)
    try:
        value = loss(predictions, labels)
    except Exception as error:
        raise CoverfitError(f"The loss {name} failed on tensors: {error}. {_ADVICE}") from error
    if not isinstance(value, Tensor) or value.numel() not in (1, len(labels)):
        raise CoverfitError(f"The loss {name} must return a tensor: one value, or one per row. {_ADVICE}")
    check_finite(value, name)
    per_row = loss if value.numel() == len(labels) else _split_into_rows(loss, value, predictions, labels)

    def function(bounds: Tensor, labels: Tensor) -> Tensor:
        def of_column(column: Tensor) -> Tensor:
            return (per_row or loss)(column, labels).reshape(-1).expand(len(labels))

        return torch.stack([sum(map(of_column, ends.unbind(1))) for ends in bounds.unbind(2)], 1)  # type: ignore[misc]

    return Loss(name, function, rowwise=per_row is not None)


def check_finite(value: Tensor, name: str) -> None:
    if not torch.isfinite(value).all():
        raise not_finite(name)


def not_finite(name: str) -> CoverfitError:
    return CoverfitError(
        f"The loss {name} or its gradient is NaN or infinite. It must be finite for every prediction, "
        "on either side of the label: clamp what goes into a logarithm, root or division."
    )


def no_gradient(name: str) -> CoverfitError:
    return CoverfitError(f"The loss {name} has no gradient with respect to the prediction. {_ADVICE}")


def check_gradient(loss: Loss, labels: Tensor, shape: tuple[int, int]) -> None:
    """Refuse a loss that cannot be trained on. `shape` is the `(ends, shares)` of a row's bounds."""
    predictions, labels = _trial_rows(labels)
    bounds = predictions[:, None, None].repeat(1, *shape).requires_grad_()
    try:
        (slopes,) = torch.autograd.grad(loss(bounds, labels).sum(), bounds)
    except RuntimeError as error:
        raise no_gradient(loss.name) from error
    if not slopes.any():
        raise no_gradient(loss.name)
    check_finite(slopes, loss.name)


def runs_on(loss: Loss, labels: np.ndarray, device: torch.device) -> bool:
    """False for a user's loss that holds a tensor of another device."""
    if loss.name in NAMES:
        return True
    predictions, some = _trial_rows(torch.tensor(labels))
    try:
        loss(predictions[:, None, None].to(device), some.to(device))
    except Exception:  # it has passed the same trial on the CPU
        return False
    return True


def _trial_rows(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Predictions on both sides of a few labels, and inside their range, where a loss must be defined."""
    labels = labels[:: max(len(labels) // 64, 1)].double()
    predictions = (labels + labels.flip(0) + labels.mean()) / 3
    if labels.min() == labels.max():
        labels = labels.repeat(2)
        predictions = labels + torch.linspace(-0.01, 0.01, len(labels)) * (labels.abs() + 1)
    return predictions, labels


def _split_into_rows(loss: Pairwise, value: Tensor, predictions: Tensor, labels: Tensor) -> Pairwise | None:
    """The terms of a loss that is a mean or a sum over rows, or None if it is neither."""

    def per_row(predictions: Tensor, labels: Tensor) -> Tensor:
        return torch.vmap(loss)(predictions[:, None], labels[:, None])

    try:
        terms = per_row(predictions, labels)
    except RuntimeError:  # vmap cannot follow masks or branches on the data
        return None
    adds_up = any(torch.allclose(total, value, rtol=1e-6, atol=0) for total in (terms.mean(), terms.sum()))
    return per_row if adds_up else None


def loss_in_own_units(
    loss: Any, side: str, shares: tuple[float, ...], spread: float, labels: np.ndarray
) -> Loss:
    """The `loss` parameter as a `Loss`. Huber's loss turns linear at the labels' `spread`."""
    if isinstance(loss, str):
        return named_loss(loss, side, shares, huber_delta=spread)
    return own_loss(loss, torch.tensor(labels))
