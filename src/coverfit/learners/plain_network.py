"""One network, trained directly on the loss under the count.

It serves where a distribution cannot: training counts, the two named solvers, losses that exist only for
a whole batch, and data that streams.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coverfit.learners.body import Body
from coverfit.learners.direct import Budget, predict, train
from coverfit.learners.inputs import Inputs
from coverfit.learners.task import Sample, Task
from coverfit.tables.features import Features

LEARNING_RATE = 0.005
WHOLE_BATCH_ROWS = 512
BATCH_SIZE = 256
EPOCHS = 40
MOST_STEPS = 10_000


class Head(torch.nn.Module):
    """A body's outputs as raw bounds `(rows, ends, shares)`, on top of a base prediction `(rows,)`."""

    def __init__(self, body: Body, ends: int) -> None:
        super().__init__()
        self.body, self.ends = body, ends

    def forward(self, numbers: Tensor, categories: Tensor, base: Tensor) -> Tensor:
        return self.body(numbers, categories)[0].unflatten(1, (self.ends, -1)) + base[:, None, None]


@dataclass(frozen=True)
class PlainNetworkShape:
    inputs: Inputs
    head: Head

    @classmethod
    def untrained(cls, features: Features, task: Task, base: np.ndarray | None = None) -> PlainNetworkShape:
        inputs, (ends, shares) = Inputs.fit(_with_base(features, base)), task.promise.shape
        return cls(
            inputs, Head(Body(inputs.width, features.cardinalities, ends * shares, seed=task.seed), ends)
        )

    def tensors(
        self, features: Features, base: np.ndarray | None = None, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, ...]:
        """The head's arguments."""
        start = torch.zeros(len(features), dtype=dtype) if base is None else torch.tensor(base, dtype=dtype)
        return *self.inputs.tensors(_with_base(features, base), dtype), start

    def predict(self, features: Features, base: np.ndarray | None = None) -> np.ndarray:
        return predict(self._exact_head, self.tensors(features, base, torch.float64)).numpy()

    @cached_property
    def _exact_head(self) -> Head:
        return copy.deepcopy(self.head).cpu().double()

    def state(self) -> dict[str, Any]:
        return {"inputs": self.inputs.state(), "body": self.head.body.state(), "ends": self.head.ends}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> PlainNetworkShape:
        return cls(Inputs.from_state(state["inputs"]), Head(Body.from_state(state["body"]), state["ends"]))


def fit_plain_network(sample: Sample, task: Task, base: np.ndarray | None = None) -> PlainNetworkShape:
    shape, rows = PlainNetworkShape.untrained(sample.features, task, base), len(sample)
    batch_size = WHOLE_BATCH_ROWS if rows <= WHOLE_BATCH_ROWS else BATCH_SIZE
    steps = int(np.clip(EPOCHS * rows / batch_size, np.clip(3 * rows, 100, 1200), MOST_STEPS))
    train(
        shape.head,
        shape.tensors(sample.features, base),
        sample,
        task,
        Budget(steps, LEARNING_RATE, batch_size),
    )
    return shape


def _with_base(features: Features, base: np.ndarray | None) -> Features:
    return features if base is None else replace(features, numbers=np.column_stack([features.numbers, base]))
