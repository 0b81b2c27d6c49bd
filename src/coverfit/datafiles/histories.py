"""A file of history, and a plan for the coming periods, as a forecaster takes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from types import SimpleNamespace
from typing import Any

import msgspec
import polars as pl

from coverfit.datafiles.cells import MISSING, blanked, trimmed
from coverfit.datafiles.layout import SAMPLE_CELLS, Layout, typed, with_names
from coverfit.datafiles.number_cells import NUMBER
from coverfit.datafiles.roles import Roles, known_rows
from coverfit.datafiles.sheet import Sheet
from coverfit.datafiles.totals import FOOTER
from coverfit.datafiles.wide import FEWEST_COLUMNS, WIDE, are_periods, period_headers, unpivoted
from coverfit.errors import CoverfitError, check_choice
from coverfit.frames.series import as_column
from coverfit.series.spellings import first_days, spelling_of
from coverfit.wording import FILE_ROWS, listed

COUNT = "rows counted"  # the label of a file whose rows are counted


@dataclass(frozen=True)
class Shape:
    """Where a file has its history, by the options of the same names."""

    target: str | None = None
    time: str | None = None
    series: Sequence[str] | None = None
    censored: str | None = None
    drop: Sequence[str] | None = None
    wide: str | None = None
    period: str | None = None

    def long(self, table: Sheet) -> tuple[Sheet, Shape]:
        """The table with a column each for the time and the label, and their names."""
        if self.wide is None:
            self._require_long(table)
            if self.target is not None:
                return table, self
            ones = table.cells.with_columns(pl.lit("1").alias(COUNT))
            return replace(table, cells=ones), replace(self, target=COUNT)
        check_choice("--wide", self.wide, WIDE)
        dropped, target = table.find_all(self.drop), self.target or "value"
        names = [name for name in table.cells.columns if name not in dropped]
        if table.options.total_row != "keep":
            totals = [name for name in names if FOOTER.fullmatch(name.strip(" :"))]
            names = _without(table, names, totals, "as totals; --total-row keep changes that")
        if self.wide == "series":
            dated = are_periods(table, [str(table.cells[each][-1]).strip() for each in names])
            time = table.find(self.time or next(compress(names, dated), names[0]))
            name = (self.series or ["series"])[0]
            others = [each for each in names if each not in (time, *table.unnamed)]
            wordy = [
                each for each in others if not table.cells[each].cast(pl.String).str.contains(r"^\W*\d").any()
            ]
            spread = {each: each for each in _without(table, others, wordy, "which hold no numbers")}
            if not spread:
                raise CoverfitError(f"{table.name} has no column for a series beside {time!r}.")
            shape = replace(self, target=target, time=time, series=[name], drop=None)
            return unpivoted(table, [time], spread, name, target), shape
        spread = {name: time for name, time in period_headers(table).items() if name in names}
        if not spread:
            raise CoverfitError(
                f"With --wide periods, the columns of {table.name} must be named by their periods, such as "
                f"2024-01-29, 2024-W05 or Week 5. They are {listed(table.cells.columns, 8)}."
            )
        kept, time = [name for name in names if name not in spread], self.time or "period"
        # A sum or a mean beside the periods would give the labels away.
        before = {*names[: names.index(next(iter(spread)))], *table.find_all(self.series)}
        kept = _without(table, kept, [name for name in kept if name not in before], "which name no period")
        named = [name for name in kept if name not in table.unnamed] or kept
        shape = replace(self, target=target, time=time, series=self.series or named[:1], drop=None)
        return unpivoted(table, kept, spread, time, target), shape

    def _require_long(self, table: Sheet) -> None:
        try:
            if self.time is None or not (self.target or self.period):
                raise CoverfitError(
                    "Name the column of periods with --time, and the column to bound with --target. To count "
                    "the rows of each period, give --period in place of --target."
                )
            table.find_all([self.time, *filter(None, [self.target]), *(self.series or ())])
        except CoverfitError as error:
            last = trimmed(pl.Series([str(cell) for cell in table.cells.row(-1)[1:]], dtype=pl.String))
            numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in last)
            hint = ""
            if period_headers(table):
                hint = " If it has a column for each period, add --wide periods."
            elif numbers >= max(FEWEST_COLUMNS - 1, (last != "").sum() - 1):
                hint = " If it has a column for each series, add --wide series."
            raise CoverfitError(f"{error}{hint}") from None


@dataclass(frozen=True)
class HistoryFile:
    """`X`, `y` and `censored` have a row for each of the `table`. Build one with `read` or `read_like`."""

    table: Sheet  # in the long form
    roles: Roles  # its `by` are the series
    layout: Layout  # with the `shape`: all that `read_like` needs
    X: pl.DataFrame
    y: Any
    censored: pl.Series | None

    @classmethod
    def read(
        cls, given: Sheet, shape: Shape, planned: Sequence[str] = (), fitted: Layout | None = None
    ) -> HistoryFile:
        """`planned` are the columns of the plan, if there is one."""
        table, long = shape.long(given)
        fitted, time = fitted or {}, table.find(str(long.time))
        sample = _filled(table.cells[time].unique(maintain_order=True).head(SAMPLE_CELLS))
        spelling = fitted.get("spelling") or spelling_of(as_column(time, sample))
        table = _with_dates(table, time, spelling)
        unused = dict.fromkeys(("cluster", "weight", "row_id", "features", "increasing", "decreasing"))
        if long.period:  # the lines' other columns are not read, so none of their cells is an error
            unused["features"] = [time, *_kept_in_sums(table, long, planned)]
        roles = Roles.choose(table, SimpleNamespace(**vars(long), **unused, by=long.series))
        if long.period and (others := [name for name in table.cells.columns if name not in roles.columns]):
            table.notes.append(f"Left out of the sums by {long.period}: {listed(others)}.")
        columns = roles.layout()["columns"]
        columns[time] |= {"keeps_offsets": True}
        alike = {*roles.features, roles.target}  # a column of marks is read as its option says
        known = {name: each for name, each in fitted.get("columns", {}).items() if name in alike}
        layout = fitted | roles.layout() | {"columns": columns | known}
        (X, y, _, cut), layout, kept = known_rows(table, roles, layout, drop_missing_target=True)
        if not kept.any():
            raise roles.no_outcomes(table)
        if not kept.all():  # an empty target says that its period is unknown; no row might mean no sale
            if not isinstance(y, pl.Series):
                raise CoverfitError(
                    f"Some rows of {table.name} have an empty target. Remove them, and set --gaps unknown."
                )
            places = pl.select(pl.when(kept).then(kept.cum_sum().cast(pl.Int64) - 1)).to_series()
            X, y = typed(replace(table, notes=[]), roles.features, layout)[0], y.gather(places)
            cut = None if cut is None else cut.gather(places).fill_null(False)
        _require_filled(table, X, [*roles.by, time])
        layout |= {"shape": msgspec.to_builtins(shape), "spelling": spelling}
        return cls(table, roles, layout, X, y, cut)

    @classmethod
    def read_like(
        cls, given: Sheet, fitted: Layout, target: str | None = None, censored: str | None = None
    ) -> HistoryFile:
        """A later file, as the one that gave this `layout` was read, unless it has other such columns."""
        shape, marks = Shape(**fitted["shape"]), fitted.get("censored") or []
        if censored is None and marks and not given.among(marks[:1]):
            raise CoverfitError(
                f"{given.name} has no column {marks[0]!r}, which marks the periods that were cut short, as "
                "by a stock-out. Add it, or name another with --censored. If there are none, say "
                "--censored false."
            )
        shape = replace(shape, target=target or shape.target, censored=censored or shape.censored)
        dropped = given.among(name for text in shape.drop or () for name in [text, *text.split(",")])
        return cls.read(given, replace(shape, drop=dropped), list(fitted["columns"]), fitted)

    @property
    def time(self) -> str:
        return str(self.roles.time)

    def plan(self, plan: Sheet) -> pl.DataFrame:
        """The columns that a second file shares with the history, with the same types and names."""
        plan = _with_dates(plan, plan.find(self.time), self.layout["spelling"])
        layout = with_names(self.layout, self.X.select(self.roles.by))
        planned = typed(plan, plan.among(self.roles.features), layout)[0]
        _require_filled(plan, planned, plan.among([*self.roles.by, self.time]))
        return planned

    def as_written(self, cells: pl.DataFrame) -> Sheet:
        """Each series gets the cells of its last row in the history, and dates have a time only if needed."""
        table, names, rows = self.table, list(self.roles.by), pl.zeros(cells.height, pl.UInt32, eager=True)
        if names:  # no series may be called "step"
            last = self.X.select(names).with_row_index("step").unique(names, keep="last")
            rows = cells.select(names).join(last, on=names, maintain_order="left")["step"]
        for column in cells.select(pl.col(pl.Datetime)):
            if column.dt.truncate("1d").equals(column):
                cells = cells.with_columns(column.dt.date())
            elif table.format != "parquet":
                offset = "%:z" if getattr(column.dtype, "time_zone", None) else ""
                cells = cells.with_columns(column.dt.to_string(f"%Y-%m-%d %H:%M:%S{offset}"))
        cells = cells.with_columns(table.cells[name].gather(rows) for name in names)
        return replace(table, cells=cells, rows=table.rows.gather(rows))


@contextmanager
def naming_rows(**tables: Sheet | None) -> Iterator[None]:
    """Within it, messages about the rows of these arguments, such as `X`, give their numbers in the files."""
    token = FILE_ROWS.set({source: (each.name, each.rows) for source, each in tables.items() if each})
    try:
        yield
    finally:
        FILE_ROWS.reset(token)


def _without(table: Sheet, names: list[str], unwanted: list[str], why: str) -> list[str]:
    if unwanted:
        table.notes.append(f"Left out the columns {listed(unwanted)}, {why}.")
    return [name for name in names if name not in unwanted]


def _filled(column: pl.Series) -> pl.Series:
    return blanked(trimmed(column), MISSING) if column.dtype == pl.String else column


def _with_dates(table: Sheet, time: str, spelling: str | None) -> Sheet:
    """With the first day in place of each week such as 2024-W05, or month such as Jan-00."""
    cells = table.cells[time]
    if not spelling or cells.cast(pl.String).str.contains("[-/.].+[-/.]").all():  # whole dates
        return table
    column = as_column(time, _filled(cells))
    with naming_rows(X=table):
        days = pl.Series(time, first_days(column, spelling).values).dt.date()
    return replace(
        table, cells=table.cells.with_columns(days if table.format == "parquet" else days.cast(str))
    )


def _kept_in_sums(table: Sheet, shape: Shape, planned: Sequence[str]) -> list[str]:
    """The other columns that are planned, or have one value for each series."""
    series = table.find_all(shape.series)
    taken = {*series, *table.find_all(shape.drop), *table.unnamed, table.find(str(shape.target))}
    taken |= set(map(table.find, table.among((shape.censored or "").split("=")[:1])))
    others = [name for name in table.cells.columns if name not in taken]
    count = table.cells.select(series).n_unique() if series else 1
    ahead = set(map(table.find, table.among(planned)))
    return [name for name in others if name in ahead or table.cells.select(*series, name).n_unique() == count]


def _require_filled(table: Sheet, typed: pl.DataFrame, names: Sequence[str]) -> None:
    for name in names:
        if len(empty := typed[name].is_null().arg_true()):
            raise CoverfitError(
                f"{name!r} is missing in {table.some_rows(len(empty), empty[0])}. Fill them in or remove "
                "those rows."
            )
