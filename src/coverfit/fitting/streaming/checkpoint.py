"""The state of a long fit, saved now and then so that the same command can go on from it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coverfit.errors import CoverfitError, log
from coverfit.nn import processes
from coverfit.nn.implicit import ImplicitSolver
from coverfit.storage.file import read_state, write_state


@dataclass
class Checkpoint:
    """Only the first process reads and writes it, since every process holds the same weights."""

    path: Path | None
    seconds: float  # between writes
    fingerprint: str = ""  # of the fit's rows and options
    written: float = field(default_factory=time.monotonic)

    @property
    def folder(self) -> Path | None:
        """Where rows are set down. The system's own temporary folder may lie in memory."""
        return None if self.path is None else self.path.parent

    def resume(self, solver: ImplicitSolver) -> None:
        saved = None
        if processes.rank() == 0 and self.path is not None and self.path.exists():
            saved = read_state(self.path)[1]
        saved = processes.from_first(saved)
        self.written = time.monotonic()
        if saved is None:
            return
        if saved.get("fingerprint") != self.fingerprint:
            raise CoverfitError(
                f"{self.path} is from a fit with other rows, options or number of processes. Run that "
                "command again to finish it, or delete the file to start anew."
            )
        solver.resume(_converted(saved["solver"], np.ndarray, torch.tensor))
        log.info(f"Resuming from {self.path}, at step {solver.done:,} of {solver.steps:,}.")

    def write_if_due(self, solver: ImplicitSolver) -> None:
        is_due = time.monotonic() - self.written >= self.seconds
        if is_due and processes.rank() == 0 and self.path is not None:
            state = _converted(solver.state(), torch.Tensor, lambda tensor: tensor.cpu().numpy())
            write_state(self.path, {"fingerprint": self.fingerprint, "solver": state})
            self.written = time.monotonic()


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _converted(item, kind, convert) for name, item in value.items()}
    return convert(value) if isinstance(value, kind) else value
