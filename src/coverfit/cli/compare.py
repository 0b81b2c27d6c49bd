"""`coverfit compare`: is the model worth it, and what does each share cost?"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from coverfit.cli.options import ColumnOptions, DataFiles, FileOptions, ModelOptions, option, share
from coverfit.cli.running import show, tell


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
    settings: ModelOptions,
    reading: FileOptions,
) -> None:
    """Compare the model with simple methods, and price each share.

    On unseen rows and at equal coverage, it shows the loss beside that of a constant, a shifted mean model
    and a calibrated quantile model. It takes the options of `coverfit fit`, and saves no model.

    \b
    Example:
      coverfit compare flights.csv --target arr_delay --cover 90% --loss padding -o comparison.html
    """
    from coverfit.cli.inputs import Files
    from coverfit.tables.parts import expand

    parameters = settings.parameters()
    priced = [] if shares.lower() == "none" else [share("--shares", part) for part in shares.split(",")]
    files = Files(expand(data), columns, reading, test=test)
    files.check(output)
    roles, rows = files.read_whole()
    _, unseen = files.read_others(roles, rows.layout)

    from coverfit.studies.compare import compare as compare_models

    model, test_rows = roles.estimator(parameters), unseen and unseen.arguments
    comparison = compare_models(model, rows.X, rows.y, rows.weights, test=test_rows, shares=priced)
    if output is not None:
        from coverfit.report import write_comparison

        write_comparison(comparison, output)
        tell(f"Wrote the page to {output}.")
    show(json.dumps(comparison.to_dict(), indent=2) if as_json else comparison)
