"""Each series' baseline and usual error at every origin, from exponential smoothing.

No one smoother suits all series, so many run side by side: each way to take the season, with each speed of
following the level. The baseline is their mean, weighted by how well each has forecast this series so far.
Everything at a period is computed from that period and earlier ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import erfcx

from coverfit.series.panel import Panel

# The part of a new value that enters the level, and of a change of level that enters the slope.
SPEEDS = (
    (0.8, 0.0),
    (0.4, 0.0),
    (0.15, 0.0),
    (0.04, 0.0),
    (0.005, 0.0),
    (0.9, 0.3),
    (0.6, 0.08),
    (0.2, 0.04),
)
# The part of a new season that enters its pattern, and how many seasons the shared pattern is worth.
PATTERNS = ((0.03, 6.0), (0.15, 0.7), (0.45, 0.1))
SLOW = 0.025  # the speed of the errors' usual size, and of the smoothers' scores
FAST = 0.15
SHARPEST = 20.0  # a smoother counts by its score to at most this negative power
PRIOR_ERRORS = 2.0  # what the error of a usual series is worth to a new one
SIGNED = 0.05  # of the values; fewer negative ones are taken for returns
LONG_SEASON = 40  # periods; a single one of so many says little about its place in the season
STEP_ERRORS = 3.0  # what the step before is worth to a step, for each period that it looks ahead
TRIAL = 24  # periods in which a series' own pattern comes to count in full
CELLS_AT_ONCE = 60_000


class Step(NamedTuple):
    """The forecast of one step from every origin, as arrays `(series, origins)`."""

    baseline: np.ndarray
    unit: np.ndarray  # the usual size of its error
    scale: np.ndarray  # in which the loss is measured
    features: dict[str, np.ndarray]


@dataclass(frozen=True)
class Smoother:
    """What all series share. It holds only means over them."""

    seasons: tuple[int, ...]
    first: int  # the period at which the patterns start
    patterns: tuple[np.ndarray, ...]  # for each season and period: the mean series' part above its level
    size: float  # of a small value, for a series that has had only zeros
    signed: bool  # the series lie on both sides of 0, so their size says nothing of their errors
    repeated: tuple[int, ...]  # the seasons that came often enough for a learner to tell them from chance
    noise: float = 0.3  # a usual series' error, as a part of its size
    effects: tuple[float, ...] = ()  # on the label's logarithm, of the numbers that are known ahead

    @classmethod
    def fit(cls, panel: Panel, seasons: tuple[int, ...], fitted: int) -> Smoother:
        """The patterns are followed to the end. All else comes from the first `fitted` periods."""
        panel = panel.tamed()
        early = panel.until(fitted)
        sizes = np.abs(early.values[np.nan_to_num(early.values) != 0])
        small = float(f"{np.quantile(sizes, 0.1):.2g}") if len(sizes) else 1.0
        signed = bool(np.count_nonzero(early.values < 0) > SIGNED * len(sizes))
        repeated = tuple(season for season in seasons if fitted >= 3 * season)
        smoother = cls(seasons, int(panel.first[0]), (), small, signed, repeated)._with_patterns(panel)
        sample = early.take(slice(None, None, early.values.size // CELLS_AT_ONCE + 1))
        if panel.ahead.shape[2] and np.nanmin(early.values) >= 0:
            smoother = replace(smoother, effects=_Run(smoother, sample).effects())._with_patterns(panel)
        run = _Run(smoother, sample)
        ratios = (next(run.steps(1, total=False)).unit / run.size)[run.age > 0]
        return replace(smoother, noise=float(np.median(ratios)) if len(ratios) else smoother.noise)

    def steps(self, panel: Panel, horizon: int, *, total: bool) -> Iterator[Step]:
        """With `total`, each step forecasts the sum up to it."""
        panel = panel.tamed()
        run = _Run(self, panel)
        if panel.censored.any():
            run = _Run(self, panel._replace(values=run.completed()))
        return run.steps(horizon, total=total)

    def effect(self, panel: Panel) -> np.ndarray:
        """The factor that the columns known ahead put on each value."""
        if not self.effects:
            return np.ones(panel.ahead.shape[:2])
        return np.exp(np.clip(_changes(panel.ahead) @ np.array(self.effects), -5, 5))

    def pattern(self, index: int, panel: Panel) -> np.ndarray:
        """Outside the fitted periods, the nearest season repeats."""
        pattern, season = self.patterns[index], self.seasons[index]
        places = panel.first[:, None] - self.first + np.arange(panel.values.shape[1])
        beyond = len(pattern) - season + (places - len(pattern)) % season
        return pattern[np.where(places < 0, places % season, np.where(places < len(pattern), places, beyond))]

    def _with_patterns(self, panel: Panel) -> Smoother:
        patterns = []
        for season in self.seasons:
            sums = np.zeros((2, 1, panel.values.shape[1]))
            for part in map(panel.take, parts_of(panel, len(panel.values))):
                values = part.values / self.effect(part)[:, : part.values.shape[1]]
                _, parts, weights = _seasonal_parts(values, season)
                # The first season of a later series is measured against values that come after it.
                start = np.isfinite(values).argmax(1)[:, None]
                weights = weights * ((start == 0) | (np.arange(values.shape[1]) >= start + season - 1))
                sums += np.array([parts * weights, weights]).sum(1, keepdims=True)
            total, weight = (_by_phase(each, season, 0.12)[0] for each in sums)
            patterns.append(total / (weight + 1))
        return replace(self, patterns=tuple(patterns))


class _Season(NamedTuple):
    """A pattern as it is known after each period. It multiplies the level, or is added to it."""

    length: int
    pattern: np.ndarray
    own: bool = False  # it comes from the series' own values
    added: bool = False
    late: int = 0  # how many periods pass before a period's part is known

    def at(self, step: int) -> np.ndarray:
        """For the period `step` after each origin. Step 0 is as it was known a season before."""
        return _shifted(
            self.pattern, (-step - self.late) % self.length if step else self.length - self.late, 0.0
        )

    def factor(self, step: int) -> np.ndarray | float:
        return 1.0 if self.added else np.maximum(1 + self.at(step), 0.02)

    def term(self, step: int) -> np.ndarray | float:
        return self.at(step) if self.added else 0.0


class _Run:
    """The smoothers' states along a part of a panel."""

    def __init__(self, smoother: Smoother, panel: Panel) -> None:
        self.smoother, self.panel, self.values = smoother, panel, panel.values
        self.known, self.periods = np.isfinite(panel.values), panel.values.shape[1]
        self.age, self.effect = self.known.cumsum(1), smoother.effect(panel)
        self.since_start = np.arange(self.periods) - self.known.argmax(1)[:, None]
        self.negative = smoother.signed | np.logical_or.accumulate(self.values < 0, 1)
        plain, sizes = self.values / self.effect[:, : self.periods], np.abs(self.values)
        self.zeros = _mean(np.where(self.known, self.values == 0, np.nan), 2 * SLOW)
        # How large a value is when there is one. It keeps the unit of a silent series from vanishing.
        self.event = _mean(np.where(sizes > 0, sizes, np.nan), 2 * SLOW, smoother.size)
        self.size = np.maximum(
            _mean(sizes, 1 / np.clip(max(smoother.seasons, default=0), 8, 28)), self.event / 20
        )
        self.seasons = list(self._seasons(plain))
        self.levels, self.slopes = self._states(plain)

    def steps(self, horizon: int, *, total: bool) -> Iterator[Step]:
        places, signed = np.arange(self.periods), self.smoother.signed
        silence = places - np.maximum.accumulate(self.known * places, 1)
        ahead, usual = _carried(self.panel.ahead), self._usual_ahead()
        # A pattern that has only just come into use has a good score that it did not earn.
        tried = np.array(
            [self.since_start - each.length if each.own else self.age + TRIAL for each in self.seasons]
        )
        trust = np.clip(tried / TRIAL, 0.1, 1)[:, None] ** 2
        scores: np.ndarray | float = 0.0
        priors: Sequence[np.ndarray | float]
        worth: np.ndarray | float
        sums: list[np.ndarray | float] = [0.0] * 4
        for step in range(1, horizon + 1):
            forecasts = self._forecasts(step)
            labels = np.where(self.age > 0, _shifted(self.values, -step, np.nan), np.nan)
            if step & (step - 1) == 0:  # the scores change little from one step to the next
                misses = np.minimum(np.square((labels - forecasts) / self.size), 100) + 1e-12
                scores = scores + _mean(_shifted(misses, step, np.nan), SLOW, 1.0) / step
                sharpness = np.clip(self.age / 3, 1, SHARPEST) / step**0.25
                weights = np.exp(sharpness * np.log(np.min(scores, (0, 1)) / scores)) + 1e-9
                weights *= trust
                weights /= weights.sum((0, 1))
                by_season, by_speed = weights.sum(1), weights.sum(0)
            baseline = np.einsum("abso,abso->so", weights, forecasts)
            others = np.concatenate(
                [
                    np.einsum("abso,aso->bso", forecasts, by_season),
                    np.einsum("abso,bso->aso", forecasts, by_speed),
                ]
            )
            found = [labels, baseline, others, ahead[:, step : step + self.periods]]
            sums = [before + now for before, now in zip(sums, found, strict=True)]
            labels, baseline, others, planned = map(np.asarray, sums) if total else found
            count = step if total else 1
            reference = 1.0 if signed else 0.7 * np.abs(baseline) / count + 0.3 * self.size
            errors = _shifted((labels - baseline) / reference, step, np.nan)
            noise = self.smoother.noise * count**0.75
            if step == 1:
                priors = [noise * self.size if signed else noise] * 2
                worth = PRIOR_ERRORS / (1 + np.isfinite(errors).cumsum(1) / 4) ** 4
            else:  # later steps' errors are few and overlap, so each step leans on the one before
                growth = (step / (step - 1)) ** (0.75 if total else 0.5)
                priors, worth = [each * growth for each in priors], STEP_ERRORS * step
            priors = [_spread(errors, *pair, worth) for pair in zip((SLOW, FAST), priors, strict=True)]
            slow, fast = map(np.asarray, priors)
            unit = np.maximum(reference * slow**0.7 * fast**0.3, 0.2 * self.event * self.zeros * count**0.5)
            unit = np.maximum(unit, 1e-6 * self.size) * np.sqrt(1 + np.minimum(silence / step, 8))
            if step == 1:
                latest = np.nan_to_num(errors) * reference
            features = {
                "noise": np.log(unit / self.size / count),
                "recent noise": np.log(fast / slow),
                "size": np.log(self.size),
                "baseline": np.arcsinh(baseline / unit),
                "rise": np.arcsinh(baseline / count / self.size),
                "zeros": self.zeros,
                "age": np.log(np.clip(self.age, 1, 40)),
                "silence": np.minimum(silence, 8),
                "bias": _mean(errors, FAST) / slow,
                "lasting bias": _mean(errors, SLOW) / slow,
                "last error": latest * count / unit,
                "error before": _shifted(latest, 1, 0.0) * count / unit,
                **{f"smoother {index}": (each - baseline) / unit for index, each in enumerate(others)},
            }
            for season in self.smoother.repeated:
                features[f"error {season} before"] = (
                    _shifted(np.nan_to_num(errors), -step % season, 0.0) / slow
                )
            for index in range(planned.shape[2]):
                features[f"ahead {index}"] = planned[..., index] / count
                features[f"change {index}"] = planned[..., index] / count - usual[..., index]
            # Halfway from the error to the level, where a squared loss prices padding by the level.
            steadiness = 1.0 if signed else np.clip(noise * self.size / unit, 1 / 3, 9)
            yield Step(baseline, unit, unit * steadiness**0.5, features)

    def completed(self) -> np.ndarray:
        """The values, with each cut one at the mean of a normal forecast beyond it."""
        step = next(self.steps(1, total=False))
        centre, spread = (_shifted(each, 1, np.nan) for each in (step.baseline, step.unit))
        expected = centre + spread * np.sqrt(2 / np.pi) / erfcx((self.values - centre) / spread / np.sqrt(2))
        return np.where(self.panel.censored & (self.age > 1), np.fmax(expected, self.values), self.values)

    def effects(self) -> tuple[float, ...]:
        """How values differ from their forecasts where the numbers known ahead differ from the usual."""
        from sklearn.linear_model import PoissonRegressor

        baseline, labels = next(self.steps(1, total=False)).baseline[:, :-1], self.values[:, 1:]
        changes = (_carried(self.panel.ahead)[:, 1 : self.periods] - self._usual_ahead()[:, :-1]).astype(
            float
        )
        rows = np.isfinite(labels) & (self.age[:, :-1] > 3) & (baseline > self.size[:, :-1] / 20)
        if rows.sum() < 5 * changes.shape[2] or not labels[rows].any():
            return ()
        ratios, weights = np.minimum(labels / np.where(rows, baseline, 1), 30), baseline / self.size[:, :-1]
        line = PoissonRegressor(alpha=1 / rows.sum(), solver="newton-cholesky")
        return tuple(line.fit(changes[rows], ratios[rows], weights[rows]).coef_.tolist())

    def _usual_ahead(self) -> np.ndarray:
        ahead = np.where(self.known[..., None], self.panel.ahead[:, : self.periods], np.nan)
        return np.moveaxis(_mean(np.moveaxis(ahead, 2, 0), FAST), 0, 2)

    def _seasons(self, values: np.ndarray) -> Iterator[_Season]:
        yield _Season(1, np.zeros_like(values))
        shorter: np.ndarray | float = 0.0
        for index, length in enumerate(self.smoother.seasons):
            amounts, parts, weights = _seasonal_parts(values, length)
            shared = self.smoother.pattern(index, self.panel)
            yield _Season(length, shared)
            prior, own = shared + shorter, []
            for speed, worth in PATTERNS:
                total, weight = (_by_phase(each, length, speed) for each in (parts * weights, weights))
                own.append((total + worth * prior) / (weight + worth))
            shorter = own[1] - shared
            yield from (_Season(length, pattern, own=True) for pattern in own)
            if length >= LONG_SEASON:
                yield _smoothed(parts, weights, shared, length)
            total, weight = (_by_phase(each, length, 0.2) for each in (amounts * weights, weights))
            yield _Season(length, total / (weight + 0.1), own=True, added=True)

    def _states(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Levels and slopes `(seasons, speeds, series, periods)`.

        A level is a ratio of sums, so that a period which is usually quiet says little.
        """
        factors = np.array([np.where(self.known, season.factor(0), np.nan) for season in self.seasons])
        values = np.array([values - season.term(0) for season in self.seasons])
        levels = np.stack([_mean(values, speed) / _mean(factors, speed, 1.0) for speed, _ in SPEEDS], 1)
        slopes = np.zeros_like(levels)
        for index, (speed, slope_speed) in enumerate(SPEEDS):
            if slope_speed:
                rises = np.where(self.known & (self.age > 1), np.diff(levels[:, index], prepend=0), np.nan)
                slopes[:, index] = _mean(rises, slope_speed) * self.age / (self.age + 4)
                levels[:, index] += slopes[:, index] * (1 - speed) / speed
        return levels, slopes

    def _forecasts(self, step: int) -> np.ndarray:
        """`(seasons, speeds, series, origins)`."""
        forecasts = self.levels + step * self.slopes
        shared = forecasts[0]
        for each, season in zip(forecasts, self.seasons, strict=True):
            each *= season.factor(step)
            each += season.term(step)
            if season.own:
                np.copyto(each, shared, where=self.since_start < season.length - 1)
            else:
                shared = each
        forecasts *= self.effect[:, step : step + self.periods]
        return np.maximum(forecasts, np.where(self.negative, -np.inf, 0), out=forecasts)


def parts_of(panel: Panel, series: int) -> list[slice]:
    """Runs of series that are small enough to smooth at once."""
    size = max(CELLS_AT_ONCE // panel.ahead.shape[1], 1)
    return [slice(start, start + size) for start in range(0, series, size)]


def _seasonal_parts(values: np.ndarray, season: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each value less the mean of the season up to it: as it is, as a part of the size, and its weight.

    A series' first season is measured against its own mean, so nothing may use it before it is over.
    """
    known, filled, places = np.isfinite(values), np.nan_to_num(values), np.arange(values.shape[1])
    ends = np.maximum(places, known.argmax(1)[:, None] + season - 1)
    running = np.cumsum([filled, np.abs(filled), filled != 0, known], 2, dtype=float)
    sums = np.take_along_axis(running - _shifted(running, season, 0.0), ends.clip(max=places[-1])[None], 2)
    level, size, active = sums[:3] / np.maximum(sums[3], 1)
    weights = active * known * (ends <= places[-1]) * (sums[3] > season / 2)
    amounts = np.where(weights > 0, filled - level, 0)
    return amounts, amounts / np.where(weights > 0, np.maximum(size, 1e-300), 1), weights


def _smoothed(parts: np.ndarray, weights: np.ndarray, shared: np.ndarray, season: int) -> _Season:
    """The series' own pattern, where neighbouring periods lend each other evidence."""
    reach = season // 13
    kernel = reach + 1.0 - np.abs(np.arange(-reach, reach + 1))
    total, weight = (
        scipy.signal.lfilter(kernel, [1], _by_phase(each, season, 0.15))
        for each in ((parts - shared) * weights, weights)
    )
    return _Season(season, total / (weight + reach) + _shifted(shared, reach, 0.0), own=True, late=reach)


def _by_phase(values: np.ndarray, season: int, speed: float) -> np.ndarray:
    """Fading sums over the periods that lie whole seasons apart."""
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % season)]).reshape(len(values), -1, season)
    return scipy.signal.lfilter([1], [1, speed - 1], padded, axis=1).reshape(len(values), -1)[
        :, : values.shape[1]
    ]


def _sums(values: np.ndarray, speed: float) -> tuple[np.ndarray, np.ndarray]:
    """Fading sums of the known values along the last axis, and of their number."""
    known = np.isfinite(values)
    # The small number keeps a long gap from fading into 0 / 0.
    total, count = (
        scipy.signal.lfilter([1], [1, speed - 1], each)
        for each in (np.where(known, values, 0), known + 1e-200)
    )
    return total, count


def _mean(values: np.ndarray, speed: float, before: float = 0.0) -> np.ndarray:
    """The fading mean of the known values. It holds through a gap, and is `before` until the first one."""
    total, count = _sums(values, speed)
    means, faded = total / count, count < 1e-100
    if not faded.any():
        return means
    last = np.maximum.accumulate(~faded * np.arange(values.shape[-1]), -1)
    return np.take_along_axis(np.where(faded, before, means), last, -1)


def _spread(
    errors: np.ndarray, speed: float, prior: np.ndarray | float, worth: np.ndarray | float
) -> np.ndarray:
    """Between the root mean square, which one wild error rules, and the mean size, which misses spikes."""
    total, count = _sums(np.abs(errors) ** 1.5, speed)
    return np.maximum(1.1 * ((total + worth * (prior / 1.1) ** 1.5) / (count + worth)) ** (2 / 3), 1e-9)


def _carried(ahead: np.ndarray) -> np.ndarray:
    """With the last known number in each gap, and 0, their mean, before the first."""
    last = np.maximum.accumulate(np.isfinite(ahead) * np.arange(ahead.shape[1])[:, None], 1)
    return np.nan_to_num(np.take_along_axis(ahead, last, 1))


def _changes(ahead: np.ndarray) -> np.ndarray:
    """Each number's distance from the series' first, which takes out what the series' level holds anyway."""
    return _carried(ahead - np.take_along_axis(ahead, np.isfinite(ahead).argmax(1)[:, None], 1))


def _shifted(values: np.ndarray, by: int, fill: float) -> np.ndarray:
    """Along the last axis, the values of `by` places before."""
    found, length = np.full(values.shape, fill), values.shape[-1]
    if abs(by) < length:
        found[..., max(by, 0) : length + min(by, 0)] = values[..., max(-by, 0) : length - max(by, 0)]
    return found
