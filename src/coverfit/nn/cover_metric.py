"""Loss and coverage over a whole epoch."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.nn import alignment, processes
from coverfit.nn.scoring import Cells, Scoring
from coverfit.promise.order import WEIGHT_SLACK, Population, Reduce, Values, alone
from coverfit.promise.promise import DEFAULT_COVER


class Validation(NamedTuple):
    loss: float  # the mean, once the predictions are moved to cover the share of these rows
    coverage: float  # of the predictions as they are, over all counts


class CoverMetric:
    """The loss at the promised share, and the raw coverage, of all batches since the last `reset`.

    It takes the arguments of `CoverLoss`. The result depends on neither the batch size nor the level of the
    predictions, so it can stop training and compare models. The batches are kept on the CPU.
    In a process group, every process calls `compute`, unless `distributed` is false.
    """

    def __init__(
        self,
        loss: Any = "auto",
        cover: Any = DEFAULT_COVER,
        *,
        side: str = "upper",
        groups: int | None = None,
        over: str = "each",
        distributed: bool = True,
    ) -> None:
        self.scoring, self.distributed = Scoring(loss, cover, side, groups, over), distributed
        self.reset()

    def reset(self) -> None:
        self._batches: dict[Any, list[Cells]] = {}  # those that can be joined share a key

    def update(
        self,
        prediction: Tensor,
        label: Tensor,
        groups: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> None:
        given: Any = (
            each.detach().to("cpu", copy=True) if isinstance(each, Tensor) else each
            for each in (prediction, label, groups, mask, weight)
        )
        cells = self.scoring.cells(*given)
        if not cells.labels.isfinite().all():
            raise CoverfitError(f"Some labels are NaN or infinite. {alignment.MASK_ADVICE}")
        key = cells.bounds.shape[1:], cells.labels.shape[1:], cells.weights is None, cells.weighted
        self._batches.setdefault(key, []).append(cells)

    @torch.no_grad()
    def compute(self) -> Validation:
        """The loss is NaN if a prediction is not finite."""
        scoring, reduce = self.scoring, processes.reducer() if self.distributed else alone
        batches = [_joined(alike) for alike in self._batches.values()]
        needs = [self._needs(cells) for cells in batches]
        widths = {values.shape[1] for values, _ in needs}
        counts = int(reduce(np.array([max(widths, default=0)]), "max")[0])
        if len(widths) > 1:
            raise CoverfitError("The batches differ in their outputs. Use over='pooled' or over='joint'.")
        parts = [self._values(cells, *pair) for cells, pair in zip(batches, needs, strict=True)]
        population = Population(parts, (scoring.groups or 1) * max(counts, 1), reduce)
        weights = population.totals.weight
        if not weights.any():
            raise TooFewRowsError("There are no labels to measure. Call update with at least one.")
        shares = np.resize(scoring.shares, len(weights))
        offsets = np.where(weights > 0, population.select(shares * weights * WEIGHT_SLACK), 0)
        coverage = population.count_up_to(np.zeros(len(weights))).sum() / weights.sum()
        return Validation(self._loss(batches, offsets.reshape(-1, counts), reduce), float(coverage))

    def _needs(self, cells: Cells) -> tuple[Tensor, Tensor]:
        """Needs and weights, `(units, counts)`."""
        scoring, rows = self.scoring, len(cells.bounds)
        bounds, labels = cells.bounds.double().reshape(rows, scoring.ends, -1), cells.labels.reshape(rows, -1)
        needs = alignment.needs(bounds, labels, scoring.side)
        weights = torch.ones(1) if cells.weights is None else cells.weights.reshape(rows, -1)
        weights = weights.double().expand_as(needs)
        if scoring.over == "joint":
            return needs.masked_fill(weights == 0, -math.inf).amax(1, True), weights.amax(1, True)
        return (needs, weights) if scoring.over == "each" else (needs.reshape(-1, 1), weights.reshape(-1, 1))

    def _values(self, cells: Cells, needs: Tensor, weights: Tensor) -> Values:
        """With one code for each pair of a group and a count."""
        codes = torch.arange(needs.shape[1]).expand_as(needs)
        if cells.groups is not None:
            codes = (
                codes
                + needs.shape[1] * cells.groups.repeat_interleave(len(needs) // len(cells.groups))[:, None]
            )
        return Values(*(each[weights > 0].numpy() for each in (needs, codes, weights)))

    def _loss(self, batches: list[Cells], offsets: np.ndarray, reduce: Reduce) -> float:
        sums = np.zeros(2)
        for cells in batches:
            weight = cells.labels.numel() if cells.weights is None else float(cells.weights.sum())
            value = (
                self._value(cells, torch.from_numpy(offsets)) if cells.bounds.isfinite().all() else math.nan
            )
            sums += value * (1 if cells.summed else weight), weight
        total, weight = reduce(sums, "sum")
        return float(total / weight)

    def _value(self, cells: Cells, offsets: Tensor) -> float:
        scoring, rows = self.scoring, len(cells.bounds)
        zeros = torch.zeros_like(cells.bounds).reshape(rows, scoring.ends, -1)
        shift = alignment.moved(
            zeros, offsets if cells.groups is None else offsets[cells.groups], scoring.side
        )
        shift = shift.to(zeros.dtype).reshape(cells.bounds.shape)
        # The exact shift serves unless it leaves the loss's domain.
        with suppress(RuntimeError):
            if math.isfinite(value := float(scoring.value(cells.bounds + shift, cells))):
                return value
        return float(scoring.value(scoring.moved(cells, shift), cells))


def _joined(batches: list[Cells]) -> Cells:
    fields: Any = (
        torch.cat(values) if isinstance(values[0], Tensor) else values[0]
        for values in zip(*batches, strict=True)
    )
    return Cells(*fields)
