"""One column of text cells on its way to a type, and the messages about it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import polars as pl

from coverfit.datafiles.sheet import Sheet
from coverfit.errors import CoverfitError
from coverfit.wording import counted

# In lower case. The first kind is missing in any column; the second may well be a category.
MISSING = ["", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>", "nat", "\\n"]
MISSING_UNLESS_TEXT = ["none", "nil", "missing", "unknown", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "."]
WITH_UNIT = r"^-?\d[\d.,]* ?\p{L}{1,7}$|^[\d-]+:\d\d"
FEW_SPELLINGS = 3


@dataclass(frozen=True)
class TextCells:
    table: Sheet
    text: pl.Series  # trimmed, in plain characters, and null where missing
    layout: dict[str, Any]  # how the column is read: given from fitting, and completed by the readers
    may_be_text: bool  # False once fitting or the column's role has settled its kind
    missing: Sequence[str] = ()  # the user's spellings. One with a * matches cells that cannot be read.
    is_new: bool = False  # whether its kind is being found, and not given

    def are_mostly(self, readable: pl.Series) -> bool:
        return 2 * readable.sum() > self.text.count()

    def note(self, message: str) -> None:
        self.table.notes.append(f"Column {self.text.name!r} {message}")

    def error(self, position: int, problem: str) -> CoverfitError:
        headers = self.table.headers.get(self.text.name)
        name = self.text.name if headers is None else headers[position]
        return CoverfitError(
            f"{self.table.place(position)}, column {name!r}: {self.text[position]!r} {problem}"
        )

    def checked(self, values: pl.Series, what: str) -> pl.Series:
        """`values`, if no cell was lost on the way to them."""
        lost = values.is_null() & self.text.is_not_null()
        if lost.any() and (patterns := [each for each in self.missing if "*" in each]):
            expression = "|".join(".*".join(map(pl.escape_regex, each.split("*"))) for each in patterns)
            excused = lost & self.text.str.contains(f"(?is)^({expression})$")
            if excused.any():
                example = self.text.filter(excused)[0]
                self.note(f"has {counted(int(excused.sum()), 'cell')} such as {example!r}, read as missing.")
            lost &= ~excused
        if (failed := lost.arg_true()).is_empty():
            return values
        remedies = list(filter(None, [self._as_missing(failed), self._as_skipped(failed)]))
        if self.may_be_text:
            remedies.append(f"--text {shlex.quote(self.text.name)} to read the column as categories")
        others = f" (nor are {len(failed) - 1:,} more cells)" if len(failed) > 1 else ""
        use = f", or use {', or '.join(remedies)}" if remedies else ""
        raise self.error(failed[0], f"is not {what}{others}. Mend the file{use}.")

    def _as_missing(self, failed: pl.Series) -> str | None:
        spellings = self.text.gather(failed).unique(maintain_order=True)
        if spellings.str.contains(WITH_UNIT).any():
            return None  # such cells are values, and often the largest
        spelling = spellings[0]
        if len(spellings) > FEW_SPELLINGS:
            letters = zip(min(spellings), max(spellings), strict=False)
            spelling = "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], letters)) + "*"
        return f"--missing {shlex.quote(spelling)} to read such cells as missing"

    def _as_skipped(self, failed: pl.Series) -> str | None:
        if self.table.format == "parquet":
            return None
        rows, skipping, first = self.table.rows, self.table.options.skipping, failed[0]
        # A second table follows an empty row, perhaps with a title above its header.
        starts = [place for place in range(max(first - 2, 1), first + 1) if rows[place] > rows[place - 1] + 1]
        if starts:
            rest = skipping(f"{rows[starts[0]]}-")
            return f"{rest} if another table starts there, or {skipping(rows[first])} to leave the row out"
        if len(failed) > 1 and failed[-1] - first < 2 * len(failed):
            return f"{skipping(f'{rows[first]}-{rows[failed[-1]]}')} to leave these rows out"
        return f"{skipping(rows[first])} to leave the row out"


def blanked(text: pl.Series, spellings: list[str]) -> pl.Series:
    return text.set(text.str.to_lowercase().is_in(spellings).fill_null(False), None)


def trimmed(column: pl.Series) -> pl.Series:
    return column.cast(pl.String).str.strip_chars(" \t\r\n\0\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}")


def normalized(text: pl.Series, form: Any) -> pl.Series:
    is_ascii = text.str.len_bytes().sum() == text.str.len_chars().sum()
    return text if is_ascii else text.str.normalize(form)
