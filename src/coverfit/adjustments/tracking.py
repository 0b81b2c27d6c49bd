"""How outcomes move the offsets: quantile tracking with a step that sets its own size.

With `unit = share * (1 - share)` and `alloffset_excess = (1 - share) * rows`, a batch moves the level by

    spread * (misses - allowed) / max(unit * rows / gain, inertia)

`spread / unit` estimates the offset that a unit of miss rate is worth, so this is part of a Newton step.
`gain` grows from `GAIN` to 1 for a batch as large as the calibration rows, which it can then replace.
`inertia` is large while misses look like chance, and falls when they come in runs. Behind a correction it
also starts low where few misses have set the offset, and grows with the evidence, as in a running mean.

Steps of changing size do not add up to the misses, so the level alone can stay off the share for good.
So the offset is the level plus an integral term: a slow, even sum of the offset's own excess misses. This
is conformal PI control (Angelopoulos, Candès and Tibshirani 2023).

Rows are judged by the offsets in force, not by those they were predicted with. A late outcome therefore
never asks again for a correction that is already made, and no delay can make the offsets swing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from coverfit.promise.bounds import Offsets, finish, needs
from coverfit.promise.calibration import Calibration
from coverfit.promise.margins import GOLDEN, Noise, coarse
from coverfit.promise.order import Population, Values
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows

SLICES = 32
GAIN = 0.4  # the part of a Newton step that a small batch may take
CORRECTED_GAIN = 0.17  # the same behind a correction, which has already answered the batch
# These are amounts of evidence, in units of `unit * rows`: about the number of misses expected.
CALM_INERTIA = (150.0, 600.0)  # between these, the offset stays as steady as calibration left it
LEAST_INERTIA = 8.0
YOUNG_INERTIA = (
    0.7  # over the evidence behind an offset, while that is little; chosen on the drift benchmarks
)
RUN_MEMORY = 8.0
SURPRISE_MEMORY = 60.0
SURPRISES = (1.2, 3.2)  # those that give the calm and the least inertia; chance alone averages 1
DISTANCE_ROWS = 400  # about how many of the latest rows set the spread
OUTLIER = 5.0  # usual distances; a wild label counts as one miss, and must not set the step
INTEGRAL_GAIN = 0.07  # the margin's step beside the level's largest
INTEGRAL_INERTIA = 0.4  # in calm times, beside the level's: a slow drift never sounds the alarm
# These are in spreads. An integral that chance could reach gives no margin.
DEAD_BAND = 0.05
INTEGRAL_RANGE = (-1.0, 4.0)


@dataclass(frozen=True)
class Levels:
    """The state for one share, as arrays over groups of rows."""

    offset: np.ndarray
    level: np.ndarray
    integral: np.ndarray
    distance: np.ndarray  # the recent mean of |need - level|
    run: np.ndarray  # recent misses beyond those allowed
    run_variance: np.ndarray  # what chance would give `run`
    surprise: np.ndarray  # the recent mean of run ** 2 / run_variance
    effective_rows: np.ndarray  # the calibration rows that would give an offset as steady as this one
    calibrated: np.ndarray  # the same before any update
    gain: float = GAIN
    least_calm: float = CALM_INERTIA[
        0
    ]  # the inertia while misses look like chance, however few are behind it

    @classmethod
    def start(cls, offsets: np.ndarray, needs: Values, *, corrected: bool) -> Levels:
        """From the calibrated offsets and the needs behind them. The last cell holds all rows."""
        apart = np.abs(needs.values - offsets[needs.groups])
        usual = Population([Values(np.where(np.isfinite(apart), apart, 0), needs.groups)], len(offsets))
        far = usual.select(0.95 * usual.totals.weight)
        total, rows = _distances(needs, offsets, far, np.full(len(offsets), far[-1] / 4))
        # One more row, at the distance of all rows, gives an empty cell a step too.
        distance = (total + total[-1] / max(rows[-1], 1)) / (rows + 1)
        zeros, effective_rows = np.zeros(len(offsets)), usual.totals.weight + 1
        levels = cls(
            offsets, offsets, zeros, distance, zeros, zeros, zeros + 1, effective_rows, effective_rows
        )
        return replace(levels, gain=CORRECTED_GAIN, least_calm=LEAST_INERTIA) if corrected else levels

    def most_gain(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(self.gain + (1 - self.gain) * rows / self.calibrated, 1)


def with_distances(cells: Levels, needs: Values) -> Levels:
    total, rows = _distances(needs, cells.level, cells.distance, cells.distance / 2)
    fresh = np.minimum(rows / DISTANCE_ROWS, cells.most_gain(rows))
    return replace(cells, distance=cells.distance + fresh * (total / np.maximum(rows, 1) - cells.distance))


def stepped(cells: Levels, share: float, needs: Values, extremes: np.ndarray, noise: Noise) -> Levels:
    """The state after a batch. `extremes` are the least and largest finite needs ever seen."""
    batch, unit = Population([needs], len(cells.level)), share * (1 - share)
    rows = batch.totals.weight
    excess, variance = share * rows - batch.count_up_to(cells.level), unit * rows
    cells = _with_surprise(cells, excess, variance)
    least = variance / cells.most_gain(rows)
    earned = np.minimum(YOUNG_INERTIA * unit * cells.effective_rows, CALM_INERTIA[0])
    calm = np.clip(np.maximum(unit * cells.calibrated / 2, earned), cells.least_calm, CALM_INERTIA[1])
    alarm = np.log(np.clip(cells.surprise, *SURPRISES) / SURPRISES[0]) / np.log(SURPRISES[1] / SURPRISES[0])
    inertia = np.maximum(least, calm * (LEAST_INERTIA / calm) ** alarm)
    spread = cells.distance / -np.log(unit)  # exact for logistic needs

    # No step passes the offset that suits the batch itself, which matters where needs tie or crowd.
    # One miss may always raise it, or a batch of one row could only ever be covered after the fact.
    lowest = np.minimum(_clear(batch.select(share * rows), noise), cells.level)
    highest = np.maximum(_clear(batch.select(share * (rows + 1)), noise), cells.level + spread / inertia)
    step = spread * excess / inertia
    level = np.clip(cells.level + step, lowest, highest)
    # Past every need seen, a limit holds the bounds, and further steps would only have to be undone.
    level = np.clip(level, extremes[0], np.maximum(_clear(extremes[1], noise), cells.level))

    # Anti-windup: the integral term does not grow while a tie or a limit holds the level.
    stuck = np.abs(level - cells.level) < 1e-6 * np.abs(step)
    offset_excess = share * rows - batch.count_up_to(cells.offset)
    quickest = np.maximum(least / INTEGRAL_GAIN, min(LEAST_INERTIA / INTEGRAL_GAIN, cells.least_calm))
    integral = cells.integral + offset_excess / np.maximum(quickest, inertia * INTEGRAL_INERTIA)
    no_larger = np.clip(integral, np.minimum(cells.integral, 0), np.maximum(cells.integral, 0))
    integral = np.clip(np.where(stuck, no_larger, integral), *INTEGRAL_RANGE)
    margin = spread * (integral - np.clip(integral, -DEAD_BAND, DEAD_BAND))

    gain = variance / inertia
    effective_rows = 1 / ((1 - gain) ** 2 / cells.effective_rows + gain * unit / inertia)
    return replace(
        cells, offset=level + margin, level=level, integral=integral, effective_rows=effective_rows
    )


def _clear(needs: np.ndarray, noise: Noise) -> np.ndarray:
    """Offsets that cover these needs despite rounding."""
    return needs + noise.around(np.where(np.isfinite(needs), needs, 0))


def _with_surprise(cells: Levels, excess: np.ndarray, variance: np.ndarray) -> Levels:
    kept = np.exp(-variance / RUN_MEMORY)
    run, run_variance = kept * cells.run + excess, kept**2 * cells.run_variance + variance
    fresh = np.minimum(variance / SURPRISE_MEMORY, cells.gain)
    surprise = cells.surprise + fresh * (run**2 / np.maximum(run_variance, 1) - cells.surprise)
    return replace(cells, run=run, run_variance=run_variance, surprise=surprise)


def _distances(
    needs: Values, levels: np.ndarray, usual: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Per cell, the sum and number of the finite needs' distances from the level, with outliers cut short."""
    assert needs.groups is not None
    finite = np.isfinite(needs.values)
    cell, most = needs.groups[finite], np.where(usual > 0, OUTLIER * usual, np.inf)
    distances = np.minimum(coarse(np.abs(needs.values[finite] - levels[cell]), steps[cell]), most[cell])
    return np.bincount(cell, distances, len(levels)), np.bincount(cell, minlength=len(levels))


@dataclass(frozen=True)
class Tracker:
    """What updating remembers. Its size depends on the groups and shares alone.

    Its cells are each `by` column's groups and the pool of its small and unseen ones, and last all rows.
    """

    own: tuple[np.ndarray, ...]  # per `by` column, the groups with a promise of their own
    cells: tuple[Levels, ...]  # per share
    extremes: np.ndarray  # (shares, 2): all finite needs so far lie between these
    weight_sums: np.ndarray  # of the outcomes' weights and of their squares
    mean_label: float = 0.0  # for a fill rate: the recent demand that counts as one row

    @classmethod
    def start(cls, calibration: Calibration, rows: Rows, *, corrected: bool = False) -> Tracker:
        """The state before any update, from the calibration rows with their raw bounds."""
        promise = calibration.targets.promise.on(rows)
        own = tuple(decision.own for decision in calibration.decisions[0][1:])
        tables, cell_of = calibration.offsets.tables[: len(own)], _cell_of(own, rows)
        cells, extremes = [], []
        for index, decisions in enumerate(calibration.decisions):
            offsets = np.concatenate([*(table[:, index] for table in tables), decisions[0].offsets])
            need = needs(promise, rows.bounds[:, :, index], rows.labels)
            cells.append(
                Levels.start(offsets, Values(_each_cell(need, cell_of), cell_of), corrected=corrected)
            )
            extremes.append(_extremes(need, offsets, cells[-1]))
        mean_label = float(f"{rows.labels.mean():.2g}") if promise.fill_rate else 0.0
        return cls(own, tuple(cells), np.array(extremes), np.zeros(2), mean_label)

    @property
    def offsets(self) -> Offsets:
        """As in calibration, a pool's offset is at least that of all rows."""
        every = np.stack([cells.offset for cells in self.cells], axis=1)
        tables = [
            np.where(np.r_[own, False][:, None], table, np.maximum(table[-1], every[-1]))
            for own, table in zip(self.own, self._by_column(every), strict=True)
        ]
        return Offsets(tuple(tables) or (every,))

    @property
    def effective_rows(self) -> np.ndarray:
        """By share: for all rows and then each column's groups, as in the certificate."""
        every = np.stack([cells.effective_rows for cells in self.cells], axis=1)
        return np.concatenate([every[-1:], *(part[:-1] for part in self._by_column(every))])

    def resolution(self, rows: Rows) -> np.ndarray:
        """For `coarse`: about half of each row's usual error, in the quietest of its cells."""
        return self.cells[-1].distance[_cell_of(self.own, rows)].reshape(-1, len(rows.labels)).min(0) / 3

    def after(self, promise: Promise, rows: Rows) -> Tracker:
        """The state after one batch of outcomes with their raw bounds."""
        promise, cell_of = promise.on(rows), _cell_of(self.own, rows)
        weights = np.ones(len(rows.labels)) if rows.weights is None else rows.weights
        weight_sums = self.weight_sums + np.array([weights.sum(), (weights**2).sum()])
        # In this unit, a sum of weights tells as much as that many equal rows.
        weights = _each_cell(weights * (weight_sums[0] / weight_sums[1]), cell_of)
        smaller = finish(promise, rows.bounds[:, :, :-1], self.offsets.of_rows(rows.groups))
        magnitude = float(np.abs(rows.bounds).max()) + promise.link.rounding
        noise = Noise(magnitude, magnitude, float(np.finfo(float).eps))
        cells, extremes = [], self.extremes.copy()
        for index, share in enumerate(promise.shares):
            raw = rows.bounds[:, :, index]
            alone = needs(promise, raw, rows.labels)
            need = needs(promise, raw, rows.labels, smaller[:, :, index - 1]) if index else alone
            extremes[index] = _extremes(alone, extremes[index], self.cells[index])
            before = with_distances(self.cells[index], Values(_each_cell(alone, cell_of), cell_of))
            batch = Values(_each_cell(need, cell_of), cell_of, weights)
            if promise.fill_rate:
                batch = _by_units(promise, rows, batch, self.mean_label)
                extremes[index] = _extremes(batch.values, extremes[index], self.cells[index])
            cells.append(stepped(before, share, batch, extremes[index], noise))
        return replace(self, cells=tuple(cells), extremes=extremes, weight_sums=weight_sums)

    def with_errors_grown(self, factor: float) -> Tracker:
        """Where rows are few, `distance` lags far behind a correction's scale, and so it moves with that."""
        grown = factor ** np.minimum(DISTANCE_ROWS / self.cells[0].calibrated[-1], 1)
        return replace(
            self, cells=tuple(replace(each, distance=grown * each.distance) for each in self.cells)
        )

    def _by_column(self, values: np.ndarray) -> Iterator[np.ndarray]:
        start = 0
        for own in self.own:
            yield values[start : (start := start + len(own) + 1)]


def _by_units(promise: Promise, rows: Rows, by_row: Values, mean_label: float) -> Values:
    """A fill rate is the covered share of the units. Each row is cut into slices with their own needs."""
    assert by_row.groups is not None and by_row.weights is not None
    # Evenly spread starts keep whole labels from meeting the slices' edges in step.
    starts = (0.5 + GOLDEN * np.arange(len(rows.labels)) + rows.bounds[:, 0, 0]) % 1
    parts = (np.arange(SLICES)[:, None] + starts) / SLICES
    found = [
        _each_cell(needs(promise, rows.bounds[:, :, 0], rows.labels * part), by_row.groups) for part in parts
    ]
    sizes = _each_cell(rows.labels, by_row.groups) / (SLICES * (mean_label or 1.0))
    return Values(
        np.concatenate(found), np.tile(by_row.groups, SLICES), np.tile(by_row.weights * sizes, SLICES)
    )


def _cell_of(own: tuple[np.ndarray, ...], rows: Rows) -> np.ndarray:
    """Each row's cell in the first `by` column, then in the next, and last the cell of all rows."""
    found, start = [], 0
    for column, has_own in enumerate(own):
        assert rows.groups is not None
        codes = rows.groups[:, column]
        found.append(start + np.where(np.r_[has_own, False][codes], codes, len(has_own)))
        start += len(has_own) + 1
    return np.concatenate([*found, np.full(len(rows.labels), start)])


def _each_cell(values: np.ndarray, cell_of: np.ndarray) -> np.ndarray:
    return np.tile(values, len(cell_of) // len(values))


def _extremes(need: np.ndarray, known: np.ndarray, cells: Levels) -> tuple[float, float]:
    """Rounded outward, to a power of two times the usual distance, so that they give no label away."""
    level, unit, finite = cells.level[-1], cells.distance[-1], need[np.isfinite(need)]
    beyond = finite[(finite < known.min()) | (finite > known.max())] - level
    if unit > 0:
        beyond = np.sign(beyond) * unit * 2 ** np.ceil(np.log2(np.maximum(np.abs(beyond) / unit, 1)))
    found = np.concatenate([level + beyond, known])
    return found.min(), found.max()
