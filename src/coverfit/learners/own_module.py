"""A user's own PyTorch module as the learner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from coverfit.errors import CoverfitError
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.task import Sample, Task, seeded
from coverfit.learners.under_count import Budget, predict, train
from coverfit.nn.frozen import check_repeatable, copied, precision
from coverfit.tables.encoding import COMMON_CATEGORIES, Features
from coverfit.tables.table import Table

STEPS = 3000
MOST_STEPS = 20_000
EPOCHS = 60
WHOLE_BATCH_ROWS = 1024
BATCH_SIZE = 256


class _Adapter(torch.nn.Module):
    """Feeds the module the standardised numbers, then a 0 or 1 for each common category."""

    def __init__(self, module: torch.nn.Module, cardinalities: list[int], shape: list[int]) -> None:
        super().__init__()
        self.module, self.cardinalities, self.shape = copied(module).cpu(), cardinalities, shape

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        flags = [
            codes[:, None] == torch.arange(1, size, device=codes.device)
            for codes, size in zip(categories.unbind(1), self.cardinalities, strict=True)
        ]
        output = self.module(torch.cat([numbers, *flags], 1) if flags else numbers)
        ends, shares = self.shape
        per_row = output.numel() // len(numbers)
        if per_row not in (1, ends, ends * shares) or len(output.reshape(-1, per_row)) != len(numbers):
            allowed = " or ".join(map(str, sorted({1, ends, ends * shares})))
            raise CoverfitError(
                f"The module must give {allowed} output(s) a row; it gave {tuple(output.shape)}."
            )
        return output.reshape(len(numbers), min(ends, per_row), -1).expand(-1, ends, shares)

    @torch.no_grad()
    def probe(self, columns: int, dtype: torch.dtype = torch.float64, rows: int = 8) -> np.ndarray:
        """Outputs for fixed, made-up rows. They tell this module from another with the same weights."""
        numbers = torch.arange(rows * columns, dtype=dtype).sin().view(rows, columns)
        categories = torch.arange(rows)[:, None] % torch.tensor(self.cardinalities, dtype=torch.int64)
        try:
            return self.eval()(numbers, categories).numpy().copy()
        except (RuntimeError, TypeError, AttributeError) as error:
            width = columns + sum(self.cardinalities) - len(self.cardinalities)
            raise CoverfitError(
                f"The module must map a {dtype} tensor (rows, {width}) to one tensor, but failed: {error}. "
                "It gets the numbers, then a 0 or 1 for each category; torch.nn.LazyLinear takes any width. "
                "It is trained in float32 and counted in float64, so it must not cast its input."
            ) from error


@dataclass(frozen=True)
class OwnModule:
    """A trained module in float64. It gives scaled bounds `(rows, ends, shares)`."""

    scaler: Scaler
    adapter: _Adapter

    def __call__(self, table: Table, features: Features) -> np.ndarray:
        with torch.autocast("cpu", enabled=False):
            return predict(self.adapter, _inputs(self.scaler, features, torch.float64)).numpy()

    def saved(self) -> dict[str, Any]:
        weights = self.adapter.module.state_dict()
        return {
            "kind": "module",
            "scaler": self.scaler,
            "cardinalities": self.adapter.cardinalities,
            "shape": self.adapter.shape,
            "weights": {
                name: value.numpy() if isinstance(value, Tensor) else value for name, value in weights.items()
            },
            "probe": self.adapter.probe(len(self.scaler.centres)),
        }

    @classmethod
    def restored(cls, state: dict[str, Any], module: Any) -> OwnModule:
        remedy = (
            "Pass one of the same design: coverfit.load(path, learner=module). Its weights do not matter."
        )
        if not isinstance(module, torch.nn.Module):
            raise CoverfitError(f"This model was fitted with your own PyTorch module. {remedy}")
        scaler = state["scaler"]
        adapter = _Adapter(module, state["cardinalities"], state["shape"]).double()
        weights = {
            name: torch.tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in state["weights"].items()
        }
        try:
            adapter.module.load_state_dict(weights)
        except RuntimeError as error:
            raise CoverfitError(f"This is not the module that was fitted. {remedy} {error}") from error
        if not np.allclose(adapter.probe(len(scaler.centres)), state["probe"], rtol=1e-9, atol=1e-9):
            raise CoverfitError(f"This module has the same weights, but computes something else. {remedy}")
        return cls(scaler, adapter.requires_grad_(False))


def fit_module(sample: Sample, task: Task, module: torch.nn.Module) -> OwnModule:
    """Train a copy of `module`, from its own weights."""
    features = sample.features
    scaler = Scaler.standard(features.numbers)
    flags = [min(size, COMMON_CATEGORIES + 1) for size in features.cardinalities]
    adapter = _Adapter(module, flags, list(task.promise.shape)).float()
    with seeded(task.seed, torch.device("cpu")):  # lazy layers draw their weights now
        adapter.probe(len(scaler.centres), torch.float32)
        exact = cast(_Adapter, copied(adapter).double())
        first, again = (exact.probe(len(scaler.centres), rows=rows)[:4] for rows in (8, 4))
        check_repeatable(torch.tensor(first), torch.tensor(again), precision(exact))
    if any(parameter.requires_grad for parameter in adapter.parameters()):
        batch_size = WHOLE_BATCH_ROWS if len(sample) <= WHOLE_BATCH_ROWS else BATCH_SIZE
        steps = int(np.clip(EPOCHS * len(sample) / batch_size, STEPS, MOST_STEPS))
        train(
            adapter, _inputs(scaler, features, torch.float32), sample, task, Budget(steps, 0.01, batch_size)
        )
    return OwnModule(scaler, adapter.double().eval())


def _inputs(scaler: Scaler, features: Features, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.as_tensor(scaler.scaled(features.numbers), dtype=dtype), torch.tensor(features.categories)
