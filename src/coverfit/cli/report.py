"""`coverfit report`: a page on how a model fares on outcomes."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from coverfit.cli.options import DataFiles, FileOptions, ModelFile, option
from coverfit.cli.outcomes import OutcomeOptions
from coverfit.cli.running import show, tell


def report(
    model_file: ModelFile,
    data: DataFiles,
    *,
    output: Annotated[Path, option("FILE", "The HTML page to write.", "--output", "-o")],
    outcomes: OutcomeOptions,
    reading: FileOptions,
) -> None:
    """Write a page on how a model fares on rows with known outcomes.

    It says whether the promise holds, and shows bounds against outcomes, coverage by group and over time,
    the weakest slices and the size of the misses. The page is one file, and needs no network.

    \b
    Example:
      coverfit report delay.coverfit flights_new.csv -o report.html
    """
    from coverfit.cli.data import check_output
    from coverfit.tables.parts import expand
    from coverfit.tables.reading.files import read_table

    paths = expand(data)
    check_output(output, [model_file, *paths])
    table = read_table(paths, reading.for_file())

    from coverfit.estimator import load
    from coverfit.report import write_report

    model = load(model_file)
    (rows,) = outcomes.read(model, [table])
    verdict = write_report(model, rows.X, rows.y, rows.weights, path=output)
    tell(f"Wrote the report to {output}.")
    if verdict is not None:
        show(verdict)
