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
from coverfit.nn.counts import Counts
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
        self.scoring, self.distributed = Scoring(loss, Counts.of(cover, side, groups, over)), distributed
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
        cells = self.scoring.cells(*map(_on_cpu, (prediction, label, groups, mask, weight)))
        if not cells.labels.isfinite().all():
            raise CoverfitError(f"Some labels are NaN or infinite. {alignment.MASK_ADVICE}")
        key = cells.bounds.shape[1:], cells.labels.shape[1:], cells.weights is None, cells.weighted
        self._batches.setdefault(key, []).append(cells)

    @torch.no_grad()
    def compute(self) -> Validation:
        """The loss is NaN if a prediction is not finite."""
        counts, reduce = self.scoring.counts, processes.reducer() if self.distributed else alone
        batches = [_joined(alike) for alike in self._batches.values()]
        measured = [self._needs(cells) for cells in batches]
        widths = {width for _, width in measured}
        width = int(reduce(np.array([max(widths, default=0)]), "max")[0])
        if len(widths) > 1:
            raise CoverfitError("The batches differ in their outputs. Use over='pooled' or over='joint'.")
        parts = [needs for needs, _ in measured]
        population = Population(parts, (counts.groups or 1) * max(width, 1), reduce)
        weights = population.totals.weight
        if not weights.any():
            raise TooFewRowsError("There are no labels to measure. Call update with at least one.")
        shares = np.resize(counts.shares, len(weights))
        offsets = np.where(weights > 0, population.select(shares * weights * WEIGHT_SLACK), 0)
        coverage = population.count_up_to(np.zeros(len(weights))).sum() / weights.sum()
        loss = self._loss(batches, torch.from_numpy(offsets).reshape(-1, width), reduce)
        return Validation(loss, float(coverage))

    @np.errstate(all="ignore")
    def _needs(self, cells: Cells) -> tuple[Values, int]:
        """The real units' needs, with a code for each pair of a group and a count. Then how many counts."""
        counts, weights = self.scoring.counts, None if cells.weights is None else cells.weights.numpy()
        found = counts.needs(cells.bounds.double().numpy(), cells.labels.numpy(), weights, np)
        needs, width = found.units[:, 0], found.units.shape[2]
        weights = np.ones_like(needs) if weights is None else found.unit_weights[:, 0].astype(float)
        codes = np.broadcast_to(np.arange(width), needs.shape)
        if (groups := counts.unit_groups(cells.groups, cells.labels)) is not None:
            codes = codes + width * groups.numpy()[:, None]
        return Values(*(each[weights > 0] for each in (needs, codes, weights))), width

    def _loss(self, batches: list[Cells], offsets: Tensor, reduce: Reduce) -> float:
        sums = np.zeros(2)
        for cells in batches:
            weight = cells.labels.numel() if cells.weights is None else float(cells.weights.sum())
            value = self._value(cells, offsets) if cells.bounds.isfinite().all() else math.nan
            sums += value * (1 if cells.summed else weight), weight
        total, weight = reduce(sums, "sum")
        return float(total / weight)

    def _value(self, cells: Cells, offsets: Tensor) -> float:
        scoring, bounds = self.scoring, cells.bounds
        shift = scoring.counts.shifts(offsets if cells.groups is None else offsets[cells.groups])
        shift = shift.to(bounds.dtype).expand_as(bounds.reshape(len(bounds), scoring.ends, -1))
        shift = shift.reshape(bounds.shape)
        # The exact shift serves unless it leaves the loss's domain.
        with suppress(RuntimeError):
            if math.isfinite(value := float(scoring.value(cells.bounds + shift, cells))):
                return value
        return float(scoring.value(scoring.moved(cells, shift), cells))


def _on_cpu(given: Any) -> Any:
    return given.detach().to("cpu", copy=True) if isinstance(given, Tensor) else given


def _joined(batches: list[Cells]) -> Cells:
    columns = zip(*batches, strict=True)
    return Cells._make(torch.cat(each) if isinstance(each[0], Tensor) else each[0] for each in columns)
