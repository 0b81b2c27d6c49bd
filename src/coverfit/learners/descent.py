"""The optimiser that trains a `Body`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from coverfit.learners.body import Body

ADAM_RATE = 0.015
MATRIX_RATE = 0.05
MOMENTUM = 0.9
WARM_UP = 0.05


class Descent:
    """Muon (Jordan et al. 2024) for the hidden matrices and Adam for the rest, over one triangular cycle.

    Muon steps along the momentum with its singular values evened out, which here reaches in hundreds of
    steps what Adam does not in thousands. `torch.optim.Muon` takes no stack of matrices, as members need.
    """

    def __init__(self, body: Body, steps: int, pace: float = 1.0) -> None:
        self.body, self.steps, self.pace, self.done = body, steps, pace, 0
        *self.matrices, last = body.weights
        self.momenta = [torch.zeros_like(matrix) for matrix in self.matrices]
        others = [body.frequencies, body.phases, body.mixes, body.table, body.gains, last, *body.biases]
        self.adam = torch.optim.Adam(others, betas=(MOMENTUM, 0.95), fused=True)

    def step(self, objective: Tensor) -> None:
        rate = self.pace * min((self.done + 1) / (WARM_UP * self.steps), 1 - self.done / self.steps)
        self.done += 1
        objective.backward()
        for group in self.adam.param_groups:
            group["lr"] = rate * ADAM_RATE
        self.adam.step()
        with torch.no_grad():
            for matrix, momentum in zip(self.matrices, self.momenta, strict=True):
                assert matrix.grad is not None
                momentum.lerp_(matrix.grad, 1 - MOMENTUM)
                direction = orthogonalise(matrix.grad.lerp_(momentum, MOMENTUM))
                matrix.sub_(direction, alpha=rate * MATRIX_RATE)
        self.body.zero_grad()


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each of `(members, rows, columns)` towards 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(3):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


def batches(rows: np.ndarray, size: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Endless batches of exactly `size` of `rows`, shuffled anew for each pass."""
    waiting = rows[:0]
    while True:
        while len(waiting) < size:
            waiting = np.concatenate([waiting, random.permutation(rows)])
        yield waiting[:size]
        waiting = waiting[size:]
