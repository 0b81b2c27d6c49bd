"""`coverfit check`: whether a model's promise holds on fresh outcomes."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated

import typer

from coverfit.cli.options import DataFiles, FileOptions, ModelFile
from coverfit.cli.outcomes import OutcomeOptions
from coverfit.cli.running import show

if TYPE_CHECKING:
    from coverfit.cli.data import Labelled
    from coverfit.fitting.observed import Observed
    from coverfit.tables.reading.table import Table

EXIT_STATUS = {"holds": 0, "broken": 1, "too few rows": 3}


def check(
    model_file: ModelFile,
    data: DataFiles,
    *,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the verdict and its figures as JSON.")
    ] = False,
    outcomes: OutcomeOptions,
    reading: FileOptions,
) -> None:
    """Test whether the promise holds on fresh outcomes.

    The exit status is 0 if it holds, 1 if it is broken, 3 if the rows are too few to tell, and 2 for bad
    input. Parquet input may be larger than memory.

    \b
    Example:
      coverfit check delay.coverfit outcomes.csv || echo "Look at the delay model"
    """
    from coverfit.tables.parts import expand
    from coverfit.tables.reading.files import read_batches

    tables = read_batches(expand(data), reading.for_file())

    from coverfit.estimator import load
    from coverfit.fitting.checking import verdict_on

    model = load(model_file)
    batches = (_observed(table, rows) for table, rows in outcomes.read(model, tables))
    verdict = verdict_on(model.model_, model.certificate_, batches)
    show(json.dumps(verdict.to_dict(), indent=2) if as_json else verdict)
    raise typer.Exit(EXIT_STATUS[verdict.status])


def _observed(table: Table, rows: Labelled) -> Observed:
    """With the file's other columns, since misses may cluster along dates that are not features."""
    from coverfit.fitting.observed import Observed

    others = table.cells.drop(rows.X.columns, strict=False).filter(rows.kept)
    return Observed.of(rows.X.hstack(others.get_columns()), rows.y, rows.weights)
