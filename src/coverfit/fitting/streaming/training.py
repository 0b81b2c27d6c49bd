"""Train the plain network on rows that stream from disk, with DistributedDataParallel if there are peers."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from coverfit.errors import TooFewRowsError
from coverfit.fitting.streaming.checkpoint import Checkpoint
from coverfit.fitting.streaming.spill import Spill
from coverfit.learners.plain_network import EPOCHS, LEARNING_RATE, Head
from coverfit.learners.task import Sample, Task
from coverfit.learners.under_count import STAGE, as_batch, descend
from coverfit.nn import processes
from coverfit.nn.implicit import Batch, ImplicitSolver, Objective

BATCH_SIZE = 1024  # in each process
MOST_SHARED_BATCH = 4096  # with peers, a larger batch spreads the cost of the all-reduce
AMPLE_STEPS = 600  # an epoch keeps this many steps as the batch grows
ROWS_TO_SEE = 4_000_000  # fewer rows than this are read more than once
FEWEST_STEPS = 200


def train_streaming(
    head: Head, samples: Iterable[Sample], judged: Sample, sizes: list[int], task: Task, saving: Checkpoint
) -> None:
    """Fit `head` in place on this process's `samples`, which are read once and shuffled on disk.

    `sizes` is the number of groups in each `by` column.
    """
    with Spill(saving.folder) as spill:
        _write_shuffled(spill, head, samples, task.seed)
        shards = processes.gathered(spill.rows)
        if not min(shards):
            raise TooFewRowsError(f"Some of the {len(shards)} processes have no rows to fit. Start fewer.")
        rows = sum(shards)
        most = MOST_SHARED_BATCH if len(shards) > 1 else BATCH_SIZE
        size = int(np.clip(rows // (len(shards) * AMPLE_STEPS), BATCH_SIZE, most))
        steps = max(max(rows, min(EPOCHS * rows, ROWS_TO_SEE)) // (size * len(shards)), FEWEST_STEPS)
        head.to(task.device)
        for parameter in head.parameters():
            parameter.requires_grad_(parameter.numel() > 0)  # an empty table would hold up the all-reduce
        objective = Objective(task.promise, task.shares, task.loss)
        solver = ImplicitSolver(head, objective, steps, LEARNING_RATE, sizes)
        saving.resume(solver)
        if len(shards) > 1:
            # PyTorch has renamed this option, and warns of the name that every release knows.
            with warnings.catch_warnings(action="ignore"):
                solver.forward = DistributedDataParallel(
                    head, broadcast_buffers=False, gradient_as_bucket_view=True
                )
        records = spill.shuffled(size, [task.seed, processes.rank()], skip=solver.done)
        batches = (_as_batch(some, task.device) for some in records)
        judged_rows = as_batch(judged, head.inputs(judged.features), task.device)
        for _ in descend(solver, batches, judged_rows, size):
            task.progress(STAGE, solver.done / steps)
            saving.write_if_due(solver)
    # Unlike hardware could judge another iterate best, and the count must be that of the saved weights.
    head.load_state_dict(processes.from_first(head.cpu().state_dict()))


def _write_shuffled(spill: Spill, head: Head, samples: Iterable[Sample], seed: int) -> None:
    random = np.random.default_rng([seed, processes.rank()])
    for given in samples:
        sample = given[random.permutation(len(given))]
        spill.append(
            numbers=head.inputs(sample.features)[0].numpy(),
            categories=sample.features.categories,
            labels=sample.labels.astype(np.float32),
            groups=sample.groups.astype(np.int32),
            weights=None if sample.weights is None else sample.weights.astype(np.float32),
        )


def _as_batch(records: np.ndarray, device: torch.device) -> Batch:
    columns = {name: torch.from_numpy(records[name].copy()).to(device) for name in records.dtype.names or ()}
    labels = columns["labels"]
    inputs = columns["numbers"], columns["categories"].long(), torch.zeros_like(labels)
    return Batch(inputs, labels, columns["groups"].long(), columns.get("weights"))
