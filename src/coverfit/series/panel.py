"""A long table as a grid of series and periods, with what its gaps and its other columns mean.

A `LongTable` is the user's rows. A `Reading` is what the fit settled about them, and makes a `Panel`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from coverfit.errors import BadRowsError, CoverfitError
from coverfit.frames.observed import Observed, label_column
from coverfit.frames.tables import as_table
from coverfit.series.frequency import Frequency
from coverfit.series.values import LEAST_SILENCE, SIGNED, Panel, started
from coverfit.tables.encoding import Encoder
from coverfit.tables.hashing import column_bits, name_marks
from coverfit.tables.table import Column, Table, require_columns
from coverfit.units.notation import Notation
from coverfit.wording import counted, listed, setting

GAPS = ("auto", "zero", "unknown")
MOST_CELLS = 200_000_000
MOST_INDICATORS = 12  # for the most frequent values of a text column that is known ahead


@dataclass(frozen=True)
class LongTable:
    """A user's history. Its labels are NaN where they are unknown."""

    table: Table
    labels: np.ndarray
    censored: np.ndarray | None  # None where the user has not said
    target: str | None
    notation: Notation | None

    @classmethod
    def of(cls, X: Any, y: Any, censored: Any = None, fitted: Reading | None = None) -> LongTable:
        table = as_table(X) if fitted is None else as_table(X, fitted.columns, fitted.unread)
        column = label_column(y, X, len(table), ... if fitted is None else fitted.notation)
        labels = (column if column.notation else column.as_kind("number")).floats()
        if (infinite := np.isinf(labels)).any():
            raise BadRowsError("label", "infinite", int(infinite.argmax()), int(infinite.sum()), len(labels))
        if np.isnan(labels).all():
            raise CoverfitError("No row has a label. Give the history with its outcomes.")
        cut = None if censored is None else Observed.of(X, np.zeros(len(table)), censored=censored).censored
        name = getattr(y, "name", None)
        return cls(table, labels, cut, name if isinstance(name, str) and name else None, column.notation)


@dataclass(frozen=True)
class Ahead:
    """Turns the columns that are known ahead (exogenous regressors) into standardized numbers."""

    encoder: Encoder
    indicators: tuple[tuple[int, ...], ...]  # for each text column, the codes that get a number
    logarithmic: tuple[bool, ...]  # for each number; a price acts by its ratio
    centres: tuple[float, ...] = ()
    spreads: tuple[float, ...] = ()

    @classmethod
    def fit(cls, table: Table) -> Ahead:
        encoder = Encoder.fit(table)
        features = encoder.transform(table)
        frequent = (np.argsort(-np.bincount(codes), kind="stable") for codes in features.categories.T)
        plain = cls(
            encoder,
            tuple(tuple(codes[1 : MOST_INDICATORS + 1].tolist()) for codes in frequent),
            tuple((np.nanmin(features.numbers, 0, initial=np.inf) > 0).tolist()),
        )
        numbers = np.ma.masked_invalid(plain(table))
        spreads = numbers.std(0).filled(1)
        spreads = np.where(spreads > 0, spreads, 1)
        return replace(plain, centres=tuple(numbers.mean(0).filled(0)), spreads=tuple(spreads))

    def __call__(self, table: Table) -> np.ndarray:
        features = self.encoder.transform(table)
        numbers = np.where(self.logarithmic, np.log(np.maximum(features.numbers, 1e-9)), features.numbers)
        flags = (
            codes[:, None] == np.array(kept)
            for codes, kept in zip(features.categories.T, self.indicators, strict=True)
        )
        numbers = np.column_stack([numbers, *flags])
        return (numbers - self.centres) / self.spreads if self.centres else numbers


@dataclass(frozen=True)
class Reading:
    """What fitting settled about the columns, so that every later history is read alike."""

    columns: tuple[str, ...]
    time: str
    series: tuple[str, ...]
    frequency: Frequency
    horizon: int
    notation: Notation | None = None
    gaps: str = "auto"  # it stays "auto" if the fitted history had none
    fixed: tuple[str, ...] = ()  # the columns with one value for a series
    ahead: Ahead | None = None
    common: bool = False  # the columns known ahead are the same for all series, as holidays are

    @classmethod
    def fit(
        cls,
        given: LongTable,
        time: str,
        series: tuple[str, ...],
        horizon: int,
        gaps: str,
        known_ahead: Sequence[str] | None,
    ) -> Reading:
        """Without `known_ahead`, every column that changes within a series is taken to be."""
        table = given.table
        require_columns(table.names, [time, *series, *(known_ahead or ())])
        frequency = Frequency.of(table.column(time))
        reading = cls(tuple(table.names), time, series, frequency, horizon, given.notation, gaps)
        grid = _Grid(reading, given)
        others = [
            name
            for name, column in table.columns.items()
            if name not in (time, *series, given.target) and column.kind != "empty"
        ]
        fixed = [name for name in others if _alike_within(table.column(name), grid.codes)]
        ahead = [
            name for name in others if name not in fixed and (known_ahead is None or name in known_ahead)
        ]
        return replace(
            reading,
            gaps=grid.meaning_of_gaps(),
            fixed=tuple(fixed),
            ahead=Ahead.fit(Table.of([table.column(name) for name in ahead])) if ahead else None,
            common=all(_alike_within(table.column(name), grid.periods) for name in ahead),
        )

    @property
    def known_ahead(self) -> tuple[str, ...]:
        return () if self.ahead is None else self.ahead.encoder.columns

    @property
    def unread(self) -> list[str]:
        read = {self.time, *self.series, *self.fixed, *self.known_ahead}
        return [name for name in self.columns if name not in read]

    def panel(self, given: LongTable) -> Panel:
        return _Grid(self, given).panel()

    def to_forecast(self, given: LongTable, future: Any) -> tuple[Panel, np.ndarray]:
        """The series that go on, with their `future`, and a row of each one that has ended."""
        grid = _Grid(self, given)
        panel = grid.panel()
        silent = (grid.rows[:, : grid.known][:, -LEAST_SILENCE - 1 :] < 0).all(1)
        ended = silent & panel.dormant()[:, -1]
        if self.ahead is not None:
            grid.add_future(panel, future, ~ended)
        return panel.take(~ended), panel.rows[ended]

    def name_of(self, table: Table, row: int) -> str:
        """The series of a row, for a message."""
        return " ".join(str(table.column(name)[np.array([row])].texts()[0]) for name in self.series)

    def place(self, table: Table, row: int, period: int) -> str:
        """That row's series in a period, for a message."""
        name, when = self.name_of(table, row), f"{self.time} {self.frequency.text(period)}"
        return f"{name!r} in {when}" if name else when


class _Grid:
    """Places a table's rows by series and period.

    `codes` and `periods` hold each row's, and `firsts` each series' first row. The grid `rows` starts at the
    period `first`, and has `known` periods of history and then the horizon.
    """

    def __init__(self, reading: Reading, given: LongTable) -> None:
        self.reading, self.given, table = reading, given, given.table
        self.periods = reading.frequency.periods(table.column(reading.time))
        for name in reading.series:
            if (missing := table.column(name).missing).any():
                raise BadRowsError(f"{name!r}", "missing", int(missing.argmax()), missing.sum(), len(table))
        _, firsts, codes = np.unique(self._marks(table), return_index=True, return_inverse=True)
        self.codes = np.argsort(np.argsort(firsts))[codes]  # in the order of their first rows
        self.firsts, labelled = np.sort(firsts), self.periods[np.isfinite(given.labels)]
        self.first, self.known = int(labelled.min()), int(np.ptp(labelled)) + 1
        self._check_span(np.unique(labelled))
        self.rows = self._placed(table, self.codes, self.periods)

    @cached_property
    def values(self) -> np.ndarray:
        return np.r_[self.given.labels, np.nan][self.rows[:, : self.known]]

    @cached_property
    def absent(self) -> np.ndarray:
        """The periods without a row, once a series has started."""
        return (self.rows[:, : self.known] < 0) & started(self.values)

    @cached_property
    def inner(self) -> np.ndarray:
        """Those of them that a later value follows."""
        return self.absent & started(self.values[:, ::-1])[:, ::-1]

    def meaning_of_gaps(self) -> str:
        """A file that leaves out zeros has none, and has its gaps in the series that come near to zero."""
        if self.reading.gaps != "auto":
            return self.reading.gaps
        if not (gaps := np.count_nonzero(self.inner)):
            return "auto"
        near_zero, zeros_per_gap = self._gaps_near_zero() / gaps, np.count_nonzero(self.values == 0) / gaps
        if near_zero <= 0.2 or zeros_per_gap >= 1 or np.nanquantile(self.values, SIGNED) < 0:
            return "unknown"
        if near_zero >= 0.8 and zeros_per_gap <= 0.02:
            return "zero"
        series, period = np.argwhere(self.inner)[0]
        raise CoverfitError(
            f"There is no row for {self._place(series, period)}, nor for {gaps - 1:,} more, and the "
            f"labels do not show what that means. If nothing was sold then, set {setting('gaps', 'zero')}. "
            f"If the values were not recorded, set {setting('gaps', 'unknown')}."
        )

    def panel(self) -> Panel:
        reading, rows, labelled = self.reading, self.rows[:, : self.known], np.isfinite(self.values)
        if not labelled.any(1).all():
            name = reading.name_of(self.given.table, self.firsts[labelled.any(1).argmin()])
            raise CoverfitError(
                f"The series {name!r} has no label at all, so nothing tells its size. Drop its rows until it "
                "has one."
            )
        filled, cut = self.absent & (self.meaning_of_gaps() == "zero"), self.given.censored
        panel = Panel(
            np.where(filled, 0.0, self.values),
            np.zeros_like(labelled) if cut is None else np.r_[cut, False][rows] & labelled,
            np.empty((*self.rows.shape, 0)),
            np.full(len(rows), self.first),
            rows[np.arange(len(rows)), labelled.argmax(1)],
        )
        if reading.ahead is None:
            return panel
        # A value that is there only when something was sold would give the sale away.
        if not reading.common and (filled & self.inner).sum() > 0.02 * labelled.sum():
            raise CoverfitError(
                f"The periods without a sale have no row, and so no {listed(reading.known_ahead)}. Add those "
                "rows with a label of 0, or leave such columns out."
            )
        return panel._replace(ahead=self._numbers(self.given.table, self.rows))

    def add_future(self, panel: Panel, future: Any, wanted: np.ndarray) -> None:
        """Fill the panel's later periods from `future`, and refuse if a `wanted` series lacks one."""
        reading, rows = self.reading, self.rows[:, self.known :]
        if future is not None:
            table = as_table(future)
            shared = reading.common and not set(reading.series) <= set(table.names)
            needed = [reading.time, *(() if shared else reading.series), *reading.known_ahead]
            require_columns(table.names, needed, setting("future"))
            codes = np.zeros(len(table), np.int64) if shared else self._codes_of(table)
            periods = reading.frequency.periods(table.column(reading.time))
            given = self._placed(table, codes, periods)[:, self.known :]
            given = given[[0] * len(given)] if shared else given
            panel.ahead[:, self.known :][given >= 0] = self._numbers(table, given)[given >= 0]
            rows = np.maximum(rows, given)
        if len(lacking := np.argwhere((rows < 0) & wanted[:, None])):
            raise CoverfitError(
                f"The model reads {listed(reading.known_ahead)} for the periods that it forecasts, and has "
                f"no row for {self._place(lacking[0, 0], self.known + lacking[0, 1])}. Give those rows with "
                f"{setting('future')}. Leave out of the fit any column that is not known ahead."
            )

    def _gaps_near_zero(self) -> int:
        """Those of series that come within half a standard deviation of 0, or within 2 for counts."""
        with_gaps = self.inner.any(1)
        values = np.ma.masked_invalid(self.values[with_gaps])
        whole = bool((values % 1 == 0).all())
        near_zero = (values.min(1) <= np.maximum(values.std(1) / 2, 2 * whole)).filled(False)
        return int(self.inner[with_gaps][near_zero].sum())

    def _numbers(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """What is known ahead, for a grid of the table's rows; NaN where there is no row."""
        assert self.reading.ahead is not None
        numbers = self.reading.ahead(table)
        if self.reading.common:
            rows = np.broadcast_to(rows.max(0), rows.shape)
        return np.vstack([numbers, np.full(numbers.shape[1], np.nan)]).astype(np.float32)[rows]

    def _marks(self, table: Table) -> np.ndarray:
        if not self.reading.series:
            return np.zeros(len(table), np.uint64)
        return name_marks(table, self.reading.series)

    def _codes_of(self, table: Table) -> np.ndarray:
        """The series of another table's rows; -1 for one that has no history."""
        known, marks = self._marks(self.given.table)[self.firsts], self._marks(table)
        order = np.argsort(known)
        codes = order[np.searchsorted(known, marks, sorter=order).clip(max=len(known) - 1)]
        return np.where(known[codes] == marks, codes, -1)

    def _placed(self, table: Table, codes: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """The row of each series and period, or -1."""
        grid = np.full((len(self.firsts), self.known + self.reading.horizon), -1, np.int32)
        places = periods - self.first
        rows = np.flatnonzero((codes >= 0) & (places >= 0) & (places < grid.shape[1]))
        grid[codes[rows], places[rows]] = rows
        if len(twice := rows[grid[codes[rows], places[rows]] != rows]):
            row = twice[0]
            raise CoverfitError(
                f"Rows {row} and {grid[codes[row], places[row]]} (counting from 0) are both for "
                f"{self._place(codes[row], places[row])}; {counted(len(twice), 'row')} in all repeat "
                "another. Add such rows up, or name every column that tells the series apart in "
                f"{setting('series')}."
            )
        return grid

    def _check_span(self, periods: np.ndarray) -> None:
        """A mistyped year would add a long stretch of periods without a row."""
        frequency, leaps = self.reading.frequency, np.diff(periods)
        if len(periods) > 10 and leaps.max() > 3 * (self.known - leaps.max()):
            at = int(leaps.argmax())
            stray = periods[at + (at > len(periods) / 2)]
            raise CoverfitError(
                f"Row {int((self.periods == stray).argmax())} (counting from 0) has {self.reading.time!r} "
                f"{frequency.text(stray)}, far from most others. Correct it, or drop the rows past that gap."
            )
        if self.known * len(self.firsts) > MOST_CELLS:
            raise CoverfitError(
                f"{len(self.firsts):,} series of {counted(self.known, frequency.noun)} are more than the "
                f"limit of {MOST_CELLS:,} values. Give a shorter history, or the series in several parts."
            )

    def _place(self, series: int, place: int) -> str:
        return self.reading.place(self.given.table, self.firsts[series], self.first + place)


def _alike_within(column: Column, codes: np.ndarray) -> bool:
    order = np.argsort(codes, kind="stable")
    bits = column_bits(column)[order]
    return not ((np.diff(codes[order]) == 0) & (bits[1:] != bits[:-1])).any()
