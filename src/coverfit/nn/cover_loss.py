"""A loss that trains any module under a count."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from coverfit.errors import CoverfitError, check_choice
from coverfit.nn import alignment
from coverfit.nn.losses import loss_name, not_finite
from coverfit.nn.running_offset import RunningOffset
from coverfit.promise.promise import DEFAULT_COVER, SIGNS, listed_shares


class CoverLoss(torch.nn.Module):
    """`loss(prediction + s, label)`, where `s` is the offset that covers the share `cover` of the rows.

    The gradient passes through `s`, so training lowers the loss that is left once the count is kept. It
    also draws `s` to zero, so the raw output ends near the promise; `calibrate` makes it exact.
    Without gradients, as in validation, `s` covers the share of the batch itself.

    Args:
        loss: A torch loss, a function `f(prediction, label)`, or a name such as "padding" or "width".
        cover: The share. A list gives one per output.
        side: "upper", "lower", or "both" for an interval, whose two ends lie on axis 1.
        groups: The number of groups that each keep the share. Calls then take each row's group number.

    Shapes, for a bound (an interval has an axis of 2 after the rows):
        One bound: prediction `(rows,)` or `(rows, 1)`, label `(rows,)` or `(rows, 1)`.
        Several labels, each with its own count: prediction and label `(rows, ...)`.
        Several shares of one label: prediction `(rows, shares)`, label `(rows,)`.
    """

    def __init__(
        self,
        loss: Any = "auto",
        cover: Any = DEFAULT_COVER,
        *,
        side: str = "upper",
        groups: int | None = None,
    ) -> None:
        super().__init__()
        check_choice("side", side, SIGNS)
        self.shares, self.side = listed_shares(cover, repeats=True), side
        self.loss, self.name, self.groups = loss, loss_name(loss, side), check_group_count(groups)
        self.running = RunningOffset(self.shares, side, self.groups or 1)

    def forward(self, prediction: Tensor, label: Tensor, groups: Tensor | None = None) -> Tensor:
        ends, running = len(SIGNS[self.side]), self.running
        rows, outputs = alignment.layout(prediction, label, ends, len(self.shares))
        # Every view is one more node in the graph, so keep to the label's shape where that will do.
        shape = label.shape if label.ndim and prediction.numel() == label.numel() else (rows, ends, outputs)
        bounds = prediction if prediction.shape == shape else prediction.reshape(shape)
        # Half precision cannot hold the running means.
        bounds = bounds.float() if bounds.element_size() < 4 else bounds
        label = label.float() if label.element_size() < 4 else label
        # Reading a value back would stall a GPU, so there only the first batch is checked.
        checked = bounds.is_cpu or running.state is None
        groups = group_numbers(groups, self.groups, rows, checked=checked)
        if checked and self.name == "relative" and label.min() <= 0:
            raise CoverfitError("loss='relative' divides by the label, so labels must be positive.")
        value = alignment.batch_loss(
            self.loss, self.side, self.shares, running.forward(bounds, label, groups), label
        )
        if checked and not math.isfinite(value.item()):
            for what, values in (("labels", label), ("predictions", bounds)):
                if not values.isfinite().all():
                    raise CoverfitError(
                        f"Some {what} are NaN or infinite. Check the batch and the learning rate."
                    )
            raise not_finite(self.name)
        return value

    def extra_repr(self) -> str:
        return f"loss={self.name}, cover={self.shares}, side={self.side!r}, groups={self.groups}"


def check_group_count(groups: Any) -> int | None:
    if groups is not None and (
        not isinstance(groups, Integral) or isinstance(groups, bool) or int(groups) < 1
    ):
        raise CoverfitError(f"groups must be the number of groups, such as 4; got {groups!r}.")
    return None if groups is None else int(groups)


def group_numbers(groups: Tensor | None, count: int | None, rows: int, *, checked: bool) -> Tensor | None:
    """Each row's group as int64 `(rows,)`, or None when there are no groups."""
    if groups is None and count is None:
        return None
    if groups is None or count is None:
        raise CoverfitError(
            "Groups need two things: groups=<their number>, and each row's group number after the label."
        )
    if groups.numel() != rows or groups.is_floating_point():
        raise CoverfitError(
            f"Give a whole group number for each of {rows} rows; got {groups.dtype} {tuple(groups.shape)}."
        )
    if checked and not 0 <= groups.min() <= groups.max() < count:
        raise CoverfitError(f"With groups={count}, group numbers run from 0 to {count - 1}. Renumber them.")
    return groups.reshape(rows).long()
