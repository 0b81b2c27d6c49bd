"""`coverfit backtest`: what a model would have done on past rows."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from coverfit.cli.options import ColumnOptions, DataFiles, FileOptions, ModelOptions, option, share
from coverfit.cli.running import show
from coverfit.errors import CoverfitError


def backtest(
    data: DataFiles,
    *,
    every: Annotated[
        str, option("LENGTH", "The period of the report, such as month. Default: about five or more.")
    ] = "auto",
    update: Annotated[str, option("LENGTH", "The time between updates. Default: a day.")] = "auto",
    delay: Annotated[str, option("LENGTH", "How late outcomes are known, such as 2d. Default: 0.")] = "0",
    refit: Annotated[str | None, option("LENGTH", "The time between fits. Default: fit once.")] = None,
    start: Annotated[
        str, option("SIZE", "The share or number of rows before the replay. Default: 40%.")
    ] = "40%",
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    columns: ColumnOptions,
    settings: ModelOptions,
    reading: FileOptions,
) -> None:
    """Replay history, and compare the updated bound with a fixed one.

    It needs --time. A LENGTH is hour, day, week, month, quarter or year, or a multiple such as "2 weeks".
    For a time column of numbers, it is a number in that column's units.

    \b
    Example:
      coverfit backtest flights.csv --target arr_delay --time sched_dep --every month
    """
    if columns.time is None:
        raise CoverfitError("A backtest needs the column that orders the rows. Name it with --time.")
    parameters = settings.parameters()
    before = int(start) if start.isdecimal() else share("--start", start)

    from coverfit.cli.inputs import Files
    from coverfit.tables.parts import expand

    roles, rows = Files(expand(data), columns, reading).read_whole()

    from coverfit.studies.backtest import backtest

    result = backtest(
        roles.estimator(parameters),
        rows.X,
        rows.y,
        every=every,
        update=update,
        delay=delay,
        refit=refit,
        start=before,
        sample_weight=rows.weights,
    )
    show(json.dumps(result.to_dict(), indent=2) if as_json else result)
