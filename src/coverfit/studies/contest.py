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
    ours = trials[OURS].losses()
    scores = {
        name: trial.scores(name, _gaps(trial.losses(), ours, without[name], without[OURS]))
        for name, trial in trials.items()
    }
    return [
        Contest(share, {name: found[position] for name, found in scores.items()})
        for position, share in enumerate(models[OURS].shares)
    ]


def _gaps(theirs: np.ndarray, ours: np.ndarray, their_parts: np.ndarray, our_parts: np.ndarray) -> np.ndarray:
    """The gap and its range `(3, shares)`. The parts are the losses without each block."""
    freedom = len(our_parts) - 1
    reach = special.stdtrit(freedom, 1 - RISK / 2) * np.sqrt(freedom) * np.array([[0], [-1], [1]])
    # Two methods with the same bounds still differ by the margin that an offset leaves for rounding.
    noise = 1e-6 * np.sign(reach)
    if min(their_parts.min(), our_parts.min()) <= 0:
        return theirs - ours + reach * (their_parts - our_parts).std(0) + noise * np.abs(ours)
    # A large loss also varies a lot, which would hide even a threefold gap. Ratios are free of that.
    return theirs * np.exp(reach * np.log(their_parts / our_parts).std(0) + noise) - ours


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
        bounds = at_equal_coverage(self.model.promise, self.model.shares, self.raw, self.test)
        # Where bounds sit on the labels, as on mostly zero ones, rounding noise must not pick the winner.
        labels, scale = self.test.labels[:, None, None], self.model.predictor.scale
        noise = 1e-9 * (labels if scale.logarithmic else scale.spread)
        return np.where(np.abs(bounds - labels) <= noise, labels, bounds)

    def losses(self) -> np.ndarray:
        return self._mean(self.loss.on_arrays(self.shifted(), self.test.labels))

    def scores(self, method: str, gaps: np.ndarray) -> list[Score]:
        promise, labels, shifted = self.model.promise, self.test.labels, self.shifted()
        coverage = self._mean(covers(promise, self.model.bounds(self.test.table), labels))
        covered, losses = covers(promise, shifted, labels), self.losses()
        weights = np.ones(len(labels)) if self.test.weights is None else self.test.weights
        return [
            Score(
                method=method,
                loss=float(losses[share]),
                room=room_of(promise, shifted[:, :, share], labels, covered[:, share], weights) or 0.0,
                coverage=float(coverage[share]),
                shifted_coverage=float(self._mean(covered[:, share])),
                gap=gap,
                gap_low=low,
                gap_high=high,
            )
            for share, (gap, low, high) in enumerate(gaps.T.tolist())
        ]

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=self.test.weights)
