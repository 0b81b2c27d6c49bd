"""Any loss on a batch of any shape, with a mask and weights."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coverfit.errors import CoverfitError
from coverfit.nn import alignment
from coverfit.nn.counts import Counts
from coverfit.nn.losses import has_domain, loss_name, named_loss, no_gradient, unreduced

_FILLER = 0.5  # for masked cells: inside the domain of every usual loss


class Cells(NamedTuple):
    """A batch. A cell is one label of one row."""

    bounds: Tensor  # the rows first; the other axes flatten to (ends, outputs)
    labels: Tensor  # the rows first
    groups: Tensor | None = None  # (rows,)
    weights: Tensor | None = None  # shaped like the labels; 0 where masked
    weighted: bool = False  # whether `weights` is more than a mask
    summed: bool = False  # whether the loss is a sum over the cells, and no mean


class Scoring:
    """A loss under some counts, as `CoverLoss`, `CoverMetric` and `alternate` apply it."""

    def __init__(self, loss: Any, counts: Counts) -> None:
        self.loss, self.counts, self.name = loss, counts, loss_name(loss, counts.side)
        self.ends, self.summed = counts.ends, getattr(loss, "reduction", None) == "sum"
        self.has_domain = has_domain(loss)

    def cells(
        self,
        prediction: Tensor,
        label: Tensor,
        groups: Tensor | None = None,
        mask: Any = None,
        weight: Any = None,
        *,
        checked: bool = True,
    ) -> Cells:
        """`checked` allows the checks that read values, which would stall a GPU."""
        rows, outputs = alignment.layout(prediction, label, self.ends, len(self.counts.shares))
        # Every view is one more node in the graph, so keep to the label's shape where that will do.
        label = label if label.ndim else label[None]
        shape = label.shape if prediction.numel() == label.numel() else (rows, self.ends, outputs)
        bounds = prediction if prediction.shape == shape else prediction.reshape(shape)
        # Half precision cannot hold the running means.
        bounds = bounds.float() if bounds.element_size() < 4 else bounds
        label = label if label.dtype == bounds.dtype else label.to(bounds.dtype)
        weights = alignment.cell_weights(label, mask, weight, bounds.dtype, checked=checked)
        if weights is not None:
            real = weights > 0
            label = torch.where(real, label, _FILLER)
            bounds = torch.where(real if shape == label.shape else real.reshape(rows, 1, -1), bounds, _FILLER)
        if checked and self.name == "relative" and label.min() <= 0:
            raise CoverfitError("loss='relative' divides by the label, so labels must be positive.")
        groups = alignment.group_numbers(groups, self.counts.groups, rows, checked=checked)
        return Cells(bounds, label, groups, weights, weight is not None, self.summed)

    def moved(self, cells: Cells, shift: Tensor) -> Tensor:
        """The bounds plus `shift`, inside what may be the loss's domain.

        Where predictions and labels are all at least 0, or all from 0 to 1, the loss may take their
        logarithm. A bound then goes at most halfway to that edge.
        """
        if self.has_domain:
            raw, labels = cells.bounds.detach(), cells.labels.detach()
            positive = torch.minimum(raw.min(), labels.min()) >= 0
            chances = positive & (torch.maximum(raw.max(), labels.max()) <= 1)
            least = torch.where(positive, -raw / 2, -torch.inf)
            shift = shift.clamp(least, torch.where(chances, (1 - raw) / 2, torch.inf))
        return cells.bounds + shift

    def value(self, bounds: Tensor, cells: Cells) -> Tensor:
        """The loss of `bounds`, which are shaped like those of `cells`, as one number."""
        labels, weights = cells.labels, cells.weights
        if isinstance(self.loss, str):
            rows, loss = len(bounds), named_loss(self.loss, self.counts.side, self.counts.shares)
            losses = loss(bounds.reshape(rows, self.ends, -1), labels.reshape(rows, -1))
            return losses.mean() if weights is None else self._weighted(losses, weights.reshape(rows, -1))
        if bounds.shape == labels.shape:
            return self._own(bounds, labels, weights, cells.weighted)
        if labels.numel() < bounds[:, 0].numel():  # several shares of one label
            labels = labels.reshape(-1, 1).expand_as(bounds[:, 0])
            weights = None if weights is None else weights.reshape(-1, 1).expand_as(labels)
        own = partial(self._own, labels=labels, weights=weights, weighted=cells.weighted)
        ends = [own(end.reshape(labels.shape)) for end in bounds.unbind(1)]
        return sum(ends[1:], ends[0])

    def _own(self, bounds: Tensor, labels: Tensor, weights: Tensor | None, weighted: bool) -> Tensor:
        value = (self.loss if weights is None else unreduced(self.loss))(bounds, labels)
        if not isinstance(value, Tensor) or (bounds.requires_grad and not value.requires_grad):
            raise no_gradient(self.name)
        if weights is None:
            return value.mean() if value.ndim else value
        if value.numel() == labels.numel():
            return self._weighted(value.reshape(labels.shape), weights)
        if weighted or alignment.is_captured(bounds):
            raise CoverfitError(
                f"To be {'weighted' if weighted else 'masked in a CUDA graph'}, the loss {self.name} must "
                "return a value for each label. Leave out its mean."
            )
        real = weights > 0
        return self.loss(bounds[real], labels[real]).mean() if real.any() else 0 * bounds.sum()

    def _weighted(self, losses: Tensor, weights: Tensor) -> Tensor:
        total = (losses * weights).sum()
        return total if self.summed else total / weights.expand_as(losses).sum().clamp_min(1e-30)
