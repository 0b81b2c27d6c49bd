"""Boosting under the count, with the implicit gradient.

An end lies at `centre + sign * spread * (t + s)`. The trees learn `t`, and `s` is the offset that makes the
count, so every round is feasible. With `g_i` the loss's slope in row `i`, and `w_i` kernel weights on the
rows at the edge of cover that sum to 1, the slope in `t_i` is `g_i - w_i * sum(g)`.
"""

from __future__ import annotations

from typing import Any

import lightgbm
import numpy as np
import torch
from scipy.special import expit

from coverfit.learners.boosters import as_dataset, as_matrix, compact_text, fitted_to_size
from coverfit.learners.task import Sample, Task
from coverfit.nn.losses import check_finite
from coverfit.promise.order import quantile

BANDWIDTH = 0.2  # of the logistic kernel, in mean absolute deviations of the needs
PRIOR_MISSES = 2.0  # a group with about so many misses goes half by its own rows, and half by all
PATIENCE = 25


class Count:
    """A sample's loss once the offsets have made the count. Scores are `(rows, ends, shares)`."""

    def __init__(
        self, sample: Sample, centres: np.ndarray, spreads: np.ndarray, floors: np.ndarray, task: Task
    ) -> None:
        self.sample, self.floors, self.task = sample, floors, task
        signs = np.array(task.promise.signs)[:, None]
        self.centres, self.steps = centres[:, None, None], signs * spreads[:, None, None]
        self.reaches = (sample.labels[:, None, None] - self.centres) / self.steps
        self.weights = sample.row_weights
        tails = np.array([min(share, 1 - share) for share in task.shares])
        totals = [np.bincount(codes, self.weights)[:, None] for codes in sample.groups.T]
        self.credibilities = [total / (total + PRIOR_MISSES / tails) for total in totals]
        # A Newton step needs the loss's curvature. Its slope one spread off the label has the same scale,
        # and does not vanish for losses that are piecewise linear.
        slopes = (self._loss(self.reaches + side, slopes=True)[1] for side in (-1, 1))
        self.curvatures = np.maximum(*map(np.abs, slopes))

    def offsets(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The offset for all rows, `(shares,)`, and what each row's groups add to it, `(rows, shares)`."""
        # A row that the floor covers stays covered whatever the offset.
        needs = np.where(self.reaches <= self.floors, -1e9, self.reaches - scores).max(1)
        weights, shares = self.sample.weights, list(enumerate(self.task.shares))
        common = np.array([quantile(needs[:, index], share, None, weights)[0] for index, share in shares])
        common = np.where(common > -1e9, common, 0)
        extra = np.zeros_like(needs)
        for codes, credibility in zip(self.sample.groups.T, self.credibilities, strict=True):
            left = needs - common - extra
            own = np.column_stack([quantile(left[:, at], share, codes, weights) for at, share in shares])
            extra += (credibility * np.where(own > -1e8, own, 0))[codes]
        return common, extra

    def loss(self, scores: np.ndarray) -> float:
        """The loss, plus a penalty for the groups' offsets that the trees have yet to take over."""
        common, extra = self.offsets(scores)
        loss, _ = self._loss(np.maximum(scores + (common + extra)[:, None], self.floors), slopes=False)
        return loss + float((self.curvatures * extra[:, None] ** 2).sum()) / len(scores)

    def newton(self, scores: np.ndarray, bandwidth: float) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, and each row's weighted slope and curvature."""
        common, extra = self.offsets(scores)
        moved = scores + (common + extra)[:, None]
        loss, slopes = self._loss(np.maximum(moved, self.floors), slopes=True)
        distances = self.reaches - np.maximum(moved, self.floors)
        needs = distances.max(1, keepdims=True)
        widths = bandwidth * np.abs(needs - np.median(needs, 0)).mean(0) + 1e-9
        kernel = expit(needs / widths)
        kernel *= (1 - kernel) * self.weights[:, None, None] / widths
        kernel = kernel * (distances == needs)

        free = moved > self.floors
        multipliers = self._multipliers((slopes * free).sum(1), (kernel * free).sum(1))[:, None]
        slopes = slopes - multipliers * kernel
        slopes = np.where(free, slopes, np.minimum(slopes, 0))
        curvatures = self.curvatures + 0.15 * np.abs(multipliers) * self.weights[:, None, None] + 1e-12
        # The trees take over the groups' offsets, which leaves little for the final ones to do.
        slopes -= curvatures * extra[:, None]
        scale = curvatures.mean((0, 1))
        return loss, slopes / scale, curvatures / scale

    def _multipliers(self, slopes: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        """The Lagrange multipliers `(rows, shares)`: `sum(g) / sum(kernel)`, plus a term for each group."""
        multipliers = np.broadcast_to(slopes.sum(0) / (kernel.sum(0) + 1e-12), slopes.shape)
        for codes, credibility in zip(self.sample.groups.T, self.credibilities, strict=True):
            left, density = (
                np.column_stack([np.bincount(codes, column) for column in values.T])
                for values in (slopes - multipliers * kernel, kernel)
            )
            usual = np.bincount(codes, self.weights)[:, None] * kernel.sum(0) / self.weights.sum()
            multipliers = multipliers + (credibility * left / (np.maximum(density, usual / 4) + 1e-12))[codes]
        return multipliers

    def _loss(self, scores: np.ndarray, *, slopes: bool) -> tuple[float, np.ndarray]:
        bounds = torch.tensor(self.centres + self.steps * scores, requires_grad=slopes)
        labels, weights = torch.tensor(self.sample.labels), torch.tensor(self.weights)
        with torch.enable_grad():
            total = self.task.loss.mean(bounds, labels, weights).sum()
            gradient = torch.autograd.grad(total, bounds)[0] if slopes else torch.zeros(())
        check_finite(gradient, self.task.loss.name)
        return total.item(), gradient.numpy() * self.steps * len(scores)


def boost(
    count: Count, settings: dict[str, Any], rounds: int, *, held: Count | None = None, narrowing: float = 1.0
) -> tuple[str, int]:
    """The model text of the round with the least loss, on `held` if given, and that number of rounds.

    The kernel and the steps end at `narrowing` times their first size. The text is empty for 0 rounds.
    """
    sample, task = count.sample, count.task
    shape = count.floors.shape
    settings = fitted_to_size(settings, len(sample))
    settings |= {"objective": "none", "num_class": shape[0] * shape[1], "seed": task.seed % 2**31}
    table = as_dataset(sample, settings)
    if not rounds or not any(table.feature_num_bin(column) for column in range(table.num_feature())):
        return "", 0
    booster = lightgbm.Booster(settings, table)
    matrix = None if held is None else as_matrix(held.sample.features)
    held_scores = np.zeros((0 if matrix is None else len(matrix), *shape))
    losses: list[float] = []

    def objective(scores: np.ndarray, _: lightgbm.Dataset) -> tuple[np.ndarray, np.ndarray]:
        size = narrowing ** (len(losses) / rounds)
        loss, slopes, curvatures = count.newton(scores.reshape(-1, *shape), BANDWIDTH * size)
        losses.append(loss if held is None else held.loss(held_scores))
        return slopes.reshape(scores.shape), curvatures.reshape(scores.shape) / size**0.5

    # Each update first scores the model so far, so the last tree only serves to judge the one before.
    for done in range(rounds + 1):
        task.progress("Boosting under the count", done / rounds)
        if booster.update(fobj=objective):
            break
        if matrix is not None:
            if done - np.argmin(losses) >= PATIENCE:
                break
            step = booster.predict(matrix, start_iteration=done, num_iteration=1, num_threads=1)
            held_scores += np.reshape(step, held_scores.shape)
    best = int(np.argmin(losses))
    return compact_text(booster, best) if best else "", best
