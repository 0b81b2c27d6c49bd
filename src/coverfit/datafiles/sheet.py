"""A file's cells as they were saved."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import polars as pl

from coverfit.datafiles.options import ReadOptions
from coverfit.errors import CoverfitError
from coverfit.tables.encoding import check_width
from coverfit.wording import listed, suggestion


class NoRowsError(CoverfitError):
    """A file is sound, but has no rows to work on. `table` holds its columns, if it has no rows at all."""

    def __init__(self, message: str, table: Sheet | None = None) -> None:
        super().__init__(message)
        self.table = table


@dataclass
class Sheet:
    name: str
    cells: pl.DataFrame  # text throughout, except from Parquet
    rows: pl.Series  # each row's number as a spreadsheet shows it
    format: str  # "text", "excel" or "parquet"
    options: ReadOptions
    separator: str | None = None
    plain_utf8: bool = True  # False where a spreadsheet program is the likely reader
    unnamed: tuple[str, ...] = ()  # columns without a header, such as a saved row index
    notes: list[str] = field(default_factory=list)  # what the user should know about the reading
    numeric: dict[str, pl.Series] = field(default_factory=dict)  # per column of a sheet: its true numbers
    elapsed: tuple[str, ...] = ()  # the columns of a sheet that are formatted as durations
    headers: dict[str, pl.Series] = field(default_factory=dict)  # per unpivoted column: each cell's own

    def find(self, name: str) -> str:
        """The header that `name` means, whatever its letter case, spaces and underscores."""
        if name in (present := self.cells.columns):
            return name
        found = [header for header in present if name_key(header) == name_key(name)]
        if not found:
            raise CoverfitError(f"{self.name} has no column {name!r}. {suggestion(name, present)}")
        if len(found) > 1:
            columns = f"{listed(found)} of {self.name}"
            raise CoverfitError(f"{name!r} could mean the columns {columns}. Spell it exactly.")
        return found[0]

    def among(self, names: Iterable[str]) -> list[str]:
        """Those of the `names` that mean a header."""
        present = set(map(name_key, self.cells.columns))
        return [name for name in names if name_key(name) in present]

    def keep(self, rows: pl.Series) -> None:
        self.cells, self.rows = self.cells.filter(rows), self.rows.filter(rows)

    def find_all(self, texts: Sequence[str] | None) -> list[str]:
        """Columns from repeated options and comma lists. A comma may also be part of a header."""
        lists = ([text] if text in self.cells.columns else text.split(",") for text in texts or ())
        return list(dict.fromkeys(self.find(name) for names in lists for name in names if name.strip()))

    def some_rows(self, count: int, first: int) -> str:
        rows = f"{count:,} of the {len(self.rows):,} rows"
        return f"{rows} of {self.name} (the first is row {self.rows[first]})"

    def place(self, position: int) -> str:
        return f"{self.name}, row {self.rows[position]}"


def name_key(name: str) -> str:
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def check_columns(names: Sequence[str]) -> None:
    check_width(len(names))
    for name in names:
        if name.startswith("^") and name.endswith("$"):
            raise CoverfitError(f"Polars takes the column name {name!r} for a pattern. Rename the column.")
