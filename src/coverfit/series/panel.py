"""A long table as a grid of series and periods, with what its gaps and its other columns mean.

A `LongTable` is the user's rows. A `Reading` is what the fit settled about them, and makes a `Panel`.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from coverfit.errors import BadRowsError, CoverfitError, CoverfitWarning
from coverfit.frames.observed import Observed, label_column
from coverfit.frames.tables import as_table
from coverfit.series.ahead import Ahead, usual_numbers
from coverfit.series.ends import refuse_far_rows, rows_to_leave_out
from coverfit.series.frequency import PERIODS, Frequency
from coverfit.series.values import LEAST_SILENCE, SIGNED, Panel, started
from coverfit.tables.hashing import column_bits, name_marks
from coverfit.tables.table import Column, Table, require_columns
from coverfit.units.notation import Notation
from coverfit.wording import MOST_NAMES, counted, listed, row_names, setting

GAPS = ("auto", "zero", "unknown")
MOST_CELLS = 200_000_000
MOST_STEPS = 1_000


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
        period: str | None = None,
    ) -> Reading:
        """Without `known_ahead`, every column that changes within a series is, unless the rows are summed."""
        if period is not None:
            gaps, known_ahead = "zero" if gaps == "auto" else gaps, known_ahead or ()
        table = given.table
        require_columns(table.names, [time, *series, *(known_ahead or ())])
        frequency = Frequency.of(table.column(time), period)
        reading = cls(tuple(table.names), time, series, frequency, horizon, given.notation, gaps)
        grid = _Grid(reading, given)
        kept = grid.codes >= 0
        others = [
            name
            for name, column in table.columns.items()
            if name not in (time, *series, given.target) and column.kind != "empty"
        ]
        fixed = [name for name in others if _alike_within(table.column(name)[kept], grid.codes[kept])]
        ahead = [
            name for name in others if name not in fixed and (known_ahead is None or name in known_ahead)
        ]
        moments = grid.periods if period is None else grid.times.values
        return replace(
            reading,
            gaps=grid.meaning_of_gaps(),
            fixed=tuple(fixed),
            ahead=Ahead.fit(Table.of([table.column(name) for name in ahead])) if ahead else None,
            common=all(_alike_within(table.column(name), moments) for name in ahead),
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
    period `first`, and has `known` periods of history and then the horizon. Where several rows make one
    value, it holds one of them. A row that is left out has the code -1.
    """

    def __init__(self, reading: Reading, given: LongTable) -> None:
        self.reading, self.given, table = reading, given, given.table
        frequency, labelled = reading.frequency, np.isfinite(given.labels)
        self.times = frequency.read(table.column(reading.time))
        self.periods = frequency.periods(self.times)
        for name in reading.series:
            if (missing := table.column(name).missing).any():
                raise BadRowsError(f"{name!r}", "missing", int(missing.argmax()), missing.sum(), len(table))
        refuse_far_rows(frequency, self.times, self.periods, labelled)
        kept = ~rows_to_leave_out(frequency, self.times, self.periods, labelled)
        self.marks = self._marks(table)
        self.firsts = _firsts(self.marks, kept)
        self.codes = self._codes_of(self.marks)
        self._name_new(table, self.codes < 0, "only in rows that are left out")
        self.codes[~kept] = -1
        self.first = int(self.periods[labelled & kept].min())
        self.known = int(self.periods[labelled & kept].max()) - self.first + 1
        if self.known * len(self.firsts) > MOST_CELLS:
            raise CoverfitError(
                f"{len(self.firsts):,} series of {counted(self.known, frequency.noun)} are more than the "
                f"limit of {MOST_CELLS:,} values. Give a shorter history, or the series in several parts."
            )
        while not self._exist(np.array([self.known]))[0]:
            self.known += 1
        self.rows, self.leaders = self._placed(self.times, self.codes, self.periods)
        empty = np.flatnonzero(~labelled & (self.leaders >= 0))
        if frequency.sums and len(empty := empty[np.isin(self.leaders[empty], self.leaders[labelled])]):
            warnings.warn(
                f"{row_names(empty)}: no label, so the sum of that {frequency.noun} is unknown. If nothing "
                "was sold, write 0.",
                CoverfitWarning,
                stacklevel=2,
            )

    @cached_property
    def values(self) -> np.ndarray:
        """Rows within a period add up. Those of an hour that the clocks repeat give their mean."""
        labels = _pooled(self.given.labels, self.leaders, mean=not self.reading.frequency.sums)
        if not (self.given.labels % 1 > 0).any():
            labels = labels.round()
        return np.r_[labels, np.nan][self.rows[:, : self.known]]

    @cached_property
    def absent(self) -> np.ndarray:
        """The periods without a row, once a series has started."""
        absent = (self.rows[:, : self.known] < 0) & started(self.values)
        places = np.flatnonzero(absent.any(0))
        absent[:, places] &= self._exist(places)
        return absent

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
        censored = np.zeros_like(labelled)
        if (cut := self.given.censored) is not None:
            censored = np.r_[_pooled(cut, self.leaders) > 0, False][rows] & labelled
        if not (sized := (labelled & ~(censored & (self.values == 0))).any(1)).all():
            name = reading.name_of(self.given.table, self.firsts[sized.argmin()])
            lack = (
                "only periods without sales or stock" if labelled[sized.argmin()].any() else "no label at all"
            )
            raise CoverfitError(
                f"The series {name!r} has {lack}, so nothing tells its size. Drop its rows for now."
            )
        filled = self.absent & (self.meaning_of_gaps() == "zero")
        panel = Panel(
            np.where(filled, 0.0, self.values),
            censored,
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
        return panel._replace(ahead=self._numbers(self.given.table, self.rows, self.leaders))

    def add_future(self, panel: Panel, future: Any, wanted: np.ndarray) -> None:
        """Fill the panel's later periods from `future`, for the `wanted` series."""
        reading, history, ahead = self.reading, self.given.table, panel.ahead[:, self.known :]
        assert reading.ahead is not None
        rows, is_current = self.rows[:, self.known :], False
        reading.ahead.check_plan(
            history, np.flatnonzero(np.isin(self.leaders, rows[rows >= 0])), history, "X"
        )
        if future is not None:
            table = as_table(future)
            shared = reading.common and not set(reading.series) <= set(table.names)
            needed = [reading.time, *(() if shared else reading.series), *reading.known_ahead]
            require_columns(table.names, needed, setting("future"))
            times = reading.frequency.read(table.column(reading.time), "future")
            periods = reading.frequency.periods(times, "future")
            codes = np.zeros(len(table), np.int64) if shared else self._codes_of(self._marks(table))
            later = periods >= self.first + self.known
            self._name_new(table, later & (codes < 0), f"in {setting('future')} but not in the history")
            given, leaders = self._placed(times, np.where(later, codes, -1), periods, "future")
            reading.ahead.check_plan(table, np.flatnonzero(leaders >= 0), history, "future")
            given = given[[0] * len(given) if shared else slice(None), self.known :]
            ahead[given >= 0] = self._numbers(table, given, leaders)[given >= 0]
            rows, is_current = np.maximum(rows, given), bool((later & (codes >= 0)).any())
        if len(leaps := reading.ahead.leaps(panel.ahead[:, : self.known], ahead)):
            series, step, number = leaps[0]
            warnings.warn(
                f"The planned {reading.ahead.encoder.number_names[number]!r} of "
                f"{self._place(series, self.known + step)} is far from all that this series has had "
                f"({counted(len(leaps), 'such value')} in all), so its effect is a guess.",
                CoverfitWarning,
                stacklevel=2,
            )
        lacking = (rows < 0) & wanted[:, None] & self._exist(self.known + np.arange(reading.horizon))
        if not lacking.any():
            return
        series, step = np.argwhere(lacking)[0]
        first, columns = self._place(series, self.known + step), listed(reading.known_ahead)
        if not is_current or (usual := usual_numbers(panel.ahead[:, : self.known])) is None:
            raise CoverfitError(
                f"The model reads {columns} for the periods that it forecasts, and has no row for {first}. "
                f"Give those rows with {setting('future')}. Leave out of the fit any column that is not "
                "known ahead."
            )
        ahead[lacking] = np.broadcast_to(usual, ahead.shape)[lacking]
        warnings.warn(
            f"{setting('future')} has no row for {lacking.sum():,} of {wanted.sum() * reading.horizon:,} "
            f"forecasts, such as {first}. Those take their series' usual {columns}.",
            CoverfitWarning,
            stacklevel=2,
        )

    def _gaps_near_zero(self) -> int:
        """Those of series that come within half a standard deviation of 0, or within 2 for counts.

        One value in twenty must, so that no odd period decides.
        """
        with_gaps = self.inner.any(1)
        values = np.ma.masked_invalid(self.values[with_gaps])
        whole = bool((values % 1 == 0).all())
        ranks = np.minimum(values.count(1) // 20 + 1, values.count(1) // 4)
        lows = np.take_along_axis(np.sort(values.data, 1), ranks[:, None], 1)[:, 0]
        near_zero = (lows <= np.maximum(values.std(1) / 2, 2 * whole)).filled(False)
        return int(self.inner[with_gaps][near_zero].sum())

    def _numbers(self, table: Table, rows: np.ndarray, leaders: np.ndarray) -> np.ndarray:
        """What is known ahead, for a grid of the table's rows; NaN where there is no row."""
        assert self.reading.ahead is not None
        numbers = self.reading.ahead(table)
        for column in numbers.T:
            column[:] = _pooled(column, leaders)
        if self.reading.common:
            rows = np.broadcast_to(rows.max(0), rows.shape)
        return np.vstack([numbers, np.full(numbers.shape[1], np.nan)]).astype(np.float32)[rows]

    def _marks(self, table: Table) -> np.ndarray:
        if not self.reading.series:
            return np.zeros(len(table), np.uint64)
        return name_marks(table, self.reading.series)

    def _codes_of(self, marks: np.ndarray) -> np.ndarray:
        """The series of rows with these marks; -1 for one that has no history."""
        known = self.marks[self.firsts]
        order = np.argsort(known)
        codes = order[np.searchsorted(known, marks, sorter=order).clip(max=len(known) - 1)]
        return np.where(known[codes] == marks, codes, -1)

    def _placed(
        self, times: Column, codes: np.ndarray, periods: np.ndarray, source: str = "X"
    ) -> tuple[np.ndarray, np.ndarray]:
        """The row of each series and period, and for each row the one that stands for it there; or -1."""
        frequency, places = self.reading.frequency, periods - self.first
        grid = np.full((len(self.firsts), self.known + self.reading.horizon), -1, np.int32)
        rows = np.flatnonzero((codes >= 0) & (places >= 0) & (places < grid.shape[1]))
        leaders = np.full(len(codes), -1, np.int32)
        grid[codes[rows], places[rows]] = rows
        leaders[rows] = grid[codes[rows], places[rows]]
        twice = rows[:0] if frequency.sums else rows[leaders[rows] != rows]
        folded = frequency.occurrences(periods[twice]) == 2
        if len(twice := twice[~folded | (times.values[twice] == times.values[leaders[twice]])]):
            row = twice[0]
            place = self._place(codes[row], places[row])
            raise CoverfitError(
                f"{row_names([row, leaders[row]], source)} are both for {place} "
                f"({counted(len(twice), 'repeat')} in all). Correct or remove a wrong row, or name every "
                f"column that tells the series apart in {setting('series')}. If the rows are order lines, "
                f"sum them with {setting('period', frequency.noun if frequency.noun in PERIODS else 'week')}."
            )
        return grid, leaders

    def _exist(self, places: np.ndarray) -> np.ndarray:
        return self.reading.frequency.occurrences(self.first + places) > 0

    def _name_new(self, table: Table, rows: np.ndarray, where: str) -> None:
        if rows.any():
            firsts = _firsts(self._marks(table), rows)
            names = listed([self.reading.name_of(table, row) for row in firsts[:MOST_NAMES]])
            warnings.warn(
                f"No forecast for {len(firsts):,} series {where}, since nothing tells their size: {names}"
                f"{' and more' * (len(firsts) > MOST_NAMES)}. Give each a row of history.",
                CoverfitWarning,
                stacklevel=2,
            )

    def _place(self, series: int, place: int) -> str:
        return self.reading.place(self.given.table, self.firsts[series], self.first + place)


def _firsts(marks: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The first of these rows for each series, in their order."""
    return np.flatnonzero(among)[np.sort(np.unique(marks[among], return_index=True)[1])]


def _pooled(values: np.ndarray, leaders: np.ndarray, mean: bool = True) -> np.ndarray:
    """At each leader's row, the mean or the sum over the rows that it stands for."""
    sums, rows = (np.bincount(leaders + 1, each, len(values) + 1)[1:] for each in (values, None))
    # Decimals must add up as they do on paper, or whole sums would not be whole.
    return sums / np.maximum(rows, 1) if mean else np.where(rows > 1, sums.round(9), sums)


def _alike_within(column: Column, codes: np.ndarray) -> bool:
    order = np.argsort(codes, kind="stable")
    bits, codes = column_bits(column)[order], codes[order]
    return not ((codes[1:] == codes[:-1]) & (bits[1:] != bits[:-1])).any()
