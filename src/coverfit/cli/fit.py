"""`coverfit fit`: from a file of rows to a model file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from coverfit.cli.options import ColumnOptions, DataFiles, FileOptions, ModelOptions, option
from coverfit.cli.running import show, tell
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
    reading: FileOptions,
) -> None:
    """Fit a bound that covers a share of rows, and save the model.

    \b
    Example: a delay that 90% of each carrier's flights beat, with the least padding
      coverfit fit flights.csv --target arr_delay --cover 90% --loss padding --by carrier -o delay.coverfit
    """
    from coverfit.cli.data import Labelled, Roles, check_output, labelled_rows, tell_columns
    from coverfit.tables.parts import expand
    from coverfit.tables.reading.files import read_table

    parameters = settings.parameters()
    paths = expand(data)
    inputs = [*paths, *expand(calibration or ()), *expand(test or ())]
    check_output(output, inputs)
    if len(expand(inputs)) < len(inputs):
        raise CoverfitError("DATA, --calibration and --test must be different files, with different rows.")

    table = read_table(paths, reading.for_file())
    roles = Roles.choose(table, columns)
    rows = labelled_rows(table, roles, roles.layout(), columns.drop_missing_target)
    tell_columns(table, roles, rows.layout)
    del table  # the text of the cells is larger than the typed rows

    def read_alike(source: str) -> Labelled:
        other = read_table(expand(source), reading.for_file(source))
        return labelled_rows(other, roles, rows.layout, columns.drop_missing_target)

    # Both are read now, so that a fault in one does not cost the user a whole fit.
    held_out = None if calibration is None else read_alike(calibration)
    unseen = None if test is None else read_alike(test)

    from coverfit.estimator import BoundRegressor

    model = BoundRegressor(**parameters, by=list(roles.by) or None, time=roles.time)
    model.fit(rows.X, rows.y, rows.weights, calibration=held_out and held_out.arguments)
    model.layout_ = rows.layout
    model.save(output)
    tell(f"Wrote the model to {output}.\n")
    show(model.certificate_)
    if unseen is not None:
        show(f"\nOn the rows of {test}, which the fit has not seen:\n{model.evaluate(*unseen.arguments)}")
