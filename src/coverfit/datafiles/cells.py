"""One column of text cells on its way to a type, and the messages about it."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import Any

import polars as pl

from coverfit.datafiles.sheet import Sheet
from coverfit.errors import CoverfitError

# In lower case. The first kind is missing in any column; the second may well be a category.
MISSING = ["", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>", "nat", "\\n"]
MISSING_UNLESS_TEXT = ["none", "nil", "missing", "unknown", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "."]


@dataclass(frozen=True)
class Cells:
    table: Sheet
    text: pl.Series  # trimmed, in plain characters, and null where missing
    layout: dict[str, Any]  # how the column is read: given from fitting, and completed by the readers
    may_be_text: bool  # False once fitting or the column's role has settled its kind

    def are_mostly(self, readable: pl.Series) -> bool:
        return 2 * readable.sum() > self.text.count()

    def note(self, message: str) -> None:
        self.table.notes.append(f"Column {self.text.name!r} {message}")

    def error(self, position: int, problem: str) -> CoverfitError:
        return CoverfitError(
            f"{self.table.place(position)}, column {self.text.name!r}: {self.text[position]!r} {problem}"
        )

    def checked(self, values: pl.Series, what: str) -> pl.Series:
        """`values`, if no cell was lost on the way to them."""
        failed = (values.is_null() & self.text.is_not_null()).arg_true()
        if failed.is_empty():
            return values
        first = failed[0]
        remedies = [f"--missing {shlex.quote(self.text[first])} to read such cells as missing"]
        if self.table.format != "parquet":
            remedies.append(f"{self.table.options.skipping(self.table.rows[first])} to leave the row out")
        if self.may_be_text:
            remedies.append(f"--text {shlex.quote(self.text.name)} to read the column as categories")
        others = f" (nor are {len(failed) - 1:,} more cells)" * (len(failed) > 1)
        raise self.error(first, f"is not {what}{others}. Mend the file, or use {', or '.join(remedies)}.")


def blanked(text: pl.Series, spellings: list[str]) -> pl.Series:
    return text.set(text.str.to_lowercase().is_in(spellings).fill_null(False), None)


def trimmed(column: pl.Series) -> pl.Series:
    return column.cast(pl.String).str.strip_chars(" \t\r\n\0\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}")


def normalized(text: pl.Series, form: Any) -> pl.Series:
    is_ascii = text.str.len_bytes().sum() == text.str.len_chars().sum()
    return text if is_ascii else text.str.normalize(form)
