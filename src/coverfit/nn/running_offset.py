"""The offset that keeps the count, estimated across batches, and the gradient that trains under it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coverfit.errors import CoverfitError
from coverfit.nn import processes
from coverfit.nn.scoring import Cells
from coverfit.promise.promise import SIGNS

# Each pair is for stage 0, where the model still learns fast, and stage 1, where only the count matters.
_BLENDS = (0.4, 1.0)  # the count's part of the gradient; the rest fits the centre
_BANDWIDTHS = (0.5, 0.25)  # of the logistic kernel, in mean absolute deviations of the needs
_PULLS = (0.04, 0.1)  # toward a zero offset, in mean absolute slopes; a strong one hinders learning
_GRIP = 3  # the pull is near its full strength from a third of a spread on
_SHARPNESS = 8  # a spread 8% below the earlier one counts as half levelled off
_EARLY_STEPS = 30  # so that the flat start of a run is not taken for its end
_CENTRE_ROWS = 64  # the needs' centre and spread follow the model closely
_SPREAD_ROWS = 256
_LEAN_ROWS = 16  # what is left of a batch's lean shakes the model's level
_RARE_ROWS = 20  # the tail's statistics remember about this many misses
_WILD = 20  # spreads: a batch that strays further counts for less
_HOST_DEVICES = ("cpu",)
_TINY = 1e-30
_STATISTICS = ("centre", "spread", "score", "density", "slope", "steepness", "lean", "earlier", "seen")


class RunningOffset(torch.nn.Module):
    """Keeps `s`, the running `share` quantile of the needs in each group.

    The derivative of `s` by a row's need is that row's kernel weight `w_i`, so a loss of the moved bounds
    has the slope `g_i - w_i * sum(g)`. That teaches mostly through the few rows near the boundary. So while
    the needs' spread still falls, most of the gradient fits the centre, which learns from every row.
    The count's part grows as the spread nears its earlier mean.

    A small batch says little about a far quantile, so `s`, the kernel's total and `sum(g)` are running
    means. They change in the backward pass, in training mode, with one all-reduce and no host
    synchronisation. `s` is `centre + score * spread`, which follows a moving model at once.

    With `floor`, a loss that is indifferent to a miss may not give up on noisy rows.
    """

    def __init__(
        self, shares: Sequence[float], side: str, groups: int = 1, over: str = "each", floor: bool = True
    ) -> None:
        super().__init__()
        self.shares, self.side, self.groups, self.over, self.floor = tuple(shares), side, groups, over, floor
        self.stage: float | None = None  # from 0 to 1, for a caller who knows how far the run has come
        self.state: _Running | None = None  # shaped by the first batch

    @property
    def statistics(self) -> Tensor | None:
        """`(statistics, groups, counts)`."""
        return None if self.state is None else self.state.statistics

    def forward(self, cells: Cells) -> Lesson | None:
        """None if nothing is known yet, and this batch does not train."""
        bounds, state = cells.bounds, self.state
        if state is None:
            if not (bounds.requires_grad and torch.is_grad_enabled()):
                return None
            state = self._first_guess(cells)
            if self.training and state.statistics.square().isfinite().all():
                self.state = state
        elif state.kind != (bounds.device, bounds.dtype):
            state = self.state = self._running(state.statistics.to(bounds.device, bounds.dtype))
        if self.over == "each" and bounds.shape[1:].numel() != state.width:
            raise CoverfitError(
                "Each output has its own count, but this batch has other outputs than the first: its labels "
                f"have the shape {tuple(cells.labels.shape)}. For sizes that vary, use over='pooled' or "
                "over='joint'."
            )
        return Lesson(state, cells, self.stage, self.training)

    def get_extra_state(self) -> Tensor:
        return torch.empty(0) if self.statistics is None else self.statistics.clone()

    def set_extra_state(self, state: Tensor) -> None:
        # Statistics of another kind are estimated anew, within a few batches.
        self.state = (
            self._running(state.clone()) if state.shape[:2] == (len(_STATISTICS), self.groups) else None
        )

    def _running(self, statistics: Tensor) -> _Running:
        return _Running(statistics, self.shares, self.side, self.over, self.floor)

    def _first_guess(self, cells: Cells) -> _Running:
        """Statistics as if the needs were normal."""
        counts = cells.bounds.shape[1:].numel() // len(SIGNS[self.side]) if self.over == "each" else 1
        state = self._running(cells.bounds.new_zeros(len(_STATISTICS), self.groups, counts))
        with np.errstate(all="ignore"):
            _, needs, _, weights = state.needs(cells)
        needs = torch.as_tensor(needs)[:, 0]
        weights = torch.ones_like(needs) if weights is None else torch.as_tensor(weights)[:, 0]

        def mean(values: Tensor) -> Tensor:
            sums = torch.stack([(values * weights).sum(0), weights.sum(0)])
            if self.training:
                processes.add_up(sums)
            # An output that is masked throughout starts like the others.
            return torch.where(sums[1] > 0, sums[0] / sums[1], sums[0].sum() / sums[1].sum())

        centre = mean(needs)
        spread = mean((needs - centre).abs())
        state.statistics[0] = centre
        state.statistics[1] = torch.where(spread > 0, spread, centre.abs() + _TINY)
        state.statistics[7] = 2 * state.statistics[1]
        state.statistics[2] = torch.special.ndtri(needs.new_tensor(self.shares)) * (torch.pi / 2) ** 0.5
        return state


class _Running:
    """The statistics, and their update.

    A step is bound by its number of calls on tiny arrays. NumPy makes those several times faster, so on the
    CPU the same lines run on NumPy views of the tensors.

    Arrays are arranged as `(units, parts, counts)`. A unit is what gets counted: a row, or with "pooled" a
    cell. Its parts must all be covered: an interval's ends, and with "joint" a row's cells.
    """

    def __init__(
        self, statistics: Tensor, shares: tuple[float, ...], side: str, over: str, floor: bool
    ) -> None:
        self.statistics, self.over, self.settings = statistics, over, (shares, side, over, floor)
        self.kind, self.ends = (statistics.device, statistics.dtype), len(SIGNS[side])
        self.width = self.ends * statistics.shape[2]
        self.library: Any = np if statistics.device.type in _HOST_DEVICES else torch
        allowed = 1 - statistics.new_tensor(shares)
        tail = allowed * (1 - allowed)
        memory = (_RARE_ROWS / tail).repeat(len(_STATISTICS), 1, 1)
        memory[0], memory[1], memory[6] = _CENTRE_ROWS, _SPREAD_ROWS, _LEAN_ROWS
        signs = statistics.new_tensor(SIGNS[side])[:, None]
        # These prices of a miss balance where a row is covered half the time. Small shares stay below that.
        prices = [(2 * self.ends - 1) / share if floor and share**2 >= 0.5 else 0 for share in shares]
        self.floored = any(prices)
        self.values, self.allowed, self.tail, self.memory, self.signs, self.miss_prices = map(
            self.array, (statistics, allowed, tail, memory, signs, statistics.new_tensor(prices))
        )
        self.views = tuple(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Running, (self.statistics, *self.settings)  # a copy needs views of its own

    def array(self, tensor: Tensor) -> Any:
        return tensor.detach().numpy() if self.library is np else tensor.detach()

    def arranged(self, values: Any) -> Any:
        """From `(rows, ends, outputs)`."""
        if self.over == "pooled":
            return values.swapaxes(1, 2).reshape(-1, self.ends, 1)
        return values.reshape(len(values), -1, 1) if self.over == "joint" else values

    def restored(self, values: Any, rows: int) -> Any:
        """Back to `(rows, ends, outputs)`."""
        if self.over == "pooled":
            return values.reshape(rows, -1, self.ends).swapaxes(1, 2)
        return values.reshape(rows, self.ends, -1) if self.over == "joint" else values

    def needs(self, cells: Cells) -> tuple[Any, Any, Any, Any]:
        """The needs of the parts and of the units `(units, 1, counts)`, then the weights of both or None."""
        library, rows = self.library, cells.bounds.shape[0]
        bounds = self.array(cells.bounds).reshape(rows, self.ends, -1)
        parts = self.arranged((self.array(cells.labels).reshape(rows, 1, -1) - bounds) * self.signs)
        if cells.weights is None:
            return parts, parts if parts.shape[1] == 1 else library.amax(parts, 1)[:, None], None, None
        weights = self.array(cells.weights).reshape(rows, 1, -1)
        weights = self.arranged(library.broadcast_to(weights, bounds.shape))
        unit_weights = library.amax(weights, 1)[:, None]
        needs = library.amax(library.where(weights > 0, parts, -torch.inf), 1)[:, None]
        return parts, library.where(unit_weights > 0, needs, 0), weights, unit_weights

    def update(self, terms: Any, groups: Tensor | None) -> Any:
        """Fold in every process's terms `(statistics, units, counts)`. Returns whether all are finite."""
        if groups is None:
            sums = terms.sum(1)[:, None]
        else:
            sums = self.array(torch.zeros_like(self.statistics).index_add_(1, groups, torch.as_tensor(terms)))
        if processes.size() > 1:
            processes.add_up(torch.as_tensor(sums))
        library, values = self.library, self.values
        _, spread, _, density, *_, seen = self.views
        weight = sums[-1] + _TINY
        means = sums / weight
        # Memories are in rows, which the term of `earlier` counts. Weights may have any scale.
        memory = self.memory * (weight / (sums[7] + _TINY))
        rates = sums[-1] / ((library.minimum(seen, memory) + weight) * (1 + means[1] / (_WILD * spread)))
        rates[7] = sums[-1] / (seen / 2 + _EARLY_STEPS * weight)
        means[7] = spread
        changes = (means - values) * rates
        # The score takes half a Newton step on the share of misses.
        newton = (means[2] - self.allowed) / library.maximum(density, self.tail)
        changes[2], changes[-1] = library.tanh(newton * rates[2]) / 2, sums[-1]
        finite = library.isfinite(changes.sum())
        values += library.where(finite, changes, 0)
        spread += _TINY
        return finite


class Lesson:
    """One batch: its shift in the forward pass, and what it teaches in the backward pass."""

    def __init__(self, state: _Running, cells: Cells, stage: float | None, updates: bool) -> None:
        self.state, self.cells, self.stage, self.updates = state, cells, stage, updates
        self.scale: Any = 1.0  # what a caller multiplied the loss by, as `GradScaler` does
        self.value: Any = 0.0
        self.groups = cells.groups  # of the units
        if cells.groups is not None and state.over == "pooled":
            self.groups = cells.groups.repeat_interleave(cells.labels.shape[1:].numel())

    @np.errstate(all="ignore")
    def shift(self) -> Tensor:
        """What to add to the bounds."""
        state, (bounds, _, groups, *_) = self.state, self.cells
        centre, spread, score = state.views[:3]
        sizes = (
            bounds.shape[1:] if state.over == "each" else (state.ends, *[1] * bounds.ndim)[: bounds.ndim - 1]
        )
        shifts = torch.as_tensor(((centre + spread * score)[:, None] * state.signs).reshape(-1, *sizes))
        return shifts if groups is None else shifts[groups]

    def attach(self, moved: Tensor, value: Tensor | None = None) -> Tensor:
        """Make the backward pass through the `moved` bounds teach. `value` is their loss."""
        # Hooks take fewer calls than autograd would.
        moved.register_hook(self._teach)
        if value is not None:
            self.value = value.detach()
            value.register_hook(self._note_scale)
        return moved

    def price_of_misses(self) -> Tensor:
        """To first order, what the loss would gain if the offset moved on to cover these rows' share."""
        state = self.state
        _, needs, weights, unit_weights = state.needs(self.cells)
        centre, spread, score, density, slope, *_ = self._statistics()[:, :, None]
        excess = state.library.where(needs > centre + spread * score, 1 - state.allowed, -state.allowed)
        prices = excess * slope * spread / state.library.maximum(density, state.tail / 4)
        return torch.as_tensor(
            (prices if weights is None else prices * unit_weights).sum() / self._total(weights)
        )

    def _statistics(self) -> Any:
        """`(statistics, units or 1, counts)`."""
        state = self.state
        return state.values if self.groups is None else state.values[:, state.array(self.groups)]

    def _total(self, weights: Any) -> Any:
        """What the loss divides its sum by."""
        if self.cells.summed:
            return 1
        return (self.cells.bounds.numel() if weights is None else weights.sum() + _TINY) / self.state.ends

    def _note_scale(self, gradient: Tensor) -> None:
        self.scale = gradient.item() if self.state.library is np else gradient
        self.value = (
            self.value.item() if self.state.library is np and torch.is_tensor(self.value) else self.value
        )

    @np.errstate(all="ignore")
    def _teach(self, gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise CoverfitError(
                "CoverLoss has no second derivative, so it refuses create_graph=True. For a gradient "
                "penalty, differentiate the model's output. For meta-learning, use the plain loss in the "
                "inner loop."
            )
        state, rows = self.state, gradient.shape[0]
        library = state.library
        parts, needs, weights, unit_weights = state.needs(self.cells)
        centre, spread, score, density, slope, steepness, _, earlier, _ = self._statistics()[:, :, None]
        stage = self.stage
        if stage is None:
            stage = (spread / library.maximum(earlier, spread)) ** _SHARPNESS
        blend, bandwidth, strength = (
            early + (late - early) * stage for early, late in (_BLENDS, _BANDWIDTHS, _PULLS)
        )
        # Slopes point outward, each times its cell's weight, and do not depend on the batch's size or scale.
        unit = state.signs * (self.scale / self._total(weights))
        slopes = state.arranged(state.array(gradient).reshape(rows, state.ends, -1) / unit)
        sizes, several = abs(slopes), parts.shape[1] > 1
        evenly = 1 / parts.shape[1] if weights is None else weights / (_over_parts(weights) + _TINY)

        rows_of_units = rows / len(needs)  # below 1 for pooled cells
        if weights is not None:
            rows_of_units = library.sign(unit_weights) * rows_of_units
        # The last step moved the model's level, and only this batch tells how far. One shard of it cannot.
        if processes.size() == 1:
            centre = centre + self._drift(needs - centre, unit_weights, rows_of_units)
        deviations = (parts - centre) / spread
        if state.floored:
            prices = -state.miss_prices * steepness
            ignored = (deviations > score) & (slopes >= 0) & (prices < 0)
            slopes = library.where(ignored, prices if weights is None else prices * weights, slopes)
        off_centre = needs - centre
        distances = (off_centre / spread if several else deviations) - score
        kernel = (0.25 / bandwidth) / library.cosh(distances * (0.5 / bandwidth)) ** 2
        through = kernel * (blend * slope / library.maximum(density, state.tail / 4))
        if several:  # the parts that nearly decide a unit's need move the offset
            deciding = library.exp((deviations - distances - score).clip(max=0) / bandwidth) * evenly
            through = through * deciding / (_over_parts(deciding) + _TINY)
        # For squared loss on normal errors, this is the slope of the plain squared loss.
        to_centre = (1 - blend) * self._to_centre(
            deviations, sizes, weights, steepness / (1 + score**2) ** 0.5
        )
        if weights is not None:
            through, to_centre = through * unit_weights, to_centre * weights
        taught = blend * slopes - through - to_centre
        pull = strength * steepness * library.tanh(_GRIP * (score + centre / spread))

        terms = library.empty((len(_STATISTICS), *needs.shape), dtype=slopes.dtype, device=slopes.device)
        terms[0], terms[1], terms[2], terms[3], terms[8] = needs, abs(off_centre), distances > 0, kernel, 1
        if weights is not None:
            terms *= unit_weights
        terms[7] = rows_of_units
        if several:  # the lean is taken from every part, so it is a mean over parts and not over units
            per_part = evenly if weights is None else unit_weights.sum(0) / (weights.sum((0, 1)) + _TINY)
            terms[4], terms[5], terms[6] = map(_over_parts, (slopes, sizes * evenly, taught * per_part))
        else:
            terms[4], terms[5], terms[6] = slopes, sizes, taught
        terms[0, 0] += 0 * self.value  # a loss that overflowed spoils the batch in every process
        finite = state.update(terms[:, :, 0], self.groups) if self.updates else library.isfinite(terms.sum())

        # The slopes would sum to 0 if the estimates were exact. Without their lean, the pull alone sets `s`.
        level = self._statistics()[6][:, None] + pull
        taught = library.where(finite, taught - (level if weights is None else level * weights), 0)
        return torch.as_tensor(
            (state.restored(taught, rows) * unit).reshape(gradient.shape), dtype=gradient.dtype
        )

    def _drift(self, errors: Any, weights: Any, rows_of_units: Any) -> Any:
        """The batch's mean error, which counts for less in a small batch."""
        if weights is None:
            rows = rows_of_units * len(errors)
            return errors.sum(0) * (rows_of_units / (rows + _CENTRE_ROWS))
        rows = rows_of_units.sum(0)
        return (errors * weights).sum(0) / (weights.sum(0) + _TINY) * rows / (rows + _CENTRE_ROWS)

    def _to_centre(self, deviations: Any, sizes: Any, weights: Any, steepness: Any) -> Any:
        """Draws each part toward its usual need, and no harder than the loss does at that label."""
        library = self.state.library
        if deviations.shape[1] > 1:  # each part's own level is left to the count
            deviations = deviations - (
                deviations.mean(0)
                if weights is None
                else (deviations * weights).sum(0) / (weights.sum(0) + _TINY)
            )
        limits = library.maximum(sizes if weights is None else sizes / (weights + _TINY), steepness)
        return library.minimum(library.maximum(steepness * deviations, -limits), limits)


def _over_parts(values: Any) -> Any:
    return values.sum(1)[:, None]
