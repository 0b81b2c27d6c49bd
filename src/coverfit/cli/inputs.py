"""The files of a command that fits models."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from coverfit.cli.data import Labelled, Roles, check_output, labelled_rows, tell_columns
from coverfit.cli.options import ColumnOptions, FileOptions
from coverfit.errors import CoverfitError
from coverfit.tables.parts import expand
from coverfit.tables.reading.files import read_table
from coverfit.tables.reading.layout import Layout


@dataclass(frozen=True)
class Files:
    paths: list[Path]
    columns: ColumnOptions
    reading: FileOptions
    calibration: str | None = None
    test: str | None = None

    def check(self, output: Path | None) -> None:
        """Refuse, before any work, a file that is given for two purposes."""
        inputs = [*self.paths, *expand(self.calibration or ()), *expand(self.test or ())]
        if output is not None:
            check_output(output, inputs)
        if len(expand(inputs)) < len(inputs):
            given = ["DATA", *["--calibration"] * bool(self.calibration), *["--test"] * bool(self.test)]
            raise CoverfitError(f"{' and '.join(given)} must be different files, with different rows.")

    def read_whole(self) -> tuple[Roles, Labelled]:
        table = read_table(self.paths, self.reading.for_file())
        roles = Roles.choose(table, self.columns)
        rows = labelled_rows(table, roles, roles.layout(), self.columns.drop_missing_target)
        tell_columns(table, roles, rows.layout)
        return roles, rows

    def read_others(self, roles: Roles, layout: Layout) -> list[Labelled | None]:
        """The calibration and test rows. They are read first, so that a fault does not cost a whole fit."""

        def read(name: str) -> Labelled:
            table = read_table(expand(name), self.reading.for_file(name))
            return labelled_rows(table, roles, layout, self.columns.drop_missing_target)

        return [None if name is None else read(name) for name in (self.calibration, self.test)]
