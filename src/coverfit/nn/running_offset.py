"""The offset that keeps the count, estimated across batches, and the gradient that trains under it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from coverfit.errors import CoverfitError
from coverfit.nn import alignment, processes
from coverfit.nn.counts import Counts, Needs
from coverfit.nn.scoring import Cells
from coverfit.promise.promise import SIGNS

# Each pair is for stage 0, where the model still learns fast, and stage 1, where only the count matters.
_BLENDS = (0.4, 1.0)  # the count's part of the gradient; the rest fits the centre
_PENALTIES = (0.04, 0.1)  # on an offset other than 0, in mean absolute slopes; a strong one hinders learning
# These three were chosen on the tables at even places in benchmarks/ordinary.py.
_BANDWIDTH = 0.25  # of the logistic kernel, in spreads: mean absolute deviations of the needs
_REACH = 1.5  # a row's pull on the centre levels off from so many spreads, as under the log-cosh loss
_PULL = 2  # the most that it reaches, in slopes of the plain squared loss one spread from the centre
_SATURATION = 3  # the penalty's slope is near its largest from a third of a spread on
_SHARPNESS = 8  # a spread 8% below the past one counts as half levelled off
_EARLY_STEPS = 30  # so that the flat start of a run is not taken for its end
_CENTRE_ROWS = 64  # the needs' centre and spread follow the model closely
_SPREAD_ROWS = 256
_BIAS_ROWS = 16  # short, since any mean gradient that is not subtracted makes the model's level jitter
_RARE_ROWS = 20  # the tail's statistics remember about this many misses
_OUTLYING = 20  # spreads: a batch that strays further counts for less
_HOST_DEVICES = ("cpu",)
_TINY = 1e-30

# The running statistics, in the order in which a `state_dict` holds them.
_CENTRE = 0  # the needs' mean
_SPREAD = 1  # their mean absolute deviation
_SCORE = 2  # their quantile, in spreads from the centre. A unit's term is 1 for a miss
_DENSITY = 3  # their kernel density at that quantile
_SLOPE = 4  # the mean slope of the loss
_STEEPNESS = 5  # its mean absolute slope
_BIAS = 6  # the mean gradient, which would be 0 if the other estimates were exact
_PAST_SPREAD = 7  # the spread's mean over the run. A unit's term is the share of a row that it makes up
_SEEN = 8  # the weight so far
_STATISTICS = 9


class RunningOffset(torch.nn.Module):
    """Keeps `s`, the running quantile of the needs in each group, by stochastic approximation.

    By implicit differentiation, the derivative of `s` by a row's need is that row's kernel weight `w_i`. So
    a loss of the moved bounds, with slopes `g_i`, has the gradient `g_i - w_i * sum(g)`. That acts mostly
    through the few rows near the boundary. So while the needs' spread still falls, most of the gradient fits
    the centre, which learns from every row. The count's part grows as the spread nears its past mean.

    A small batch says little about a far quantile, so `s`, the kernel's total and `sum(g)` are running
    means. They change in the backward pass, in training mode, with one all-reduce. They change in place and
    nothing is read back, so a CUDA graph can replay a step. `s` is `centre + score * spread`, which follows
    a moving model at once.

    With `floor`, a loss that is indifferent to a miss may not give up on noisy rows.
    """

    def __init__(self, counts: Counts, floor: bool = True) -> None:
        super().__init__()
        self.counts, self.floor = counts, floor
        self.stage: float | None = None  # from 0 to 1, for a caller who knows how far the run has come
        self.state: _Running | None = None  # shaped by the first batch

    @property
    def statistics(self) -> Tensor | None:
        """`(statistics, groups, counts)`."""
        return None if self.state is None else self.state.statistics

    def forward(self, cells: Cells) -> Step | None:
        """None if nothing is known yet, and this batch does not train."""
        bounds, state = cells.bounds, self.state
        if state is None or state.kind != (bounds.device, bounds.dtype):
            state = self._start(cells)
        if state is None:
            return None
        if self.counts.over == "each" and bounds.shape[1:].numel() != state.width:
            raise CoverfitError(
                "Each output has its own count, but this batch has other outputs than the first: its labels "
                f"have the shape {tuple(cells.labels.shape)}. For sizes that vary, use over='pooled' or "
                "over='joint'."
            )
        return Step(state, cells, self.stage, self.training)

    def get_extra_state(self) -> Tensor:
        return torch.empty(0) if self.statistics is None else self.statistics.clone()

    def set_extra_state(self, state: Tensor) -> None:
        # Statistics of another kind are estimated anew, within a few batches.
        fits = state.shape[:2] == (_STATISTICS, self.counts.groups or 1)
        if self.state is not None and self.state.statistics.shape == state.shape:
            self.state.statistics.copy_(state)  # a captured graph knows only this tensor
            self.state.place_shifts()
        else:
            self.state = self._running(state.clone()) if fits else None

    def _start(self, cells: Cells) -> _Running | None:
        """Statistics on the batch's device, in its precision."""
        bounds = cells.bounds
        if alignment.is_captured(bounds):
            raise CoverfitError(
                "CoverLoss sets up its offset in its first training step, which a CUDA graph cannot hold. "
                "Take a warm-up step on finite rows, with a backward pass, before the capture."
            )
        if self.statistics is not None:
            self.state = self._running(self.statistics.to(bounds.device, bounds.dtype))
            return self.state
        if not (bounds.requires_grad and torch.is_grad_enabled()):
            return None
        state = self._first_guess(cells)
        if self.training and state.statistics.square().isfinite().all():
            self.state = state
        return state

    def _running(self, statistics: Tensor) -> _Running:
        return _Running(statistics, self.counts, self.floor)

    @torch.no_grad()
    def _first_guess(self, cells: Cells) -> _Running:
        """Statistics as if the needs were normal."""
        found = self.counts.needs(cells.bounds, cells.labels, cells.weights, torch)
        needs = found.units[:, 0]
        weights = torch.ones_like(needs) if found.unit_weights is None else found.unit_weights[:, 0]

        def mean(values: Tensor) -> Tensor:
            sums = torch.stack([(values * weights).sum(0), weights.sum(0)])
            if self.training:
                processes.add_up(sums)
            # An output that is masked throughout starts like the others.
            return torch.where(sums[1] > 0, sums[0] / sums[1], sums[0].sum() / sums[1].sum())

        statistics = needs.new_zeros(_STATISTICS, self.counts.groups or 1, needs.shape[1])
        statistics[_CENTRE] = centre = mean(needs)
        spread = mean((needs - centre).abs())
        statistics[_SPREAD] = torch.where(spread > 0, spread, centre.abs() + _TINY)
        statistics[_PAST_SPREAD] = 2 * statistics[_SPREAD]
        statistics[_SCORE] = torch.special.ndtri(needs.new_tensor(self.counts.shares)) * (torch.pi / 2) ** 0.5
        return self._running(statistics)


class _Running:
    """The statistics, and their update.

    A step is bound by its number of calls on tiny arrays. NumPy makes those several times faster, so on the
    CPU the same lines run on NumPy views of the tensors, and on its scalars where there is only one count.
    """

    @np.errstate(all="ignore")
    def __init__(self, statistics: Tensor, counts: Counts, floor: bool) -> None:
        self.statistics, self.counts, self.floor = statistics, counts, floor
        self.kind, self.width = (statistics.device, statistics.dtype), counts.ends * statistics.shape[2]
        self.library: Any = np if statistics.device.type in _HOST_DEVICES else torch
        allowed = 1 - statistics.new_tensor(counts.shares)
        tail = allowed * (1 - allowed)
        memory = (_RARE_ROWS / tail).repeat(_STATISTICS, 1, 1)
        memory[_CENTRE], memory[_SPREAD], memory[_BIAS] = _CENTRE_ROWS, _SPREAD_ROWS, _BIAS_ROWS
        # These prices of a miss balance where a row is covered half the time. Small shares stay below that.
        price = 2 * counts.ends - 1 if floor else 0
        prices = [price / share if share**2 >= 0.5 else 0 for share in counts.shares]
        self.floored = any(prices)
        self.single = self.library is np and statistics.numel() == _STATISTICS
        self.larger: Any = max if self.single else self.library.maximum
        self.values, self.allowed, self.tail, self.memory, self.miss_prices = (
            self.array(each).squeeze()[()] if self.single else self.array(each)
            for each in (statistics, allowed, tail, memory, statistics.new_tensor(prices))
        )
        signs = SIGNS[counts.side]
        self.signs = self.array(statistics.new_tensor(signs)[:, None]) if signs[1:] else signs[0]
        shifts = statistics.new_empty(statistics.shape[1], counts.ends, statistics.shape[2])
        self.shifts, self._shifts = shifts.squeeze(), self.array(shifts)
        self.place_shifts()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Running, (self.statistics, self.counts, self.floor)  # a copy needs views of its own

    def array(self, tensor: Tensor) -> Any:
        return tensor.numpy(force=True) if self.library is np else tensor.detach()

    def number(self, tensor: Tensor) -> Any:
        return tensor.item() if self.library is np else tensor.detach()

    def tensor(self, array: Any) -> Tensor:
        return torch.from_numpy(array) if self.library is np else array

    def kept(self, values: Any, finite: Any) -> Any:
        """Zeros for a spoiled batch. Only the CPU can branch on that."""
        return values if self.library is np and finite else self.library.where(finite, values, 0)

    def place_shifts(self) -> None:
        """Keep `shifts`, for each group, end and count, in step with the statistics."""
        offsets = self.values[_CENTRE] + self.values[_SPREAD] * self.values[_SCORE]
        self._shifts[...] = self.signs * (offsets if self.single else offsets[:, None])

    def needs(self, cells: Cells) -> Needs:
        weights = None if cells.weights is None else self.array(cells.weights)
        return self.counts.needs(self.array(cells.bounds), self.array(cells.labels), weights, self.library)

    def update(self, terms: Any, groups: Tensor | None, alone: bool) -> Any:
        """Fold in every process's terms `(statistics, units, counts)`. Returns whether all are finite."""
        library, values = self.library, self.values
        if groups is None:
            sums = terms.sum(1)
        else:
            sums = self.array(torch.zeros_like(self.statistics).index_add_(1, groups, self.tensor(terms)))
        if not alone:
            processes.add_up(self.tensor(sums))
        sums = sums.reshape(values.shape)
        spread, seen, added, rows = values[_SPREAD], values[_SEEN], sums[_SEEN], sums[_PAST_SPREAD]
        weight = added + _TINY
        means = sums / weight
        memory = self.memory * (weight / (rows + _TINY))  # from rows to weight, which may have any scale
        damping = 1 + means[_SPREAD] / (_OUTLYING * spread)
        rates = added / ((library.minimum(seen, memory) + weight) * damping)
        rates[_PAST_SPREAD] = added / (seen / 2 + _EARLY_STEPS * weight)
        means[_PAST_SPREAD] = spread
        changes = (means - values) * rates
        # The score takes half a Newton step on the share of misses.
        newton = (means[_SCORE] - self.allowed) / self.larger(values[_DENSITY], self.tail)
        changes[_SCORE], changes[_SEEN] = library.tanh(newton * rates[_SCORE]) / 2, added
        finite = library.isfinite(changes.sum())
        values += self.kept(changes, finite)
        values[_SPREAD] += _TINY
        self.place_shifts()
        return finite


class Step:
    """One batch: its shift in the forward pass, and its gradient in the backward pass.

    Arrays are arranged as `(units, parts, counts)`: see `Counts`.
    """

    def __init__(self, state: _Running, cells: Cells, stage: float | None, updates: bool) -> None:
        self.state, self.cells, self.stage, self.updates = state, cells, stage, updates
        self.library, self.groups = state.library, state.counts.unit_groups(cells.groups, cells.labels)
        self.scale: Any = 1.0  # what a caller multiplied the loss by, as `GradScaler` does
        self.value: Any = 0.0
        # A GPU's backward pass runs in another thread, which does not see `processes.apart`.
        self.alone = processes.size() == 1

    def shift(self) -> Tensor:
        """What to add to the bounds."""
        state, (bounds, _, groups, *_) = self.state, self.cells
        if state.shifts.ndim == 0:
            return state.shifts
        sizes: Any = bounds.shape[1:]
        if state.counts.over != "each":
            sizes = (state.counts.ends, *[1] * bounds.ndim)[: len(sizes)]
        shifts = state.shifts.view(-1, *sizes)
        return shifts if groups is None else shifts[groups]

    def attach(self, moved: Tensor, value: Tensor | None = None) -> Tensor:
        """Replace the gradient of the `moved` bounds by that under the count. `value` is their loss."""
        # Hooks take fewer calls than autograd would.
        moved.register_hook(self._backward)
        if value is not None:
            self.value = self.state.number(value)
            value.register_hook(self._note_scale)
        return moved

    def price_of_misses(self) -> Tensor:
        """To first order, what the loss would gain if the offset moved on to cover these rows' share."""
        state, needs = self.state, self.state.needs(self.cells)
        centre, spread, score, density, slope, *_ = self._statistics()
        excess = self.library.where(needs.units > centre + spread * score, 1 - state.allowed, -state.allowed)
        prices = excess * slope * spread / state.larger(density, state.tail / 4)
        return torch.as_tensor(_times(prices, needs.unit_weights).sum() / self._total(needs.part_weights))

    def _statistics(self) -> Any:
        """`(statistics, units or 1, 1, counts)`, or a scalar for each."""
        state, groups = self.state, self.groups
        if state.single:
            return state.values
        return state.values[:, :, None] if groups is None else state.values[:, state.array(groups), None]

    def _total(self, weights: Any) -> Any:
        """What the loss divides its sum by."""
        if self.cells.summed:
            return 1
        cells = self.cells.bounds.numel() if weights is None else weights.sum() + _TINY
        return cells / self.state.counts.ends

    def _note_scale(self, gradient: Tensor) -> None:
        self.scale = self.state.number(gradient)

    @np.errstate(all="ignore")
    def _backward(self, gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise CoverfitError(
                "CoverLoss has no second derivative, so it refuses create_graph=True. For a gradient "
                "penalty, differentiate the model's output. For meta-learning, use the plain loss in the "
                "inner loop."
            )
        state, counts, library = self.state, self.state.counts, self.library
        needs, given = state.needs(self.cells), state.array(gradient)
        rows = len(given)
        # Slopes point outward, each times its cell's weight, and do not depend on the batch's size or scale.
        factor = state.signs * (self.scale / self._total(needs.part_weights))
        slopes = counts.arranged(given.reshape(rows, counts.ends, -1) / factor)
        blended, penalty, terms = self._gradient(needs, slopes, rows)
        if self.updates:
            finite = state.update(terms[:, :, 0], self.groups, self.alone)
        else:
            finite = library.isfinite(terms.sum())
        # Once the bias is subtracted, the penalty alone sets `s`.
        level = self._statistics()[_BIAS] + penalty
        blended = state.kept(blended - _times(level, needs.part_weights), finite)
        return state.tensor((counts.restored(blended, rows) * factor).reshape(given.shape))

    def _gradient(self, needs: Needs, slopes: Any, rows: int) -> tuple[Any, Any, Any]:
        """`blend * (g - w * sum(g)) - (1 - blend) * to_centre`, the penalty's slope, and the new terms."""
        state, library, weights = self.state, self.library, needs.part_weights
        centre, spread, score, density, slope, steepness, _, past_spread, _ = self._statistics()
        blend, strength = self._schedule(spread, past_spread)
        sizes, several = abs(slopes), needs.parts.shape[1] > 1
        row_shares = rows / len(needs.units)  # below 1 for pooled cells
        if weights is not None:
            row_shares = library.sign(needs.unit_weights) * row_shares
        off_centre = needs.units - centre
        # The last step moved the model's level, and only this batch tells how far. One shard of it cannot.
        if self.alone:
            drift = _drift(off_centre, needs.unit_weights, row_shares)
            centre, off_centre = centre + drift, off_centre - drift
        deviations = (needs.parts - centre if several else off_centre) / spread
        if state.floored:
            prices = -state.miss_prices * steepness
            ignored = (deviations > score) & (slopes >= 0) & (prices < 0)
            slopes = library.where(ignored, _times(prices, weights), slopes)
        beyond = (off_centre / spread if several else deviations) - score
        kernel = (1 - library.tanh(beyond * (0.5 / _BANDWIDTH)) ** 2) * (0.25 / _BANDWIDTH)
        through = kernel * (blend * slope / state.larger(density, state.tail / 4))
        if several:  # a softmax, so that the parts that nearly decide a unit's need move the offset
            deciding = library.exp((deviations - beyond - score).clip(max=0) / _BANDWIDTH) * _evenly(needs)
            through = through * deciding / (_over_parts(deciding) + _TINY)
            deviations = deviations - _mean(deviations, weights)  # each part's own level is left to the count
        pull = (1 - blend) * _PULL * steepness / (1 + score**2) ** 0.5
        to_centre = pull * library.tanh(deviations / _REACH)
        blended = blend * slopes - _times(through, needs.unit_weights) - _times(to_centre, weights)
        penalty = strength * steepness * library.tanh(_SATURATION * (score + centre / spread))

        terms = self._need_terms(needs, off_centre, beyond > 0, kernel)
        terms[_PAST_SPREAD] = (
            row_shares + 0 * self.value
        )  # a loss that overflowed spoils every process's batch
        terms[_SLOPE], terms[_STEEPNESS], terms[_BIAS] = _slope_terms(needs, slopes, sizes, blended)
        return blended, penalty, terms

    def _schedule(self, spread: Any, past_spread: Any) -> list[Any]:
        """The blend and the penalty's strength at this stage of the run."""
        stage = self.stage
        if stage is None:
            stage = (spread / self.state.larger(past_spread, spread)) ** _SHARPNESS
        return [early + (late - early) * stage for early, late in (_BLENDS, _PENALTIES)]

    def _need_terms(self, needs: Needs, off_centre: Any, missed: Any, kernel: Any) -> Any:
        """`(statistics, units, 1, counts)`, filled in for the statistics of the needs."""
        terms = self.library.empty((_STATISTICS, *kernel.shape), dtype=kernel.dtype, device=kernel.device)
        terms[_CENTRE], terms[_SPREAD], terms[_SCORE] = needs.units, abs(off_centre), missed
        terms[_DENSITY], terms[_SEEN] = kernel, 1
        if needs.unit_weights is not None:
            terms *= needs.unit_weights
        return terms


def _slope_terms(needs: Needs, slopes: Any, sizes: Any, blended: Any) -> tuple[Any, ...]:
    """Each unit's terms of the mean slope, the mean absolute slope and the bias."""
    if needs.parts.shape[1] == 1:
        return slopes, sizes, blended
    # The bias is subtracted from every part, so it is a mean over parts and not over units.
    evenly = per_part = _evenly(needs)
    if needs.part_weights is not None:
        per_part = needs.unit_weights.sum(0) / (needs.part_weights.sum((0, 1)) + _TINY)
    return _over_parts(slopes), _over_parts(sizes * evenly), _over_parts(blended * per_part)


def _drift(errors: Any, weights: Any, row_shares: Any) -> Any:
    """The batch's mean error, shrunk toward 0 in a small batch."""
    if weights is None:
        total = errors.sum(0 if errors.shape[2] > 1 else None)
        return total * (row_shares / (row_shares * len(errors) + _CENTRE_ROWS))
    rows = row_shares.sum(0)
    return _mean(errors, weights) * rows / (rows + _CENTRE_ROWS)


def _evenly(needs: Needs) -> Any:
    """Each part's share of its unit."""
    weights = needs.part_weights
    return 1 / needs.parts.shape[1] if weights is None else weights / (_over_parts(weights) + _TINY)


def _mean(values: Any, weights: Any) -> Any:
    return values.mean(0) if weights is None else (values * weights).sum(0) / (weights.sum(0) + _TINY)


def _times(values: Any, weights: Any) -> Any:
    return values if weights is None else values * weights


def _over_parts(values: Any) -> Any:
    return values.sum(1)[:, None]
