"""One network, trained directly on the loss under the count.

It serves where a distribution cannot: training counts, the two named solvers, losses that exist only for
a whole batch, and data that streams.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from coverfit.graphs.formulas.predictions import PlainNetwork, with_base
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.tabular_network import TabularNetwork, network_inputs
from coverfit.learners.task import Sample, Task
from coverfit.learners.under_count import Budget, train
from coverfit.tables.encoding import Features

LEARNING_RATE = 0.005
WHOLE_BATCH_ROWS = 512
BATCH_SIZE = 256
EPOCHS = 40
MOST_STEPS = 10_000


class Head(torch.nn.Module):
    """A network's outputs as raw bounds `(rows, ends, shares)`, on top of a base prediction `(rows,)`."""

    def __init__(self, features: Features, task: Task, base: np.ndarray | None = None) -> None:
        super().__init__()
        self.scaler = Scaler.robust(with_base(features, base).numbers)
        self.ends, shares = task.promise.shape
        outputs = self.ends * shares
        self.network = TabularNetwork(self.scaler.width, features.cardinalities, outputs, seed=task.seed)

    def forward(self, numbers: Tensor, categories: Tensor, base: Tensor) -> Tensor:
        return self.network(numbers, categories)[0].unflatten(1, (self.ends, -1)) + base[:, None, None]

    def inputs(self, features: Features, base: np.ndarray | None = None) -> tuple[Tensor, ...]:
        start = torch.tensor(np.zeros(len(features)) if base is None else base, dtype=torch.float32)
        return *network_inputs(self.scaler, with_base(features, base)), start

    def trained(self) -> PlainNetwork:
        return PlainNetwork(self.network.trained(self.scaler), self.ends)


def fit_plain_network(sample: Sample, task: Task, base: np.ndarray | None = None) -> PlainNetwork:
    head, rows = Head(sample.features, task, base), len(sample)
    batch_size = WHOLE_BATCH_ROWS if rows <= WHOLE_BATCH_ROWS else BATCH_SIZE
    steps = int(np.clip(EPOCHS * rows / batch_size, np.clip(3 * rows, 100, 1200), MOST_STEPS))
    train(head, head.inputs(sample.features, base), sample, task, Budget(steps, LEARNING_RATE, batch_size))
    return head.trained()
