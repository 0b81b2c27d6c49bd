"""What a model with a time column keeps beside its offsets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.evaluation.clustering import clustering_by_length
from coverfit.fitting.ledger import Ledger
from coverfit.promise.bounds import covers, finish
from coverfit.promise.calibration import Calibration
from coverfit.promise.rows import Rows
from coverfit.promise.tracking import Tracker


@dataclass(frozen=True)
class History:
    tracker: Tracker
    ledger: Ledger
    clustering: np.ndarray  # of the calibration rows' misses; see `clustering_by_length`

    @classmethod
    def start(cls, calibration: Calibration, rows: Rows, times: np.ndarray) -> History:
        """From the calibration rows, with their raw bounds and their times."""
        promise = calibration.targets.promise
        bounds = finish(promise, rows.bounds, calibration.offsets.of_rows(rows.groups))
        missed = ~covers(promise, bounds, rows.labels)[np.argsort(times, kind="stable")]
        return cls(
            Tracker.start(calibration, rows), Ledger.start(float(times.max())), clustering_by_length(missed)
        )

    def state(self) -> dict[str, Any]:
        return {"tracker": self.tracker.state(), "ledger": self.ledger.state(), "clustering": self.clustering}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> History:
        return cls(Tracker.from_state(state["tracker"]), Ledger(**state["ledger"]), state["clustering"])
