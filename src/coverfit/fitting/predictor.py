"""The path from a table to raw bounds."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from coverfit.fitting.observed import Table
from coverfit.fitting.regressor import Base
from coverfit.learners.choose import shape_from_state, shape_state
from coverfit.learners.scaling import LabelScale
from coverfit.tables.encoding import Encoder

CELLS_AT_ONCE = 4_000_000


@dataclass(frozen=True)
class Predictor:
    """All that was learned from the fitted rows. It knows nothing of offsets."""

    encoder: Encoder
    scale: LabelScale
    shape: Any  # a `Shape`; with a base, its `predict` takes the base's predictions too
    base: Base | None = None

    def raw(self, table: Table) -> np.ndarray:
        """Raw bounds `(rows, ends, shares)`."""
        size = max(CELLS_AT_ONCE // max(len(self.encoder.columns), 20), 1)
        return np.concatenate(
            [self._raw(table[start : start + size]) for start in range(0, len(table), size)]
        )

    def precision(self, table: Table) -> float:
        """The relative rounding error of raw bounds. A user's regressor may compute in float32."""
        first = table[:1]
        guess = (
            np.zeros(1)
            if self.base is None
            else self.base.predict(first, self.encoder.transform(first.frame))
        )
        return float(np.finfo(guess.dtype).eps)

    def _raw(self, table: Table) -> np.ndarray:
        features = self.encoder.transform(table.frame)
        if self.base is None:
            return self.scale.raw(self.shape.predict(features))
        return self.scale.raw(
            self.shape.predict(features, self.scale.guess(self.base.predict(table, features)))
        )

    def state(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder.state(),
            "scale": asdict(self.scale),
            "shape": shape_state(self.shape),
            "base": None if self.base is None else self.base.state(self.encoder),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], learner: Any) -> Predictor:
        encoder = Encoder.from_state(state["encoder"])
        return cls(
            encoder,
            LabelScale(**state["scale"]),
            shape_from_state(state["shape"], learner),
            None if state["base"] is None else Base.from_state(state["base"], learner, encoder),
        )
