"""The alternating scheme of Ben Or, Kolomenkin and Shabat (2020)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from coverfit.errors import CoverfitError, InfeasibleError, check_choice
from coverfit.nn import projections
from coverfit.nn.loaders import keeping_modes
from coverfit.nn.projections import Measure, Problem
from coverfit.promise.promise import Promise

_WARM_STEPS = 1500
_LATER_STEPS = 1500  # of all later rounds together, for "nearest"
_BANDWIDTHS = (0.25, 0.05)  # of the kernel in the first and last round, in mean absolute deviations
# Steps on all rows are free of noise, and bear more. These were chosen on the motorcycle data.
_WHOLE_BANDWIDTHS = (0.25, 0.01)
_FIRST_PACE = 3.0  # the first `P_M` reaches a deeper minimum at this many times the given rate
_CLIMBING_STEPS = 300  # up to that rate, which would wreck a fresh network
_CHECKED_STEPS = 25
_REACH = 2.5  # for "mean": how far `P_M` can travel in a round, in distances between the two points
_COOLING = 0.75  # a faster fall of the rate would stop a large network before it has learned


class Round(NamedTuple):
    """One application of `P_M`, then `P_C`."""

    distance: float  # between the weights after `P_M` and after `P_C`: the paper's Figure 1
    learning_rate: float  # of `P_M`, in its last step
    minimum_loss: float  # after `P_M`
    loss: float  # after `P_C`
    covered: int
    feasible: bool


@dataclass(frozen=True)
class Alternation:
    """The best feasible point: `covered` of `rows` training rows, within the tolerance of `required`."""

    model: torch.nn.Module
    rows: int
    required: int
    covered: int
    loss: float
    history: tuple[Round, ...]

    @property
    def distances(self) -> list[float]:
        return [entry.distance for entry in self.history]


def alternate(
    model: torch.nn.Module,
    loss: Any,
    loader: Iterable[Any],
    count: int | None = None,
    *,
    cover: float | None = None,
    side: str = "upper",
    projection: str = "nearest",
    optimizer: torch.optim.Optimizer | None = None,
    tolerance: int = 1,
    learning_rate: float = 0.01,
    max_iterations: int = 300,
    rounds: int | None = None,
    steps: int | None = None,
    first_steps: int | None = None,
    on_round: Callable[[Round], None] | None = None,
) -> Alternation:
    """Train `model` in place to the least `loss` with `|covered - count| <= tolerance` on the loader's rows.

    Each round applies `P_M`, which takes steps on the loss, then `P_C`, which restores the count. Neither is
    an exact projection, so `model` ends at the best feasible point rather than the last.

    Args:
        projection: "nearest" moves along the gradient of the count, to the nearest weights that keep it.
            "mean" is the paper's Algorithm 1, which moves the mean prediction.
        optimizer: For `P_M`; its rates fall over the rounds, and are put back at the end. By default Adam at
            `learning_rate`, which for "nearest" on a single batch triples within the first `P_M`.
        max_iterations: The most steps of one `P_C`. Each one predicts all rows.
        rounds: By default 20 for "mean". For "nearest", enough for 1,500 steps, and at least 20.
        steps: Of one `P_M`. By default 200 for "mean". For "nearest", one pass over the rows, and at least 3.
        first_steps: Of the first `P_M`. By default 1,500, or five times `steps` if that is given.

    Raises:
        InfeasibleError: No round ended within the tolerance.
    """
    promise = Promise.of(cover, count, side, "training")
    check_choice("projection", projection, ("nearest", "mean"))
    if promise.shape != (1, 1):
        raise CoverfitError("The alternating scheme fits one bound. For intervals or several, use CoverLoss.")
    sizes = [size for size in (max_iterations, rounds, steps, first_steps) if size is not None]
    if tolerance < 0 or not learning_rate > 0 or min(sizes) < 1:
        raise CoverfitError(
            "tolerance must be at least 0, and learning_rate, max_iterations, rounds and steps above 0."
        )
    if isinstance(loader, Iterator):
        raise CoverfitError(
            "The loader is read many times, so it cannot be an iterator. Pass a list of batches."
        )
    problem = Problem(model, loss, loader, promise, tolerance)
    first_steps = first_steps or (5 * steps if steps else _WARM_STEPS)
    if projection == "nearest":
        steps = steps or max(problem.batch_count, 3)
        rounds = rounds or max(_LATER_STEPS // steps, 20)
    first_pace = _FIRST_PACE if optimizer is None and problem.batch_count == 1 else 1.0
    optimizer = _checked(optimizer, problem, learning_rate)
    scheme = _Scheme(problem, optimizer, first_steps, first_pace, steps or 200, max_iterations)
    history: list[Round] = []
    best, best_weights = None, {}
    with keeping_modes(model):
        try:
            for entry in (scheme.nearest if projection == "nearest" else scheme.by_mean)(rounds or 20):
                history.append(entry)
                if entry.feasible and (best is None or entry.loss < best.loss):
                    best, best_weights = entry, copy.deepcopy(model.state_dict())
                if on_round is not None:
                    on_round(entry)
        finally:
            scheme.set_pace(1.0)
            model.zero_grad()
    if best is None:
        raise InfeasibleError(
            f"No round covered {problem.required} rows to within {tolerance}; the last covered "
            f"{history[-1].covered}. Raise tolerance, max_iterations or learning_rate. Tied rows can put "
            "a count out of reach."
        )
    model.load_state_dict(best_weights)
    return Alternation(model, problem.rows, problem.required, best.covered, best.loss, tuple(history))


def _checked(optimizer: Any, problem: Problem, learning_rate: float) -> torch.optim.Optimizer:
    if optimizer is None:
        # Long momentum would outlast a round, and keep pushing where `P_C` has already pushed back.
        return torch.optim.Adam(problem.parameters, learning_rate, betas=(0.6, 0.98), fused=True)
    held = {id(each) for group in getattr(optimizer, "param_groups", []) for each in group["params"]}
    if held.isdisjoint(map(id, problem.parameters)):
        raise CoverfitError(
            "optimizer must hold this model's parameters, as torch.optim.Adam(model.parameters()) does."
        )
    return optimizer


@dataclass
class _Scheme:
    """The rounds, for either projection."""

    problem: Problem
    optimizer: torch.optim.Optimizer
    first_steps: int
    first_pace: float
    steps: int
    max_iterations: int

    def __post_init__(self) -> None:
        self.rates = [float(group["lr"]) for group in self.optimizer.param_groups]

    def nearest(self, rounds: int) -> Iterator[Round]:
        """Short rounds slide along the weights that keep the count, so the rate falls on a plain schedule."""
        widest, narrowest = _WHOLE_BANDWIDTHS if self.problem.batch_count == 1 else _BANDWIDTHS
        for index in range(rounds):
            pace = (1 + math.cos(math.pi * index / rounds)) / 2
            start, minimum = self._minimise_loss([pace] * self.steps) if index else self._first_minimum()
            bandwidth = widest * (narrowest / widest) ** (index / rounds)
            end = projections.nearest(self.problem, start, self.optimizer, bandwidth, self.max_iterations)
            yield self._round(start, minimum, end)

    def by_mean(self, rounds: int) -> Iterator[Round]:
        """The rate shrinks in proportion to the distance between the two points."""
        pace, count_rate = 1.0, self.rates[0]
        for index in range(rounds):
            if index:
                self.optimizer.state.clear()
            start, minimum = self._minimise_loss([pace] * (self.steps if index else self.first_steps))
            end = projections.by_mean(self.problem, start, count_rate, self.max_iterations)
            yield (entry := self._round(start, minimum, end))
            if entry.feasible and entry.distance == 0:  # a minimum that keeps the count: both stand still
                return
            if entry.feasible:
                # An Adam step moves each weight by about the rate, so this rate would cover the distance.
                crossing = entry.distance / len(minimum) ** 0.5
                pace = min(pace, max(_REACH * crossing / (self.steps * self.rates[0]), _COOLING * pace))
                count_rate = min(count_rate, crossing / 4)

    def set_pace(self, pace: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = pace * rate

    def _first_minimum(self) -> tuple[Measure, torch.Tensor]:
        """A raised rate can kill a network's units for good, so this ends at the best checked point."""
        paces = [self.first_pace ** min(step / _CLIMBING_STEPS, 1) for step in range(self.first_steps)]
        model, stride = self.problem.model, _CHECKED_STEPS if self.first_pace > 1 else len(paces)
        points = (
            (*self._minimise_loss(paces[at : at + stride]), copy.deepcopy(model.state_dict()))
            for at in range(0, len(paces), stride)
        )
        measure, weights, state = min(points, key=lambda point: point[0].loss)
        model.load_state_dict(state)
        return measure, weights

    def _minimise_loss(self, paces: list[float]) -> tuple[Measure, torch.Tensor]:
        """`P_M`, with a step at each pace. Returns the measure and the weights where it stops."""
        problem = self.problem
        problem.model.train()
        for pace in paces:
            self.set_pace(pace)
            batch = next(problem.batches)

            def loss(batch: Any = batch) -> Any:
                problem.model.zero_grad()
                value = problem.loss(problem.predicted(batch)[0])
                value.backward()
                return value.detach()

            self.optimizer.step(loss)
        return problem.checked(problem.measure()), problem.weights()

    def _round(self, start: Measure, minimum: torch.Tensor, end: Measure) -> Round:
        problem = self.problem
        distance = float((problem.weights() - minimum).norm())
        loss, rate = problem.checked(end).loss, self.optimizer.param_groups[0]["lr"]
        return Round(distance, rate, start.loss, loss, end.covered, problem.keeps_count(end))
