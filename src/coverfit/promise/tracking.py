"""Move the offsets as outcomes arrive, so that the share is kept under drift.

For one share and group, with `v = share * (1 - share)` and `allowed = (1 - share) * rows`, a batch moves
the offset by

    spread * (misses - allowed + repaid) / max(v * rows / MOST_GAIN, inertia)

`spread / v` estimates the offset that a unit of miss rate is worth, so the step is part of a Newton step.
`inertia` is large while misses look like chance, and falls when they come in runs.

Rows are judged by the offsets in force, not by those they were predicted with. A late outcome therefore
never asks again for a correction that is already made, and no delay can make the loop swing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from coverfit.promise.bounds import Offsets, finish, needs
from coverfit.promise.calibration import Calibration
from coverfit.promise.order import Part, Population
from coverfit.promise.placement import Noise
from coverfit.promise.rows import Rows
from coverfit.promise.terms import Promise

MOST_GAIN = 0.4  # the part of a Newton step that one batch may take
# These are amounts of evidence, in units of `v * rows`: about the number of misses expected.
CALM_INERTIA = 200.0
LEAST_INERTIA = 5.0
RUN_MEMORY = 5.0
SURPRISE_MEMORY = 60.0
SPREAD_MEMORY = 20.0
CHANCE_SURPRISE = 1.5  # chance alone averages 1, and seldom stays above this
REPAYMENT = 0.1  # the debt's gain beside the step's; above a quarter the offset would swing
MOST_REPAID = 0.3  # of the misses allowed
OUTLIER = 5.0  # mean distances; a wild label counts as one miss, and must not set the step


class Cells(NamedTuple):
    """The state for one share, as arrays over the cells: each column's groups and its pool, then all rows."""

    offset: np.ndarray
    distance: np.ndarray  # the recent mean of |need - offset|
    run: np.ndarray  # recent misses beyond those allowed
    run_variance: np.ndarray  # what chance would give `run`
    surprise: np.ndarray  # the recent mean of run ** 2 / run_variance
    debt: np.ndarray  # all misses beyond those allowed
    support: np.ndarray  # the calibration rows that would give an offset as steady as this one


@dataclass(frozen=True)
class Tracker:
    """What updating remembers. Its size depends on the groups and shares alone."""

    own: tuple[np.ndarray, ...]  # per `by` column, the groups with a promise of their own
    cells: tuple[Cells, ...]  # per share
    extremes: np.ndarray  # (shares, 2): the least and largest finite needs so far
    weight_sums: np.ndarray  # of the outcomes' weights and of their squares

    @classmethod
    def start(cls, calibration: Calibration, rows: Rows) -> Tracker:
        """The state before any update, from the calibration rows with their raw bounds."""
        promise, tables = calibration.targets.promise, calibration.offsets.tables
        own = tuple(decision.own for decision in calibration.decisions[0][1:])
        cell_of = _cell_of(own, rows)
        cells, extremes = [], []
        for share, decisions in enumerate(calibration.decisions):
            offset = np.concatenate(
                [*(table[:, share] for table in tables[: len(own)]), decisions[0].offsets]
            )
            plain = _each_cell(needs(promise, rows.bounds[:, :, share], rows.labels), cell_of)
            finite, zeros = np.isfinite(plain), np.zeros(len(offset))
            total = np.bincount(cell_of[finite], np.abs(plain - offset[cell_of])[finite], len(offset))
            counted = np.bincount(cell_of[finite], minlength=len(offset))
            # One more row at the distance of all rows gives an empty cell a step too.
            distance = (total + total[-1] / max(counted[-1], 1)) / (counted + 1)
            support = np.bincount(cell_of, minlength=len(offset)) + 1.0
            cells.append(Cells(offset, distance, zeros, zeros, zeros + 1, zeros, support))
            extremes.append([np.r_[plain[finite], offset].min(), np.r_[plain[finite], offset].max()])
        return cls(own, tuple(cells), np.array(extremes), np.zeros(2))

    @property
    def offsets(self) -> Offsets:
        """As in calibration, small and unseen groups take the larger of their pool's and all rows' offsets."""
        every = np.stack([cells.offset for cells in self.cells], axis=1)
        tables = [
            np.where(np.r_[own, False][:, None], table, np.maximum(table[-1], every[-1]))
            for own, table in zip(self.own, self.by_column(every), strict=True)
        ]
        return Offsets(tuple(tables) or (every,))

    def by_column(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """From an array over the cells, each `by` column's part: its groups, then its pool."""
        start = 0
        for own in self.own:
            yield values[start : (start := start + len(own) + 1)]

    def after(self, promise: Promise, rows: Rows) -> Tracker:
        """The state after one batch of outcomes with their raw bounds."""
        weights = np.ones(len(rows.labels)) if rows.weights is None else rows.weights
        weight_sums = self.weight_sums + np.array([weights.sum(), (weights**2).sum()])
        # In this unit, a sum of weights is as telling as that many equal rows.
        cell_of = _cell_of(self.own, rows)
        weights = _each_cell(weights * (weight_sums[0] / weight_sums[1]), cell_of)
        bounds = finish(promise, rows.bounds, self.offsets.of_rows(rows.groups))
        noise = Noise(np.abs(rows.bounds).max() + promise.logarithmic, 0.0, float(np.finfo(float).eps))
        cells, extremes = [], self.extremes.copy()
        for index, share in enumerate(promise.shares):
            raw = rows.bounds[:, :, index]
            plain = needs(promise, raw, rows.labels)
            need = needs(promise, raw, rows.labels, bounds[:, :, index - 1]) if index else plain
            finite = np.r_[plain[np.isfinite(plain)], extremes[index]]
            extremes[index] = finite.min(), finite.max()
            before = _with_distances(self.cells[index], share, _each_cell(plain, cell_of), cell_of)
            after = _stepped(before, share, Part(_each_cell(need, cell_of), cell_of, weights), noise)
            # Past every need seen, a limit holds the bounds, and further steps would only have to be undone.
            low, high = extremes[index] + noise.around(extremes[index]) * [0, 1]
            offset = after.offset.clip(np.minimum(low, before.offset), np.maximum(high, before.offset))
            cells.append(after._replace(offset=offset))
        return replace(self, cells=tuple(cells), extremes=extremes, weight_sums=weight_sums)

    def state(self) -> dict[str, Any]:
        return vars(self) | {"cells": np.array(self.cells)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Tracker:
        cells = tuple(Cells(*arrays) for arrays in state["cells"])
        return cls(tuple(state["own"]), cells, state["extremes"], state["weight_sums"])


def _with_distances(cells: Cells, share: float, plain: np.ndarray, cell_of: np.ndarray) -> Cells:
    finite, size = np.isfinite(plain), len(cells.offset)
    cell_of = cell_of[finite]
    most = np.where(cells.distance > 0, OUTLIER * cells.distance, np.inf)
    distances = np.minimum(np.abs(plain[finite] - cells.offset[cell_of]), most[cell_of])
    rows = np.bincount(cell_of, minlength=size)
    mean = np.bincount(cell_of, distances, size) / np.maximum(rows, 1)
    # Every row tells of the distances, however rare misses are.
    fresh = np.minimum(rows * 0.1 / SPREAD_MEMORY, MOST_GAIN)
    return cells._replace(distance=cells.distance + fresh * (mean - cells.distance))


def _stepped(cells: Cells, share: float, batch: Part, noise: Noise) -> Cells:
    population = Population([batch], len(cells.offset))
    rows = population.sum(lambda part: None)
    excess = share * rows - population.count_up_to(cells.offset)
    unit = share * (1 - share)
    variance = unit * rows

    kept = np.exp(-variance / RUN_MEMORY)
    run, run_variance = kept * cells.run + excess, kept**2 * cells.run_variance + variance
    fresh = np.minimum(variance / SURPRISE_MEMORY, MOST_GAIN)
    surprise = cells.surprise + fresh * (run**2 / np.maximum(run_variance, 1) - cells.surprise)
    inertia = np.maximum(CALM_INERTIA / np.maximum(surprise / CHANCE_SURPRISE, 1) ** 4, LEAST_INERTIA)
    inertia = np.maximum(inertia, variance / MOST_GAIN)
    gain = variance / inertia

    # Steps of changing size do not add up to the misses, so what they leave over is paid back slowly.
    most_debt = MOST_REPAID * inertia / REPAYMENT
    debt = np.where(rows > 0, np.clip(cells.debt + excess, -most_debt, most_debt), cells.debt)
    spread = cells.distance / -np.log(unit)  # exact for logistic needs
    step = spread * (excess + REPAYMENT * gain * debt) / inertia

    # No step passes the offset that suits the batch itself, so it stays right where needs tie or crowd.
    suited = population.select(share * (rows + 1))
    suited = suited + noise.around(np.where(np.isfinite(suited), suited, 0))
    lowest = np.minimum(suited, cells.offset)
    highest = np.maximum(suited, cells.offset + spread / inertia)
    offset = np.clip(cells.offset + step, lowest, highest)
    support = 1 / ((1 - gain) ** 2 / cells.support + gain * unit / inertia)
    return Cells(offset, cells.distance, run, run_variance, surprise, debt, support)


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
