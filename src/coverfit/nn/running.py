"""The offset that keeps the count, estimated across batches, with its implicit gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor

from coverfit.nn import team
from coverfit.promise.ranks import rank

BANDWIDTH = 0.25  # of the logistic kernel, in mean absolute deviations of the needs
PULL = 0.5  # toward a zero offset, in mean absolute slopes of the loss
_QUICK_ROWS = 256  # the needs' centre and spread follow the model closely
_RARE_ROWS = 20  # the tail's statistics remember about this many misses
_TINY = 1e-30
_STATISTICS = ("centre", "spread", "score", "density", "slope", "steepness", "seen")


class RunningOffset(torch.nn.Module):
    """Maps needs `(rows, outputs)` to each row's offset `s`, the running `share` quantile in its group.

    The derivative of `s` by a row's need is that row's kernel weight `w_i`, so a loss of the moved bounds
    has the slope `g_i - w_i * sum(g)`. A small batch says little about a far quantile, so `s`, the
    kernel's total and `sum(g)` are running means. They change in the backward pass, with one all-reduce
    and no host synchronisation. `s` is `centre + score * spread`, which follows a moving model at once.
    """

    def __init__(self, shares: Sequence[float], groups: int = 1) -> None:
        super().__init__()
        self.shares, self.groups = tuple(shares), groups
        self.state: _Running | None = None  # shaped by the first batch

    @property
    def statistics(self) -> Tensor | None:
        """`(statistics, groups, outputs)`."""
        return None if self.state is None else self.state.statistics

    def forward(self, needs: Tensor, groups: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        if self.state is not None and (self.state.statistics.device, self.state.statistics.dtype) != (
            needs.device,
            needs.dtype,
        ):
            self.state = _Running(self.state.statistics.to(needs), self.shares)
        if not needs.requires_grad:
            return self._for_validation(needs, groups)
        if self.state is None:
            self.state = _Running(self._first_guess(needs.detach()), self.shares)
        return _Implicit.apply(needs, self.state, groups, weights)

    def _for_validation(self, needs: Tensor, groups: Tensor | None) -> Tensor:
        """Offsets that cover the share of this very batch, so that covering less never looks better."""
        offsets = torch.zeros_like(needs) if self.state is None else self.state.offsets(needs, groups)
        ranks = needs.new_tensor(
            [rank(len(needs), share, "training") - 1 for share in self.shares], dtype=torch.int64
        )
        return offsets + (needs - offsets).sort(0).values.gather(0, ranks.expand(1, needs.shape[1]))

    def get_extra_state(self) -> Tensor:
        return torch.empty(0) if self.statistics is None else self.statistics.clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.state = _Running(state.clone(), self.shares) if state.numel() else None

    def _first_guess(self, needs: Tensor) -> Tensor:
        """Statistics as if the needs were normal."""
        moments = torch.stack([needs.mean(0), (needs - needs.mean(0)).abs().mean(0)])
        if team.size() > 1:
            distributed.all_reduce(moments)
            moments /= team.size()
        statistics = needs.new_zeros(len(_STATISTICS), self.groups, needs.shape[1])
        statistics[0] = moments[0]
        statistics[1] = torch.where(moments[1] > 0, moments[1], moments[0].abs() + _TINY)
        statistics[2] = torch.special.ndtri(needs.new_tensor(self.shares)) * (torch.pi / 2) ** 0.5
        return statistics


class _Running:
    """The statistics, and their update.

    A step is bound by its number of calls on tiny arrays. NumPy makes those several times faster, so on the
    CPU the same lines run on NumPy views of the tensors.
    """

    def __init__(self, statistics: Tensor, shares: tuple[float, ...]) -> None:
        self.statistics, self.on_host = statistics, statistics.device.type == "cpu"
        allowed = 1 - statistics.new_tensor(shares)
        tail = allowed * (1 - allowed)
        memory = (_RARE_ROWS / tail).repeat(len(_STATISTICS), 1, 1)
        memory[:2] = _QUICK_ROWS
        self.allowed, self.tail, self.memory = map(self._array, (allowed, tail, memory))

    def offsets(self, needs: Tensor, groups: Tensor | None) -> Tensor:
        statistics = self._array(self.statistics)
        offsets = torch.as_tensor(statistics[0] + statistics[1] * statistics[2])
        return offsets.expand_as(needs) if groups is None else offsets[groups]

    @np.errstate(all="ignore")
    def learn(self, needs: Any, slopes: Any, codes: Tensor | None, weights: Any) -> Tensor:
        """Update from a batch, given the loss's slope in each offset. Returns its slope in each need."""
        library: Any = np if self.on_host else torch
        needs, slopes, groups, weights, statistics = map(
            self._array, (needs, slopes, codes, weights, self.statistics)
        )
        weights = 1.0 if weights is None else weights[:, None]
        centre, spread, score = statistics[:3] if groups is None else statistics[:3, groups]
        deviations = needs - centre
        distances = deviations / spread - score
        kernel = (1 - library.tanh(distances * (0.5 / BANDWIDTH)) ** 2) * (0.25 / BANDWIDTH)
        # A mean loss divides its slopes by the batch size, which may vary.
        slopes = slopes * (len(needs) / weights)
        terms = needs, abs(deviations), distances > 0, kernel, slopes, abs(slopes), library.ones_like(needs)
        sums = self._summed(library.stack(terms) * weights, codes)

        _, spread, score, density, _, _, seen = statistics
        rows = sums[-1] + _TINY
        means = sums / rows
        # A scaled loss overflows now and then, and such a batch must teach nothing.
        means = library.where(library.isfinite(means), means, statistics)
        rates = sums[-1] / (library.minimum(seen, self.memory) + rows)
        changes = (means - statistics) * rates
        # The score takes half a Newton step on the share of misses.
        newton = (means[2] - self.allowed) / library.maximum(density, self.tail)
        changes[2], changes[-1] = (newton * rates[2]).clip(-1, 1) / 2, sums[-1]
        statistics += changes
        spread += _TINY

        centre, spread, score, density, slope, steepness, _ = (
            statistics if groups is None else statistics[:, groups]
        )
        pull = PULL * steepness * (score + centre / spread).clip(-1, 1)
        implicit = slope / library.maximum(density, self.tail / 4)
        return torch.as_tensor((kernel * implicit + pull) * (weights / len(needs)))

    def _summed(self, terms: Any, groups: Tensor | None) -> Any:
        """Terms `(statistics, rows, outputs)` summed in each group, over all processes."""
        if groups is None:
            sums = terms.sum(1)[:, None]
        else:
            sums = self._array(
                torch.zeros_like(self.statistics).index_add_(1, groups, torch.as_tensor(terms))
            )
        if team.size() > 1:
            distributed.all_reduce(torch.as_tensor(sums))
        return sums

    def _array(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return tensor.detach().numpy() if self.on_host else tensor.detach()


class _Implicit(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, needs: Tensor, running: _Running, groups: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        context.save_for_backward(needs, groups, weights)
        context.running = running
        return running.offsets(needs, groups)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None, None, None]:
        needs, groups, weights = context.saved_tensors
        return context.running.learn(needs, slopes[0], groups, weights), None, None, None
