"""How outcomes move a bound's centre and scale.

A row's centre `c` is a fixed line in its raw bounds. The corrected bound is

    c + shift(c, time) + scale * distance - margin,    where distance = raw + margin - c

`shift` is a ridge regression of the recent errors `label - c` on 1, `c` and the time. Several such
regressions forget at different rates, and each counts by how well it has predicted the batches so far. One of
them is always 0, so that little moves where nothing drifts.

`scale` is the recent size of the errors that are left, over their size in calibration. Several scales forget
at different rates too, and each counts by the likelihood that it gave the batches. Each also has a twin that
gives every row the usual distance, which takes over where a row's own no longer tells the size of its error.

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
_STEADY_DEPTH = 2  # of the scale that the others fade to
JUDGING_HALF_LIFE = 1 / 2  # of the regressions' and scales' losses
QUICK_BATCHES = 4  # the least half-life of the scales beyond the steady one
WILD = 6.0  # usual errors; a wild label must not move the bound far


@dataclass(frozen=True)
class Tuning:
    """Chosen on the drift benchmarks. Times are in spans of the calibration rows."""

    half_lives: tuple[float, ...] = (2, 2, 1 / 2, 1 / 8, 1 / 32, 1 / 128, 2, 1 / 2, 1 / 8)  # by regression
    trends: tuple[int, ...] = (0, 0, 0, 0, 0, 0, 1, 1, 1)  # whether it has the time as a term
    penalties: tuple[float, ...] = (0.15, 0.6, 0.02)  # the ridge's, on the three terms
    fading: float = 4.0  # half-lives, after which a regression says little about a row
    sharpness: tuple[float, float] = (4.0, 30.0)  # its weight is its loss to minus this: few rows, and many
    rows_per_sharpness: float = 10.0
    scale_half_lives: tuple[float, ...] = (1 / 2, 1 / 8, 1 / 32, 1 / 128)  # each corrects the one before
    scale_depths: tuple[int, ...] = (1, 2, 3, 4)  # by scale: how many of those it takes in
    scale_doubt: float = 1.0  # shrinks a change of scale that few rows could show by chance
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
    usual_distances: np.ndarray | None = None  # (ends, shares); None if each row keeps its own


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
    scale_losses: np.ndarray  # (cells, scales + their twins + 1), with the weight last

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
        regressions, scales = len(tuning.trends), 2 * len(tuning.scale_depths)
        shapes = (regressions, 3, 4), (regressions + 1,), (len(tuning.scale_half_lives), 3), (scales + 1,)
        return cls(tuning, frame, now, error, *(np.zeros((cells, *shape)) for shape in shapes))

    def __call__(self, raw: np.ndarray, groups: np.ndarray | None, times: np.ndarray) -> np.ndarray:
        """Corrected raw bounds. A missing time counts as now. An export traces this."""
        frame, centres, ahead = self.frame, self._centres(raw), self._ahead(times)
        terms: Any = sum(self._mixed(cells, ahead) for cells in self._cells(groups))
        slope = np.maximum(terms[:, 1] / frame.centres[1], self.tuning.least_slope)
        scale = self._scale(groups, ahead)
        scale = np.minimum(scale, 1 + slope) if frame.keeps_order else scale
        shift = terms[:, 0] + slope * (centres - frame.centres[0]) + terms[:, 2] * ahead
        distances = self._evened(self._distances(raw, centres))
        return (centres + shift)[:, None, None] + scale[:, None, None] * distances - frame.margins

    def scale(self, groups: np.ndarray | None, times: np.ndarray) -> np.ndarray:
        """The recent size of each row's errors, over their size in calibration."""
        return self._scale(groups, self._ahead(times))

    @cached_property
    def present_scale(self) -> float:
        """That of all rows."""
        return float(self._mixed_scale(-1, np.zeros(1))[0])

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
        products, losses, sizes, scale_losses = self._aged(passed := max(now - self.now, 0) / span)
        centres, ahead, ages = self._centres(rows.bounds), self._ahead(times), (now - times) / span
        weights = np.ones(len(times)) if rows.weights is None else rows.weights / rows.weights.mean()
        before, fading = self._terms(centres, ahead), self._fading(ahead[:, None], half_lives)
        terms = np.column_stack([before[:, :2], -np.minimum(ages, 4 * tuning.longest_trend)])

        def sums(cells: Any, values: np.ndarray, half_life: float = np.inf) -> np.ndarray:
            """`(cells, columns)`."""
            decayed = weights * np.exp2(-ages / half_life)
            if not isinstance(cells, int):
                return np.column_stack(
                    [np.bincount(cells, decayed * column, len(losses)) for column in values.T]
                )
            found = np.zeros((len(losses), values.shape[1]))
            found[cells] = decayed @ values
            return found

        distances, ones = self._distances(rows.bounds, centres), np.ones(len(times))
        left, expected, error = rows.labels - centres, self._reach(distances), self.error
        for stage, cells in enumerate(self._cells(rows.groups)):  # each fits what those before it leave
            errors = left - (self._mixed(cells, ahead) * before).sum(1)
            middle = np.median(errors) if len(errors) > 4 else 0.0
            tamed = middle + np.clip(errors - middle, -WILD * self.error, WILD * self.error)
            tamed = tamed if stage else coarse(tamed, np.clip(resolution, self.error / 100, self.error / 2))
            left = left + tamed - errors
            alone = np.einsum("...kt,...t->...k", self._coefficients[cells], before)
            misses = left[:, None] - (fading * alone + (1 - fading) * alone[:, [_STEADY]])
            losses += sums(cells, np.column_stack([misses**2, ones]))
            outer = (terms[:, :, None] * np.column_stack([terms, left])[:, None]).reshape(len(left), -1)
            for index, half_life in enumerate(half_lives):
                products[:, index] += sums(cells, outer, half_life).reshape(-1, 3, 4)
            noise = np.abs(tamed - answered * np.median(tamed))
            for index, half_life in enumerate(self._scale_half_lives(passed)):
                sizes[:, index] += sums(cells, np.column_stack([noise, expected, ones]), half_life)
            if self.frame.usual_ratio:
                reaches = self.frame.usual_ratio * np.column_stack([expected, self._usual_reach * ones])
                foreseen = reaches.repeat(len(tuning.scale_depths), 1) * self._faded_scales(cells, ahead)
                # Minus the log-likelihood of a Laplace law, less a term that all scales share.
                surprises = np.log(foreseen / foreseen[:, :1]) + noise[:, None] / foreseen
                scale_losses += sums(cells, np.column_stack([surprises, ones]))
            if not stage:
                error += min(len(left) / 30, 0.5) * (float(noise.mean()) - error)
                expected = self._reach(self._evened(distances)) * self._mixed_scale(cells, ahead)
            left = tamed
        return Correction(tuning, self.frame, now, error, products, losses, sizes, scale_losses)

    def _aged(self, passed: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The sums so many spans later, with the time counted from then."""
        moved = np.array([[1, 0, 0], [0, 1, 0], [-passed, 0, 1]])
        products = moved @ np.concatenate([self.products[..., :3] @ moved.T, self.products[..., 3:]], -1)
        kept = 0.5 ** min(passed / JUDGING_HALF_LIFE, 1)
        return (
            products * (0.5 ** (passed / np.array(self.tuning.half_lives)))[:, None, None],
            self.losses * kept,
            self.sizes * (0.5 ** (passed / self._scale_half_lives(passed)))[:, None],
            self.scale_losses * kept,
        )

    def _scale_half_lives(self, passed: float) -> np.ndarray:
        """The rows of a batch often share their error, so the quick scales need several batches."""
        half_lives = np.array(self.tuning.scale_half_lives)
        half_lives[_STEADY_DEPTH:] = np.maximum(half_lives[_STEADY_DEPTH:], QUICK_BATCHES * passed)
        return half_lives

    def with_usual(
        self, margins: np.ndarray, counted: Rows, corrected: np.ndarray, fitted: Rows
    ) -> Correction:
        """With what is usual among the `counted` rows, which were `corrected` without a scale."""
        state = replace(self, frame=replace(self.frame, margins=margins))

        def sizes(rows: Rows, shifts: Any) -> tuple[np.ndarray, np.ndarray]:
            centres = self._centres(rows.bounds)
            errors = np.abs(rows.labels - centres - shifts)
            return np.minimum(errors, WILD * errors.mean()), state._distances(rows.bounds, centres)

        errors, distances = sizes(fitted, 0.0)
        reach = self._reach(distances)
        # A cheapest bound may give its noisiest rows the least, and must keep that shape. An interval must
        # keep its width, which holds the room for gaps; one end also gets that room through its centre.
        follows = np.mean(errors / reach) * np.exp(np.log(reach).mean()) < errors.mean()
        errors, distances = sizes(counted, _middles(corrected - counted.bounds))
        ratio = float(errors.sum() / max(self._reach(distances).sum(), 1e-300))
        usual = distances.mean(0) if follows and len(margins) == 1 else None
        return replace(self, frame=replace(state.frame, usual_ratio=ratio, usual_distances=usual))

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
        return self._by_merit(np.log(self.losses[:, :-1] + 1e-300), self.losses[:, -1:])

    @cached_property
    def _scale_weights(self) -> np.ndarray:
        """`(cells, scales + their twins)`. Only the cell of all rows has a use for the twins."""
        rows = self.scale_losses[:, -1:]
        losses = self.scale_losses[:, :-1] / (rows + 1e-9)
        losses[: None if self.frame.usual_distances is None else -1, len(self.tuning.scale_depths) :] = np.inf
        return self._by_merit(losses, rows)

    def _by_merit(self, log_losses: np.ndarray, rows: np.ndarray) -> np.ndarray:
        sharpness = np.clip(rows / self.tuning.rows_per_sharpness, *self.tuning.sharpness)
        weights = np.exp(sharpness * (log_losses.min(1, keepdims=True) - log_losses))
        return weights / weights.sum(1, keepdims=True)

    @cached_property
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        """The steady scales and how far each is from those, both `(cells, scales + their twins)`."""
        logarithms = [np.zeros((len(self.sizes), 2))]
        for found, expected, rows in self.sizes.transpose(1, 2, 0)[..., None]:
            usual = np.hstack([expected, rows * self._usual_reach]) * self.frame.usual_ratio
            ratio = np.divide(found, usual, out=np.ones_like(usual), where=usual > 0)
            change = np.log(np.clip(ratio, *self.tuning.scale_range)) - logarithms[-1]
            kept = change**2 / (change**2 + self.tuning.scale_doubt / (rows + 1e-9))
            logarithms.append(logarithms[-1] + kept * change)
        scales = np.exp(np.stack(logarithms, -1))
        steady = scales[..., _STEADY_DEPTH].repeat(len(self.tuning.scale_depths), 1)
        return steady, scales[..., self.tuning.scale_depths].reshape(steady.shape) - steady

    @cached_property
    def _usual_reach(self) -> float:
        usual = self.frame.usual_distances
        return self.frame.centres[1] if usual is None else float(self._reach(usual[None])[0])

    def _scale(self, groups: Any, ahead: np.ndarray) -> np.ndarray:
        scale = math.prod(self._mixed_scale(cells, ahead) for cells in self._cells(groups))
        return 1 + (scale - 1) * self._fading(ahead, self.tuning.scale_half_lives[0])

    def _mixed_scale(self, cells: Any, ahead: np.ndarray) -> np.ndarray:
        return (self._faded_scales(cells, ahead) * entries(self._scale_weights, cells)).sum(1)

    def _faded_scales(self, cells: Any, ahead: np.ndarray) -> np.ndarray:
        """`(rows, scales + their twins)`. Far from the latest outcome, each is the steady one."""
        half_lives = [self.tuning.scale_half_lives[depth - 1] for depth in self.tuning.scale_depths]
        (steady, apart), fading = self._scales, self._fading(ahead[:, None], np.tile(half_lives, 2))
        return entries(steady, cells) + fading * entries(apart, cells)

    def _evened(self, distances: np.ndarray) -> np.ndarray:
        """Drawn to the usual ones, by the weight of the twins."""
        if self.frame.usual_distances is None:
            return distances
        twins = float(self._scale_weights[-1, len(self.tuning.scale_depths) :].sum())
        return distances + twins * (self.frame.usual_distances - distances)

    def _cells(self, groups: Any) -> list[Any]:
        """Each row's cell: that of all rows, then one for each `by` column."""
        by_column = (entries(table, groups[:, column]) for column, table in enumerate(self.frame.cell_of))
        return [len(self.losses) - 1, *by_column]

    def _mixed(self, cells: Any, ahead: np.ndarray) -> np.ndarray:
        """Each row's coefficients, `(rows, 3)`."""
        steady, half_lives = self._coefficients[:, _STEADY], np.array(self.tuning.half_lives)
        apart = (self._coefficients - steady[:, None]) * self._weights[:, :, None]
        fading = np.where(np.arange(len(half_lives)) == _STILL, 1.0, self._fading(ahead[:, None], half_lives))
        if isinstance(cells, int):  # far quicker than the general way
            return steady[cells] + fading @ apart[cells]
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

    def _distances(self, raw: np.ndarray, centres: np.ndarray) -> np.ndarray:
        return raw + self.frame.margins - centres[:, None, None]

    def _reach(self, distances: np.ndarray) -> np.ndarray:
        """How large an error the model expects of each row, up to a factor."""
        return np.abs(distances[:, :, -1]).mean(1) + 0.05 * self.frame.centres[1]


def _middles(raw: np.ndarray) -> np.ndarray:
    return raw.mean(2).mean(1)
