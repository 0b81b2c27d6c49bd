"""The offset that keeps the count, estimated across batches, with its implicit gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from coverfit.nn import team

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
        self.statistics: Tensor | None = None  # (statistics, groups, outputs); shaped by the first batch
        self._prepared: Tensor | None = None

    def forward(self, needs: Tensor, groups: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        learning = self.training and needs.requires_grad
        if self.statistics is None:
            first = self._first_guess(needs.detach(), shared=learning)
            if not learning:
                return _offsets(first, groups).expand_as(needs)
            self.statistics = first
        self.statistics = self.statistics.to(needs)
        if not learning:
            return _offsets(self.statistics, groups).expand_as(needs)
        return _Implicit.apply(needs, self, groups, weights)

    def get_extra_state(self) -> Tensor:
        return torch.empty(0) if self.statistics is None else self.statistics.clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.statistics = state.clone() if state.numel() else None

    def learn(self, needs: Tensor, slopes: Tensor, groups: Tensor | None, weights: Tensor | None) -> Tensor:
        """Update the statistics from a batch, and return the loss's slope in each row's need."""
        statistics = self._prepare()
        centre, spread, score, density, slope, steepness, seen = (
            self._views if groups is None else statistics[:, groups].unbind()
        )
        deviations = needs - centre
        distances = (deviations / spread).sub_(score)
        kernel = torch.sigmoid(distances / BANDWIDTH)
        kernel = torch.addcmul(kernel, kernel, kernel, value=-1)
        # A mean loss divides its slopes by the batch size, which may vary; a scaled one may overflow.
        slopes = (slopes * len(needs)).nan_to_num_(0, 0, 0)
        plain_slopes = slopes if weights is None else slopes / weights[:, None]
        terms = [needs, deviations.abs_(), distances.gt_(0), kernel, plain_slopes, plain_slopes.abs()]
        self._update(torch.stack([*terms, torch.ones_like(needs)]), groups, weights)

        centre, spread, score, density, slope, steepness, seen = (
            self._views if groups is None else statistics[:, groups].unbind()
        )
        pull = torch.addcdiv(score, centre, spread).clamp_(-1, 1).mul_(steepness)
        implicit = slope / torch.maximum(density, self._least_density)
        gradient = torch.addcmul(pull.mul_(PULL), kernel, implicit).div_(len(needs))
        return gradient if weights is None else gradient * weights[:, None]

    def _update(self, terms: Tensor, groups: Tensor | None, weights: Tensor | None) -> None:
        statistics = self._prepare()
        if weights is not None:
            terms *= weights[:, None]
        if groups is None:
            sums = terms.sum(1, keepdim=True)
        else:
            sums = torch.zeros_like(statistics).index_add_(1, groups, terms)
        if team.size() > 1:
            distributed.all_reduce(sums)
        _, spread, score, density, _, _, seen = self._views
        rows = sums[-1].clamp_min(_TINY)
        rates = sums[-1] / torch.minimum(seen, self._memory).add_(rows)
        means = (sums / rows).nan_to_num_(0, 0, 0)
        # Half a Newton step on the share of misses; the kernel peaks at a quarter, not at 1 / bandwidth.
        excess = (means[2] - self._allowed).div_(torch.maximum(density / BANDWIDTH, self._tail))
        score.add_(excess.mul_(rates[2]).clamp_(-1, 1), alpha=0.5)
        seen.add_(sums[-1])
        statistics.lerp_(means, rates.mul_(self._averaged))
        spread.clamp_min_(_TINY)

    def _prepare(self) -> Tensor:
        """Make the constants and views once per statistics tensor: a step is bound by its number of calls."""
        statistics = self.statistics
        assert statistics is not None
        if self._prepared is not statistics:
            self._prepared, self._views = statistics, statistics.unbind()
            shares = statistics.new_tensor(self.shares)
            self._allowed, self._tail = 1 - shares, shares * (1 - shares)
            self._least_density = self._tail * BANDWIDTH / 4
            self._memory = (_RARE_ROWS / self._tail).repeat(len(_STATISTICS), 1, 1)
            self._memory[:2] = _QUICK_ROWS
            averaged = [name not in ("score", "seen") for name in _STATISTICS]
            self._averaged = statistics.new_tensor(averaged)[:, None, None]
        return statistics

    def _first_guess(self, needs: Tensor, *, shared: bool) -> Tensor:
        """Statistics as if the needs were normal."""
        moments = torch.stack([needs.mean(0), (needs - needs.mean(0)).abs().mean(0)])
        if shared and team.size() > 1:
            distributed.all_reduce(moments)
            moments /= team.size()
        statistics = needs.new_zeros(len(_STATISTICS), self.groups, needs.shape[1])
        statistics[0] = moments[0]
        statistics[1] = torch.where(moments[1] > 0, moments[1], moments[0].abs() + _TINY)
        statistics[2] = torch.special.ndtri(needs.new_tensor(self.shares)) * (torch.pi / 2) ** 0.5
        return statistics


class _Implicit(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, needs: Tensor, running: RunningOffset, groups: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        assert running.statistics is not None
        context.save_for_backward(needs)
        context.batch = running, groups, weights
        return _offsets(running.statistics, groups).expand_as(needs)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None, None, None]:
        running, groups, weights = context.batch
        (needs,) = context.saved_tensors
        return running.learn(needs.detach(), slopes[0].detach(), groups, weights), None, None, None


def _offsets(statistics: Tensor, groups: Tensor | None) -> Tensor:
    offsets = torch.addcmul(statistics[0], statistics[1], statistics[2])
    return offsets if groups is None else offsets[groups]
