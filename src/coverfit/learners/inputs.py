"""Features on the scale that a network expects."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coverfit.tables.features import Features

CLIP = 3.0
LEAST_DERIVED_SPREAD = 0.01
MOST_ROWS = 100_000  # enough for a median and quartiles


@dataclass(frozen=True)
class Inputs:
    """Robust scaling with a smooth clip: `z / sqrt(1 + (z / 3)^2)`, where `z = (x - median) / spread`.

    The clip bounds every input, so a network stays finite and level far outside its data. A missing number
    becomes 0, and each column that had any gets a second one that flags them.
    """

    centres: np.ndarray  # (number columns,)
    spreads: np.ndarray  # (number columns,) 0 for a column that never varied, which is then ignored
    flagged: np.ndarray  # indexes of the columns with missing values

    @classmethod
    def fit(cls, features: Features, derived: int = 0) -> Inputs:
        """The first `derived` columns are other models' outputs, whose rounding noise must stay small."""
        numbers = features.numbers[:: len(features) // MOST_ROWS + 1]
        known = np.isfinite(numbers)
        centres, spreads = np.zeros((2, numbers.shape[1]))
        for column in np.flatnonzero(known.any(0)):
            values = numbers[known[:, column], column]
            least, low, centres[column], high, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
            spreads[column] = (high - low) or (most - least) / 2
        spreads[:derived] = spreads[:derived].clip(min=LEAST_DERIVED_SPREAD)
        return cls(centres, spreads, np.flatnonzero(known.any(0) & ~known.all(0)))

    @property
    def width(self) -> int:
        """The number of scaled columns, flags included."""
        return len(self.centres) + len(self.flagged)

    def tensors(
        self, features: Features, dtype: torch.dtype = torch.float32, device: torch.device | None = None
    ) -> tuple[Tensor, Tensor]:
        """Scaled numbers `(rows, width)`, and category codes `(rows, text columns)`."""
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = (features.numbers - self.centres) / np.where(self.spreads > 0, self.spreads, np.inf)
        scaled = np.nan_to_num(scaled, copy=False).clip(-1e9, 1e9, out=scaled)
        scaled /= np.sqrt(1 + (scaled / CLIP) ** 2)
        numbers = np.hstack([scaled, np.isnan(features.numbers[:, self.flagged])])
        return (
            torch.as_tensor(numbers, dtype=dtype, device=device),
            torch.tensor(features.categories, dtype=torch.int64, device=device),
        )

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Inputs:
        return cls(**state)
