"""Adjustments that no fit makes any more, and that files of format 2 hold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from coverfit.adjustments.adjustment import Adjustment, Inputs
from coverfit.wording import setting


@dataclass(frozen=True)
class Drift(Adjustment):
    """The labels move along this date column, and the model was not told that it orders the rows."""

    column: str
    last: float  # in seconds: about the latest fitted date

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def refused(self, rows: Inputs) -> np.ndarray:
        """A few later rows among many are only the edge of a random split."""
        votes = np.where(rows.column(self.column) > self.last, 1.0, -1.0)
        return 0 * votes + votes.sum(0, keepdims=True) > 0

    def refusal(self, row: int) -> str:
        return (
            f"These rows are later by {self.column!r} than all fitted ones, and the labels drift along it, "
            "so the bounds would cover far less than promised. Fit again with "
            f"{setting('time', self.column)}."
        )
