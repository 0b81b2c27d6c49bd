"""Encoded features: all that a learner sees of a table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Features:
    numbers: np.ndarray  # (rows, number columns) float64 in their own units; NaN where missing
    categories: np.ndarray  # (rows, text columns) int32; 0 stands for a rare or unseen value
    cardinalities: tuple[int, ...]  # per text column, one more than its largest code

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray | slice) -> Features:
        return Features(self.numbers[rows], self.categories[rows], self.cardinalities)
