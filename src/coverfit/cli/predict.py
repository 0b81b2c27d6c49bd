"""`coverfit predict`: a file's rows and columns, plus the bounds."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from coverfit.cli.options import DataFiles, FileOptions, ModelFile, option
from coverfit.cli.running import counted, tell
from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.files import replacing

if TYPE_CHECKING:
    from coverfit.estimator import BoundRegressor
    from coverfit.tables.reading.table import Table
    from coverfit.tables.writing import Extended


def predict(
    model_file: ModelFile,
    data: DataFiles,
    *,
    output: Annotated[
        Path | None,
        option(
            "FILE", "A .csv, .tsv, .xlsx or .parquet file. Default: CSV on standard output.", "--output", "-o"
        ),
    ] = None,
    prefix: Annotated[str, option("TEXT", "Put this before the names of the new columns.")] = "",
    reading: FileOptions,
) -> None:
    """Add a model's bounds to the rows of a file.

    The rows and their cells stay as they are. Parquet input may be larger than memory.

    \b
    Example:
      coverfit predict delay.coverfit flights_new.csv -o promises.csv
    """
    from coverfit.cli.data import check_output
    from coverfit.tables.columns import listed
    from coverfit.tables.parts import expand
    from coverfit.tables.reading.files import read_batches
    from coverfit.tables.writing import writer_for

    paths, write = expand(data), writer_for(output)
    if output is not None:
        check_output(output, [model_file, *paths])
    tables = read_batches(paths, reading.for_file())

    from coverfit.estimator import load

    bounding = _Bounding(load(model_file), prefix)
    with nullcontext(sys.stdout.buffer) if output is None else replacing(output) as file:
        write(file, bounding.extend(tables))
    bounding.warn()
    if output is not None:
        tell(f"Wrote {counted(bounding.rows, 'row')} to {output}, adding {listed(bounding.names)}.")


class _Bounding:
    """Bounds for one batch after another, with each note and kind of warning told once."""

    def __init__(self, model: BoundRegressor, prefix: str) -> None:
        self.model = model
        self.names = [prefix + name for name in model.bound_names_]
        self.rows = 0
        self.warned: dict[str, list[tuple[str, range]]] = {}  # by wording: the messages and their rows

    def extend(self, tables: Iterable[Table]) -> Iterator[Extended]:
        import polars as pl

        from coverfit.cli.data import model_layout
        from coverfit.tables.reading.layout import typed
        from coverfit.tables.writing import Extended

        fitted = model_layout(self.model)
        for table in tables:
            self._check_names(table)
            X, layout = typed(table, self.model.encoder_.columns, fitted)
            for note in table.notes if self.rows == 0 else ():
                tell(note)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", CoverfitWarning)
                bounds = self.model.predict(X).reshape(len(X), -1)
            for message in (str(warning.message) for warning in caught):
                batches = self.warned.setdefault(re.sub(r"\d[\d,.]*|s\b", "", message), [])
                batches.append((message, range(self.rows + 1, self.rows + len(X) + 1)))
            self.rows += len(X)
            columns = layout["columns"]
            # Only a file that is not split by commas has room for a decimal comma in the new columns.
            uses_commas = table.separator not in (",", None) and layout["decimal"] == ","
            categories = frozenset(table.find(name) for name in columns if columns[name]["kind"] == "text")
            added = pl.DataFrame(bounds, schema=self.names, orient="row")
            yield Extended(table, added, "," if uses_commas else ".", categories)

    def warn(self) -> None:
        for (message, rows), *later in self.warned.values():
            if len(rows) < self.rows:
                message = f"Among rows {rows[0]:,} to {rows[-1]:,}: {message}"
            if later:
                message += f" Likewise in {counted(len(later), 'later block')} of rows."
            warnings.warn(message, CoverfitWarning, stacklevel=2)

    def _check_names(self, table: Table) -> None:
        if taken := [name for name in self.names if name in table.cells.columns]:
            raise CoverfitError(
                f"{table.name} already has a column {taken[0]!r}. "
                "Give the new columns other names with --prefix, as in --prefix new_."
            )
