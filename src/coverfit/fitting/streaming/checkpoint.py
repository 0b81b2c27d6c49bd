"""The state of a long fit, saved now and then so that the same command can go on from it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coverfit.errors import CoverfitError
from coverfit.nn import team
from coverfit.nn.implicit import Descent
from coverfit.storage.model_file import read_model, write_model


@dataclass
class Checkpoint:
    """Only the first process reads and writes it, since every process holds the same weights."""

    path: Path
    seconds: float  # between writes
    tell: Callable[[str], None]
    written: float = field(default_factory=time.monotonic)

    def resume(self, descent: Descent, fingerprint: str) -> None:
        saved = team.from_first(read_model(self.path) if team.rank() == 0 and self.path.exists() else None)
        self.written = time.monotonic()
        if saved is None:
            return
        if saved.get("fingerprint") != fingerprint:
            raise CoverfitError(
                f"{self.path} is from a fit with other rows, options or number of processes. Run that "
                "command again to finish it, or delete the file to start anew."
            )
        descent.resume(_converted(saved["descent"], np.ndarray, torch.tensor))
        self.tell(f"Resuming from {self.path}, at step {descent.done:,} of {descent.steps:,}.")

    def write_if_due(self, descent: Descent, fingerprint: str) -> None:
        if team.rank() == 0 and time.monotonic() - self.written >= self.seconds:
            state = _converted(descent.state(), torch.Tensor, lambda tensor: tensor.cpu().numpy())
            write_model(self.path, {"fingerprint": fingerprint, "descent": state})
            self.written = time.monotonic()


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _converted(item, kind, convert) for name, item in value.items()}
    return convert(value) if isinstance(value, kind) else value
