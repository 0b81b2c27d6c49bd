"""`coverfit forecast`: from a file of history to bounds for the coming periods."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import coverfit
from coverfit.cli.command import tell
from coverfit.cli.options import (
    CENSORED,
    ColumnOptions,
    DataFiles,
    FillRate,
    Learner,
    ModelOptions,
    Quiet,
    Seed,
    Side,
    TableOutput,
    Target,
)
from coverfit.datafiles.options import Names, ReadOptions, option
from coverfit.errors import CoverfitError
from coverfit.wording import counted

if TYPE_CHECKING:
    from coverfit.datafiles.sheet import Sheet


@dataclass(frozen=True)
class ForecastOptions:
    """The forecaster's parameters, other than those that name columns."""

    horizon: Annotated[int, option("PERIODS", "How many periods to forecast. Default: 1.")] = 1
    total: Annotated[bool, typer.Option("--total", help="Bound the sum of the periods up to each step.")] = (
        False
    )
    season: Annotated[
        str, option("PERIODS", "The periods in a season, such as 12 or 24,168; 1 for none. Default: found.")
    ] = "auto"
    gaps: Annotated[
        str, option("MEANING", "zero or unknown: what a period without a row means. Default: found.")
    ] = "auto"
    cover: Annotated[Names, option("SHARES", "The share to cover: 90% or 0.9, or a list. Default: 90%.")] = (
        None
    )
    fill_rate: FillRate = None
    side: Side = "upper"
    loss: Annotated[str, option("NAME", "As for coverfit fit. Default: squared.")] = "auto"
    round_to: Annotated[str | None, option("STEP", "Make bounds multiples of this, or one of 2,8,16.")] = None
    limits: Annotated[str, option("LOW,HIGH", "The range of the bounds, as for coverfit fit.")] = "auto"
    learner: Learner = "auto"
    seed: Seed = 0
    quiet: Quiet = False

    def parameters(self) -> dict[str, Any]:
        own, seasons = ("horizon", "total", "season", "gaps"), self.season.split(",")
        shared = ModelOptions(**{name: value for name, value in vars(self).items() if name not in own})
        given = vars(self) | shared.parameters()
        if all(part.strip().isdecimal() for part in seasons):
            given["season"] = list(map(int, seasons))
        return {name: given[name] for name in coverfit.Forecaster().get_params() if name in given}


def forecast(
    data: DataFiles,
    *,
    target: Target,
    time: Annotated[str, option("COLUMN", "The column of periods: dates, or numbers.", "--time")],
    series: Annotated[Names, option("COLUMNS", "What tells the series apart. Default: one series.")] = None,
    output: TableOutput = None,
    last: Annotated[bool, typer.Option("--last", help="Write only the last step of each series.")] = False,
    expected: Annotated[bool, typer.Option("--expected", help="Also write each period's mean.")] = False,
    by: Annotated[
        Names, option("COLUMNS", "Keep the promise for each value of these fixed or planned columns.")
    ] = None,
    report: Annotated[
        Path | None, option("FILE", "Also write an HTML page, which takes a second fit.")
    ] = None,
    future: Annotated[
        str | None,
        option("FILE", "The coming periods, with the columns that are known ahead, such as price."),
    ] = None,
    censored: Annotated[str | None, option("COLUMN", CENSORED)] = None,
    drop: Annotated[Names, option("COLUMNS", "Columns to leave out.")] = None,
    settings: ForecastOptions,
    reading: ReadOptions,
) -> None:
    """Bound the coming periods of every series in a history.

    DATA has one row for each series and period. A column that changes within a series is used only if the
    --future file has it too.

    \b
    Example: the stock that covers four weeks' demand for 95% of the products
      coverfit forecast sales.csv --target units --time week --series sku --horizon 4 --total --cover 95%
    """
    from coverfit.cli.inputs import check_output, files_name, read_rows
    from coverfit.datafiles.layout import typed, with_names
    from coverfit.datafiles.parts import expand
    from coverfit.datafiles.reading import read_second, read_table
    from coverfit.datafiles.roles import Roles
    from coverfit.datafiles.writing import Extended, writer_for

    paths, later, write = expand(data), expand(future or ()), writer_for(output)
    check_output(output, [*paths, *later], "table")
    check_output(report, [*paths, *later], "a page")
    parameters, table = settings.parameters(), _with_dates(read_table(paths, reading), time)
    roles = Roles.choose(table, ColumnOptions(target, drop=drop, by=series, time=time, censored=censored))
    rows = read_rows(table, roles, roles.layout(), drop_missing_target=True)
    X, y, cut = _with_empty_targets(table, rows, roles.features)
    for name in roles.by:
        if len(empty := X[name].is_null().arg_true()):
            raise CoverfitError(
                f"The series {name!r} is missing in {table.some_rows(len(empty), empty[0])}. Fill them in or "
                "remove those rows."
            )
    planned = None
    if future is not None:
        plan = _with_dates(read_second(future, reading), time)
        planned = typed(plan, plan.among(roles.features), with_names(rows.layout, X.select(roles.by)))[0]
    known_ahead = [] if planned is None else planned.columns
    model = coverfit.Forecaster(**parameters, time=roles.time, series=list(roles.by), known_ahead=known_ahead)
    model.set_params(by=table.find_all(by)).fit(X, y, censored=cut)
    forecasts = model.predict(X, y, planned, expected=expected, censored=cut)
    added = [*model.bound_names_, *["expected"] * expected]
    if last:
        forecasts = forecasts.filter(forecasts["step"] == settings.horizon)
    written = _as_written(table, X.select(roles.by), forecasts.drop(added))
    write([Extended.of(written, forecasts.select(added), rows.layout, roles.by)])
    tell(str(model.certificate_))
    if output is not None:
        tell(f"Wrote {counted(forecasts.height, 'row')} to {output}.")
    if report is not None:
        from coverfit.report.forecast_page import write_forecast

        write_forecast(model, X, y, planned, censored=cut, path=report, source=files_name(*paths))
        tell(f"Wrote the report to {report}.")


def _with_dates(table: Sheet, time: str) -> Sheet:
    """With the first day in place of each week such as 2024-W05, or each quarter such as 2024Q1."""
    import polars as pl

    column = table.cells[table.find(time)]
    if column.dtype != pl.String:
        return table
    parts = column.str.extract_groups(r"(?i)^\s*(\d{4})[- ]?([WQ])(\d\d?)\s*$").struct.unnest()
    year, letter, number = parts[:, 0], parts[:, 1].str.to_uppercase(), parts[:, 2].cast(pl.Int64)
    weeks = (year + " " + number.cast(pl.String) + " 1").str.to_date("%G %V %u", strict=False)
    quarters = (year + " " + (3 * number - 2).cast(pl.String) + " 1").str.to_date("%Y %m %d", strict=False)
    days = weeks.zip_with((letter == "W").fill_null(False), quarters).cast(pl.String).fill_null(column)
    return replace(table, cells=table.cells.with_columns(days.alias(column.name)))


def _with_empty_targets(table: Sheet, rows: Any, features: tuple[str, ...]) -> tuple[Any, Any, Any]:
    """A row with an empty target says that its period is unknown, where no row might mean no sale."""
    import polars as pl

    from coverfit.datafiles.layout import typed

    X, y, _, cut = rows.batch
    if rows.kept.all():
        return X, y, cut
    places = pl.select(pl.when(rows.kept).then(rows.kept.cum_sum().cast(pl.Int64) - 1)).to_series()
    if not isinstance(y, pl.Series):
        raise CoverfitError(
            f"Some rows of {table.name} have an empty target. Remove them, and set --gaps unknown."
        )
    cut = None if cut is None else cut.gather(places).fill_null(False)
    return typed(table, features, rows.layout)[0], y.gather(places), cut


def _as_written(table: Sheet, series: Any, cells: Any) -> Sheet:
    """Each series gets the cells of its last row in the history, and dates have a time only if needed."""
    import polars as pl

    rows = pl.zeros(cells.height, pl.UInt32, eager=True)
    if names := series.columns:
        last = series.with_row_index("step").unique(names, keep="last")  # no series may be called "step"
        rows = cells.select(names).join(last, on=names, maintain_order="left")["step"]
    for column in cells.select(pl.col(pl.Datetime)):
        if column.dt.truncate("1d").equals(column):
            cells = cells.with_columns(column.dt.date())
        elif table.format != "parquet":
            offset = "%:z" if column.dtype.time_zone else ""
            cells = cells.with_columns(column.dt.to_string(f"%Y-%m-%d %H:%M:%S{offset}"))
    cells = cells.with_columns(table.cells[name].gather(rows) for name in names)
    return replace(table, cells=cells, rows=table.rows.gather(rows))
