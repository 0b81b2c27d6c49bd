"""A forecast as a row of a table: features of its series' past, and the centre and scale of its link.

A learner sees a label as its distance from the series' baseline, in units of the series' usual error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from coverfit.frames.observed import Observed
from coverfit.series.panel import Reading
from coverfit.series.smoothing import Smoother, parts_of
from coverfit.series.values import Panel
from coverfit.tables.table import Column, Table

# Model files name these columns, so they must never change.
KIND, STEP, OF_SERIES = "kind", "step", " of the series"
CENTRE, SCALE, CELL, PERIOD, AGE = "link centre", "link scale", "step and kind", "period", "values so far"
NO_FEATURES = (CENTRE, SCALE, CELL, PERIOD, AGE)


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
class Examples:
    """Makes the rows that a learner sees."""

    reading: Reading
    smoother: Smoother
    total: bool
    mostly_zeros: float = 0.5  # from this share of recent zeros on, a series is counted with its like

    def rows(self, panel: Panel, table: Table, picks: Picks) -> Iterator[Observed]:
        """In parts, with NaN for unknown labels. `picks` are in the order of the series."""
        chosen, codes = np.unique(picks.series, return_inverse=True)
        for part in parts_of(panel, len(chosen)):
            rows = np.arange(*np.searchsorted(codes, [part.start, part.stop]))
            within = picks.take(rows)._replace(series=codes[rows] - part.start)
            yield self._part(panel.take(chosen[part]), table, within)

    def outcomes(self, panel: Panel, picks: Picks) -> tuple[np.ndarray, np.ndarray]:
        """The labels, and which are cut short."""
        series, origins, steps = picks
        labels, censored = np.zeros(len(steps)), np.zeros(len(steps), bool)
        for back in range(self.reading.horizon if self.total else 1):
            rows, places = steps > back, np.minimum(origins + steps - back, panel.values.shape[1] - 1)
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
        periods, sparse = panel.first[series] + origins + steps, numbers["zeros"] > self.mostly_zeros
        numbers |= {f"place in {season}": periods % season for season in self.smoother.repeated}
        numbers |= {STEP: steps, KIND: sparse, CELL: 2 * (steps - 1) + sparse, PERIOD: periods}
        numbers[AGE] = np.isfinite(panel.values).cumsum(1)[series, origins]
        columns = [Column(name, "number", values.astype(np.float64)) for name, values in numbers.items()]
        columns += [
            replace(table.column(name)[panel.rows[series]], name=name + OF_SERIES)
            for name in self.reading.fixed
        ]
        labels, censored = self.outcomes(panel, picks)
        return Observed(Table.of(columns), labels, censored=censored)
