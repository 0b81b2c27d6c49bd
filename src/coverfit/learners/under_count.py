"""Train one module directly on the user's loss under the count, with either solver."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coverfit.errors import InfeasibleError
from coverfit.learners.folds import latest_rows, shuffled_places
from coverfit.learners.task import Sample, Task, seeded
from coverfit.nn.alternation import alternate
from coverfit.nn.implicit import Batch, BestIterate, ImplicitSolver, Objective

STAGE = "Training under the count"
STOPPING_SHARE = 0.15
FEWEST_STOPPING_ROWS = 10
MOST_STOPPING_ROWS = 20_000
CPU_ROWS_AT_ONCE = 512  # so that a layer's output stays in the cache
GPU_ROWS_AT_ONCE = 32_768
FEWEST_ROUND_STEPS = 3


@dataclass(frozen=True)
class Budget:
    steps: int
    learning_rate: float
    batch_size: int
    stops: bool = True  # whether the module can overfit, so that a forecast needs rows to stop on


def as_batch(sample: Sample, inputs: tuple[Tensor, ...], device: torch.device) -> Batch:
    """The sample on the device, in the precision of the first input."""

    def floats(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=inputs[0].dtype, device=device)

    return Batch(
        tuple(part.to(device) for part in inputs),
        floats(sample.labels),
        torch.tensor(sample.groups, device=device),
        None if sample.weights is None else floats(sample.weights),
    )


def train(
    module: torch.nn.Module, inputs: tuple[Tensor, ...], sample: Sample, task: Task, budget: Budget
) -> None:
    """Fit `module(*inputs) -> (rows, ends, shares)` in place, and leave it frozen on the CPU."""
    rows = as_batch(sample, inputs, task.device)
    module.to(task.device).train()
    with seeded(task.seed, task.device):
        fitted, judged = _split(rows, sample, task) if budget.stops else (rows, rows)
        solve(module, fitted, judged, task, budget)
    module.cpu().eval().requires_grad_(False)


def solve(module: torch.nn.Module, fitted: Batch, judged: Batch, task: Task, budget: Budget) -> None:
    """Train on `fitted` with the task's solver, and end at the iterate that is best on `judged`."""
    (_alternate if task.solver == "alternating" else _descend)(module, fitted, judged, task, budget)


@torch.no_grad()
def predict(module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    size = CPU_ROWS_AT_ONCE if inputs[0].is_cpu else GPU_ROWS_AT_ONCE
    return torch.cat([module(*parts) for parts in zip(*(part.split(size) for part in inputs), strict=True)])


def _split(rows: Batch, sample: Sample, task: Task) -> tuple[Batch, Batch]:
    """Rows to fit, and rows to choose the best iterate on."""
    held = min(int(STOPPING_SHARE * len(sample)), MOST_STOPPING_ROWS)
    if task.promise.holds_on == "training" or held < FEWEST_STOPPING_ROWS:
        return rows, rows
    if sample.times is None and sample.clusters is not None:
        stops = latest_rows(shuffled_places(sample.clusters, np.random.default_rng(task.seed)), held)
        mask = torch.tensor(stops)
        return (rows, rows) if stops.all() else (rows.take(~mask), rows.take(mask))
    if sample.times is None:
        order = torch.randperm(len(sample))
        return rows.take(order[held:]), rows.take(order[:held])
    cut = int(latest_rows(sample.times, held).argmax())
    return (rows.take(slice(cut)), rows.take(slice(cut, None))) if cut else (rows, rows)


def _descend(module: torch.nn.Module, fitted: Batch, judged: Batch, task: Task, budget: Budget) -> None:
    objective = Objective(task.promise, task.shares, task.loss)
    whole = len(fitted.labels) <= budget.batch_size
    group_counts = None if whole else [int(codes.max()) + 1 for codes in fitted.groups.unbind(1)]
    solver = ImplicitSolver(module, objective, budget.steps, budget.learning_rate, group_counts)
    for _ in descend(solver, _batches(fitted, budget.batch_size), judged, budget.batch_size):
        task.progress(STAGE, solver.done / budget.steps)


def descend(
    solver: ImplicitSolver, batches: Iterator[Batch], judged: Batch, batch_size: int
) -> Iterator[None]:
    """Take the remaining steps, yielding after each, and end at the iterate that is best on `judged`."""
    interval = max(10, 5 * len(judged.labels) // batch_size)
    while solver.done < solver.steps:
        solver.step(next(batches))
        # A forecast's warm start may overfit, and then one of its iterates is the best there is.
        eligible = solver.forecasts or solver.done >= solver.warm_steps
        if eligible and (solver.steps - solver.done) % interval == 0:
            solver.best.offer(predict(solver.judged.eval(), judged.inputs), judged)
            solver.module.train()
        yield
    solver.finish()


def _batches(rows: Batch, size: int) -> Iterator[Batch]:
    """Shuffled batches without end, of nearly equal size."""
    total = len(rows.labels)
    while True:
        if total <= size:
            yield rows
        else:
            order = torch.randperm(total, device=rows.labels.device)
            yield from map(rows.take, order.tensor_split(-(-total // size)))


class _Unpacking(torch.nn.Module):
    """`alternate` hands a module its inputs as one argument."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return self.module(*inputs)


def _alternate(module: torch.nn.Module, fitted: Batch, judged: Batch, task: Task, budget: Budget) -> None:
    def loss(prediction: Tensor, labels: Tensor) -> Tensor:
        return task.loss(prediction.reshape(-1, 1, 1), labels)

    def after_round(_: Any) -> None:
        best.offer(predict(module.eval(), judged.inputs), judged)
        task.progress("Alternating", next(rounds_done) / rounds)

    loader = _Loader(fitted, budget.batch_size)
    # A projection predicts every row, so a round takes at least one pass.
    steps = max(len(loader), FEWEST_ROUND_STEPS)
    first_steps = budget.steps // 2 if judged is fitted else steps
    rounds = max((budget.steps - first_steps) // steps, 2)
    best, rounds_done = BestIterate(module, Objective(task.promise, task.shares, task.loss)), count(1)
    # The exact offset finishes the count, also when ties kept every round from reaching it.
    with suppress(InfeasibleError):
        alternate(
            _Unpacking(module),
            loss,
            loader,
            cover=task.shares[0],
            side=task.promise.side,
            tolerance=len(fitted.labels) // 200,
            learning_rate=budget.learning_rate,
            max_iterations=12,
            rounds=rounds,
            steps=steps,
            first_steps=first_steps,
            on_round=after_round,
        )
    best.restore()


@dataclass(frozen=True)
class _Loader:
    """Inputs and labels, shuffled anew for each pass."""

    rows: Batch
    size: int

    def __len__(self) -> int:
        return -(-len(self.rows.labels) // self.size)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return (batch[:2] for batch in islice(_batches(self.rows, self.size), len(self)))
