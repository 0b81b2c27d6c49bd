"""A linear bound, with no penalty."""

from __future__ import annotations

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsmr
from torch import Tensor

from coverfit.graphs.formulas.predictions import Linear, level_codes
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.task import Sample, Task
from coverfit.learners.under_count import Budget, as_batch, train
from coverfit.nn.implicit import Batch, Objective

STEPS = 400
JUMPS = 600
MOST_JUMP_ROWS = 2_000_000  # jumps times rows
BATCH_SIZE = 8192


def fit_linear(sample: Sample, task: Task) -> Linear:
    """Start at least squares, and descend in whitened columns and in units of the residuals.

    A steep slope or nearly collinear columns then take no more steps than an easy problem.
    """
    features = sample.features
    scaler = Scaler.standard(features.numbers)
    numbers = scaler.with_flags(features.numbers)
    codes = np.column_stack([np.zeros(len(features), np.int64), level_codes(features)])  # the intercept first
    whitening = _whitening(numbers)
    numbers = numbers @ whitening
    line = _Line(numbers, codes, 1 + sum(features.cardinalities), sample, task.promise.shape)
    steps = STEPS * (1 + (len(sample) > BATCH_SIZE))
    rate = 0.1 / (numbers.shape[1] + codes.shape[1]) ** 0.25
    budget = Budget(steps, rate, BATCH_SIZE, stops=False)
    inputs = torch.from_numpy(numbers), torch.from_numpy(codes)
    train(line, inputs, sample, task, budget)
    if task.promise.holds_on == "training" and task.solver != "alternating":
        _search(line, as_batch(sample, inputs, torch.device("cpu")), task)
    slopes, levels = (part.numpy().reshape(len(part), *task.promise.shape) for part in line.coefficients())
    return Linear(scaler, np.tensordot(whitening, slopes, 1), levels)


class _Line(torch.nn.Module):
    start: Tensor

    def __init__(
        self, numbers: np.ndarray, codes: np.ndarray, levels: int, sample: Sample, shape: tuple[int, int]
    ) -> None:
        super().__init__()
        start, self.unit = _least_squares(numbers, codes, levels, sample)
        self.register_buffer("start", torch.from_numpy(start)[:, None])
        self.change = torch.nn.Parameter(torch.zeros(len(start), shape[0] * shape[1], dtype=torch.float64))
        self.sizes, self.shape = [numbers.shape[1], levels], shape

    def coefficients(self) -> tuple[Tensor, ...]:
        return torch.add(self.start, self.change, alpha=self.unit).split(self.sizes)

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        slopes, levels = self.coefficients()
        chosen = levels.index_select(0, codes.flatten()).view(*codes.shape, -1)
        return torch.addmm(chosen.sum(1), numbers, slopes).view(-1, *self.shape)


def _search(line: _Line, rows: Batch, task: Task) -> None:
    """Try random jumps of every size, and keep those that lower the loss.

    On few rows the loss has a local minimum wherever the line rests on other rows, and descent finds one.
    """
    objective = Objective(task.promise, task.shares, task.loss)
    random = np.random.default_rng(task.seed)
    best = objective.judge(line(*rows.inputs), rows).loss
    for _ in range(min(JUMPS, MOST_JUMP_ROWS // len(rows.labels), 6 * len(rows.labels))):
        before = line.change.clone()
        column = line.change[:, random.integers(line.change.shape[1])]
        size = 10 ** random.uniform(-3, 0.5) / np.sqrt(len(column))
        column += torch.from_numpy(random.normal(0, size, len(column)))
        if (value := objective.judge(line(*rows.inputs), rows).loss) < best:
            best = value
        else:
            line.change.copy_(before)


def _least_squares(
    numbers: np.ndarray, codes: np.ndarray, levels: int, sample: Sample
) -> tuple[np.ndarray, float]:
    """The shortest least-squares slopes and levels, and the mean absolute residual."""
    rows, width = numbers.shape
    starts = np.arange(rows + 1) * codes.shape[1]
    indicators = sparse.csr_array((np.ones(codes.size), codes.ravel(), starts), (rows, levels))
    roots = np.ones(rows) if sample.weights is None else np.sqrt(sample.weights)
    design = LinearOperator(
        (rows, width + levels),
        matvec=lambda values: roots * (numbers @ values[:width] + indicators @ values[width:]),
        rmatvec=lambda errors: np.r_[(roots * errors) @ numbers, (roots * errors) @ indicators],
        dtype=float,
    )
    solution = lsmr(design, roots * sample.labels, atol=1e-10, btol=1e-10, maxiter=200)[0]
    return solution, float(np.abs(design @ solution / roots - sample.labels).mean())


def _whitening(numbers: np.ndarray) -> np.ndarray:
    """A matrix that makes the columns uncorrelated and of size 1, and drops the redundant ones."""
    if len(numbers) < numbers.shape[1]:
        _, roots, rotation = np.linalg.svd(numbers / np.sqrt(len(numbers)), full_matrices=False)
        variances, directions = roots**2, rotation.T
    else:
        variances, directions = np.linalg.eigh(numbers.T @ numbers / len(numbers))
    kept = variances > 1e-12 * variances.max(initial=0)
    return directions[:, kept] / np.sqrt(variances[kept])
