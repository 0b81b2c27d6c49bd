"""A file's cells as they were saved, and the user's options for reading them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from coverfit.errors import CoverfitError
from coverfit.tables.encoding import check_width
from coverfit.wording import listed, suggestion

TO_THE_END = 2**62


class NoRowsError(CoverfitError):
    """A file is sound, but has no rows to work on. `table` holds its columns, if it has no rows at all."""

    def __init__(self, message: str, table: Sheet | None = None) -> None:
        super().__init__(message)
        self.table = table


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the command-line option of the same name. None leaves the matter to the file."""

    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    skip_row: Sequence[str] = ()  # "2", "5-9" or "100-" for rows of the main file, or "test.csv:2"
    total_row: str | None = None  # "drop" or "keep"
    decimal: str | None = None
    dates: str | None = None  # "day-first", "month-first" or "year-first"
    durations: str | None = None  # "h:mm" or "m:ss"
    missing: Sequence[str] = ()
    text: Sequence[str] = ()
    number: Sequence[str] = ()
    row_prefix: str = ""  # "test.csv:" for a command's second file

    def skipped_in(self, path: str | Path) -> list[range]:
        found = []
        for name, _, rows in (place.rpartition(":") for place in self.skip_row):
            if Path(name).resolve() == Path(path).resolve() if name else not self.row_prefix:
                first, dash, last = rows.partition("-")
                found.append(
                    range(int(first), int(last) + 1 if last else TO_THE_END if dash else int(first) + 1)
                )
        return found

    def skipping(self, rows: int | str) -> str:
        """The option that leaves out a row or a range."""
        return f"--skip-row {self.row_prefix}{rows}"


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

    def find(self, name: str) -> str:
        return find_column(name, self.cells.columns, self.name)

    def find_all(self, texts: Sequence[str] | None) -> list[str]:
        """Columns from repeated options and comma lists. A comma may also be part of a header."""
        lists = ([text] if text in self.cells.columns else text.split(",") for text in texts or ())
        return list(dict.fromkeys(self.find(name) for names in lists for name in names if name.strip()))

    def some_rows(self, count: int, first: int) -> str:
        return (
            f"{count:,} of the {len(self.rows):,} rows of {self.name} (the first is row {self.rows[first]})"
        )

    def place(self, position: int) -> str:
        return f"{self.name}, row {self.rows[position]}"


def find_column(name: str, present: Sequence[str], source: str) -> str:
    """The header that `name` means, whatever its letter case, spaces and underscores."""
    if name in present:
        return name
    found = [header for header in present if name_key(header) == name_key(name)]
    if not found:
        raise CoverfitError(f"{source} has no column {name!r}. {suggestion(name, present)}")
    if len(found) > 1:
        raise CoverfitError(f"{name!r} could mean the columns {listed(found)} of {source}. Spell it exactly.")
    return found[0]


def name_key(name: str) -> str:
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def check_columns(names: Sequence[str]) -> None:
    check_width(len(names))
    for name in names:
        if name.startswith("^") and name.endswith("$"):
            raise CoverfitError(f"Polars takes the column name {name!r} for a pattern. Rename the column.")
