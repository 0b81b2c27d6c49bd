"""The alternating scheme of Ben Or, Kolomenkin and Shabat (2020)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coverfit.errors import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.nn import alignment
from coverfit.nn.loaders import each_row_once, keeping_modes, like_model, unpacked
from coverfit.nn.losses import check_finite, loss_name
from coverfit.promise.bounds import covers
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import rows_to_cover

_REACH = 2.5  # how far `P_M` can travel in a round, in distances between the two points
_COOLING = 0.75  # a faster fall of the rate would stop a large network before it has learned


class Round(NamedTuple):
    """One application of `P_M`, then `P_C`."""

    distance: float  # between the weights after `P_M` and after `P_C`: the paper's Figure 1
    learning_rate: float  # of `P_M`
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
    tolerance: int = 1,
    learning_rate: float = 0.01,
    max_iterations: int = 300,
    rounds: int = 20,
    steps: int = 200,
    on_round: Callable[[Round], None] | None = None,
) -> Alternation:
    """Train `model` in place to the least `loss` with `|covered - count| <= tolerance` on the loader's rows.

    Each round applies `P_M`, which is `steps` Adam steps on the loss (five times as many from the starting
    weights), then `P_C`, the paper's Algorithm 1: up to `max_iterations` Adam steps on plus or minus the
    mean prediction. The learning rate shrinks in proportion to the distance between the two points. Adam
    gives no exact projections, so `model` ends at the best feasible point rather than the last.

    Raises:
        InfeasibleError: No round ended within the tolerance.
    """
    promise = Promise.of(cover, count, side, "training")
    if promise.shape != (1, 1):
        raise CoverfitError("The alternating scheme fits one bound. For intervals or several, use CoverLoss.")
    if tolerance < 0 or not learning_rate > 0 or min(max_iterations, rounds, steps) < 1:
        raise CoverfitError(
            "tolerance must be at least 0, and learning_rate, max_iterations, rounds and steps above 0."
        )
    if isinstance(loader, Iterator):
        raise CoverfitError(
            "The loader is read many times, so it cannot be an iterator. Pass a list of batches."
        )
    with keeping_modes(model):
        scheme = _Scheme(model, loss, loader, promise)
        history: list[Round] = []
        best, best_weights, rate, count_rate = None, {}, learning_rate, learning_rate
        for index in range(rounds):
            scheme.minimise_loss(rate, steps if index else 5 * steps)
            minimum, minimum_loss = scheme.weights(), scheme.measure()[1]
            covered, value = scheme.meet_count(count_rate, tolerance, max_iterations)
            distance = float((scheme.weights() - minimum).norm())
            feasible = abs(covered - scheme.required) <= tolerance
            history.append(Round(distance, rate, minimum_loss, value, covered, feasible))
            if on_round is not None:
                on_round(history[-1])
            if feasible and (best is None or value < best.loss):
                best, best_weights = history[-1], copy.deepcopy(model.state_dict())
            if feasible and distance == 0:  # a minimum that keeps the count: both operators stand still
                break
            if feasible:
                # An Adam step moves each weight by about the rate, so this rate would cover the distance.
                crossing = distance / len(minimum) ** 0.5
                rate = min(rate, max(_REACH * crossing / steps, _COOLING * rate))
                count_rate = min(count_rate, crossing / 4)
    if best is None:
        raise InfeasibleError(
            f"No round covered {scheme.required} rows to within {tolerance}; the last covered {covered}. "
            "Raise tolerance, max_iterations or learning_rate. Tied rows can put a count out of reach."
        )
    model.load_state_dict(best_weights)
    return Alternation(model, scheme.rows, scheme.required, best.covered, best.loss, tuple(history))


class _Scheme:
    """The two operators, on one model and its rows."""

    def __init__(self, model: torch.nn.Module, loss: Any, loader: Iterable[Any], promise: Promise) -> None:
        self.model, self.promise = model, promise
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise CoverfitError("The model has no trainable parameters. To only move it, use calibrate.")
        self.all_rows = each_row_once(loader)
        self.rows = sum(len(unpacked(batch)[1]) for batch in self.all_rows)
        if not self.rows:
            raise TooFewRowsError("The loader gave no rows. Give at least one batch.")
        shares = promise.shares_among(self.rows)
        self.required = rows_to_cover(self.rows, shares[0], "training")
        self.name, self.loss = (
            loss_name(loss, promise.side),
            partial(alignment.batch_loss, loss, promise.side, shares),
        )
        self.batches = _endless(loader if next(iter(loader), None) is not None else self.all_rows)

    def minimise_loss(self, learning_rate: float, steps: int) -> None:
        """`P_M`."""
        self.model.train()
        optimizer = torch.optim.Adam(self.parameters, learning_rate)
        for _ in range(steps):
            optimizer.zero_grad()
            self.loss(*self._predict(next(self.batches))).backward()
            optimizer.step()

    def meet_count(self, learning_rate: float, tolerance: int, max_iterations: int) -> tuple[int, float]:
        """`P_C`. Returns the count and the loss where it stops."""
        covered, value = self.measure()
        direction = 0.0
        for _ in range(max_iterations):
            if abs(covered - self.required) <= tolerance:
                break
            wanted = self.promise.signs[0] * (1 if covered > self.required else -1)
            self.model.zero_grad()
            (wanted * self._predict(next(self.batches))[0].mean()).backward()
            if wanted != direction:
                # A fixed step can jump over the band for ever, and old momentum points the wrong way.
                learning_rate /= 2 if direction else 1
                direction, optimizer = (
                    wanted,
                    torch.optim.Adam(self.parameters, learning_rate, eps=self._usual_slope()),
                )
            optimizer.step()
            covered, value = self.measure()
        return covered, value

    @torch.no_grad()
    def measure(self) -> tuple[int, float]:
        """The count and the mean loss over all rows, in evaluation mode."""
        self.model.eval()
        covered, total = 0, torch.zeros((), dtype=torch.float64)
        for batch in self.all_rows:
            bounds, labels = self._predict(batch)
            covered += int(covers(self.promise, _array(bounds), _array(labels.flatten())).sum())
            total += self.loss(bounds, labels).cpu() * len(bounds)
        check_finite(total, self.name)
        return covered, float(total) / self.rows

    def weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])

    def _usual_slope(self) -> float:
        """Adam's epsilon in `P_C`. With a tiny one, weights that barely move the mean would move as far as
        the bias does, and tilt the model instead of shifting it."""
        slopes = torch.cat(
            [parameter.grad.flatten() for parameter in self.parameters if parameter.grad is not None]
        )
        return float(slopes.square().mean().sqrt()) or 1.0

    def _predict(self, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, label, _ = unpacked(batch)
        bounds, labels = alignment.aligned(self.model(like_model(inputs, self.model)), label, 1, 1)
        if labels.shape[1] > 1:
            raise CoverfitError("The alternating scheme fits one label a row. For several, use CoverLoss.")
        return bounds, label.to(bounds.device)


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def _array(tensor: Tensor) -> Any:
    return tensor.double().cpu().numpy()
