"""Paths: for each row, a piecewise linear function that never falls, from a position to a raw bound.

Positions are about normal scores. A row's need is the least position that reaches its label, so every share
is an order statistic of the same needs, and the bounds of two shares never cross. These are the nested
prediction sets of Gupta, Kuchibhotla and Ramdas (2022).
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from coverfit.errors import InfeasibleError
from coverfit.promise.bounds import Offsets
from coverfit.promise.calibration import calibrate
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.wording import percent

# A model file holds positions as these codes, so the three must never change.
STEP = 0.02  # it adds half of this, in standard deviations, to a bound
FAR = 40.0  # beyond this a position only doubles, so that a wild label cannot be read from it
BEYOND_LIMITS = 3_000


class Paths(NamedTuple):
    positions: np.ndarray  # (knots,) ascending
    knots: Any  # (rows, ends, knots) raw bounds, each end with its outward direction as positive
    slopes: Any  # (rows, ends) beyond the first and the last knot

    def at(self, positions: Any) -> Any:
        """`(rows, ends)` at each row's position `(rows or 1,)`. An export traces this."""
        first, last, place = self.positions[0], self.positions[-1], positions[:, None]
        found = self.knots[:, :, 0] + self.slopes * (
            np.minimum(place - first, 0) + np.maximum(place - last, 0)
        )
        if len(self.positions) == 1:
            return found
        parts = np.clip((place - self.positions[:-1]) / np.diff(self.positions), 0, 1)
        return found + ((self.knots[:, :, 1:] - self.knots[:, :, :-1]) * parts[:, None]).sum(2)

    def reaching(self, targets: np.ndarray) -> np.ndarray:
        """The least position at which each end reaches its target `(rows, ends)`."""
        left, rises = targets[:, :, None] - self.knots, np.diff(self.knots)
        parts = np.divide(left[:, :, :-1], rises, out=(left[:, :, :-1] > 0).astype(float), where=rises > 0)
        beyond = np.minimum(left[:, :, 0], 0) + np.maximum(left[:, :, -1], 0)
        return self.positions[0] + parts.clip(0, 1) @ np.diff(self.positions) + beyond / self.slopes


def to_codes(positions: np.ndarray) -> np.ndarray:
    """Rounded up."""
    with np.errstate(divide="ignore"):
        doublings = np.log2(np.maximum(np.abs(positions), FAR) / FAR)
    steps = np.ceil(positions.clip(-FAR, FAR) / STEP + np.sign(positions) * doublings + 1e-6)
    return steps.clip(-BEYOND_LIMITS, BEYOND_LIMITS).astype(np.int16)


def to_positions(codes: np.ndarray) -> np.ndarray:
    near = np.clip(codes, -FAR / STEP, FAR / STEP)
    return STEP * near * 2.0 ** np.abs(codes - near)


@dataclass(frozen=True, eq=False)
class CountedNeeds:
    """The counted rows' needs, from which any share can be counted later. They are rounded and sorted."""

    codes: np.ndarray
    groups: np.ndarray  # (rows, `by` columns)
    weights: np.ndarray | None
    subjects: np.ndarray | None  # numbered from 0
    heaviest: tuple[np.ndarray, ...]  # as for `calibrate`
    _known: dict[float, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, positions: np.ndarray, rows: Rows, heaviest: Any = ()) -> CountedNeeds:
        assert rows.groups is not None
        codes = to_codes(positions)
        order = np.lexsort((codes, *rows.groups.T))
        weights, subjects = (None if each is None else each[order] for each in (rows.weights, rows.subjects))
        if weights is not None:  # to five bits, since a weight may be a row's price or size
            fractions, exponents = np.frexp(weights)
            weights = np.ldexp(np.rint(fractions * 32) / 32, exponents)
        if subjects is not None:
            subjects = np.unique(subjects, return_inverse=True)[1].astype(np.int32)
        return cls(codes[order], rows.groups[order].astype(np.int32), weights, subjects, tuple(heaviest))

    def positions(self, promise: Promise, sizes: list[int], share: float) -> tuple[Offsets, list[np.ndarray]]:
        """Each group's position for `share`, and which groups have enough rows for a promise of their own."""
        if share not in self._known:
            self._known[share] = self._counted(promise, sizes, share)
        return self._known[share]

    def _counted(self, promise: Promise, sizes: list[int], share: float) -> tuple[Offsets, list[np.ndarray]]:
        plain = Promise((share,), holds_on=promise.holds_on, confidence=promise.confidence, by=promise.by)
        codes = self.codes.astype(np.float64)
        rows = Rows(np.zeros((len(codes), 1, 1)), codes, self.groups, self.weights, self.subjects)
        calibration = calibrate(plain, [rows], sizes, heaviest=self.heaviest)
        overall, *decisions = calibration.decisions[0]
        tables, own = list(calibration.offsets.tables), [decision.own for decision in decisions]
        for column, has_own in enumerate(own):
            # A small group keeps its largest need, which a lower share may have given it.
            small = np.full(len(has_own) + 1, overall.offsets[0])
            np.maximum.at(small, self.groups[:, column], np.where(codes < BEYOND_LIMITS, codes, -np.inf))
            tables[column] = np.where(np.r_[has_own, False], tables[column][:, 0], small)[:, None]
        tables = [np.floor(table + 0.5) for table in tables]
        if max(table.max() for table in tables) >= BEYOND_LIMITS:
            raise InfeasibleError(
                f"No bound within the model's limits covers {percent(share)} of the rows: too many labels "
                "lie beyond them. Ask for less, or fit again with wider limits."
            )
        return replace(calibration.offsets, tables=tuple(map(to_positions, tables))), own
