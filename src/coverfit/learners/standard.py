"""Numbers with mean 0 and spread 1, and nothing else done to them: a line stays a line."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from coverfit.tables.features import Features


@dataclass(frozen=True)
class Standard:
    means: np.ndarray  # (number columns,)
    spreads: np.ndarray  # infinite for a column that never varied, which is then ignored

    @classmethod
    def fit(cls, features: Features) -> Standard:
        means, spreads = np.zeros(features.numbers.shape[1]), np.full(features.numbers.shape[1], np.inf)
        for position, column in enumerate(features.numbers.T):
            known = column[~np.isnan(column)]
            if len(known) and known.min() < known.max():
                means[position], spreads[position] = known.mean(), known.std()
        return cls(means, spreads)

    def numbers(self, features: Features) -> np.ndarray:
        """`(rows, number columns)`, with the mean in place of a missing value."""
        return np.nan_to_num((features.numbers - self.means) / self.spreads, copy=False)

    def state(self) -> dict[str, Any]:
        return asdict(self)
