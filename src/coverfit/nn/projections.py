"""`P_C` of the alternating scheme: two ways to move a module's weights until they keep the count."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.nn import alignment, processes
from coverfit.nn.counts import Counts
from coverfit.nn.loaders import counted_labels, each_row_once, like_model, unpacked
from coverfit.nn.losses import check_finite
from coverfit.nn.scoring import Cells, Scoring
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import rows_to_cover

_MOST_CAUTION = 1000  # if a step this much shorter than Newton's fails too, the direction is of no use
_SQUARED_SLOPES = ("exp_avg_sq", "square_avg", "sum")  # in the state of Adam, RMSprop and Adagrad
_TIED = 1e-6  # of the needs' spread: a gap this small that leaves the count wrong is a tie


class Measure(NamedTuple):
    needs: Tensor  # (rows,), float64 on the CPU
    loss: float

    @property
    def covered(self) -> int:
        return int((self.needs <= 0).sum())


class Problem:
    """A module, its rows, its loss and the count to keep."""

    def __init__(
        self, model: torch.nn.Module, loss: Any, loader: Iterable[Any], promise: Promise, tolerance: int
    ) -> None:
        self.model, self.side, self.tolerance = model, promise.side, tolerance
        self.parameters: list[Tensor] = [each for each in model.parameters() if each.requires_grad]
        if not self.parameters:
            raise CoverfitError("The model has no trainable parameters. To only move it, use calibrate.")
        with processes.apart():
            self.all_rows = each_row_once(loader)
        sizes = [_rows_of(batch) for batch in self.all_rows]
        self.rows, self.batch_count = sum(sizes), len(sizes)
        if not self.rows:
            raise TooFewRowsError("The loader gave no rows. Give at least one batch.")
        shares = promise.shares_among(self.rows)
        self.required = rows_to_cover(self.rows, shares[0], "training")
        self.scoring = Scoring(loss, Counts(shares, promise.side))
        self.batches = _endless(loader if next(iter(loader), None) is not None else self.all_rows)

    def predicted(self, batch: Any) -> tuple[Cells, Tensor]:
        """The batch for the loss, and its needs `(rows,)` in float64 on the CPU."""
        inputs, label, *_ = unpacked(batch)
        prediction = self.model(like_model(inputs, self.model))
        label = label if isinstance(label, Tensor) else torch.tensor(label, dtype=torch.float64)
        bounds, labels = alignment.aligned(prediction, label, 1, 1)
        needs = alignment.needs(bounds.cpu().double(), labels.cpu(), self.side)[:, 0]
        return self.scoring.cells(prediction, label.to(prediction.device, prediction.dtype)), needs

    def loss(self, cells: Cells) -> Tensor:
        return self.scoring.value(cells.bounds, cells)

    @torch.no_grad()
    def measure(self) -> Measure:
        """Over all rows, in evaluation mode."""
        self.model.eval()
        needs, total = [], 0.0
        for cells, some in map(self.predicted, self.all_rows):
            needs.append(some)
            total += float(self.loss(cells)) * len(some)
        return Measure(torch.cat(needs), total / self.rows)

    def checked(self, measure: Measure) -> Measure:
        check_finite(torch.tensor(measure.loss), self.scoring.name)
        return measure

    def keeps_count(self, measure: Measure) -> bool:
        """Also if rounding goes the other way: it can split equal rows, with their place in the batch."""
        needs = measure.needs
        rounding = _TIED * float(needs.abs().mean())
        counts = ((needs <= -rounding) | (needs == 0)).sum(), (needs <= rounding).sum()
        return all(abs(int(count) - self.required) <= self.tolerance for count in counts)

    def weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])


def nearest(
    problem: Problem, start: Measure, optimizer: torch.optim.Optimizer, bandwidth: float, max_iterations: int
) -> Measure:
    """Definition 2.3: the nearest weights that keep the count.

    The count is kept where the boundary need `q`, midway between the needs of rank `m` and `m + 1`, is 0.
    The nearest such point lies along the gradient of `q`, which is that of the mean need under a kernel
    round `q`. Newton's method gives the first step along it, and secants the others.
    """
    now, gap, scaled = start, _boundary(problem, start), True
    spread = float((now.needs - now.needs.mean()).abs().mean()) or abs(gap)
    direction, first_rate, rate = None, 0.0, 0.0  # the rates are those of `q` along the direction
    for _ in range(max_iterations):
        if direction is None:
            slopes = _boundary_slopes(problem, now.needs, gap, bandwidth * spread + 1e-30)
            sizes = _step_sizes(optimizer, problem.parameters, scaled)
            direction = [slope * size for slope, size in zip(slopes, sizes, strict=True)]
            rates = [(slope * way).sum() for slope, way in zip(slopes, direction, strict=True)]
            first_rate = rate = float(sum(rates))
        if not (gap and 0 < rate < min(_MOST_CAUTION * first_rate, math.inf)):
            break
        # Other rows reach the boundary on the way, so a wide gap is crossed in stages.
        wide = abs(gap) > spread
        step = -math.copysign(max(spread, abs(gap) / 2) if wide else gap, gap) / rate
        saved = _step(problem.parameters, direction, step)
        tried = problem.measure()
        new_gap = _boundary(problem, tried)
        if abs(new_gap) < abs(gap):
            now, gap, rate = tried, new_gap, (new_gap - gap) / step
            if wide or rate < first_rate / 2:
                direction = None
        else:
            with torch.no_grad():
                torch._foreach_copy_(problem.parameters, saved)
            rate *= 3
            if scaled and rate > 20 * first_rate:  # the optimiser's units can be too uneven
                direction, scaled = None, False
        if problem.keeps_count(now) or abs(gap) <= _TIED * spread:
            break
    return now


@torch.no_grad()
def _step(parameters: list[Tensor], direction: list[Tensor], step: float) -> list[Tensor]:
    """Returns the weights from before, so that a step that takes `q` further from 0 can be undone."""
    saved = [parameter.clone() for parameter in parameters]
    torch._foreach_add_(parameters, direction, alpha=step)
    return saved


def _boundary(problem: Problem, measure: Measure) -> float:
    """`q`. To cover every row, it lies a little beyond the largest need."""
    needs, rank = measure.needs, problem.required
    last = float(needs.kthvalue(rank).values)
    if rank == len(needs):
        return last + 1e-4 * float(needs.abs().mean())
    return (last + float(needs.kthvalue(rank + 1).values)) / 2


def _boundary_slopes(problem: Problem, needs: Tensor, boundary: float, width: float) -> list[Tensor]:
    def kernel(values: Tensor) -> Tensor:
        return ((values - boundary) / (2 * width)).cosh() ** -2

    width = max(width, float((needs - boundary).abs().min()) / 4)  # some row must lie within reach
    total = kernel(needs).sum()
    problem.model.zero_grad()
    for _, some in map(problem.predicted, problem.all_rows):
        (some @ (kernel(some.detach()) / total)).backward()
    return [torch.zeros_like(each) if each.grad is None else each.grad for each in problem.parameters]


def _step_sizes(optimizer: torch.optim.Optimizer, parameters: list[Tensor], scaled: bool) -> list[Any]:
    """How far the optimiser moves each weight for a slope of 1, up to a common factor.

    Nearness is measured in these units. In any other, the two operators would balance away from the optimum.
    """
    rates = {id(each): group["lr"] for group in optimizer.param_groups for each in group["params"]}
    states = [optimizer.state.get(each, {}) for each in parameters]
    squares = [next((state[name] for name in _SQUARED_SLOPES if name in state), None) for state in states]
    roots = [None if each is None else each.sqrt() for each in squares]
    known = [each.mean() for each in roots if each is not None and each.numel()]
    if not (scaled and known):
        return [rates.get(id(each), 0.0) for each in parameters]
    # A weight that the loss has left alone would otherwise be free to move without end.
    least = 0.01 * sum(known) / len(known) + 1e-12
    return [
        0.0 if root is None else rates[id(each)] / (root + least)
        for each, root in zip(parameters, roots, strict=True)
    ]


def by_mean(problem: Problem, start: Measure, learning_rate: float, max_iterations: int) -> Measure:
    """Algorithm 1: Adam steps on plus or minus the mean prediction."""
    now, direction = start, 0
    for _ in range(max_iterations):
        if problem.keeps_count(now):
            break
        wanted = -1 if now.covered > problem.required else 1
        problem.model.zero_grad()
        (wanted * problem.predicted(next(problem.batches))[1].mean()).backward()
        if wanted != direction:
            # A fixed step can jump over the band for ever, and old momentum points the wrong way.
            learning_rate /= 2 if direction else 1
            direction = wanted
            optimizer = torch.optim.Adam(problem.parameters, learning_rate, eps=_usual_slope(problem))
        optimizer.step()
        now = problem.measure()
    return now


def _usual_slope(problem: Problem) -> float:
    """Adam's epsilon in Algorithm 1. With a tiny one, weights that barely move the mean would move as far as
    the bias does, and tilt the model instead of shifting it."""
    slopes = torch.cat([each.grad.flatten() for each in problem.parameters if each.grad is not None])
    return float(slopes.square().mean().sqrt()) or 1.0


def _rows_of(batch: Any) -> int:
    parts = unpacked(batch)
    labels, weights = counted_labels(parts.labels, parts.mask, parts.weight)
    if labels.shape[1:].numel() > 1 or weights is not None or parts.group is not None:
        raise CoverfitError(
            "The alternating scheme counts one label a row, without groups, masks or weights. Use CoverLoss."
        )
    return len(labels)


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader
