"""The state that updates move, for every group and share. `steps` has the rule for one batch.

Rows are judged by the offsets in force, not by those they were predicted with. A late outcome therefore
never asks again for a correction that is already made, and no delay can make the offsets swing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.promise.bounds import Offsets, finish, needs
from coverfit.promise.calibration import Calibration
from coverfit.promise.order import Part
from coverfit.promise.placement import Noise
from coverfit.promise.rows import Rows
from coverfit.promise.steps import Cells, stepped, with_distances
from coverfit.promise.terms import Promise


@dataclass(frozen=True)
class Tracker:
    """What updating remembers. Its size depends on the groups and shares alone.

    Its cells are each `by` column's groups and the pool of its small and unseen ones, and last all rows.
    """

    own: tuple[np.ndarray, ...]  # per `by` column, the groups with a promise of their own
    cells: tuple[Cells, ...]  # per share
    extremes: np.ndarray  # (shares, 2): the least and largest finite needs so far
    weight_sums: np.ndarray  # of the outcomes' weights and of their squares

    @classmethod
    def start(cls, calibration: Calibration, rows: Rows) -> Tracker:
        """The state before any update, from the calibration rows with their raw bounds."""
        promise = calibration.targets.promise
        own = tuple(decision.own for decision in calibration.decisions[0][1:])
        tables, cell_of = calibration.offsets.tables[: len(own)], _cell_of(own, rows)
        cells, extremes = [], []
        for index, decisions in enumerate(calibration.decisions):
            offsets = np.concatenate([*(table[:, index] for table in tables), decisions[0].offsets])
            need = needs(promise, rows.bounds[:, :, index], rows.labels)
            cells.append(Cells.start(offsets, Part(_each_cell(need, cell_of), cell_of)))
            extremes.append(_extremes(need, offsets))
        return cls(own, tuple(cells), np.array(extremes), np.zeros(2))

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
    def support(self) -> np.ndarray:
        """`Cells.support` for all rows and then each column's groups, as in the certificate, by share."""
        every = np.stack([cells.support for cells in self.cells], axis=1)
        return np.concatenate([every[-1:], *(part[:-1] for part in self._by_column(every))])

    def after(self, promise: Promise, rows: Rows) -> Tracker:
        """The state after one batch of outcomes with their raw bounds."""
        cell_of = _cell_of(self.own, rows)
        weights = np.ones(len(rows.labels)) if rows.weights is None else rows.weights
        weight_sums = self.weight_sums + np.array([weights.sum(), (weights**2).sum()])
        # In this unit, a sum of weights tells as much as that many equal rows.
        weights = _each_cell(weights * (weight_sums[0] / weight_sums[1]), cell_of)
        smaller = finish(promise, rows.bounds[:, :, :-1], self.offsets.of_rows(rows.groups))
        magnitude = float(np.abs(rows.bounds).max()) + promise.logarithmic
        noise = Noise(magnitude, magnitude, float(np.finfo(float).eps))
        cells, extremes = [], self.extremes.copy()
        for index, share in enumerate(promise.shares):
            raw = rows.bounds[:, :, index]
            alone = needs(promise, raw, rows.labels)
            need = needs(promise, raw, rows.labels, smaller[:, :, index - 1]) if index else alone
            extremes[index] = _extremes(alone, extremes[index])
            before = with_distances(self.cells[index], Part(_each_cell(alone, cell_of), cell_of))
            batch = Part(_each_cell(need, cell_of), cell_of, weights)
            cells.append(stepped(before, share, batch, extremes[index], noise))
        return replace(self, cells=tuple(cells), extremes=extremes, weight_sums=weight_sums)

    def state(self) -> dict[str, Any]:
        return vars(self) | {"cells": np.array(self.cells)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Tracker:
        cells = tuple(Cells(*arrays) for arrays in state["cells"])
        return cls(tuple(state["own"]), cells, state["extremes"], state["weight_sums"])

    def _by_column(self, values: np.ndarray) -> Iterator[np.ndarray]:
        start = 0
        for own in self.own:
            yield values[start : (start := start + len(own) + 1)]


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


def _extremes(need: np.ndarray, known: np.ndarray) -> tuple[float, float]:
    finite = np.concatenate([need[np.isfinite(need)], known])
    return finite.min(), finite.max()
