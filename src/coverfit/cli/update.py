"""`coverfit update`: move a model's bounds to follow new outcomes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from coverfit.cli.options import DataFiles, FileOptions, ModelFile, option
from coverfit.cli.outcomes import OutcomeOptions
from coverfit.cli.running import counted, tell

if TYPE_CHECKING:
    from coverfit.cli.data import Labelled
    from coverfit.estimator import BoundRegressor
    from coverfit.fitting.model import Model
    from coverfit.fitting.observed import Table

SAMPLE_ROWS = 2000  # enough to tell how far the bounds moved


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
    from coverfit.tables.reading.table import NoRowsError

    paths = expand(data)
    check_output(output, paths)

    from coverfit.estimator import load
    from coverfit.fitting.updating import check_updatable

    model = load(model_file)
    check_updatable(model.model_.promise, model.certificate_.time)
    try:
        (rows,) = outcomes.read(model, [read_table(paths, reading.for_file())])
    except NoRowsError:
        tell("There are no outcomes yet, so the model stays as it is.")
    else:
        _follow(model, rows, paths)
    model.save(output)
    tell(f"Wrote the model to {output}.")


def _follow(model: BoundRegressor, rows: Labelled, paths: list[Path]) -> None:
    import numpy as np

    from coverfit.fitting.observed import Observed
    from coverfit.fitting.updating import updated
    from coverfit.tables.parts import Parts

    before, observed = model.model_, Observed.of(*rows.arguments)
    files = Parts(paths).file_of_each_row()[rows.kept.to_numpy()] if paths[1:] else np.zeros(len(rows.y))
    if rows.weights is not None:
        files = files[rows.weights.to_numpy() > 0]  # as in `observed`
    model.model_ = after = updated(before, model.certificate_, observed, files)
    new = after.outcomes - before.outcomes
    skipped = f", and skipped {len(rows.y) - new:,}" * (new < len(rows.y))
    tell(f"Counted {counted(new, 'new outcome')}{skipped}. The model has had {after.outcomes:,} in all.")
    if new:
        _tell_moves(before, after, observed.table[:: len(observed) // SAMPLE_ROWS + 1])


def _tell_moves(before: Model, after: Model, table: Table) -> None:
    from coverfit.evaluation.numbers import amount
    from coverfit.promise.terms import percent

    ends = ("lower", "upper") if after.promise.side == "both" else (after.promise.side,)
    old, new = before.bounds(table).mean(0), after.bounds(table).mean(0)
    for end, side in enumerate(ends):
        for index, share in enumerate(after.shares):
            move = new[end, index] - old[end, index]
            tell(
                f"On these rows, the mean {side} bound for {percent(share)} moved by "
                f"{'+' * int(move > 0)}{amount(move)}, to {amount(new[end, index])}."
            )
