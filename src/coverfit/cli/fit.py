"""`coverfit fit`: from a file of rows to a model file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from coverfit.cli.options import ColumnOptions, DataFiles, FileOptions, ModelOptions, option
from coverfit.cli.running import show, tell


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
            help="Train the network on batches from disk. Default: for large Parquet input.",
            show_default=False,
        ),
    ] = None,
    checkpoint_every: Annotated[
        float, option("SECONDS", "How often a streaming fit saves its progress. Default: 60.")
    ] = 60,
    reading: FileOptions,
) -> None:
    """Fit a bound that covers a share of rows, and save the model.

    \b
    Example: a delay that 90% of each carrier's flights beat, with the least padding
      coverfit fit flights.csv --target arr_delay --cover 90% --loss padding --by carrier -o delay.coverfit
    """
    from coverfit.cli.inputs import Files
    from coverfit.cli.training import fit_streaming, fit_whole, streams
    from coverfit.tables.parts import expand

    parameters = settings.parameters()
    files = Files(expand(data), columns, reading, calibration, test)
    files.check(output)
    if streams(files, parameters, stream):
        fitted = fit_streaming(files, parameters, output, checkpoint_every)
    else:
        fitted = fit_whole(files, parameters, output)
    if fitted is None:
        return
    model, unseen = fitted
    tell(f"Wrote the model to {output}.\n")
    show(model.certificate_)
    if unseen is not None:
        show(f"\nOn the rows of {test}, which the fit has not seen:\n{model.evaluate(*unseen.arguments)}")
