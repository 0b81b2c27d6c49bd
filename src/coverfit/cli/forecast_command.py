"""`coverfit forecast`: from a file of history to bounds for the coming periods."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import coverfit
from coverfit.cli.command import tell
from coverfit.cli.options import (
    CENSORED,
    DataFiles,
    FillRate,
    Last,
    Learner,
    ModelOptions,
    PlanOptions,
    Quiet,
    Seed,
    Side,
    TableOutput,
)
from coverfit.datafiles.options import Names, ReadOptions, option
from coverfit.wording import counted


@dataclass(frozen=True)
class ForecastOptions:
    """The forecaster's parameters, other than those that name columns."""

    horizon: Annotated[int, option("PERIODS", "How many periods to forecast. Default: 1.")] = 1
    total: Annotated[bool, typer.Option("--total", help="Bound the sum of the periods up to each step.")] = (
        False
    )
    period: Annotated[
        str | None,
        option("LENGTH", "Sum the rows of each hour, day, week, month, quarter or year, as for order lines."),
    ] = None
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
        own, seasons = ("horizon", "total", "period", "season", "gaps"), self.season.split(",")
        shared = ModelOptions(**{name: value for name, value in vars(self).items() if name not in own})
        given = vars(self) | shared.parameters()
        if all(part.strip().isdecimal() for part in seasons):
            given["season"] = list(map(int, seasons))
        return {name: given[name] for name in coverfit.Forecaster().get_params() if name in given}


def forecast(
    data: DataFiles,
    *,
    target: Annotated[
        str | None, option("COLUMN", "The column to bound. With --period, default: count.", "--target", "-t")
    ] = None,
    time: Annotated[
        str | None, option("COLUMN", "The column of periods: dates, or numbers.", "--time")
    ] = None,
    series: Annotated[Names, option("COLUMNS", "What tells the series apart. Default: one series.")] = None,
    wide: Annotated[
        str | None, option("WHAT", "periods or series: DATA has one column for each of those.")
    ] = None,
    output: TableOutput = None,
    save: Annotated[
        Path | None, option("MODEL", "Keep the forecaster, for predict, check, update, backtest and report.")
    ] = None,
    last: Last = False,
    expected: Annotated[bool, typer.Option("--expected", help="Also write each period's mean.")] = False,
    by: Annotated[
        Names, option("COLUMNS", "Keep the promise for each value of these fixed or planned columns.")
    ] = None,
    report: Annotated[
        Path | None, option("FILE", "Also write an HTML page, which takes a second fit.")
    ] = None,
    planning: PlanOptions,
    censored: Annotated[str | None, option("COLUMN", CENSORED)] = None,
    drop: Annotated[Names, option("COLUMNS", "Columns to leave out.")] = None,
    settings: ForecastOptions,
    reading: ReadOptions,
) -> None:
    """Bound the coming periods of every series in a history.

    DATA has one row for each series and period, unless --period or --wide says otherwise. A column that
    changes within a series is used only if the --future file has it too.

    \b
    Example: the stock that covers four weeks' demand for 95% of the products
      coverfit forecast sales.csv --target units --time week --series sku --horizon 4 --total --cover 95%

    \b
    Example: this week's orders, to serve 98% of the units from the shelf
      coverfit forecast sales.csv --target units --time week --series sku --items stock.csv --fill-rate 98%
    """
    from coverfit.cli.forecaster_commands import bounds_table, orders_table, read_items, write_page
    from coverfit.cli.inputs import check_output, tell_read
    from coverfit.datafiles.histories import HistoryFile, Shape, naming_rows
    from coverfit.datafiles.parts import expand
    from coverfit.datafiles.reading import read_second, read_table
    from coverfit.datafiles.writing import writer_for

    future = planning.future
    paths, later, write = expand(data), expand(future or ()), writer_for(output)
    later += expand(planning.items or ())
    check_output(output, [*paths, *later], "table")
    check_output(report, [*paths, *later], "a page")
    check_output(save, [*paths, *later], "a model")
    parameters, table = settings.parameters(), read_table(paths, reading)
    plan = None if future is None else read_second(future, reading)
    shape = Shape(target, time, series, censored, drop, wide, settings.period)
    history = HistoryFile.read(table, shape, plan.cells.columns if plan else ())
    tell_read(table.cells.height, table, table.notes)
    X, y, cut, planned = history.X, history.y, history.censored, history.plan(plan) if plan else None
    names, known_ahead = list(history.roles.by), [] if planned is None else planned.columns
    if items := read_items(planning, history, reading):
        parameters |= {"horizon": max(settings.horizon, items.horizon), "total": True}
    model = coverfit.Forecaster(**parameters, time=history.time, series=names, known_ahead=known_ahead)
    with naming_rows(X=history.table, future=plan):
        model.set_params(by=history.table.find_all(by)).fit(X, y, censored=cut)
        model.layout_ = history.layout | ({"review": items.review} if items else {})
        if items:
            bounds = orders_table(model, history, planned, items)
        else:
            bounds = bounds_table(model, history, planned, expected=expected, last=last)
        write([bounds])
        tell(str(model.certificate_))
        if output is not None:
            tell(f"Wrote {counted(bounds.added.height, 'row')} to {output}.")
        if save is not None:
            model.save(save)
            tell(f"Wrote the model to {save}.")
        if report is not None:
            write_page(model, history, planned, items, report, paths)
