"""Each series' baseline and usual error at every origin, from a combination of exponential smoothers.

No one smoother suits all series, so many run side by side. Each takes one seasonal pattern out of the values,
and follows the rest at one speed, by simple exponential smoothing or with a linear trend. The baseline is
their mean, weighted by a power of their inverse mean squared errors on this series (after Bates and Granger),
and by how well they did on all series.

A speed is a smoothing parameter: the weight of the newest value. Arrays are `(series, periods)` unless they
say otherwise, and everything at a period is computed from that period and earlier ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy

from coverfit.series.closures import closings_of, planned_closures
from coverfit.series.values import SIGNED, Panel

SHARED_SPEED = 0.12  # of the pattern that all series share
SAMPLE_CELLS = 60_000  # from which all that the series share is estimated
CELLS_AT_ONCE = 16_000  # so that the smoothers' states stay in the processor's cache


@dataclass(frozen=True)
class Tuning:
    """Chosen on the forecasting benchmark. A prior's weight is in observations of what it stands in for."""

    # The smoothers: each speed of the level, and the speed of its trend, if it has one.
    level_speeds: tuple[float, ...] = (0.8, 0.4, 0.15, 0.04, 0.005, 0.9, 0.6, 0.2)
    trend_speeds: tuple[float, ...] = (0, 0, 0, 0, 0, 0.3, 0.08, 0.04)
    trend_prior: float = 4.0  # the weight of no trend
    # A series' own patterns, each as its speed and the weight of its prior.
    multiplicative: tuple[tuple[float, float], ...] = ((0.03, 6.0), (0.15, 0.7), (0.45, 0.1))
    additive: tuple[tuple[float, float], ...] = ((0.2, 0.1),)
    looks_back: bool = True  # a history shorter than a season gets the shared pattern of the fit
    long_season: int = 40  # periods; from so many on, a kernel smooths one more pattern
    kernel_speed: float = 0.15
    kernel_parts: int = 13  # it reaches one of so many parts of the season to each side
    least_factor: float = 0.02  # of a season
    most_effect: float = 5.0  # of the columns known ahead, on the label's logarithm
    # Their combination. A weight is the mean squared error to minus the sharpness.
    slow: float = 0.025  # the speed of that error, and of lasting features
    fast: float = 0.15  # and of recent ones
    most_squared_error: float = 100.0  # in the series' size
    periods_per_sharpness: float = 3.0
    most_sharpness: float = 12.0
    sharpness_decay: float = 0.25  # it is divided by this power of the step
    pooling: float = 20.0  # the sharpness of the errors on all series, which a short or sparse one leans on
    most_pooled: float = 2.0  # of one series' log ratio, so that its leap does not choose for all
    trial: int = 24  # periods in which an own pattern comes to count in full
    trial_start: float = 1.0  # 1 for no trial, which did not pay; files of format 2 have one
    # A series' size, and its usual error.
    size_periods: tuple[int, int] = (8, 28)  # the size is the mean over a season, within these limits
    sparsest: float = 20.0  # it is at least that of a series with one value in so many periods
    error_blend: tuple[float, float] = (0.5, 0.5)  # errors are relative to this blend of baseline and size
    lumpiness: float = 1.0  # 1 adds the variance of sales that come now and then; 0 leaves it out
    most_error: float = 1.5  # relative, for each period, over the share of zeros: a lone sale is no leap
    errors_from: int = 1  # values other than 0; a first sale says nothing of the errors after it
    error_power: float = 1.5  # one wild error rules a mean of squares, and a mean of sizes misses spikes
    error_factor: float = 1.1  # from that power mean to about a standard deviation
    noise_prior: float = 2.0  # the weight of a usual series' error
    noise_prior_decay: float = 4.0
    step_prior: float = 3.0  # the weight of the step before, for each period ahead
    error_growth: tuple[float, float] = (0.5, 0.75)  # as a power of the step: for a period, and for a total
    speed_blend: tuple[float, float] = (0.7, 0.3)  # of the slow and the fast estimate, in a geometric mean
    sparse_error: float = 0.1  # the least error of a series of zeros, as a part of its usual other value
    steadiness: tuple[float, float] = (1 / 3, 9.0)  # limits to a usual series' error over this one's
    peak_part: float = 1.0  # a usual series is at least so large, as a part of the baseline
    longest_silence: int = 8  # periods without a value that still add to the error
    oldest: int = 40  # values after which a series' age says no more
    # Outliers.
    wild: int = 20  # times the largest earlier value
    fewest_seen: int = 8  # values other than 0, before which a series may still be taking off
    clip: float = 2.0  # mean absolute deviations from the same weekday's median, to which a holiday is moved
    clip_seasons: int = 5  # of that median
    clipped_seasons: tuple[int, ...] = (5, 6, 7)  # weeks of days
    longest_clip: int = 3  # periods in a row, after which a new level is believed
    least_cut: float = 0.5  # of the uncut values' mean; a lower censored one says next to nothing


class Step(NamedTuple):
    """The forecast of one step from every origin."""

    baseline: np.ndarray
    unit: np.ndarray  # the usual size of its error
    scale: np.ndarray  # in which the loss is measured
    features: dict[str, np.ndarray]


@dataclass(frozen=True)
class Smoother:
    """What all series share. It holds only means over them."""

    tuning: Tuning
    seasons: tuple[int, ...]
    first: int  # the period at which the patterns start
    patterns: tuple[np.ndarray, ...]  # for each season and period: the mean series' part above its level
    size: float  # of a small value, for a series that has had only zeros
    signed: bool  # the series lie on both sides of 0, so their size says nothing of their errors
    repeated: tuple[int, ...]  # the seasons that came often enough for a learner to tell them from chance
    noise: float = 0.3  # a usual series' error, as a part of its size
    effects: tuple[float, ...] = ()  # on the label's logarithm, of the numbers that are known ahead
    closings: tuple[tuple[int, float], ...] = ()  # the place and value of each of those that means "closed"
    pooled: np.ndarray | None = None  # (steady and sparse series, patterns, speeds) mean log squared errors

    @classmethod
    def fit(cls, panel: Panel, seasons: tuple[int, ...], fitted: int) -> Smoother:
        """The patterns are followed to the end. All else comes from the first `fitted` periods."""
        tuning = Tuning()
        closings = closings_of(panel)
        panel = _heeded(panel, tuning, closings)
        early = panel.until(fitted)
        sizes = np.abs(early.values[np.nan_to_num(early.values) != 0])
        small = float(f"{np.quantile(sizes, 0.1):.2g}") if len(sizes) else 1.0
        signed = bool(np.count_nonzero(early.values < 0) > SIGNED * len(sizes))
        repeated = tuple(season for season in seasons if fitted >= 3 * season)
        smoother = cls(tuning, seasons, int(panel.first[0]), (), small, signed, repeated, closings=closings)
        smoother = smoother._with_patterns(panel)
        sample = early.take(slice(None, None, early.values.size // SAMPLE_CELLS + 1))
        if panel.ahead.shape[2] and np.nanmin(early.values) >= 0:
            smoother = replace(smoother, effects=_Run(smoother, sample).effects())._with_patterns(panel)
        smoother = replace(smoother, pooled=_Run(smoother, sample).pooled())
        run = _Run(smoother, sample)
        ratios = (run.first_step().unit / run.reference(run.size))[run.age > 0]
        return replace(smoother, noise=float(np.median(ratios)) if len(ratios) else smoother.noise)

    def steps(self, panel: Panel, horizon: int, *, total: bool) -> Iterator[Step]:
        """With `total`, each step forecasts the sum up to it."""
        panel = _heeded(panel, self.tuning, self.closings)
        run = _Run(self, panel)
        if panel.censored.any():
            run = _Run(self, panel._replace(values=run.completed()))
        return run.steps(horizon, total=total)

    def effect(self, panel: Panel) -> np.ndarray:
        """The factor that the columns known ahead put on each value, against the series' first."""
        if not self.effects:
            return np.ones(panel.ahead.shape[:2])
        firsts = np.take_along_axis(panel.ahead, np.isfinite(panel.ahead).argmax(1)[:, None], 1)
        logarithms = _filled_forward(panel.ahead - firsts) @ np.array(self.effects)
        return np.exp(np.clip(logarithms, -self.tuning.most_effect, self.tuning.most_effect))

    def pattern(self, index: int, places: np.ndarray) -> np.ndarray:
        """A shared pattern, so many periods after its first. Outside them, the nearest season repeats."""
        pattern, season = self.patterns[index], self.seasons[index]
        beyond = len(pattern) - season + (places - len(pattern)) % season
        return pattern[np.where(places < 0, places % season, np.where(places < len(pattern), places, beyond))]

    def _with_patterns(self, panel: Panel) -> Smoother:
        patterns, periods = [], panel.values.shape[1]
        for season in self.seasons:
            sums = np.zeros((2, 1, periods))
            for part in map(panel.take, parts_of(panel, len(panel.values))):
                values = part.values / self.effect(part)[:, :periods]
                _, parts, weights = _detrended(values, season)
                # The first season of a later series is measured against values that come after it.
                start = np.isfinite(values).argmax(1)[:, None]
                weights = weights * ((start == 0) | (np.arange(periods) >= start + season - 1))
                sums += np.array([parts * weights, weights]).sum(1, keepdims=True)
            total, weight = (_seasonal_sums(each, season, SHARED_SPEED)[0] for each in sums)
            patterns.append(total / (weight + 1))
        return replace(self, patterns=tuple(patterns))


class _Pattern(NamedTuple):
    """Seasonal indices as they are known after each period. They are 0 where the season does nothing."""

    length: int
    indices: np.ndarray
    own: bool = False  # they come from the series' own values
    additive: bool = False
    late: int = 0  # how many periods pass before a period's index is known
    before: np.ndarray | None = None  # the indices of the season before the first period

    def at(self, step: int, least_factor: float) -> tuple[np.ndarray | float, np.ndarray | float]:
        """The factor and the term `step` periods after each origin. Step 0 is as known a season before."""
        lag = (-step - self.late) % self.length if step else self.length - self.late
        indices = _lagged(self.indices, lag, 0.0)
        if self.before is not None:
            indices[:, :lag] = self.before[:, self.length - lag :][:, : indices.shape[1]]
        return (1.0, indices) if self.additive else (np.maximum(1 + indices, least_factor), 0.0)


class _Forecast(NamedTuple):
    """The combined forecast of one step from every origin, with what came of it."""

    step: int
    summed: int  # the periods that the arrays add up: 1, or all of a total
    open: np.ndarray  # whether the plan leaves any of them open
    labels: np.ndarray
    baseline: np.ndarray
    members: np.ndarray  # (speeds + patterns, series, origins): the mean of the smoothers that have each
    planned: np.ndarray  # (series, origins, numbers) that are known ahead


class _Errors(NamedTuple):
    """One step's errors, at the periods in which they become known, and estimates of their spread."""

    relative: np.ndarray  # to `reference`, as `slow` and `fast` are
    reference: np.ndarray | float
    slow: np.ndarray
    fast: np.ndarray


class _Run:
    """The smoothers' states along a part of a panel."""

    def __init__(self, smoother: Smoother, panel: Panel) -> None:
        self.smoother, self.tuning, self.panel, self.values = smoother, smoother.tuning, panel, panel.values
        self.known, self.periods = np.isfinite(panel.values), panel.values.shape[1]
        places, sizes, tuning = np.arange(self.periods), np.abs(self.values), self.tuning
        self.age, self.since_start = self.known.cumsum(1), places - self.known.argmax(1)[:, None]
        self.sales, self.open = (sizes > 0).cumsum(1), ~planned_closures(panel, smoother.closings)
        explained = self.known | ~self.open[:, : self.periods]
        self.silence = places - np.maximum.accumulate(explained * places, 1)
        self.lowest = np.where(smoother.signed | np.logical_or.accumulate(self.values < 0, 1), -np.inf, 0)
        last_sale = np.maximum.accumulate((sizes > 0) * self.age, 1)
        self.idle = np.log1p(np.minimum(self.age - last_sale, tuning.oldest))  # zeros since the last sale
        # As in Croston's method: how often a value is 0, and how large it is otherwise.
        self.zeros = _ewma(np.where(self.known, self.values == 0, np.nan), 2 * tuning.slow)
        self.nonzero = _ewma(np.where(sizes > 0, sizes, np.nan), 2 * tuning.slow, smoother.size)
        size_speed = 1 / np.clip(max(smoother.seasons, default=0), *tuning.size_periods)
        self.size = np.maximum(_ewma(sizes, size_speed), self.nonzero / tuning.sparsest)
        self.ahead, self.effect = _filled_forward(panel.ahead), smoother.effect(panel)
        seen = np.where(self.known[..., None], panel.ahead[:, : self.periods], np.nan)
        self.usual_ahead = np.moveaxis(_ewma(np.moveaxis(seen, 2, 0), tuning.fast), 0, 2)
        without_effect = self._clipped(self.values / self.effect[:, : self.periods])
        self.patterns = list(self._patterns(without_effect))
        self.levels, self.trends = self._levels_and_trends(without_effect)

    def steps(self, horizon: int, *, total: bool) -> Iterator[Step]:
        errors, growth = None, self.tuning.error_growth[int(total)]
        for forecast in self._combined(horizon, total):
            errors = self._errors(forecast, errors, growth)
            if forecast.step == 1:
                latest = np.nan_to_num(errors.relative) * errors.reference
            unit = self._unit(forecast, errors)
            features = self._features(forecast, errors, unit, latest)
            yield Step(forecast.baseline, unit, self._scale(forecast, unit) * forecast.open, features)

    def reference(self, level: np.ndarray) -> np.ndarray:
        """What errors grow with. Sales of size `m` with chance `p` have a variance of `p m * m (1 - p)`."""
        return np.sqrt(level * (level + self.tuning.lumpiness * self.nonzero * self.zeros))

    def pooled(self) -> np.ndarray:
        """`Smoother.pooled`, from the last third of the periods, and against each series' best smoother."""
        steps = [step for step in (1, 2, 4) if self.periods + step <= self.open.shape[1]]
        scores = np.sum([self._score(self._labels(step), self._forecasts(step), step) for step in steps], 0)
        late = np.s_[..., self.periods * 2 // 3 :]
        logarithms = np.minimum(np.log(scores[late] / scores[late].min((0, 1))), self.tuning.most_pooled)
        weights = (np.array([1 - self.zeros, self.zeros]) ** 2 * (self.sales > 1))[late]
        return np.einsum("abso,kso->kab", logarithms, weights) / (weights.sum((1, 2))[:, None, None] + 10)

    def first_step(self) -> Step:
        return next(self.steps(1, total=False))

    def completed(self) -> np.ndarray:
        """The values, with each censored one at the mean of its normal forecast, truncated there."""
        step = self.first_step()
        centre, spread = (_lagged(each, 1, np.nan) for each in (step.baseline, step.unit))
        expected = centre + spread * np.sqrt(2 / np.pi) / scipy.special.erfcx(
            (self.values - centre) / spread / np.sqrt(2)
        )
        return np.where(self.panel.censored & (self.age > 1), np.fmax(expected, self.values), self.values)

    def effects(self) -> tuple[float, ...]:
        """A Poisson regression of value over forecast, on how far the numbers known ahead are from usual."""
        from sklearn.linear_model import PoissonRegressor

        baseline, labels, size = self.first_step().baseline[:, :-1], self.values[:, 1:], self.size[:, :-1]
        changes = (self.ahead[:, 1 : self.periods] - self.usual_ahead[:, :-1]).astype(float)
        rows = np.isfinite(labels) & (self.age[:, :-1] > 3) & (baseline > size / 20)
        if rows.sum() < 5 * changes.shape[2] or not labels[rows].any():
            return ()
        ratios, weights = np.minimum(labels[rows] / baseline[rows], 30), baseline[rows] / size[rows]
        line = PoissonRegressor(alpha=1 / rows.sum(), solver="newton-cholesky")
        return tuple(line.fit(changes[rows], ratios, weights).coef_.tolist())

    def _clipped(self, values: np.ndarray) -> np.ndarray:
        """A Hampel filter on each weekday, so that a holiday or a storm bends neither level nor pattern."""
        tuning, season = self.tuning, min(self.smoother.seasons, default=1)
        if season not in tuning.clipped_seasons:
            return values
        past = np.array([_lagged(values, season * (back + 1), np.nan) for back in range(tuning.clip_seasons)])
        middle = (np.isfinite(past).sum(0, keepdims=True) - 1) // 2
        usual = np.take_along_axis(np.sort(past, 0), middle, 0)[0]
        distances = values - usual - _lagged(_ewma(values - usual, tuning.fast), 1, 0.0)
        reach = tuning.clip * _lagged(_ewma(np.abs(distances), tuning.slow), 1, 0.0)
        beyond = np.nan_to_num(distances - np.clip(distances, -reach, reach))
        run = sum(_lagged(np.sign(beyond), back, 0.0) for back in range(tuning.longest_clip + 1))
        settled = (self.age > (tuning.clip_seasons + 2) * season) & (self.zeros < 0.2)
        return values - beyond * (settled & (np.abs(run) <= tuning.longest_clip))

    def _patterns(self, values: np.ndarray) -> Iterator[_Pattern]:
        """None, and for each season the shared one and the series' own, which are shrunk towards a prior."""
        tuning = self.tuning
        yield _Pattern(1, np.zeros_like(values))
        shorter: np.ndarray | float = 0.0  # how the series differs from the others in the season before
        for index, length in enumerate(self.smoother.seasons):
            amounts, parts, weights = _detrended(values, length)
            places = self.panel.first[:, None] - self.smoother.first + np.arange(-length, self.periods)
            before, shared = np.split(self.smoother.pattern(index, places), [length], 1)
            yield _Pattern(length, shared, before=before * (places[:, :length] >= 0) * tuning.looks_back)
            own = [_indices(parts, weights, length, each, shared + shorter) for each in tuning.multiplicative]
            shorter = own[len(own) // 2] - shared
            yield from (_Pattern(length, indices, own=True) for indices in own)
            if length >= tuning.long_season:
                yield self._kernel_smoothed(parts, weights, shared, length)
            for each in tuning.additive:
                yield _Pattern(length, _indices(amounts, weights, length, each, 0.0), own=True, additive=True)

    def _kernel_smoothed(
        self, parts: np.ndarray, weights: np.ndarray, shared: np.ndarray, season: int
    ) -> _Pattern:
        """The shared pattern, and the series' distance from it under a triangular kernel."""
        reach = season // self.tuning.kernel_parts
        kernel = reach + 1.0 - np.abs(np.arange(-reach, reach + 1))
        total, weight = (
            scipy.signal.lfilter(kernel, [1], _seasonal_sums(each, season, self.tuning.kernel_speed))
            for each in ((parts - shared) * weights, weights)
        )
        return _Pattern(season, total / (weight + reach) + _lagged(shared, reach, 0.0), own=True, late=reach)

    def _levels_and_trends(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`(patterns, speeds, series, periods)`. A trend is the smoothed change of a level (Brown's method).

        A level is the smoothed value over the smoothed factor, so that a usually quiet period says little.
        """
        tuning = self.tuning
        seasonal = [pattern.at(0, tuning.least_factor) for pattern in self.patterns]
        factors = np.array([np.broadcast_to(factor, values.shape) for factor, _ in seasonal])
        values = np.array([values - term for _, term in seasonal])
        levels = np.stack(
            [
                _ewma(values, each, 0.0, self.known) / _ewma(factors, each, 1.0, self.known)
                for each in tuning.level_speeds
            ],
            1,
        )
        trends = np.zeros_like(levels)
        for index in np.flatnonzero(tuning.trend_speeds):
            speed, trend_speed = tuning.level_speeds[index], tuning.trend_speeds[index]
            change = _ewma(
                np.diff(levels[:, index], prepend=0), trend_speed, 0.0, self.known & (self.age > 1)
            )
            trends[:, index] = change * self.age / (self.age + tuning.trend_prior)
            levels[:, index] += trends[:, index] * (1 - speed) / speed  # by so much a level lags a trend
        return levels, trends

    def _forecasts(self, step: int) -> np.ndarray:
        """`(patterns, speeds, series, origins)`. In a first season, own patterns use the shared one."""
        forecasts = self.levels + step * self.trends
        shared = forecasts[0]
        for each, pattern in zip(forecasts, self.patterns, strict=True):
            factor, term = pattern.at(step, self.tuning.least_factor)
            each *= factor
            each += term
            if pattern.own:
                np.copyto(each, shared, where=self.since_start < pattern.length - 1)
            else:
                shared = each
        forecasts *= (self.effect * self.open)[:, step : step + self.periods]
        return np.maximum(forecasts, self.lowest, out=forecasts)

    def _combined(self, horizon: int, total: bool) -> Iterator[_Forecast]:
        scores: np.ndarray | float = 0.0
        sums: list[np.ndarray] = []
        for step in range(1, horizon + 1):
            forecasts, labels = self._forecasts(step), self._labels(step)
            if step.bit_count() == 1:  # the weights change little between steps 1, 2, 4, 8 and so on
                scores = scores + self._score(labels, forecasts, step)
                weights = self._weights(scores, step)
                of_patterns, of_speeds = weights.sum(1), weights.sum(0)
            baseline = np.einsum("abso,abso->so", weights, forecasts)
            by_speed = np.einsum("abso,aso->bso", forecasts, of_patterns)
            by_pattern = np.einsum("abso,bso->aso", forecasts, of_speeds)
            planned = self.ahead[:, step : step + self.periods]
            is_open = self.open[:, step : step + self.periods]
            labels = np.where(is_open | (self.age == 0), labels, 0)
            now = [is_open, labels, baseline, np.concatenate([by_speed, by_pattern]), planned]
            sums = list(map(np.add, sums, now)) if total and sums else now
            yield _Forecast(step, step if total else 1, *sums)

    def _labels(self, step: int) -> np.ndarray:
        return np.where(self.age > 0, _lagged(self.values, -step, np.nan), np.nan)

    def _score(self, labels: np.ndarray, forecasts: np.ndarray, step: int) -> np.ndarray:
        """Each smoother's mean squared error so far, over the step."""
        errors = (labels - forecasts) / self.reference(self.size)
        squares = np.minimum(np.square(errors), self.tuning.most_squared_error) + 1e-12
        known = np.isfinite(_lagged(labels, step, np.nan))
        return _ewma(_lagged(squares, step, 0.0), self.tuning.slow, 1.0, known) / step

    def _weights(self, scores: np.ndarray, step: int) -> np.ndarray:
        """The longer a series and the nearer the step, the more they favour the smoother of least error."""
        tuning = self.tuning
        sharpness = np.clip(self.age / tuning.periods_per_sharpness, 1, tuning.most_sharpness)
        sharpness /= step**tuning.sharpness_decay
        losses = sharpness * np.log(scores)
        if self.smoother.pooled is not None:
            steady, sparse = tuning.pooling * self.smoother.pooled[..., None, None]
            losses += steady + (sparse - steady) * self.zeros
        weights = np.exp(losses.min((0, 1)) - losses) + 1e-9
        for each, pattern in zip(weights, self.patterns, strict=True):
            if pattern.own:  # at first it has the score of the shared pattern, which it did not earn
                each *= (
                    np.clip((self.since_start - pattern.length) / tuning.trial, tuning.trial_start, 1) ** 2
                )
        return weights / weights.sum((0, 1))

    def _errors(self, forecast: _Forecast, before: _Errors | None, growth: float) -> _Errors:
        """Step 1's spread is shrunk towards a usual series', and a later one's towards the step `before`."""
        tuning, step, signed = self.tuning, forecast.step, self.smoother.signed
        of_baseline, of_size = tuning.error_blend
        level = of_baseline * np.abs(forecast.baseline) / forecast.summed + of_size * self.size
        reference = 1.0 if signed else self.reference(level)
        most = np.inf if signed else tuning.most_error * forecast.summed / np.maximum(self.zeros, 1e-9)
        errors = np.clip((forecast.labels - forecast.baseline) / reference, -most, most)
        errors = _lagged(
            np.where(forecast.open & (self.sales >= tuning.errors_from), errors, np.nan), step, np.nan
        )
        if before is None:
            priors = [self.smoother.noise * np.where(signed, self.size, 1)] * 2
            decay = tuning.noise_prior_decay
            weight = tuning.noise_prior / (1 + np.isfinite(errors).cumsum(1) / decay) ** decay
        else:
            priors = [each * (step / (step - 1)) ** growth for each in (before.slow, before.fast)]
            weight = np.array(tuning.step_prior * step)
        slow = self._spread(errors, tuning.slow, priors[0], weight)
        return _Errors(errors, reference, slow, self._spread(errors, tuning.fast, priors[1], weight))

    def _spread(self, errors: np.ndarray, speed: float, prior: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """A smoothed power mean of the errors' sizes, and of a `prior` with that `weight`."""
        power, factor = self.tuning.error_power, self.tuning.error_factor
        total, count = _discounted_sums(np.abs(errors) ** power, speed)
        mean = (total + weight * (prior / factor) ** power) / (count + weight)
        return np.maximum(factor * mean ** (1 / power), 1e-9)

    def _unit(self, forecast: _Forecast, errors: _Errors) -> np.ndarray:
        """The usual error in the label's units. It outlasts a run of zeros, and grows through a gap."""
        tuning, (of_slow, of_fast) = self.tuning, self.tuning.speed_blend
        unit = errors.reference * errors.slow**of_slow * errors.fast**of_fast
        least = tuning.sparse_error * self.nonzero * self.zeros * forecast.summed**0.5
        unit = np.maximum(np.maximum(unit, least), 1e-6 * self.size)
        return unit * np.sqrt(1 + np.minimum(self.silence / forecast.step, tuning.longest_silence))

    def _scale(self, forecast: _Forecast, unit: np.ndarray) -> np.ndarray:
        """The geometric mean of this series' error and that of a usual series of its size.

        A squared loss in this scale weighs padding as a part of the series' level.
        """
        if self.smoother.signed:
            return unit
        size = np.maximum(self.size, self.tuning.peak_part * np.abs(forecast.baseline) / forecast.summed)
        usual = self.smoother.noise * forecast.summed ** self.tuning.error_growth[1] * self.reference(size)
        return unit * np.clip(usual / unit, *self.tuning.steadiness) ** 0.5

    def _lift(self, forecast: _Forecast) -> np.ndarray:
        """The logarithm of the factor by which the plan exceeds this series' usual one."""
        if not self.smoother.effects:
            return np.zeros_like(self.size)
        changes = forecast.planned / forecast.summed - self.usual_ahead
        return np.minimum(changes @ np.array(self.smoother.effects), self.tuning.most_effect)

    def _features(
        self, forecast: _Forecast, errors: _Errors, unit: np.ndarray, latest: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Saved graphs read these by name. `latest` is the error of step 1 at each origin."""
        tuning, baseline, summed = self.tuning, forecast.baseline, forecast.summed
        features = {
            "noise": np.log(unit / self.size / summed),
            "recent noise": np.log(errors.fast / errors.slow),
            "size": np.log(self.size),
            "baseline": np.arcsinh(baseline / unit),
            "rise": np.arcsinh(baseline / summed / self.size),
            "lift": self._lift(forecast),
            "zeros": self.zeros,
            "idle": self.idle,
            "sales": np.log1p(np.minimum(self.sales, tuning.oldest)),
            "age": np.log(np.clip(self.age, 1, tuning.oldest)),
            "silence": np.minimum(self.silence, tuning.longest_silence),
            "bias": _ewma(errors.relative, tuning.fast) / errors.slow,
            "lasting bias": _ewma(errors.relative, tuning.slow) / errors.slow,
            "last error": latest * summed / unit,
            "error before": _lagged(latest, 1, 0.0) * summed / unit,
        }
        for index, member in enumerate(forecast.members):
            features[f"smoother {index}"] = (member - baseline) / unit
        for season in self.smoother.repeated:
            before = _lagged(np.nan_to_num(errors.relative), -forecast.step % season, 0.0)
            features[f"error {season} before"] = before / errors.slow
        for index, planned in enumerate(np.moveaxis(forecast.planned / summed, 2, 0)):
            features[f"ahead {index}"] = planned
            features[f"change {index}"] = planned - self.usual_ahead[..., index]
        return features


def parts_of(panel: Panel, series: int) -> list[slice]:
    """Runs of series that are small enough to smooth at once."""
    size = max(CELLS_AT_ONCE // panel.ahead.shape[1], 1)
    return [slice(start, start + size) for start in range(0, series, size)]


def wild_values(panel: Panel, tuning: Tuning) -> np.ndarray:
    """Where a value dwarfs all before it in its series. If the next one is as large, that is believed."""
    sizes = np.abs(np.nan_to_num(panel.values))
    largest, seen = np.maximum.accumulate(sizes, 1)[:, :-1], (sizes > 0).cumsum(1)[:, :-1]
    factors = np.where(seen < tuning.fewest_seen, tuning.wild**2, tuning.wild)
    return np.pad((seen > 0) & (sizes[:, 1:] > factors * largest), [(0, 0), (1, 0)])


def _heeded(panel: Panel, tuning: Tuning, closings: tuple[tuple[int, float], ...]) -> Panel:
    """Without the values that say nothing of demand. One typing error would swell the bounds for years."""
    skipped = wild_values(panel, tuning) | panel.closures()
    skipped |= planned_closures(panel, closings)[:, : skipped.shape[1]]
    if tuning.least_cut and panel.censored.any():
        uncut = _ewma(
            panel.values, tuning.fast, -np.inf, np.isfinite(panel.values) & ~panel.censored & ~skipped
        )
        skipped |= panel.censored & (panel.values < tuning.least_cut * uncut)
    return panel._replace(values=np.where(skipped, np.nan, panel.values), censored=panel.censored & ~skipped)


def _detrended(values: np.ndarray, season: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each value less the moving average of one season: as it is, as a part of the size, and its weight.

    A series' first season is measured against its own mean, so nothing may use it before it is over.
    """
    known, filled, places = np.isfinite(values), np.nan_to_num(values), np.arange(values.shape[1])
    ends = np.maximum(places, known.argmax(1)[:, None] + season - 1)
    running = np.cumsum([filled, np.abs(filled), filled != 0, known], 2, dtype=float)
    sums = np.take_along_axis(running - _lagged(running, season, 0.0), ends.clip(max=places[-1])[None], 2)
    level, size, active = sums[:3] / np.maximum(sums[3], 1)
    weights = active * known * (ends <= places[-1]) * (sums[3] > season / 2)
    amounts = np.where(weights > 0, filled - level, 0)
    return amounts, amounts / np.where(weights > 0, np.maximum(size, 1e-300), 1), weights


def _indices(
    detrended: np.ndarray,
    weights: np.ndarray,
    season: int,
    setting: tuple[float, float],
    prior: np.ndarray | float,
) -> np.ndarray:
    """Seasonal indices: the smoothed mean at each place in the season, shrunk towards `prior`."""
    speed, prior_weight = setting
    total, weight = (_seasonal_sums(each, season, speed) for each in (detrended * weights, weights))
    return (total + prior_weight * prior) / (weight + prior_weight)


def _seasonal_sums(values: np.ndarray, season: int, speed: float) -> np.ndarray:
    """Discounted sums over the periods that lie whole seasons apart."""
    series, periods = values.shape
    by_season = np.pad(values, [(0, 0), (0, -periods % season)]).reshape(series, -1, season)
    return _discounted(by_season, speed, axis=1).reshape(series, -1)[:, :periods]


def _discounted(values: np.ndarray, speed: float, axis: int = -1) -> np.ndarray:
    """`sums[t] = values[t] + (1 - speed) * sums[t - 1]`."""
    return scipy.signal.lfilter([1], [1, speed - 1], values, axis=axis)


def _discounted_sums(
    values: np.ndarray, speed: float, known: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Of the known values, and of their number. A tiny count keeps a long gap from fading into 0 / 0."""
    known = np.isfinite(values) if known is None else known
    return _discounted(np.where(known, values, 0), speed), _discounted(known + 1e-200, speed)


def _ewma(
    values: np.ndarray, speed: float, before: float = 0.0, known: np.ndarray | None = None
) -> np.ndarray:
    """The exponentially weighted moving average. It holds through a gap, and starts as `before`.

    `known` spares the count for each of many smoothers that have their values in the same periods.
    """
    total, count = _discounted_sums(values, speed, known)
    means, faded = total / count, count < 1e-100
    if not faded.any():
        return means
    last = np.maximum.accumulate(~faded * np.arange(values.shape[-1]), -1)
    return np.take_along_axis(np.where(faded, before, means), np.broadcast_to(last, means.shape), -1)


def _filled_forward(ahead: np.ndarray) -> np.ndarray:
    """With the last known number in each gap, and 0, their mean, before the first."""
    last = np.maximum.accumulate(np.isfinite(ahead) * np.arange(ahead.shape[1])[:, None], 1)
    return np.nan_to_num(np.take_along_axis(ahead, last, 1))


def _lagged(values: np.ndarray, by: int, fill: float) -> np.ndarray:
    """Along the last axis, the values of `by` places before."""
    found, length = np.full(values.shape, fill), values.shape[-1]
    if abs(by) < length:
        found[..., max(by, 0) : length + min(by, 0)] = values[..., max(-by, 0) : length - max(by, 0)]
    return found
