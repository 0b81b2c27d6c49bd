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

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from coverfit.promise.margins import coarse
from coverfit.promise.rows import Rows

# For each regression: its half-life in spans of the calibration rows, and whether it follows a trend.
HALF_LIVES = np.array([2, 2, 1 / 2, 1 / 8, 1 / 32, 1 / 128, 2, 1 / 2, 1 / 8])
TRENDS = np.array([0, 0, 0, 0, 0, 0, 1, 1, 1])
_STILL, _STEADY = 0, 1  # the regression that is always 0, and the one that the others fade to
PRIOR_ROWS = (0.5, 1.0, 0.02)  # the ridge's penalties on the three terms
FADING = 4.0  # half-lives, after which a regression says little about a row
JUDGING_HALF_LIFE = 1 / 2
SHARPNESS = (
    4.0,
    30.0,
)  # a regression counts by its loss to this negative power: with few rows, and with many
SCALE_HALF_LIVES = np.array([1 / 2, 1 / 8])  # the second corrects the first
SCALE_DOUBT = 4.0
WILD = 6.0  # usual errors; a wild label must not move the bound far
LONGEST_TREND = 2.0  # spans


@dataclass(frozen=True)
class Correction:
    """Its size depends on the groups alone. Cells are numbered as the tracker's are."""

    line: tuple[float, float]  # the centre's intercept and slope in the mean of a row's raw bounds
    centres: tuple[float, float]  # their mean and spread
    span: float
    now: float  # the latest time of an outcome
    usual_ratio: float  # of an error's size to `reach`, in calibration
    error: float  # the recent mean size of an error
    keeps_order: bool  # the result never falls where the raw bounds rise
    cell_of: tuple[np.ndarray, ...]  # for each `by` column and group, with unseen groups last
    margins: np.ndarray  # (ends, shares): about what the offsets add, which is scaled with the rest
    products: np.ndarray  # (cells, regressions, 3, 4): sums of the terms times the terms and the error
    losses: np.ndarray  # (cells, regressions + 1), with the weight behind them last
    sizes: np.ndarray  # (cells, half-lives, 3): sums of the errors' sizes, their reach, and the weights

    @classmethod
    def start(
        cls, fitted: Rows, own: Sequence[np.ndarray], span: float, now: float, *, keeps_order: bool
    ) -> Correction:
        """No correction yet. `fitted` are rows of the fit with their raw bounds, and labels on that scale."""
        middles, labels = (
            _middles(fitted.bounds),
            np.clip(fitted.labels, *np.quantile(fitted.labels, [0.001, 0.999])),
        )
        varies = middles.std() > 1e-6 * labels.std()
        slope = float(np.clip(np.cov(middles, labels)[0, 1] / middles.var(ddof=1), 0, 1.5)) if varies else 0.0
        intercept = float(labels.mean() - slope * middles.mean())
        error = float(np.abs(labels - intercept - slope * middles).mean())
        starts = np.cumsum([0, *(len(each) + 1 for each in own)])
        cell_of = tuple(
            start + np.r_[np.where(each, np.arange(len(each)), len(each)), len(each)]
            for start, each in zip(starts, own, strict=False)
        )
        cells, count = starts[-1] + 1, len(HALF_LIVES)
        centres = float(labels.mean()), max(slope * float(middles.std()), error, 1e-300)
        empty = (
            np.zeros((cells, count, 3, 4)),
            np.zeros((cells, count + 1)),
            np.zeros((cells, len(SCALE_HALF_LIVES), 3)),
        )
        return cls(
            (intercept, slope),
            centres,
            span,
            now,
            0.0,
            error,
            keeps_order,
            cell_of,
            np.zeros(fitted.bounds.shape[1:]),
            *empty,
        )

    def __call__(self, raw: np.ndarray, groups: np.ndarray | None, times: np.ndarray) -> np.ndarray:
        """Corrected raw bounds. A missing time counts as now. An export traces this."""
        centres, ahead = self._centres(raw), self._ahead(times)
        terms, scale = 0.0, 1.0
        for cells in self._cells(groups):
            terms, scale = terms + self._mixed(cells, ahead), scale * _of(self._scales, cells)
        return self._moved(
            raw,
            centres,
            ahead,
            cast(np.ndarray, terms),
            1 + (scale - 1) * _fading(ahead, SCALE_HALF_LIVES[0]),
        )

    def after(self, rows: Rows, times: np.ndarray) -> Correction:
        """The state after a batch with uncorrected raw bounds, and labels on their scale."""
        # One mistyped year must not make every other outcome ancient.
        times = np.minimum(times, np.median(times) + 2 * self.span)
        now = float(times.max()) if not self.now - 20 * self.span < times.max() < self.now else self.now
        passed, ages = max(now - self.now, 0) / self.span, (now - times) / self.span
        centres, ahead = self._centres(rows.bounds), self._ahead(times)
        weights = np.ones(len(times)) if rows.weights is None else rows.weights / rows.weights.mean()
        before = self._terms(centres, ahead)
        terms = np.column_stack([before[:, :2], -np.minimum(ages, LONGEST_TREND * 4)])
        moved = np.array(
            [[1, 0, 0], [0, 1, 0], [-passed, 0, 1]]
        )  # the terms of earlier rows, as seen from now
        products = (
            moved
            @ np.concatenate([self.products[..., :3] @ moved.T, self.products[..., 3:]], -1)
            * (0.5 ** (passed / HALF_LIVES))[:, None, None]
        )
        losses, sizes = (
            self.losses * 0.5 ** min(passed / JUDGING_HALF_LIFE, 1),
            self.sizes * (0.5 ** (passed / SCALE_HALF_LIVES))[:, None],
        )
        left, expected = rows.labels - centres, self._reach(rows.bounds, centres)
        error = self.error
        for stage, cells in enumerate(self._cells(rows.groups)):
            cells = np.zeros(len(times), np.int64) + cells
            errors = left - (self._mixed(cells, ahead) * before).sum(1)
            middle = np.median(errors) if len(errors) > 4 else 0.0
            tamed = middle + np.clip(errors - middle, -WILD * self.error, WILD * self.error)
            tamed = tamed if stage else coarse(tamed, self.error / 2)
            left = left + tamed - errors
            alone = np.einsum("rkt,rt->rk", self._coefficients[cells], before)
            fading = _fading(ahead[:, None], HALF_LIVES)
            misses = left[:, None] - (fading * alone + (1 - fading) * alone[:, [_STEADY]])
            losses = losses + _sums(
                cells, weights[:, None] * np.column_stack([misses**2, np.ones(len(left))]), len(losses)
            )
            outer = (terms[:, :, None] * np.column_stack([terms, left])[:, None]).reshape(len(left), -1)
            for index, half_life in enumerate(HALF_LIVES):
                products[:, index] += _sums(
                    cells, (weights * 0.5 ** (ages / half_life))[:, None] * outer, len(losses)
                ).reshape(-1, 3, 4)
            observed = np.column_stack([np.abs(tamed), expected, np.ones(len(left))])
            for index, half_life in enumerate(SCALE_HALF_LIVES):
                sizes[:, index] += _sums(
                    cells, (weights * 0.5 ** (ages / half_life))[:, None] * observed, len(sizes)
                )
            if not stage:
                error += min(len(left) / 30, 0.5) * (float(np.abs(tamed).mean()) - error)
                expected = expected * self._scales[-1]
            left = tamed
        return replace(self, now=now, error=error, products=products, losses=losses, sizes=sizes)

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
        used = (
            np.column_stack([np.ones((len(TRENDS), 2)), TRENDS]) * (np.arange(len(TRENDS)) != _STILL)[:, None]
        )
        gram = self.products[..., :3] * used[:, :, None] * used[:, None] + np.diag(PRIOR_ROWS)
        return np.linalg.solve(gram, (self.products[..., 3] * used)[..., None])[..., 0]

    @cached_property
    def _trust(self) -> np.ndarray:
        """`(cells, regressions)`, with sums of 1."""
        losses, rows = self.losses[:, :-1] + 1e-300, self.losses[:, -1:]
        trust = (losses.min(1, keepdims=True) / losses) ** np.clip(rows / 10, *SHARPNESS)
        return trust / trust.sum(1, keepdims=True)

    @cached_property
    def _scales(self) -> np.ndarray:
        logarithm = np.zeros(len(self.sizes))
        for found, expected, rows in self.sizes.transpose(1, 2, 0):
            usual = expected * self.usual_ratio
            change = (
                np.log(np.clip(np.divide(found, usual, out=np.ones(len(rows)), where=usual > 0), 0.1, 100))
                - logarithm
            )
            # A change that few rows could show by chance hardly counts.
            logarithm += change * change**2 / (change**2 + SCALE_DOUBT / (rows + 1e-9))
        return np.exp(logarithm)

    def _cells(self, groups: np.ndarray | None) -> list[Any]:
        """Each row's cell: that of all rows, then one for each `by` column."""
        return [
            len(self.losses) - 1,
            *(_of(table, cast(np.ndarray, groups)[:, column]) for column, table in enumerate(self.cell_of)),
        ]

    def _mixed(self, cells: Any, ahead: np.ndarray) -> np.ndarray:
        """Each row's coefficients, `(rows, 3)`."""
        steady = self._coefficients[:, _STEADY]
        apart = (self._coefficients - steady[:, None]) * self._trust[:, :, None]
        fading = np.where(np.arange(len(HALF_LIVES)) == _STILL, 1.0, _fading(ahead[:, None], HALF_LIVES))
        return _of(steady, cells) + (fading[:, :, None] * _of(apart, cells)).sum(1)

    def _moved(
        self, raw: np.ndarray, centres: np.ndarray, ahead: np.ndarray, terms: np.ndarray, scale: Any
    ) -> np.ndarray:
        slope = np.maximum(terms[:, 1] / self.centres[1], -0.9)
        scale = np.minimum(scale, 1 + slope) if self.keeps_order else scale
        shift = terms[:, 0] + slope * (centres - self.centres[0]) + terms[:, 2] * ahead
        return (
            raw
            + shift[:, None, None]
            + (scale - 1)[:, None, None] * (raw + self.margins - centres[:, None, None])
        )

    def _centres(self, raw: np.ndarray) -> np.ndarray:
        return self.line[0] + self.line[1] * _middles(raw)

    def _ahead(self, times: np.ndarray) -> np.ndarray:
        return np.clip(
            np.where(np.isnan(times), 0.0, (times - self.now) / self.span), -LONGEST_TREND, LONGEST_TREND
        )

    def _terms(self, centres: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(ahead)), (centres - self.centres[0]) / self.centres[1], ahead])

    def _reach(self, raw: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """How large an error the model expects of each row, up to a factor."""
        return np.abs(raw[:, :, -1] + self.margins[:, -1] - centres[:, None]).mean(1) + 0.05 * self.centres[1]


def _middles(raw: np.ndarray) -> np.ndarray:
    return raw.mean(2).mean(1)


def _fading(ahead: np.ndarray, half_life: Any) -> np.ndarray:
    steps = np.maximum(ahead, 0) / (FADING * half_life)
    return 1 / (1 + steps * steps)


def _of(table: np.ndarray, positions: Any) -> Any:
    """`table[positions]`, also for positions that an export traces."""
    return (positions.tape.constant(table) if hasattr(positions, "tape") else table)[positions]


def _sums(cells: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    return np.column_stack([np.bincount(cells, column, count) for column in values.T])
