"""The commands that fit models: `fit`, `backtest` and `compare`."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import coverfit
from coverfit.cli.command import is_first_process, show, tell
from coverfit.cli.model_commands import as_forecaster
from coverfit.cli.options import (
    ColumnOptions,
    DataFiles,
    ModelOptions,
    OutcomeOptions,
    PageOptions,
    PlanOptions,
    ReplayColumns,
    refuse,
    share,
)
from coverfit.datafiles.options import ReadOptions, option
from coverfit.errors import CoverfitError


def fit(
    data: DataFiles,
    *,
    output: Annotated[Path, option("FILE", "The model file to write.", "--output", "-o")],
    columns: ColumnOptions,
    settings: ModelOptions,
    calibration: Annotated[
        str | None, option("FILE", "Calibrate on these rows, and fit on all of DATA.")
    ] = None,
    test: Annotated[
        str | None, option("FILE", "Print coverage and loss on these rows, which the fit never sees.")
    ] = None,
    stream: Annotated[
        bool | None,
        typer.Option(
            help="Read the rows in batches from disk. Default: for large Parquet input.", show_default=False
        ),
    ] = None,
    checkpoint_every: Annotated[
        float, option("SECONDS", "How often a streaming fit saves its progress. Default: 60.")
    ] = 60,
    reading: ReadOptions,
) -> None:
    """Fit a bound that covers a share of rows, and save the model.

    \b
    Example: a delay that 90% of each carrier's flights beat, with the least padding
      coverfit fit flights.csv --target arr_delay --cover 90% --loss padding --by carrier -o delay.coverfit
    """
    from coverfit.cli.inputs import Files, estimator_for

    parameters = settings.parameters()
    files = Files(data, columns, reading, calibration, test)
    files.check(output, "a model")
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    if streams := files.streams(parameters, stream):
        roles, layout, read, size = files.stream()
    else:
        roles, rows = files.read_whole()
        layout = rows.layout
    held_out, unseen = (each and each.batch for each in files.read_others(roles, layout))
    model = estimator_for(roles, parameters)
    if streams:
        model.fit_batches(read, size, held_out, checkpoint=checkpoint, checkpoint_every=checkpoint_every)
    else:
        model.fit(*rows.batch[:3], calibration=held_out, censored=rows.batch.censored)
    if not is_first_process():
        return
    model.layout_ = layout
    model.save(output)
    if streams:
        checkpoint.unlink(missing_ok=True)
    tell(f"Wrote the model to {output}.\n")
    show(model.certificate_)
    if unseen is not None:
        evaluation = model.evaluate(*unseen[:3], censored=unseen.censored)
        show(f"\nOn the rows of {test}, which the fit has not seen:\n{evaluation}")


def backtest(
    data: DataFiles,
    *,
    every: Annotated[
        str, option("LENGTH", "The period of the report, such as month. Default: about five or more.")
    ] = "auto",
    update: Annotated[str, option("LENGTH", "The time between updates. Default: a day.")] = "auto",
    delay: Annotated[
        str, option("LENGTH", "How late outcomes are known: 2d, or 'label in days'. Default: 0.")
    ] = "0",
    refit: Annotated[str | None, option("LENGTH", "The time between fits. Default: fit once.")] = None,
    start: Annotated[
        str, option("SIZE", "The share or number of rows before the replay. Default: 40%.")
    ] = "40%",
    stock: Annotated[
        bool, typer.Option("--stock", help="Replay as if the bound were the stock, and only sales were seen.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    output: Annotated[
        Path | None, option("FILE", "For a forecaster: write the replay's HTML page.", "--output", "-o")
    ] = None,
    planning: PlanOptions,
    columns: ReplayColumns,
    settings: ModelOptions,
    reading: ReadOptions,
) -> None:
    """Replay history, and compare the updated bound with a fixed one.

    It needs --time. A LENGTH is hour, day, week, month, quarter or year, or a multiple such as "2 weeks".
    For a time column of numbers, it is a number in that column's units.

    With a file from `coverfit forecast --save` before DATA, it replays that forecaster's settings. A LENGTH
    is then a number of periods.

    \b
    Example:
      coverfit backtest flights.csv --target arr_delay --time sched_dep --every month
      coverfit backtest sales.coverfit sales.csv -o replay.html
    """
    from coverfit.cli.inputs import Files, estimator_for, holds_model

    before = int(start) if start.isdecimal() else share("--start", start)
    when: Any = {"every": every, "update": update, "delay": delay, "refit": refit, "start": before}
    if holds_model(path := Path(data[0])):
        outcomes = OutcomeOptions(columns.target, censored=columns.censored)
        if not (saved := as_forecaster(coverfit.load(path), path, data[1:], reading, outcomes, planning)):
            raise CoverfitError(f"{path} holds no forecaster. Leave it out, and give the options of its fit.")
        others = replace(columns, target=None, censored=None)
        refuse(f"{path} has its own settings", others, replace(settings, quiet=False))
        refuse("A forecaster's outcomes come as each period ends", delay=delay != "0", stock=stock)
        saved.model.set_params(verbose=settings.parameters()["verbose"])
        show(saved.backtest(output, every=every, update=update, refit=refit, start=before), as_json)
        return
    refuse("No forecaster's file comes before DATA", planning, output=output)
    if columns.target is None:
        raise CoverfitError("Name the column to bound with --target, or put a forecaster's file before DATA.")
    if columns.time is None:
        raise CoverfitError("A backtest needs the column that orders the rows. Name it with --time.")
    parameters = settings.parameters()
    roles, rows = Files(data, columns, reading).read_whole()
    X, y, weights, censored = rows.batch
    model = estimator_for(roles, parameters)
    result = coverfit.backtest(model, X, y, **when, sample_weight=weights, censored=censored, stock=stock)
    show(result, as_json)


def compare(
    data: DataFiles,
    *,
    columns: ColumnOptions,
    output: Annotated[Path | None, option("FILE", "Also write an HTML page.", "--output", "-o")] = None,
    test: Annotated[str | None, option("FILE", "Test on these rows. Default: a quarter of DATA.")] = None,
    shares: Annotated[
        str,
        option("SHARES", "The shares to price, one fit each, or none. Default: 80%,90%,95%,99%.", "--shares"),
    ] = "80%,90%,95%,99%",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")] = False,
    page: PageOptions,
    settings: ModelOptions,
    reading: ReadOptions,
) -> None:
    """Compare the model with simple methods, and price each share.

    On unseen rows and at equal coverage, it shows the loss beside that of a constant, a shifted mean model
    and a calibrated quantile model. It takes the options of `coverfit fit`, and saves no model.

    \b
    Example:
      coverfit compare flights.csv --target arr_delay --cover 90% --loss padding -o comparison.html
    """
    from coverfit.cli.inputs import Files, estimator_for, files_name

    parameters = settings.parameters()
    priced = [] if shares.lower() == "none" else [share("--shares", part) for part in shares.split(",")]
    files = Files(data, columns, reading, test=test)
    files.check(output, "a page")
    roles, rows = files.read_whole()
    _, unseen = files.read_others(roles, rows.layout)
    model = estimator_for(roles, parameters)
    comparison = coverfit.compare(
        model, *rows.batch[:3], test=unseen and unseen.batch, shares=priced, censored=rows.batch.censored
    )
    if output is not None:
        source = files_name(*files.inputs)
        coverfit.report.write_comparison(comparison, output, **asdict(page), source=source)
        tell(f"Wrote the page to {output}.")
    show(comparison, as_json)
