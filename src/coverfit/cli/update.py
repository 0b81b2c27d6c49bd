"""`coverfit update`: move a model's bounds to follow new outcomes."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from coverfit.cli.options import DataFiles, FileOptions, ModelFile, option
from coverfit.cli.outcomes import OutcomeOptions
from coverfit.cli.running import counted, tell


def update(
    model_file: ModelFile,
    data: DataFiles,
    *,
    output: Annotated[Path, option("FILE", "The model file to write; it may be MODEL.", "--output", "-o")],
    outcomes: OutcomeOptions,
    reading: FileOptions,
) -> None:
    """Follow drift: give new outcomes to a model fitted with --time.

    Rows that the model has counted before are skipped, so a file that grows can be given again and again.
    The output is written whole or not at all.

    \b
    Example:
      coverfit update delay.coverfit outcomes.csv -o next.coverfit
    """
    from coverfit.cli.data import check_output
    from coverfit.tables.parts import expand
    from coverfit.tables.reading.files import read_table

    paths = expand(data)
    check_output(output, paths)

    from coverfit.estimator import load
    from coverfit.fitting.updating import check_updatable, updated

    model = load(model_file)
    before = model.model_
    check_updatable(before.promise, model.certificate_.time)
    ((_, rows),) = outcomes.read(model, [read_table(paths, reading.for_file())])
    model.model_ = updated(before, model.certificate_, model._observed(*rows.arguments))
    model.save(output)
    new = model.model_.outcomes - before.outcomes
    skipped = f", and skipped {len(rows.y) - new:,}" * (new < len(rows.y))
    tell(
        f"Counted {counted(new, 'new outcome')}{skipped}. The model has had {model.model_.outcomes:,} in all."
    )
    tell(f"Wrote the model to {output}.")
