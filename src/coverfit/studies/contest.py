"""Several models on the same unseen rows: their losses at equal coverage, and whether the gaps are chance."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from coverfit.evaluation.coverage import RISK
from coverfit.evaluation.measuring import room_of
from coverfit.fitting.model import Model
from coverfit.fitting.observed import Observed
from coverfit.fitting.scoring import at_equal_coverage
from coverfit.nn.losses import Loss
from coverfit.promise.bounds import covers

OURS = "coverfit"


@dataclass(frozen=True)
class Score:
    """One method at one share, on the test rows."""

    method: str
    loss: float  # at equal coverage
    room: float  # at equal coverage: the median width, or the median distance from covered outcomes
    coverage: float  # as calibrated, before the shift to equal coverage
    shifted_coverage: float  # above the share only where ties force it
    gap: float  # this loss minus coverfit's
    gap_low: float  # the gap's range, with 95% confidence
    gap_high: float

    @property
    def standing(self) -> str:
        """One of "better" and "worse" than coverfit, and "within chance"."""
        return "worse" if self.gap_low > 0 else "better" if self.gap_high < 0 else "within chance"


@dataclass(frozen=True)
class Contest:
    share: float
    scores: dict[str, Score]  # by method, coverfit first

    @property
    def ours(self) -> Score:
        return self.scores[OURS]

    @property
    def baselines(self) -> list[Score]:
        """From the least loss to the most."""
        return sorted(
            (score for score in self.scores.values() if score.method != OURS), key=lambda one: one.loss
        )

    @property
    def winner(self) -> str | None:
        """The best baseline that clearly beats coverfit, coverfit if it clearly beats all, or else None."""
        if better := [score.method for score in self.baselines if score.standing == "better"]:
            return better[0]
        return OURS if all(score.standing == "worse" for score in self.baselines) else None


def contests(models: Mapping[str, Model], loss: Loss, test: Observed, blocks: np.ndarray) -> list[Contest]:
    """One for each share. `blocks` codes the rows from 0; rows that may err together share a block.

    The range of a gap comes from leaving out each block in turn and shifting anew (the jackknife), so it
    allows for the shift, for neighbours in time, and for a loss that is not a mean over rows.
    """
    trials = {name: _Trial.of(model, loss, test) for name, model in models.items()}
    count = int(blocks.max()) + 1
    without = {
        name: np.array([trial.among(np.flatnonzero(blocks != block)).losses() for block in range(count)])
        for name, trial in trials.items()
    }
    reach = special.stdtrit(count - 1, 1 - RISK / 2) * np.sqrt(count - 1)
    ours = trials[OURS].losses()
    scores = {
        name: trial.scores(name, ours, reach * (without[name] - without[OURS]).std(0))
        for name, trial in trials.items()
    }
    return [
        Contest(share, {name: found[position] for name, found in scores.items()})
        for position, share in enumerate(models[OURS].shares)
    ]


@dataclass(frozen=True)
class _Trial:
    model: Model
    loss: Loss
    test: Observed
    raw: np.ndarray  # with each group's offset

    @classmethod
    def of(cls, model: Model, loss: Loss, test: Observed) -> _Trial:
        offsets = model.offsets.of_rows(model.groups.codes(test.table.frame))
        raw = model.predictor.raw(test.table) + np.array(model.promise.signs)[:, None] * offsets[:, None]
        return cls(model, loss, test, raw)

    def among(self, rows: np.ndarray) -> _Trial:
        return replace(self, test=self.test[rows], raw=self.raw[rows])

    def shifted(self) -> np.ndarray:
        return at_equal_coverage(self.model.promise, self.model.shares, self.raw, self.test)

    def losses(self) -> np.ndarray:
        return self._mean(self.loss.on_arrays(self.shifted(), self.test.labels))

    def scores(self, method: str, ours: np.ndarray, margins: np.ndarray) -> list[Score]:
        promise, labels, shifted = self.model.promise, self.test.labels, self.shifted()
        coverage = self._mean(covers(promise, self.model.bounds(self.test.table), labels))
        covered, losses = covers(promise, shifted, labels), self.losses()
        weights = np.ones(len(labels)) if self.test.weights is None else self.test.weights
        # Two methods with the same bounds differ by the margin that an offset leaves for rounding.
        margins = margins + 1e-6 * np.abs(ours)
        return [
            Score(
                method=method,
                loss=float(losses[share]),
                room=room_of(promise, shifted[:, :, share], labels, covered[:, share], weights) or 0.0,
                coverage=float(coverage[share]),
                shifted_coverage=float(self._mean(covered[:, share])),
                gap=float(gap),
                gap_low=float(gap - margins[share]),
                gap_high=float(gap + margins[share]),
            )
            for share, gap in enumerate(losses - ours)
        ]

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=self.test.weights)
