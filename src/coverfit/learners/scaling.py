"""Labels as learners see them, centred and scaled, and the loss carried over to that scale."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coverfit.nn.losses import NAMES, Loss, check_finite, check_gradient, named_loss
from coverfit.promise.terms import Promise

_LARGEST_EXPONENT = 30.0  # far beyond any useful relative error, and still finite in float32


@dataclass(frozen=True)
class LabelScale:
    centre: float
    spread: float
    logarithmic: bool

    @classmethod
    def fit(cls, labels: np.ndarray, logarithmic: bool) -> LabelScale:
        values = np.log(labels) if logarithmic else labels
        low, centre, high = np.quantile(values, [0.005, 0.5, 0.995], method="nearest")
        # A few wild labels must not squeeze all the others into one point.
        spread = (values.clip(low, high) - centre).std() or (values - centre).std() or abs(centre) or 1.0
        return cls(float(centre), float(spread), logarithmic)

    def scaled(self, labels: np.ndarray) -> np.ndarray:
        """Rounded to float32, so that labels in other units give the very same numbers, and the same fit."""
        values = np.log(labels) if self.logarithmic else labels
        return ((values - self.centre) / self.spread).clip(-1e12, 1e12).astype(np.float32).astype(np.float64)

    def guess(self, predictions: np.ndarray) -> np.ndarray:
        """A regressor's predictions on this scale. They are not rounded, and may be 0 or less."""
        predictions = predictions.astype(np.float64)
        if not self.logarithmic:
            return (predictions - self.centre) / self.spread
        return (np.log(predictions.clip(np.exp(self.centre - 6 * self.spread))) - self.centre) / self.spread

    def raw(self, scaled: np.ndarray) -> np.ndarray:
        """Back to what the counting layer calls raw bounds: the label's units, or their logarithm."""
        return self.centre + self.spread * scaled

    def loss(self, loss: Loss, promise: Promise, shares: tuple[float, ...], labels: np.ndarray) -> Loss:
        """`loss` for scaled bounds and labels, with slopes of order 1. `labels` are in their own units."""
        if loss.name in NAMES and not self.logarithmic:
            return named_loss(loss.name, promise.side, shares)
        check_gradient(loss, torch.tensor(labels), promise.shape)
        lowest, highest = float(labels.min()), float(labels.max())
        # Bounds end up inside the limits, and a loss may be undefined on or beyond them.
        inset = 0 if self.logarithmic else 1e-6 * self.spread
        low, high = promise.limits[0] + inset, promise.limits[1] - inset

        def in_own_units(bounds: Tensor, scaled_labels: Tensor) -> Tensor:
            own = self._own_units(bounds).clamp(low, high)
            if own.requires_grad:  # a root's slope at an exact hit is no reason to give up
                own.register_hook(lambda slopes: slopes.nan_to_num(0, 0, 0))
            losses = loss(own, self._own_units(scaled_labels).clamp(lowest, highest))
            if losses.device.type == "cpu":
                check_finite(losses, loss.name)
            return losses

        some = torch.from_numpy(self.scaled(labels[:: len(labels) // 256 + 1]))
        trial = ((some + some.median()) / 2)[:, None, None].repeat(1, *promise.shape).requires_grad_()
        (slopes,) = torch.autograd.grad(in_own_units(trial, some).sum(), trial)
        size = float(slopes.abs().mean()) or 1.0
        return Loss(loss.name, lambda *pair: (in_own_units(*pair) / size).to(pair[0].dtype), loss.rowwise)

    def _own_units(self, scaled: Tensor) -> Tensor:
        moved = self.spread * scaled.double()
        if self.logarithmic:
            return (self.centre + moved.clamp(max=_LARGEST_EXPONENT)).exp()
        return self.centre + moved
