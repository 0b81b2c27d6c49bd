"""The implicit solver: the offset is a function of the weights, so every iterate keeps the count."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from coverfit.nn import alignment
from coverfit.nn.counts import Counts
from coverfit.nn.frozen import copied
from coverfit.nn.losses import Loss
from coverfit.nn.running_offset import RunningOffset
from coverfit.nn.scoring import Cells
from coverfit.promise.order import quantile
from coverfit.promise.promise import Promise

BANDWIDTH = 0.25  # of the kernel for exact offsets, in mean absolute deviations of the needs
_LAST_STAGE = 0.6  # for a forecast: the count alone would overfit the few rows at the boundary
_AVERAGED_SHARE = 1 / 8  # of the steps so far: about how many a forecast's weights are averaged over
_WARM_SHARE = 0.3  # of the steps, spent on the unconstrained fit
_FINAL_BANDWIDTH = 0.003  # for training counts, where only the rows at the boundary matter in the end
_TIED = 1e-6  # of the needs' spread
_TIE_PENALTY = 0.1  # of the loss: an iterate whose count is exact is worth that much


class Batch(NamedTuple):
    inputs: tuple[Tensor, ...]  # the module's arguments
    labels: Tensor  # (rows,)
    groups: Tensor  # (rows, `by` columns)
    weights: Tensor | None

    def take(self, rows: Tensor | slice) -> Batch:
        weights = None if self.weights is None else self.weights[rows]
        return Batch(tuple(part[rows] for part in self.inputs), self.labels[rows], self.groups[rows], weights)


class Judgement(NamedTuple):
    loss: float
    far: list[bool]  # for each share, whether the far end of the gap has less loss


@dataclass(frozen=True)
class Objective:
    """`loss(f + s, y)`, where `s` is the quantile of the needs that keeps each share, in each group."""

    promise: Promise
    shares: tuple[float, ...]
    loss: Loss

    def counts(self, groups: int | None = None) -> Counts:
        return Counts(self.shares, self.promise.side, groups)

    def exact_offsets(
        self, needs: Tensor, batch: Batch, far: Sequence[bool], bandwidth: float = BANDWIDTH
    ) -> Tensor:
        """Each row's offset from this batch alone. Its gradient spreads over the needs near it.

        Any offset up to the next need gives the same count. `far` takes that end, for each share.
        """
        values = needs.detach()
        host_weights = None if batch.weights is None else batch.weights.double().cpu().numpy()
        per_column = []
        for codes in batch.groups.unbind(1) or [None]:
            host_codes = None if codes is None else codes.cpu().numpy()
            found = [
                quantile(column, share, host_codes, host_weights, following=following)
                for column, share, following in zip(values.cpu().numpy().T, self.shares, far, strict=True)
            ]
            table = torch.from_numpy(np.stack(found, 1)).to(values)
            index = torch.zeros_like(batch.labels, dtype=torch.int64) if codes is None else codes
            if needs.requires_grad:
                distances = values - table[index]
                spread = (distances - distances.mean(0)).abs().mean(0).clamp_min(1e-30)
                kernel = torch.sigmoid(distances / (bandwidth * spread))
                kernel = kernel * (1 - kernel) * (1 if batch.weights is None else batch.weights[:, None])
                totals = torch.zeros_like(table).index_add(0, index, kernel)
                table = table.index_add(0, index, kernel / totals[index] * (needs - values))
            per_column.append(table[index])
        return reduce(torch.maximum, per_column)

    def judge(self, raw: Tensor, batch: Batch) -> Judgement:
        """The loss once the count is kept on these rows: what the best iterate is chosen by."""
        side, training = self.promise.side, self.promise.holds_on == "training"
        needs = alignment.needs(raw, batch.labels[:, None], side)
        choices = [False, True] if training else [False]
        ends = [self.exact_offsets(needs, batch, [far] * len(self.shares)) for far in choices]
        shifts = map(self.counts().shifts, ends)
        losses = [self.loss.mean(raw + shift, batch.labels, batch.weights) for shift in shifts]
        value = float(torch.minimum(losses[0], losses[-1]).sum())
        if training and batch.weights is None and not self.promise.by:
            # Equal rows differ by a few roundings, with their place in the batch.
            rounding = 8 * torch.finfo(raw.dtype).eps * batch.labels.abs().median()
            covered = (needs <= ends[0] + rounding + _TIED * needs.std(0, correction=0)).sum(0)
            if (covered > needs.new_tensor(self.shares) * len(needs) + 0.999).any():
                value += _TIE_PENALTY * abs(value)
        return Judgement(value, (losses[-1] < losses[0]).tolist())


class BestIterate:
    """The weights with the least loss so far, once the count is kept."""

    def __init__(self, module: torch.nn.Module, objective: Objective) -> None:
        self.module, self.objective = module, objective
        self.kept, self.loss = copied(module), math.inf

    def offer(self, raw: Tensor, rows: Batch) -> None:
        """`raw` holds the module's present bounds for `rows`."""
        value = self.objective.judge(raw, rows).loss
        if value < self.loss:
            self.loss = value
            self.kept.load_state_dict(self.module.state_dict())

    def restore(self) -> None:
        if self.loss < math.inf:
            self.module.load_state_dict(self.kept.state_dict())


class ImplicitSolver:
    """Adam on a module that returns raw bounds `(rows, ends, shares)`: under the count.

    `group_counts` is given for mini-batches, whose offsets are running ones. Without it, each batch must
    hold every row, and the offsets are exact. A forecast on mini-batches blends the count in from the first
    step, as `CoverLoss` does. Any other fit starts unconstrained.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        objective: Objective,
        steps: int,
        learning_rate: float,
        group_counts: Sequence[int] | None = None,
    ) -> None:
        self.module, self.objective, self.steps, self.learning_rate = module, objective, steps, learning_rate
        self.forward: Callable[..., Tensor] = module  # a caller may put a distributed wrapper here
        promise = objective.promise
        self.forecasts = promise.holds_on == "new"
        self.blends = self.forecasts and group_counts is not None
        self.warm_steps, self.done = 0 if self.blends else int(_WARM_SHARE * steps), 0
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(
            parameters, learning_rate, betas=(0.9, 0.95 if self.blends else 0.98), eps=1e-12, fused=True
        )
        counts = [] if group_counts is None else group_counts or [1]
        self.running = torch.nn.ModuleList(
            RunningOffset(objective.counts(count), floor=self.forecasts) for count in counts
        )
        # The count's gradient is noisy, and a running mean of the weights is steadier than the last ones.
        self.average = _still(module) if self.blends else None
        self.best = BestIterate(self.judged, objective)
        # A loss that is free on the missed side would abandon noisy rows, so a forecast stays on the
        # covered side of the median fit. Small shares rightly lie beyond it.
        one_sided = self.forecasts and promise.side != "both"
        floored = [one_sided and share**2 >= 0.5 for share in objective.shares]
        self.floored = torch.tensor(floored).to(parameters[0])
        self.median = _still(module) if any(floored) and not self.blends else None

    @property
    def judged(self) -> torch.nn.Module:
        """The module whose weights may become the result."""
        return self.module if self.average is None else self.average

    def step(self, batch: Batch) -> None:
        if self.done == self.warm_steps:
            self.optimizer.state.clear()
            if self.median is not None:
                self.median.load_state_dict(self.module.state_dict())
        warm = self.done < self.warm_steps
        start, length = (0, self.warm_steps) if warm else (self.warm_steps, self.steps - self.warm_steps)
        fraction = (self.done - start) / length
        rate = self.learning_rate * min(20 * fraction + 0.05, (1 + math.cos(math.pi * fraction)) / 2)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.zero_grad()
        raw = self.forward(*batch.inputs)
        (self._unconstrained(raw, batch) if warm else self._constrained(raw, batch, fraction)).backward()
        self.optimizer.step()
        self.done += 1
        if self.average is not None:
            with torch.no_grad():
                pace = min(1 / (_AVERAGED_SHARE * self.done), 1.0)
                torch._foreach_lerp_(list(self.average.parameters()), list(self.module.parameters()), pace)
                for kept, buffer in zip(self.average.buffers(), self.module.buffers(), strict=True):
                    kept.copy_(buffer)

    def finish(self) -> None:
        """Put the best weights into the module."""
        self.best.restore()
        self.module.load_state_dict(self.judged.state_dict())

    def state(self) -> dict[str, Any]:
        """All that is needed to go on from this step."""
        moments = {str(index): values for index, values in self.optimizer.state_dict()["state"].items()}
        parts = {name: part.state_dict() for name, part in self._parts()}
        return parts | {"moments": moments, "done": self.done, "least_loss": self.best.loss}

    def resume(self, state: dict[str, Any]) -> None:
        for name, part in self._parts():
            part.load_state_dict(state[name])
        moments = {int(index): values for index, values in state["moments"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.done, self.best.loss = state["done"], state["least_loss"]

    def _parts(self) -> list[tuple[str, torch.nn.Module]]:
        parts = {
            "module": self.module,
            "best": self.best.kept,
            "running": self.running,
            "median": self.median,
            "average": self.average,
        }
        return [(name, part) for name, part in parts.items() if part is not None]

    def _unconstrained(self, raw: Tensor, batch: Batch) -> Tensor:
        # The user's own loss will not do here: without the count, padding and width have no minimum.
        labels = batch.labels[:, None, None].expand_as(raw)
        beta = 1.0 if self.median is None else 0.02
        losses = torch.nn.functional.smooth_l1_loss(raw, labels, reduction="none", beta=beta)
        return (losses if batch.weights is None else losses * batch.weights[:, None, None]).mean()

    def _constrained(self, raw: Tensor, batch: Batch, fraction: float) -> Tensor:
        promise = self.objective.promise
        if self.running:
            # Each step serves the next `by` column. The penalty draws every column's offsets to 0 alike.
            column = self.done % len(self.running)
            codes = batch.groups[:, column] if promise.by else None
            running = cast(RunningOffset, self.running[column])
            running.stage = _LAST_STAGE * fraction if self.blends else 1.0
            step = running(Cells(raw, batch.labels, codes, batch.weights))
            bounds = step.attach(raw + step.shift())
        else:
            shrink = 1 if self.forecasts else (_FINAL_BANDWIDTH / BANDWIDTH) ** fraction
            if (self.done - self.warm_steps) % 50 == 0:
                self._far = self.objective.judge(raw.detach(), batch).far
            needs = alignment.needs(raw, batch.labels[:, None], promise.side)
            offsets = self.objective.exact_offsets(needs, batch, self._far, BANDWIDTH * shrink)
            bounds = raw + self.objective.counts().shifts(offsets)
        value = self.objective.loss.mean(bounds, batch.labels, batch.weights).sum()
        if self.median is None:
            return value
        shortfall = (promise.signs[0] * (self.median(*batch.inputs) - bounds)).relu()
        return value + (shortfall.mean(0) * self.floored).sum()


def _still(module: torch.nn.Module) -> torch.nn.Module:
    return copied(module).eval().requires_grad_(False)
