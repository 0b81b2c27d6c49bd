"""The commands that use a model file: to predict, to judge and follow outcomes, and to export."""

from __future__ import annotations

import copy
import itertools
import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import coverfit
from coverfit.cli.bounding import Bounding
from coverfit.cli.command import show, tell
from coverfit.cli.options import (
    CENSORED,
    DataFiles,
    Last,
    ModelFile,
    OutcomeOptions,
    PageOptions,
    PlanOptions,
    TableOutput,
    cover_of,
    refuse,
)
from coverfit.datafiles.options import Names, ReadOptions, option
from coverfit.errors import CoverfitError, RowsWarning
from coverfit.wording import amount, counted, listed, percent, share_text, text_table

if TYPE_CHECKING:
    from coverfit.cli.forecaster_commands import SavedForecaster

EXIT_STATUS = {"holds": 0, "broken": 1, "too few rows": 3}
SAMPLE_ROWS = 2000  # enough to tell how far an update moved the bounds
NextModel = Annotated[Path, option("FILE", "The model file to write; it may be MODEL.", "--output", "-o")]
OtherCover = Annotated[Names, option("SHARES", "Another share than the fitted one, such as 99%, or a list.")]


def predict(
    model_file: ModelFile,
    data: DataFiles,
    *,
    output: TableOutput = None,
    cover: OtherCover = None,
    chance: Annotated[
        str | None, option("COLUMN", "Add the chance that the target is at most this column, or one value.")
    ] = None,
    expected: Annotated[bool, typer.Option("--expected", help="Add each row's mean target.")] = False,
    prefix: Annotated[str, option("TEXT", "Put this before the names of the new columns.")] = "",
    explain: Annotated[
        bool, typer.Option("--explain", help="Add what each column contributes to each bound.")
    ] = False,
    diagnose: Annotated[
        bool, typer.Option("--diagnose", help="Add a word on why each row's bound got more room, if it did.")
    ] = False,
    planning: PlanOptions,
    last: Last = False,
    target: Annotated[
        str | None, option("COLUMN", "A forecaster's target. Default: as in fitting.", "--target", "-t")
    ] = None,
    censored: Annotated[str | None, option("COLUMN", f"{CENSORED} Default: as in fitting.")] = None,
    reading: ReadOptions,
) -> None:
    """Add a model's bounds to the rows of a file.

    The rows and their cells stay as they are. Parquet input may be larger than memory. A forecaster takes the
    whole history as DATA, and bounds the periods after it.

    \b
    Example:
      coverfit predict delay.coverfit flights_new.csv -o promises.csv
    """
    from coverfit.cli.inputs import check_output
    from coverfit.datafiles.parts import expand
    from coverfit.datafiles.reading import read_batches
    from coverfit.datafiles.writing import writer_for

    paths, write = expand(data), writer_for(output)
    check_output(output, [model_file, *paths], "table")
    model, outcomes = coverfit.load(model_file), OutcomeOptions(target, censored=censored)
    if saved := as_forecaster(model, model_file, data, reading, outcomes, planning):
        unfit: Any = {"chance": chance, "prefix": prefix, "explain": explain, "diagnose": diagnose}
        refuse(f"{model_file} holds a forecaster, which gives only bounds and means", **unfit)
        saved.predict(output, cover=cover_of(cover), expected=expected, last=last)
        return
    refuse(f"{model_file} holds no forecaster, and bounds each row by itself", outcomes, last=last)
    bounding = Bounding(model, prefix, explain, cover_of(cover), chance, expected, diagnose)
    write(bounding.extend(read_batches(paths, reading)))
    for warning in bounding.warned.values():
        told = warning.among(bounding.rows) if isinstance(warning, RowsWarning) else warning
        warnings.warn(told, stacklevel=1)
    if output is not None:
        tell(f"Wrote {counted(bounding.rows, 'row')} to {output}, adding {listed(bounding.names)}.")


def check(
    model_file: ModelFile,
    data: DataFiles,
    *,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the verdict and its figures as JSON.")
    ] = False,
    outcomes: OutcomeOptions,
    reading: ReadOptions,
) -> None:
    """Test whether the promise holds on fresh outcomes.

    The exit status is 0 if it holds, 1 if it is broken, 3 if the rows are too few to tell, and 2 for bad
    input. Parquet input may be larger than memory. A forecaster takes the whole history, and is tested on
    the periods since its last fit or update.

    \b
    Example:
      coverfit check delay.coverfit outcomes.csv || echo "Look at the delay model"
    """
    from coverfit.cli.inputs import read_outcomes
    from coverfit.datafiles.parts import expand
    from coverfit.datafiles.reading import read_batches
    from coverfit.datafiles.sheet import NoRowsError

    tables, model = read_batches(expand(data), reading), coverfit.load(model_file)
    if saved := as_forecaster(model, model_file, data, reading, outcomes):
        verdict = saved.check()
    else:
        try:
            verdict = model.check_batches(rows.batch for rows in read_outcomes(model, outcomes, tables))
        except NoRowsError:
            verdict = model.check_batches([])
    show(verdict, as_json)
    raise typer.Exit(EXIT_STATUS[verdict.status])


def report(
    model_file: ModelFile,
    data: DataFiles,
    *,
    output: Annotated[Path, option("FILE", "The HTML page to write.", "--output", "-o")],
    page: PageOptions,
    planning: PlanOptions,
    outcomes: OutcomeOptions,
    reading: ReadOptions,
) -> None:
    """Write a page on how a model fares on rows with known outcomes.

    It says whether the promise holds, and shows bounds against outcomes, coverage by group and over time,
    the weakest slices and the size of the misses. The page is one file, and needs no network. For a
    forecaster it is the page of `coverfit forecast --report`, which takes a fit.

    \b
    Example:
      coverfit report delay.coverfit flights_new.csv -o report.html --unit minutes --row-name flight
    """
    from coverfit.cli.inputs import check_output, files_name, read_outcomes
    from coverfit.datafiles.parts import expand
    from coverfit.datafiles.reading import read_table

    paths = expand(data)
    check_output(output, [model_file, *paths], "a page")
    model = coverfit.load(model_file)
    if saved := as_forecaster(model, model_file, data, reading, outcomes, planning):
        refuse("A forecaster's page takes its words from the history", page)
        show(saved.report(output).verdict)
        return
    (rows,) = read_outcomes(model, outcomes, [read_table(paths, reading)])
    verdict = coverfit.report.write_report(
        model,
        *rows.batch[:3],
        censored=rows.batch.censored,
        path=output,
        **asdict(page),
        source=files_name(*paths),
        model_name=model_file.name,
    )
    tell(f"Wrote the report to {output}.")
    if verdict is not None:
        show(verdict)


def update(
    model_file: ModelFile,
    data: DataFiles,
    *,
    output: NextModel,
    outcomes: OutcomeOptions,
    reading: ReadOptions,
) -> None:
    """Follow drift: give new outcomes to a model fitted with --time, or the grown history to a forecaster.

    Rows that the model has counted before are skipped, so a file that grows can be given again and again.
    The output is written whole or not at all.

    \b
    Example:
      coverfit update delay.coverfit outcomes.csv -o next.coverfit
    """
    from coverfit.cli.inputs import check_output, read_outcomes
    from coverfit.datafiles.parts import ParquetParts, expand
    from coverfit.datafiles.reading import read_table
    from coverfit.datafiles.sheet import NoRowsError

    paths = expand(data)
    check_output(output, paths, "a model")
    model = coverfit.load(model_file)
    if saved := as_forecaster(model, model_file, data, reading, outcomes):
        saved.update(output)
        return
    model.update_batches([])  # only to refuse a model that cannot follow outcomes, before a file is read
    try:
        (rows,) = read_outcomes(model, outcomes, [read_table(paths, reading)])
    except NoRowsError:
        tell("There are no outcomes yet, so the model stays as it is.")
    else:
        before, batches = copy.copy(model), [rows.batch]
        if paths[1:]:  # they may overlap
            files = ParquetParts(paths).file_of_each_row()
            batches = [rows.among(files == file) for file in range(len(paths))]
        model.update_batches(batch for batch in batches if len(batch.X))
        _tell_moves(before, model, rows.batch.X)
    model.save(output)
    tell(f"Wrote the model to {output}.")


def recalibrate(
    model_file: ModelFile,
    data: DataFiles,
    *,
    output: NextModel,
    outcomes: OutcomeOptions,
    reading: ReadOptions,
) -> None:
    """Count the promise again on new outcomes, without training.

    The model must not have learned from these rows. One that was fitted with --time takes `coverfit update`.

    \b
    Example:
      coverfit recalibrate delay.coverfit outcomes.csv -o next.coverfit
    """
    from coverfit.cli.inputs import check_output, read_outcomes
    from coverfit.datafiles.parts import expand
    from coverfit.datafiles.reading import read_table

    paths = expand(data)
    check_output(output, paths, "a model")
    model = _of_rows(model_file, "Give it the grown history with `coverfit update`.")
    (rows,) = read_outcomes(model, outcomes, [read_table(paths, reading)])
    model.recalibrate(*rows.batch[:3], censored=rows.batch.censored).save(output)
    tell(f"Wrote the model to {output}.\n")
    show(model.certificate_)


def tradeoff(
    model_file: ModelFile,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Print what each share would cost, on the rows that the model was counted on.

    \b
    Example:
      coverfit tradeoff delay.coverfit
    """
    model: Any = coverfit.load(model_file)
    table, size = model.tradeoff(), model.certificate_.promise.grid.amount
    if as_json:
        show(json.dumps(table.fill_nan(None).to_dicts(), indent=2))
        return
    forms = {"cover": percent, "loss": amount, "fill_rate": share_text}
    columns = [
        [each.name.replace("_", " ").capitalize(), *map(forms.get(each.name, size), each)] for each in table
    ]
    show("\n".join(text_table(list(zip(*columns, strict=True)), str.rjust)))


def export(
    model_file: ModelFile,
    *,
    output: Annotated[Path, option("FILE", "The ONNX file to write.", "--output", "-o")],
    cover: OtherCover = None,
) -> None:
    """Write a model as one ONNX file, which gives the same bounds without coverfit.

    \b
    Example:
      coverfit export delay.coverfit -o delay.onnx
    """
    from coverfit.cli.inputs import check_output

    check_output(output, [model_file], "an ONNX model")
    _of_rows(model_file, "Run it with `coverfit predict`.").export(output, cover=cover_of(cover))
    tell(f"Wrote the ONNX model to {output}.")


def as_forecaster(
    model: Any,
    path: Path,
    data: list[str],
    reading: ReadOptions,
    outcomes: OutcomeOptions,
    planning: PlanOptions | None = None,
) -> SavedForecaster | None:
    """None for a model of rows."""
    if not _forecasts(model):
        refuse(f"{path} holds no forecaster, and bounds each row by itself", planning or PlanOptions())
        return None
    from coverfit.cli.forecaster_commands import SavedForecaster

    return SavedForecaster(model, path, data, reading, outcomes, planning)


def _forecasts(model: Any) -> bool:
    return "horizon" in vars(model)  # naming the class would import scikit-learn


def _of_rows(path: Path, remedy: str) -> Any:
    if _forecasts(model := coverfit.load(path)):
        raise CoverfitError(f"{path} holds a forecaster, which this command does not take. {remedy}")
    return model


def _tell_moves(before: coverfit.BoundRegressor, after: coverfit.BoundRegressor, X: Any) -> None:
    new, promise = after.outcomes_ - before.outcomes_, after.certificate_.promise
    skipped = f", and skipped {len(X) - new:,}" if new < len(X) else ""
    tell(f"Counted {counted(new, 'new outcome')}{skipped}. The model has had {after.outcomes_:,} in all.")
    if not new:
        return
    with warnings.catch_warnings(action="ignore"):
        sample = X[:: len(X) // SAMPLE_ROWS + 1]
        old, now = (each.predict(sample, as_numbers=True).mean(0).ravel() for each in (before, after))
    sides = ("lower", "upper") if promise.side == "both" else (promise.side,)
    shares = after.cover if isinstance(after.cover, list) else promise.shares
    for (side, level), move, mean in zip(itertools.product(sides, shares), now - old, now, strict=True):
        sign, kind = "+" if move > 0 else "", "a fill rate of " * promise.fill_rate
        tell(
            f"On these rows, the mean {side} bound for {kind}{percent(level)} moved by "
            f"{sign}{promise.grid.amount(move)}, to {promise.grid.amount(mean)}."
        )
