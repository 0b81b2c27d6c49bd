"""A loss that trains any module under a count."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.nn import alignment
from coverfit.nn.counts import Counts
from coverfit.nn.losses import not_finite
from coverfit.nn.running_offset import RunningOffset
from coverfit.nn.scoring import Cells, Scoring
from coverfit.promise.promise import DEFAULT_COVER

_MOST_SPOILED = 20  # batches in a row
_PADDING_CHECKS = 16  # how many of the first batches are searched for padding


class CoverLoss(torch.nn.Module):
    """`loss(prediction + s, label)`, where `s` is the offset that covers the share `cover` of the rows.

    Training lowers the loss that is left once the count is kept. Part of the gradient fits the centre, so a
    fresh network needs no warm-up. It also draws `s` to zero, so the raw output ends near the promise;
    `calibrate` makes it exact.

    `s` is a running estimate, which changes in the backward pass and not after `eval()`. Without gradients,
    each miss beyond the allowed share adds its price, so covering less does not look better, and the mean
    over batches does not depend on their size. `CoverMetric` gives the exact figure.

    Args:
        loss: A torch loss, a function `f(prediction, label)`, or a name such as "padding" or "width".
        cover: The share. A list gives one per output.
        side: "upper", "lower", or "both" for an interval, whose two ends lie on axis 1.
        groups: The number of groups that each keep the share. Calls then take each row's group number.
        over: For several labels a row: "each" counts every output, "pooled" counts all cells together, and
            "joint" counts the rows that are covered in every cell.

    Shapes, for a bound (an interval has an axis of 2 after the rows):
        One bound: prediction `(rows,)` or `(rows, 1)`, label `(rows,)` or `(rows, 1)`.
        Several labels: prediction and label `(rows, ...)`.
        Several shares of one label: prediction `(rows, shares)`, label `(rows,)`.
    """

    def __init__(
        self,
        loss: Any = "auto",
        cover: Any = DEFAULT_COVER,
        *,
        side: str = "upper",
        groups: int | None = None,
        over: str = "each",
    ) -> None:
        super().__init__()
        self.scoring = Scoring(loss, Counts.of(cover, side, groups, over))
        self.loss = loss  # a module's parameters move and save with this one
        may_ignore_misses = self.scoring.has_domain or self.scoring.name in ("padding", "width")
        self.running = RunningOffset(self.scoring.counts, floor=may_ignore_misses)
        self._batches = {"seen": 0, "spoiled": 0}  # setting a module's attribute is slow

    def forward(
        self,
        prediction: Tensor,
        label: Tensor,
        groups: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        """`mask` is true where a label is real. It and `weight` hold a value for each row or each label."""
        if torch.compiler.is_compiling():
            return _run_outside_the_graph(self._loss)(prediction, label, groups, mask, weight)
        return self._loss(prediction, label, groups, mask, weight)

    def _loss(self, prediction: Tensor, label: Tensor, groups: Any, mask: Any, weight: Any) -> Tensor:
        if torch._C._are_functorch_transforms_active():
            raise CoverfitError(
                "CoverLoss learns its offset in the backward pass, which torch.func cannot follow. Use "
                "backward() or torch.autograd.grad, or train on the plain loss and calibrate."
            )
        scoring, running = self.scoring, self.running
        # Reading a value back would stall a GPU, so there only the first batch is checked.
        checked = label.is_cpu or not (self._batches["seen"] or alignment.is_captured(label))
        cells = scoring.cells(prediction, label, groups, mask, weight, checked=checked)
        self._batches["seen"] += 1
        searched = checked and mask is None and self._batches["seen"] <= _PADDING_CHECKS
        if searched and alignment.looks_padded(cells.labels):
            found = f"Many labels are exactly {alignment.PADDING}, and count as real ones."
            warnings.warn(f"{found} {alignment.MASK_ADVICE}", CoverfitWarning, stacklevel=5)
        step = running.forward(cells)
        moved = cells.bounds if step is None else scoring.moved(cells, step.shift())
        # Torch's losses of chances raise on NaN, and such a batch must only be passed over.
        spoiled = checked and scoring.has_domain and not _finite(moved, cells.labels)
        value = moved.sum() * math.nan if spoiled else scoring.value(moved, cells)
        if step is not None and moved.requires_grad:
            step.attach(moved, value)
        elif step is not None:
            value = value + step.price_of_misses()
        if checked:
            self._check(value.item(), cells)
        return value

    def _check(self, value: float, cells: Cells) -> None:
        """Say why a batch gets no gradient, and give up when none gets one."""
        if math.isfinite(value):
            self._batches["spoiled"] = 0
            return
        if not _finite(cells.labels):
            cause = f"Some labels are NaN or infinite. {alignment.MASK_ADVICE}"
        elif math.isinf(value) or not _finite(cells.bounds):
            cause = "The predictions or their loss are not finite. Check the inputs and the learning rate."
        elif cells.weights is not None and not cells.weights.any():
            return
        else:
            raise not_finite(self.scoring.name)
        self._batches["spoiled"] += 1
        if self._batches["spoiled"] >= _MOST_SPOILED:
            raise CoverfitError(f"{_MOST_SPOILED} batches in a row taught nothing. {cause}")
        warnings.warn(f"This batch teaches nothing. {cause}", CoverfitWarning, stacklevel=6)

    def extra_repr(self) -> str:
        each = self.scoring.counts
        promise = f"cover={list(each.shares)}, side={each.side!r}, groups={each.groups}, over={each.over!r}"
        return f"loss={self.scoring.name}, {promise}"


def _finite(*tensors: Tensor) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _run_outside_the_graph(function: Any) -> Any:
    """Under `fullgraph=True` the break is an error, and its text gives the remedy."""
    reason = "CoverLoss runs outside the graph. Compile the model alone, or drop fullgraph=True."
    torch._dynamo.graph_break(*([reason] if torch.__version__ >= "2.7" else []))
    return torch.compiler.disable(function)
