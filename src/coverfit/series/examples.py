"""A forecast as a row of a table: features of its series' past, and the centre and scale of its link.

A learner sees a label as its distance from the series' baseline, in units of the series' usual error.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.frames.observed import Observed
from coverfit.series.closures import Closures
from coverfit.series.panel import Reading
from coverfit.series.smoothing import Smoother, parts_of
from coverfit.series.values import Panel
from coverfit.tables.groups import MISSING_GROUP
from coverfit.tables.table import Column, Table
from coverfit.threads import side_by_side
from coverfit.wording import setting

# Model files name these columns, so they must never change.
KIND, STEP, OF_SERIES, PLANNED = "kind", "step", " of the series", " as planned"
CENTRE, SCALE, CELL, PERIOD, AGE = "link centre", "link scale", "step and kind", "period", "values so far"
NO_FEATURES = (CENTRE, SCALE, CELL, PERIOD, AGE)

MOST_VALUES = 100  # of a `by` column that is known ahead


class Picks(NamedTuple):
    """Forecasts, each by its series, origin and step. Series and origins are places in a panel."""

    series: np.ndarray
    origins: np.ndarray
    steps: np.ndarray

    @classmethod
    def every_step(cls, series: np.ndarray, origins: np.ndarray, horizon: int) -> Picks:
        steps = np.tile(np.arange(1, horizon + 1), len(series))
        return cls(np.repeat(series, horizon), np.repeat(origins, horizon), steps)

    def take(self, rows: np.ndarray) -> Picks:
        return Picks(*(each[rows] for each in self))


@dataclass(frozen=True)
class Grouping:
    """Finds each forecast's value of a `by` column that is known ahead, from the numbers that it becomes."""

    column: str
    names: tuple[str, ...]  # the most frequent first; values that become the same numbers share one
    places: np.ndarray  # of the column's numbers, among all that are known ahead
    numbers: np.ndarray  # (names, places)

    @classmethod
    def fit(cls, reading: Reading, table: Table, name: str) -> Grouping:
        assert reading.ahead is not None
        column = table.column(name)
        _, rows, counts = np.unique(column.as_text().values, return_index=True, return_counts=True)
        values = column[rows[np.argsort(-counts, kind="stable")]]
        if len(values) > MOST_VALUES:
            raise CoverfitError(
                f"{setting('by', name)} has {len(values):,} values, and the limit for a column that is known "
                f"ahead is {MOST_VALUES}. Group by a coarser column, such as a flag."
            )
        same = table[np.zeros(len(values), np.int64)].without([name])
        numbers = np.nan_to_num(reading.ahead(Table.of([*same.columns.values(), values]))).astype(np.float32)
        places = np.flatnonzero(np.ptp(numbers, axis=0))
        texts: dict[tuple[float, ...], list[str]] = defaultdict(list)
        for found, text in zip(numbers[:, places].tolist(), values.texts(), strict=True):
            texts[tuple(found)].append(text or MISSING_GROUP)
        return cls(name, tuple(map(" or ".join, texts.values())), places, np.array(list(texts), np.float32))

    def of(self, panel: Panel, picks: Picks, total: bool) -> Column:
        """A total has the rarest value of its periods, so that one promotion makes it a promoted total."""
        numbers = np.nan_to_num(panel.ahead[..., self.places])
        codes = np.full(numbers.shape[:2], len(self.names))
        for code, wanted in enumerate(self.numbers):
            codes[np.isclose(numbers, wanted).all(2)] = code
        found = np.zeros(len(picks.steps), np.int32)
        for back in range(picks.steps.max() if total else 1):
            places = picks.origins + np.maximum(picks.steps - back, 1)
            found = np.maximum(found, codes[picks.series, places], dtype=np.int32)
        return Column(self.column + PLANNED, "text", found, [*self.names, "(other)"])


@dataclass(frozen=True)
class Examples:
    """Makes the rows that a learner sees."""

    reading: Reading
    smoother: Smoother
    total: bool
    mostly_zeros: float = 0.5  # from this share of recent zeros on, a series is counted with its like
    groupings: tuple[Grouping, ...] = ()
    by_series: tuple[str, ...] = ()  # the `by` columns that also tell the series apart
    # Peaks are counted with their like: a baseline so many times its series' size, or a plan that adds the
    # root of that. Chosen on the jewelry and the orange juice.
    peak: float = 1.5
    closures: Closures | None = None  # None takes every value as it is given

    @property
    def kinds(self) -> int:
        """Usual forecasts, those of series that are mostly zeros, and perhaps peaks."""
        return 2 if self.peak == np.inf else 3

    def read(self, panel: Panel) -> Panel:
        """With its closures marked, and without the values that are no outcomes at all."""
        return panel if self.closures is None else self.closures.marked(panel)

    def rows(self, panel: Panel, table: Table, picks: Picks) -> list[Observed]:
        """In parts, with NaN for unknown labels. `picks` are in the order of the series."""
        chosen, codes = np.unique(picks.series, return_inverse=True)

        def of_part(part: slice) -> Observed:
            rows = np.arange(*np.searchsorted(codes, [part.start, part.stop]))
            within = picks.take(rows)._replace(series=codes[rows] - part.start)
            return self._part(panel.take(chosen[part]), table, within)

        return side_by_side(of_part, parts_of(panel, len(chosen)))

    def outcomes(self, panel: Panel, picks: Picks) -> tuple[np.ndarray, np.ndarray]:
        """The labels, and which are cut short."""
        series, origins, steps = picks
        labels, censored = np.zeros(len(steps)), np.zeros(len(steps), bool)
        for back in range(self.reading.horizon if self.total else 1):
            rows, places = steps > back, np.clip(origins + steps - back, 0, panel.values.shape[1] - 1)
            labels += np.where(rows, panel.values[series, places], 0)
            censored |= rows & panel.censored[series, places]
        # A sum of decimals must not end up just above the multiple of `round_to` that it equals.
        labels = np.where(np.abs(labels - labels.round(9)) < 1e-14 * np.abs(labels), labels.round(9), labels)
        return np.where(origins + steps < panel.values.shape[1], labels, np.nan), censored

    def _part(self, panel: Panel, table: Table, picks: Picks) -> Observed:
        series, origins, steps = picks
        numbers: dict[str, np.ndarray] = defaultdict(lambda: np.empty(len(steps)))
        past = panel.until(int(origins.max()) + 1)
        for number, step in enumerate(self.smoother.steps(past, int(steps.max()), total=self.total), 1):
            rows = np.flatnonzero(steps == number)
            for name, values in (step.features | {CENTRE: step.baseline, SCALE: step.scale}).items():
                numbers[name][rows] = values[series[rows], origins[rows]]
        if self.closures is not None:
            dead = self.closures.dead(past)[series, origins]
            numbers[CENTRE][dead] = numbers[SCALE][dead] = 0
        periods = panel.first[series] + origins + steps
        peaks = (np.sinh(numbers["rise"]) > self.peak) | (np.exp(numbers["lift"]) > self.peak**0.5)
        kinds = np.where(numbers["zeros"] > self.mostly_zeros, 1, 2 * peaks)
        numbers |= {f"place in {season}": periods % season for season in self.smoother.repeated}
        numbers |= {STEP: steps, KIND: kinds, CELL: self.kinds * (steps - 1) + kinds, PERIOD: periods}
        numbers[AGE] = np.isfinite(panel.values).cumsum(1)[series, origins]
        columns = [Column(name, "number", values.astype(np.float64)) for name, values in numbers.items()]
        columns += [
            replace(table.column(name)[panel.rows[series]], name=name + OF_SERIES)
            for name in (*self.reading.fixed, *self.by_series)
        ]
        columns += [each.of(panel, picks, self.total) for each in self.groupings]
        labels, censored = self.outcomes(panel, picks)
        return Observed(Table.of(columns), labels, censored=censored)
