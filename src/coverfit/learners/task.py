"""What a learner is given: rows and a loss, on the scale of `LabelScale`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coverfit.graphs.formulas.scalers import LabelScale
from coverfit.nn.alignment import TORCH
from coverfit.nn.losses import NAMES, Loss, check_finite, check_gradient, named_loss
from coverfit.promise.promise import Promise
from coverfit.tables.encoding import Features
from coverfit.tables.wild_values import are_wild

_LARGEST_EXPONENT = 30.0  # far beyond any useful relative error, and still finite in float32


Progress = Callable[[str, float], None]  # a stage's name, and the share of that stage that is done


@dataclass(frozen=True)
class Sample:
    """The rows to learn from. Calibration rows are never among them."""

    features: Features
    labels: np.ndarray  # (rows,) float64, centred and scaled
    groups: np.ndarray  # (rows, `by` columns) int64 codes from 0
    weights: np.ndarray | None = None  # (rows,) positive, with mean 1
    times: np.ndarray | None = None  # (rows,) ascending; rows of equal time must stay together
    clusters: np.ndarray | None = None  # (rows,) codes; the rows of one subject must stay together

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> Sample:
        parts: Any = (None if values is None else values[rows] for values in vars(self).values())
        return Sample(*parts)

    @property
    def row_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weights is None else self.weights

    def thinned(self, most: int) -> Sample:
        """At most so many rows, evenly spaced."""
        return self[:: len(self) // most + 1]

    def with_numbers(self, *columns: np.ndarray) -> Sample:
        return replace(self, features=self.features.with_numbers(*columns))


@dataclass(frozen=True)
class Task:
    promise: Promise
    shares: tuple[float, ...]  # ascending; a count appears as its share
    loss: Loss  # on scaled labels, and of order 1
    scale: LabelScale = LabelScale(0.0, 1.0)  # noqa: RUF009 (immutable)
    seed: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    progress: Progress = lambda stage, done: None
    solver: str = "auto"
    honest_base: bool = False  # its predictions are known to be out of fold, and need no test for that
    rungs: tuple[float, ...] = ()  # other shares, for a learner that can give their bounds at little cost
    extrapolates: bool = True  # whether a trend goes on beyond a number's fitted range
    monotone: tuple[int, ...] = ()  # for each number feature 1 or -1, or 0 if it is free; empty if all are


def scaled_loss(
    scale: LabelScale, loss: Loss, promise: Promise, shares: tuple[float, ...], labels: np.ndarray
) -> Loss:
    """`loss` for scaled bounds and labels, with slopes of order 1. `labels` are in their own units."""
    if loss.name in NAMES and scale.link.is_linear:
        return named_loss(loss.name, promise.side, shares)
    if loss.name not in NAMES:
        check_gradient(loss, torch.tensor(labels), promise.shape)
    lowest, highest = float(labels.min()), float(labels.max())
    # Bounds end up inside the limits, and a loss may be undefined on or beyond them.
    inset = scale.small(1e-6)
    low, high = promise.grid.limits[0] + inset, promise.grid.limits[1] - inset

    def in_own_units(bounds: Tensor, scaled_labels: Tensor) -> Tensor:
        own = _own_units(scale, bounds).clamp(low, high)
        if own.requires_grad:  # a root's slope at an exact hit is no reason to give up
            own.register_hook(lambda slopes: slopes.nan_to_num(0, 0, 0))
        losses = loss(own, _own_units(scale, scaled_labels).clamp(lowest, highest))
        if losses.device.type == "cpu":
            check_finite(losses, loss.name)
        return losses

    ordinary = labels[~are_wild(labels)]
    some = torch.from_numpy(scale.scaled(ordinary[:: len(ordinary) // 256 + 1]))
    trial = ((some + some.median()) / 2)[:, None, None].repeat(1, *promise.shape)
    trial[:, 1:] += 0.1  # a width has no slope where the ends meet
    trial.requires_grad_()
    (slopes,) = torch.autograd.grad(in_own_units(trial, some).sum(), trial)
    size = float(slopes.abs().mean()) or 1.0
    return Loss(loss.name, lambda *pair: (in_own_units(*pair) / size).to(pair[0].dtype), loss.rowwise)


def _own_units(scale: LabelScale, scaled: Tensor) -> Tensor:
    moved = scale.spread * scaled.double()
    if not scale.link.is_linear:
        moved = moved.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    return scale.link.to_labels(scale.centre + moved, TORCH)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` on the CPU and on `device`, and leave every generator as it was."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
