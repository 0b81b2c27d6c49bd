"""`coverfit check`: whether a model's promise holds on fresh outcomes."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from coverfit.cli.options import DataFiles, FileOptions, ModelFile
from coverfit.cli.outcomes import OutcomeOptions
from coverfit.cli.running import show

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
    from coverfit.tables.reading.table import NoRowsError

    tables = read_batches(expand(data), reading.for_file())

    from coverfit.estimator import load
    from coverfit.evaluation.verdict import Verdict
    from coverfit.fitting.checking import verdict_on
    from coverfit.fitting.observed import Observed

    model = load(model_file)
    batches = (Observed.of(*rows.arguments) for rows in outcomes.read(model, tables))
    try:
        verdict = verdict_on(model.model_, model.certificate_, batches)
    except NoRowsError:
        verdict = Verdict(())
    show(json.dumps(verdict.to_dict(), indent=2) if as_json else verdict)
    raise typer.Exit(EXIT_STATUS[verdict.status])
