"""The options for reading a file. It imports nothing heavy, since `--help` lists them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from coverfit.errors import CoverfitError, check_choice

TO_THE_END = 2**62
MARKS = {"point": ".", "comma": ",", ".": ".", ",": ","}
Names = list[str] | None


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


@dataclass
class ReadOptions:
    """What settles a file that can be read in more than one way. None leaves the matter to the file."""

    encoding: Annotated[
        str | None, option("NAME", "A text file's encoding, such as cp1250. Default: detected.")
    ] = None
    separator: Annotated[
        str | None, option("CHARACTER", "What separates cells, or tab. Default: detected.")
    ] = None
    sheet: Annotated[str | None, option("NAME", "The sheet of a workbook.")] = None
    header_row: Annotated[
        int | None, option("ROW", "The row of column names, from 1. Default: detected.")
    ] = None
    skip_row: Annotated[
        Names, option("ROWS", "Rows to leave out, as a spreadsheet numbers them: 2,5-9,100-.")
    ] = None
    total_row: Annotated[str | None, option("ACTION", "drop or keep rows that look like totals.")] = None
    decimal: Annotated[str | None, option("MARK", "point or comma, where 1,234 could be either.")] = None
    dates: Annotated[str | None, option("ORDER", "day-first, month-first or year-first, for 01/02/24.")] = (
        None
    )
    durations: Annotated[str | None, option("FORM", "h:mm or m:ss, for durations such as 12:30.")] = None
    missing: Annotated[
        Names, option("TEXT", "One more spelling of a missing value, with * for any text; may be repeated.")
    ] = None
    text: Annotated[Names, option("COLUMNS", "Read these columns as categories.", "--text")] = None
    number: Annotated[Names, option("COLUMNS", "Read these columns as numbers.")] = None
    row_prefix: str = ""  # no option: "test.csv:" for a command's second file, as in --skip-row test.csv:2

    def __post_init__(self) -> None:
        for name, value, allowed in (
            ("--total-row", self.total_row, ("drop", "keep")),
            ("--decimal", self.decimal, MARKS),
            ("--dates", self.dates, ("day-first", "month-first", "year-first")),
            ("--durations", self.durations, ("h:mm", "m:ss")),
        ):
            if value is not None:
                check_choice(name, value, allowed)
        separator = "\t" if self.separator in ("tab", r"\t") else self.separator
        if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
            raise CoverfitError(f"--separator must be one character such as ';', or tab; got {separator!r}.")
        places = [place.strip() for text in self.skip_row or () for place in text.split(",")]
        ranges = [re.fullmatch(r"(?:.+:)?([1-9][0-9]{0,15})(?:-([0-9]{0,16}))?", place) for place in places]
        if not all(found and int(found[2] or found[1]) >= int(found[1]) for found in ranges):
            raise CoverfitError(
                f"--skip-row takes row numbers, such as 2,150 or 5-9 or 100-; got {','.join(places)!r}."
            )
        for name in filter(None, (place.rpartition(":")[0] for place in places)):
            if not Path(name).is_file():
                raise CoverfitError(f"--skip-row names {name}, and there is no such file. Give its path.")
        self.separator, self.skip_row, self.decimal = separator, places, MARKS.get(self.decimal or "")

    def skipped_in(self, path: str | Path) -> list[range]:
        found = []
        for name, _, rows in (place.rpartition(":") for place in self.skip_row or ()):
            if Path(name).resolve() == Path(path).resolve() if name else not self.row_prefix:
                first, dash, last = rows.partition("-")
                found.append(range(int(first), TO_THE_END if dash and not last else int(last or first) + 1))
        return found

    def skipping(self, rows: int | str) -> str:
        """The option that leaves out a row or a range."""
        return f"--skip-row {self.row_prefix}{rows}"
