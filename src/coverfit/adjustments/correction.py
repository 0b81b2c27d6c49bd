"""How outcomes move a bound's centre and scale.

A row's centre `c` is a fixed line in its raw bounds. The corrected bound is

    c + shift(c, time) + scale * (raw + margin - c) - margin

`shift` is a ridge regression of the recent errors `label - c` on 1, `c` and the time. Several such
regressions forget at different rates, and each counts by how well it has predicted the batches so far. One of
them is always 0, so that little moves where nothing drifts. `scale` is the recent size of the errors that are
left, over their size in calibration.

There is one such state for all rows. Each group with a promise of its own has another, for what is left.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from coverfit.promise.arrays import entries
from coverfit.promise.margins import coarse
from coverfit.promise.rows import Rows

_STILL, _STEADY = 0, 1  # the regression that is always 0, and the one that the others fade to
JUDGING_HALF_LIFE = 1 / 2  # of the regressions' losses
WILD = 6.0  # usual errors; a wild label must not move the bound far


@dataclass(frozen=True)
class Tuning:
    """Chosen on the drift benchmarks. Times are in spans of the calibration rows."""

    half_lives: tuple[float, ...] = (2, 2, 1 / 2, 1 / 8, 1 / 32, 1 / 128, 2, 1 / 2, 1 / 8)  # by regression
    trends: tuple[int, ...] = (0, 0, 0, 0, 0, 0, 1, 1, 1)  # whether it has the time as a term
    penalties: tuple[float, ...] = (0.5, 1.0, 0.02)  # the ridge's, on the three terms
    fading: float = 4.0  # half-lives, after which a regression says little about a row
    sharpness: tuple[float, float] = (4.0, 30.0)  # its weight is its loss to minus this: few rows, and many
    rows_per_sharpness: float = 10.0
    scale_half_lives: tuple[float, ...] = (1 / 2, 1 / 8)  # the second corrects the first
    scale_doubt: float = 4.0  # shrinks a change of scale that few rows could show by chance
    scale_range: tuple[float, float] = (0.1, 100.0)
    least_slope: float = -0.9
    longest_trend: float = 2.0


@dataclass(frozen=True)
class Frame:
    """What the fit fixes for good: the regressions' terms, and each group's cell."""

    line: tuple[float, float]  # the centre's intercept and slope in the mean of a row's raw bounds
    centres: tuple[float, float]  # their mean and spread
    span: float
    usual_ratio: float  # of an error's size to `_reach`, in calibration
    keeps_order: bool  # the result never falls where the raw bounds rise
    cell_of: tuple[np.ndarray, ...]  # for each `by` column and group, with unseen groups last
    margins: np.ndarray  # (ends, shares): about what the offsets add, which is scaled with the rest


@dataclass(frozen=True)
class Correction:
    """Exponentially weighted least squares, with the regressions aggregated by their recent losses.

    Its size depends on the groups alone. Cells are numbered as the tracker's are.
    """

    tuning: Tuning
    frame: Frame
    now: float  # the latest time of an outcome
    error: float  # the recent mean size of an error
    products: np.ndarray  # (cells, regressions, 3, 4): sums of the terms times the terms and the error
    losses: np.ndarray  # (cells, regressions + 1), with the weight behind them last
    sizes: np.ndarray  # (cells, half-lives, 3): sums of the errors' sizes, their reach, and the weights

    @classmethod
    def start(
        cls, fitted: Rows, own: Sequence[np.ndarray], span: float, now: float, *, keeps_order: bool
    ) -> Correction:
        """No correction yet. `fitted` are rows of the fit with their raw bounds, and labels on that scale."""
        middles = _middles(fitted.bounds)
        labels = np.clip(fitted.labels, *np.quantile(fitted.labels, [0.001, 0.999]))
        varies = middles.std() > 1e-6 * labels.std()
        slope = float(np.clip(np.cov(middles, labels)[0, 1] / middles.var(ddof=1), 0, 1.5)) if varies else 0.0
        intercept = float(labels.mean() - slope * middles.mean())
        error = float(np.abs(labels - intercept - slope * middles).mean())
        starts = np.cumsum([0, *(len(each) + 1 for each in own)])
        cell_of = tuple(
            start + np.r_[np.where(each, np.arange(len(each)), len(each)), len(each)]
            for start, each in zip(starts, own, strict=False)
        )
        centres = float(labels.mean()), max(slope * float(middles.std()), error, 1e-300)
        frame = Frame(
            (intercept, slope), centres, span, 0.0, keeps_order, cell_of, np.zeros(fitted.bounds.shape[1:])
        )
        tuning, cells = Tuning(), starts[-1] + 1
        products, losses = (
            np.zeros((cells, len(tuning.trends), 3, 4)),
            np.zeros((cells, len(tuning.trends) + 1)),
        )
        return cls(
            tuning, frame, now, error, products, losses, np.zeros((cells, len(tuning.scale_half_lives), 3))
        )

    def __call__(self, raw: np.ndarray, groups: np.ndarray | None, times: np.ndarray) -> np.ndarray:
        """Corrected raw bounds. A missing time counts as now. An export traces this."""
        frame, centres, ahead = self.frame, self._centres(raw), self._ahead(times)
        terms: Any = sum(self._mixed(cells, ahead) for cells in self._cells(groups))
        slope, scale = (
            np.maximum(terms[:, 1] / frame.centres[1], self.tuning.least_slope),
            self.scale(groups, times),
        )
        scale = np.minimum(scale, 1 + slope) if frame.keeps_order else scale
        shift = terms[:, 0] + slope * (centres - frame.centres[0]) + terms[:, 2] * ahead
        distances = raw + frame.margins - centres[:, None, None]
        return raw + shift[:, None, None] + (scale - 1)[:, None, None] * distances

    def scale(self, groups: np.ndarray | None, times: np.ndarray) -> np.ndarray:
        """The recent size of each row's errors, over their size in calibration."""
        scale = math.prod(entries(self._scales, cells) for cells in self._cells(groups))
        return 1 + (scale - 1) * self._fading(self._ahead(times), self.tuning.scale_half_lives[0])

    def after(
        self, rows: Rows, times: np.ndarray, resolution: np.ndarray, answered: float = 0.0
    ) -> Correction:
        """The state after a batch with uncorrected raw bounds, and labels on their scale.

        Each row's error is rounded to its `resolution`. The `answered` part of their median is no noise.
        """
        span, tuning, half_lives = self.frame.span, self.tuning, np.array(self.tuning.half_lives)
        # One mistyped year must not make every other outcome ancient.
        times = np.minimum(times, np.median(times) + 2 * span)
        now = float(times.max()) if not self.now - 20 * span < times.max() < self.now else self.now
        products, losses, sizes = self._aged(max(now - self.now, 0) / span)
        centres, ahead, ages = self._centres(rows.bounds), self._ahead(times), (now - times) / span
        weights = np.ones(len(times)) if rows.weights is None else rows.weights / rows.weights.mean()
        before, fading = self._terms(centres, ahead), self._fading(ahead[:, None], half_lives)
        terms = np.column_stack([before[:, :2], -np.minimum(ages, 4 * tuning.longest_trend)])

        def sums(cells: np.ndarray, values: np.ndarray, half_life: float = np.inf) -> np.ndarray:
            weighted = (weights * 0.5 ** (ages / half_life))[:, None] * values
            return np.column_stack([np.bincount(cells, column, len(losses)) for column in weighted.T])

        left, expected, error = rows.labels - centres, self._reach(rows.bounds, centres), self.error
        for stage, cells in enumerate(self._cells(rows.groups)):  # each fits what those before it leave
            cells, ones = np.zeros(len(times), np.int64) + cells, np.ones(len(times))
            errors = left - (self._mixed(cells, ahead) * before).sum(1)
            middle = np.median(errors) if len(errors) > 4 else 0.0
            tamed = middle + np.clip(errors - middle, -WILD * self.error, WILD * self.error)
            tamed = tamed if stage else coarse(tamed, np.clip(resolution, self.error / 100, self.error / 2))
            left = left + tamed - errors
            alone = np.einsum("rkt,rt->rk", self._coefficients[cells], before)
            misses = left[:, None] - (fading * alone + (1 - fading) * alone[:, [_STEADY]])
            losses += sums(cells, np.column_stack([misses**2, ones]))
            outer = (terms[:, :, None] * np.column_stack([terms, left])[:, None]).reshape(len(left), -1)
            for index, half_life in enumerate(half_lives):
                products[:, index] += sums(cells, outer, half_life).reshape(-1, 3, 4)
            noise = np.abs(tamed - answered * np.median(tamed))
            for index, half_life in enumerate(tuning.scale_half_lives):
                sizes[:, index] += sums(cells, np.column_stack([noise, expected, ones]), half_life)
            if not stage:
                error += min(len(left) / 30, 0.5) * (float(noise.mean()) - error)
                expected = expected * self._scales[-1]
            left = tamed
        return replace(self, now=now, error=error, products=products, losses=losses, sizes=sizes)

    def _aged(self, passed: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The products, losses and sizes so many spans later, with the time counted from then."""
        moved = np.array([[1, 0, 0], [0, 1, 0], [-passed, 0, 1]])
        products = moved @ np.concatenate([self.products[..., :3] @ moved.T, self.products[..., 3:]], -1)
        return (
            products * (0.5 ** (passed / np.array(self.tuning.half_lives)))[:, None, None],
            self.losses * 0.5 ** min(passed / JUDGING_HALF_LIFE, 1),
            self.sizes * (0.5 ** (passed / np.array(self.tuning.scale_half_lives)))[:, None],
        )

    def ratio_of(self, rows: Rows, corrected: np.ndarray) -> float:
        """The `usual_ratio` of rows that were `corrected` without a scale."""
        centres = self._centres(rows.bounds)
        errors = np.abs(rows.labels - centres - _middles(corrected - rows.bounds))
        return float(
            np.minimum(errors, WILD * errors.mean()).sum()
            / max(self._reach(rows.bounds, centres).sum(), 1e-300)
        )

    @cached_property
    def _coefficients(self) -> np.ndarray:
        """`(cells, regressions, 3)`."""
        trends = np.array(self.tuning.trends)
        used = np.column_stack([np.ones((len(trends), 2)), trends])
        used[_STILL] = 0
        gram = self.products[..., :3] * used[:, :, None] * used[:, None] + np.diag(self.tuning.penalties)
        return np.linalg.solve(gram, (self.products[..., 3] * used)[..., None])[..., 0]

    @cached_property
    def _weights(self) -> np.ndarray:
        """`(cells, regressions)`, with sums of 1."""
        losses, rows = self.losses[:, :-1] + 1e-300, self.losses[:, -1:]
        sharpness = np.clip(rows / self.tuning.rows_per_sharpness, *self.tuning.sharpness)
        weights = (losses.min(1, keepdims=True) / losses) ** sharpness
        return weights / weights.sum(1, keepdims=True)

    @cached_property
    def _scales(self) -> np.ndarray:
        logarithm = np.zeros(len(self.sizes))
        for found, expected, rows in self.sizes.transpose(1, 2, 0):
            usual = expected * self.frame.usual_ratio
            ratio = np.divide(found, usual, out=np.ones(len(rows)), where=usual > 0)
            change = np.log(np.clip(ratio, *self.tuning.scale_range)) - logarithm
            logarithm += change * change**2 / (change**2 + self.tuning.scale_doubt / (rows + 1e-9))
        return np.exp(logarithm)

    def _cells(self, groups: Any) -> list[Any]:
        """Each row's cell: that of all rows, then one for each `by` column."""
        by_column = (entries(table, groups[:, column]) for column, table in enumerate(self.frame.cell_of))
        return [len(self.losses) - 1, *by_column]

    def _mixed(self, cells: Any, ahead: np.ndarray) -> np.ndarray:
        """Each row's coefficients, `(rows, 3)`."""
        steady, half_lives = self._coefficients[:, _STEADY], np.array(self.tuning.half_lives)
        apart = (self._coefficients - steady[:, None]) * self._weights[:, :, None]
        fading = np.where(np.arange(len(half_lives)) == _STILL, 1.0, self._fading(ahead[:, None], half_lives))
        return entries(steady, cells) + (fading[:, :, None] * entries(apart, cells)).sum(1)

    def _centres(self, raw: np.ndarray) -> np.ndarray:
        return self.frame.line[0] + self.frame.line[1] * _middles(raw)

    def _ahead(self, times: np.ndarray) -> np.ndarray:
        spans = np.where(np.isnan(times), 0.0, (times - self.now) / self.frame.span)
        return np.clip(spans, -self.tuning.longest_trend, self.tuning.longest_trend)

    def _fading(self, ahead: np.ndarray, half_life: Any) -> np.ndarray:
        steps = np.maximum(ahead, 0) / (self.tuning.fading * half_life)
        return 1 / (1 + steps * steps)

    def _terms(self, centres: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        mean, spread = self.frame.centres
        return np.column_stack([np.ones(len(ahead)), (centres - mean) / spread, ahead])

    def _reach(self, raw: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """How large an error the model expects of each row, up to a factor."""
        distances = raw[:, :, -1] + self.frame.margins[:, -1] - centres[:, None]
        return np.abs(distances).mean(1) + 0.05 * self.frame.centres[1]


def _middles(raw: np.ndarray) -> np.ndarray:
    return raw.mean(2).mean(1)
