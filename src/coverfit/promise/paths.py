"""Paths: for each row, a piecewise linear function that never falls, from a position to a raw bound.

Positions are about normal scores. A row's need is the least position that reaches its label, so every share
is an order statistic of the same needs, and the bounds of two shares never cross. These are the nested
prediction sets of Gupta, Kuchibhotla and Ramdas (2022).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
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
FEWEST_GROUP_ROWS = 20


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
class NeedsByGroup:
    """The counted rows' needs with their groups in one `by` column or none, rounded and sorted."""

    codes: np.ndarray
    groups: np.ndarray  # from 1; 0 stands for every group of a few rows, whose labels it would give away
    weights: np.ndarray | None
    subjects: np.ndarray | None  # numbered from 0
    heaviest: tuple[np.ndarray, ...]  # as for `calibrate`

    @classmethod
    def of(
        cls, codes: np.ndarray, groups: np.ndarray, rows: Rows, heaviest: Sequence[np.ndarray]
    ) -> NeedsByGroup:
        groups = np.where(np.bincount(groups)[groups] >= FEWEST_GROUP_ROWS, groups + 1, 0).astype(np.int32)
        order = np.lexsort((codes, groups))
        weights = None if rows.weights is None else _rounded_up(rows.weights[order])
        subjects = None if rows.subjects is None else np.unique(rows.subjects[order], return_inverse=True)[1]
        if heaviest:
            known = np.isin(np.arange(len(heaviest[-1])) + 1, groups)
            heaviest = [heaviest[0], np.r_[heaviest[0], np.where(known, heaviest[-1], 0)]]
        return cls(codes[order], groups[order], weights, subjects, tuple(map(_rounded_up, heaviest)))

    def counted(self, promise: Promise, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The codes of `size` groups and then of unseen ones, and which have a promise of their own."""
        codes = self.codes.astype(np.float64)
        rows = Rows(np.zeros((len(codes), 1, 1)), codes, self.groups[:, None], self.weights, self.subjects)
        calibration = calibrate(promise, [rows], [size + 1] if size else [], heaviest=self.heaviest)
        if not size:
            return calibration.offsets.tables[0][:, 0], np.ones(0, bool)
        overall, by_group = calibration.decisions[0]
        # A small group keeps its largest need, which a lower share may have given it.
        small = np.full(size + 1, overall.offsets[0])
        np.maximum.at(small, self.groups, np.where(codes < BEYOND_LIMITS, codes, -np.inf))
        found = np.where(by_group.own, calibration.offsets.tables[0][:-1, 0], small)
        return np.r_[found[1:], overall.offsets], by_group.own[1:]


@dataclass(frozen=True, eq=False)
class CountedNeeds:
    """From these any share can be counted later. The `by` columns stay apart, lest they name a row."""

    columns: tuple[NeedsByGroup, ...]
    _known: dict[float, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, positions: np.ndarray, rows: Rows, heaviest: Sequence[np.ndarray] = ()) -> CountedNeeds:
        assert rows.groups is not None
        codes, columns = to_codes(positions), list(rows.groups.T) or [np.zeros(len(positions), np.int64)]
        weights = [[*heaviest[:1], *heaviest[place + 1 : place + 2]] for place in range(len(columns))]
        return cls(
            tuple(
                NeedsByGroup.of(codes, groups, rows, each)
                for groups, each in zip(columns, weights, strict=True)
            )
        )

    @property
    def rows(self) -> int:
        return len(self.columns[0].codes)

    def positions(self, promise: Promise, sizes: list[int], share: float) -> tuple[Offsets, list[np.ndarray]]:
        """Each group's position for `share`, and which groups have enough rows for a promise of their own."""
        if share not in self._known:
            confidence = promise.confidence and 1 - (1 - promise.confidence) / len(self.columns)
            confidence = confidence if self.columns[1:] else promise.confidence
            plain = Promise((share,), holds_on=promise.holds_on, confidence=confidence, by=promise.by[:1])
            found = [each.counted(plain, size) for each, size in zip(self.columns, sizes or [0], strict=True)]
            codes = [np.floor(table + 0.5)[:, None] for table, _ in found]
            if max(table.max() for table in codes) >= BEYOND_LIMITS:
                raise InfeasibleError(
                    f"No bound within the model's limits covers {percent(share)} of the rows: too many "
                    "labels lie beyond them. Ask for less, or fit again with wider limits."
                )
            self._known[share] = Offsets(tuple(map(to_positions, codes))), [own for _, own in found]
        return self._known[share]


def _rounded_up(weights: np.ndarray) -> np.ndarray:
    """To five bits, since a weight may be a row's price or size."""
    fractions, exponents = np.frexp(weights)
    return np.ldexp(np.ceil(fractions * 32) / 32, exponents)
