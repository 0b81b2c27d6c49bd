"""The offset that keeps the count, estimated across batches, with its implicit gradient."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor

from coverfit.nn import alignment, processes
from coverfit.promise.promise import SIGNS
from coverfit.promise.ranks import rows_to_cover

BANDWIDTH = 0.25  # of the logistic kernel, in mean absolute deviations of the needs
PULL = 0.5  # toward a zero offset, in mean absolute slopes of the loss
_QUICK_ROWS = 256  # the needs' centre and spread follow the model closely
_RARE_ROWS = 20  # the tail's statistics remember about this many misses
_HOST_DEVICES = ("cpu",)
_TINY = 1e-30
_STATISTICS = ("centre", "spread", "score", "density", "slope", "steepness", "seen")


class RunningOffset(torch.nn.Module):
    """Moves each row's bounds by `s`, the running `share` quantile of the needs in its group.

    The derivative of `s` by a row's need is that row's kernel weight `w_i`, so a loss of the moved bounds
    has the slope `g_i - w_i * sum(g)`. A small batch says little about a far quantile, so `s`, the
    kernel's total and `sum(g)` are running means. They change in the backward pass, with one all-reduce
    and no host synchronisation. `s` is `centre + score * spread`, which follows a moving model at once.
    """

    def __init__(self, shares: Sequence[float], side: str, groups: int = 1) -> None:
        super().__init__()
        self.shares, self.side, self.groups = tuple(shares), side, groups
        self.state: _Running | None = None  # shaped by the first batch

    @property
    def statistics(self) -> Tensor | None:
        """`(statistics, groups, outputs)`."""
        return None if self.state is None else self.state.statistics

    def forward(
        self, bounds: Tensor, labels: Tensor, groups: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """`bounds` has the rows first, and its other axes flatten to `(ends, outputs)`."""
        if self.state is not None and self.state.kind != (bounds.device, bounds.dtype):
            self.state = _Running(self.state.statistics.to(bounds), self.shares, self.side)
        if not bounds.requires_grad:
            return self._for_validation(bounds, labels, groups)
        if self.state is None:
            needs = self._needs(bounds.detach(), labels)
            self.state = _Running(self._first_guess(needs), self.shares, self.side)
        # A hook adds the slope through `s` with fewer calls than autograd would take.
        moved = bounds + self.state.shift(bounds, groups)
        moved.register_hook(partial(self.state.learn, bounds, labels, groups, weights))
        return moved

    def _needs(self, bounds: Tensor, labels: Tensor) -> Tensor:
        ends = bounds.reshape(len(bounds), len(SIGNS[self.side]), -1)
        return alignment.needs(ends, labels.reshape(len(bounds), -1), self.side).to(bounds.dtype)

    def _for_validation(self, bounds: Tensor, labels: Tensor, groups: Tensor | None) -> Tensor:
        """Cover the share of this very batch, so that covering less never looks better."""
        bounds = bounds if self.state is None else bounds + self.state.shift(bounds, groups)
        needs = self._needs(bounds, labels)
        ranks = torch.tensor([rows_to_cover(len(needs), share, "training") - 1 for share in self.shares])
        offsets = needs.sort(0).values.gather(0, ranks.to(needs.device).expand(1, needs.shape[1]))
        return alignment.moved(bounds.reshape(len(needs), -1, needs.shape[1]), offsets, self.side).view_as(
            bounds
        )

    def get_extra_state(self) -> Tensor:
        return torch.empty(0) if self.statistics is None else self.statistics.clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.state = _Running(state.clone(), self.shares, self.side) if state.numel() else None

    def _first_guess(self, needs: Tensor) -> Tensor:
        """Statistics as if the needs were normal."""
        moments = torch.stack([needs.mean(0), (needs - needs.mean(0)).abs().mean(0)])
        if processes.size() > 1:
            distributed.all_reduce(moments)
            moments /= processes.size()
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

    def __init__(self, statistics: Tensor, shares: tuple[float, ...], side: str) -> None:
        self.statistics, self.shares, self.side = statistics, shares, side
        self.kind = statistics.device, statistics.dtype
        self.library: Any = np if statistics.device.type in _HOST_DEVICES else torch
        allowed = 1 - statistics.new_tensor(shares)
        tail = allowed * (1 - allowed)
        memory = (_RARE_ROWS / tail).repeat(len(_STATISTICS), 1, 1)
        memory[:2] = _QUICK_ROWS
        signs = statistics.new_tensor(SIGNS[side])[:, None]
        self.values, self.allowed, self.tail, self.memory, self.signs = map(
            self._array, (statistics, allowed, tail, memory, signs)
        )
        self.views = tuple(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Running, (self.statistics, self.shares, self.side)  # a copy needs views of its own

    def shift(self, bounds: Tensor, groups: Tensor | None) -> Tensor:
        """What to add to `bounds`."""
        centre, spread, score = self.views[:3]
        shifts = (centre + spread * score)[:, None] * self.signs
        shifts = torch.as_tensor(shifts.reshape(-1, *bounds.shape[1:]))
        return shifts if groups is None else shifts[groups]

    @np.errstate(all="ignore")
    def learn(self, bounds: Any, labels: Any, codes: Tensor | None, weights: Any, gradient: Tensor) -> Tensor:
        """Update from a batch, and add the slope through the offset to the moved bounds' `gradient`."""
        library, rows = self.library, len(bounds)
        slopes = self._array(gradient).reshape(rows, len(self.signs), -1)
        ends = self.signs * (
            self._array(labels).reshape(rows, 1, -1) - self._array(bounds).reshape(slopes.shape)
        )
        is_interval = self.side == "both"
        needs = library.maximum(ends[:, 0], ends[:, 1]) if is_interval else ends[:, 0]
        weights = 1.0 if weights is None else self._array(weights)[:, None]
        groups = None if codes is None else self._array(codes)

        centre, spread, score = self.views[:3] if groups is None else self.values[:3, groups]
        deviations = needs - centre
        distances = deviations / spread - score
        kernel = (1 - library.tanh(distances * (0.5 / BANDWIDTH)) ** 2) * (0.25 / BANDWIDTH)
        # A mean loss divides its slopes by the batch size, which may vary.
        in_offset = (slopes[:, 1] - slopes[:, 0] if is_interval else slopes[:, 0] * self.signs) * (
            rows / weights
        )
        terms = library.empty((len(_STATISTICS), *needs.shape), dtype=slopes.dtype, device=slopes.device)
        for index, term in enumerate(
            (needs, abs(deviations), distances > 0, kernel, in_offset, abs(in_offset), 1)
        ):
            terms[index] = term
        terms *= weights
        self._update(terms, codes)

        centre, spread, score, density, slope, steepness, _ = (
            self.views if groups is None else self.values[:, groups]
        )
        pull = PULL * steepness * library.tanh(score + centre / spread)
        in_need = (kernel * (slope / library.maximum(density, self.tail / 4)) + pull) * (weights / rows)
        # Only the end that decides a row's need moves the offset.
        through = in_need[:, None] * (self.signs * (ends == needs[:, None]) if is_interval else self.signs)
        return torch.as_tensor((slopes - through).reshape(gradient.shape), dtype=gradient.dtype)

    def _update(self, terms: Any, groups: Tensor | None) -> None:
        """Fold in the terms `(statistics, rows, outputs)` of every process."""
        if groups is None:
            sums = terms.sum(1)[:, None]
        else:
            sums = self._array(
                torch.zeros_like(self.statistics).index_add_(1, groups, torch.as_tensor(terms))
            )
        if processes.size() > 1:
            distributed.all_reduce(torch.as_tensor(sums))
        library, values = self.library, self.values
        _, spread, _, density, _, _, seen = self.views
        weight = sums[-1] + _TINY
        means = sums / weight
        # A scaled loss overflows now and then, and such a batch must teach nothing.
        means = library.where(library.isfinite(means), means, values)
        rates = sums[-1] / (library.minimum(seen, self.memory) + weight)
        changes = (means - values) * rates
        # The score takes half a Newton step on the share of misses.
        newton = (means[2] - self.allowed) / library.maximum(density, self.tail)
        changes[2], changes[-1] = library.tanh(newton * rates[2]) / 2, sums[-1]
        values += changes
        spread += _TINY

    def _array(self, tensor: Tensor) -> Any:
        return tensor.numpy(force=True) if self.library is np else tensor.detach()
