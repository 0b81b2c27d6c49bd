"""Numbers as people write them: either decimal mark, grouped thousands, a sign and a unit."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from coverfit.datafiles.cells import TextCells
from coverfit.datafiles.sheet import Sheet

OTHER_MARK = {".": ",", ",": "."}
USUAL_MARK = {",": ".", ";": ","}  # by the file's separator
NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
CODE = r"^(0\d+|\d{16,})$"  # a number would lose the zeros of 00123, or the last digits of a long key
UNIT = r"(\p{Sc})|\d ?([^\d\s.,:()+\-][^\d.,:()]{0,7})$"
SHARE_WITH_UNIT = 0.9
UNCLEAR_MARK = (
    "may hold a decimal mark or a thousands separator. Name the decimal mark with --decimal point or "
    "--decimal comma."
)


def _grammar(mark: str) -> str:
    group = f"[{OTHER_MARK[mark]} '\N{RIGHT SINGLE QUOTATION MARK}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d\d\d?)*{group}\d{{3}})"
    return rf"^[+-]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"


@dataclass(frozen=True)
class Marks:
    """What a whole file, and fitting, tell about the decimal mark."""

    likely: str | None  # for a column that proves nothing itself
    expected: str | None  # before any cell is seen
    proofs: dict[str, int]  # the cells that only this mark can read

    @classmethod
    def of(cls, table: Sheet, columns: Sequence[Numerals], fitted: dict[str, Any]) -> Marks:
        proven = {column.proven_mark() for column in columns} - {None}
        if not proven and fitted.get("separator") == table.separator:
            proven = {fitted.get("decimal")}
        return cls(
            table.options.decimal or (proven.pop() if len(proven) == 1 else None),
            fitted.get("decimal") or USUAL_MARK.get(table.separator or ""),
            {mark: sum(column.proofs(mark) for column in columns) for mark in OTHER_MARK},
        )


class Numerals:
    """A column's text cells without their unit, and which of them each decimal mark can read.

    `numeric` marks the cells that a workbook holds as numbers. No mark or unit applies to those.
    """

    def __init__(self, cells: TextCells, numeric: pl.Series | None = None) -> None:
        self.cells = cells
        self.written = text = cells.text if numeric is None else cells.text.set(numeric, None)
        self.unit = None
        self.are_plain = text.cast(pl.Float64, strict=False).count() == text.count()
        if not self.are_plain:
            self.unit = _common_unit(text) or cells.layout.get("unit")
            text = _with_plain_sign(_without_unit(text, self.unit))
        self.text = text
        self.readable = {mark: text.str.contains(_grammar(mark)).fill_null(False) for mark in OTHER_MARK}

    def readable_somehow(self) -> pl.Series:
        return self.readable["."] | self.readable[","]

    def proofs(self, mark: str) -> int:
        return int((self.readable[mark] & ~self.readable[OTHER_MARK[mark]]).sum())

    def proven_mark(self) -> str | None:
        """The mark that reads more cells: 1,5 and 1.234,5 prove a comma, and 1,234 proves nothing."""
        points, commas = self.proofs("."), self.proofs(",")
        return None if points == commas else "." if points > commas else ","

    def read(self, marks: Marks) -> pl.Series:
        cells = self.cells
        mark = cells.table.options.decimal or self._mark(marks)
        digits = self.text.set(~self.readable[mark], None)
        is_plain = mark == "." and self.are_plain
        values = digits.cast(pl.Float64, strict=False) if is_plain else _values(digits, mark)
        if self.written.count() < cells.text.count():
            stored = cells.text.set(self.written.is_not_null(), None)
            values = values.fill_null(stored.cast(pl.Float64, strict=False))
        values = cells.checked(values, "a number" + " with a decimal comma" * (mark == ","))
        spellings = pl.Series(cells.missing, dtype=pl.String)
        if absent := _values(spellings.filter(spellings.str.contains(_grammar(mark))), mark).to_list():
            values = values.replace(list(set(absent)), None)
        self._settle_unit()
        # Kubernetes writes half a processor as 500m, and two as 2.
        if self.unit == "m" and self.written.str.contains(r"\dm$").any():
            bare = (~self.written.str.ends_with("m") & (values != 0)).arg_true()
            if len(bare):
                raise cells.error(bare[0], "has no unit among cells such as '500m'. Write all in one unit.")
        return self._shares(values) if cells.layout.get("unit") == "%" else values

    def _mark(self, marks: Marks) -> str:
        proven = self.proven_mark()
        mark = proven or marks.likely or "."
        unclear = (self.readable["."] & self.readable[","] & self.text.str.contains("[.,]")).arg_true()
        if unclear.is_empty():
            return proven or "."
        separator = self.cells.table.separator
        if self.text.str.contains(",").any() or separator == ";":
            is_open = marks.likely is None
        else:
            # In a workbook or a file split by commas, 1.234 may be a plain number beside a typed 1,5.
            is_open = marks.likely == "," and separator in (",", None)
        # A stray 2,5 must not turn many cells like 1.234 into thousands.
        is_surprising = marks.expected not in (None, mark) and marks.proofs[mark] <= len(unclear)
        if is_surprising or (is_open and not proven):
            raise self.cells.error(unclear[0], UNCLEAR_MARK)
        return mark

    def _settle_unit(self) -> None:
        cells = self.cells
        if self.unit in (None, cells.layout.get("unit")):
            return
        if "unit" in cells.layout:
            position = cells.text.str.contains(self.unit, literal=True).arg_true()[0]
            fitted = repr(cells.layout["unit"]) if cells.layout["unit"] else "numbers without a unit"
            raise cells.error(
                position, f"is in {self.unit!r}, but the model was fitted on {fitted}. Convert it."
            )
        cells.layout["unit"] = self.unit
        meaning = "shares: 12% is 0.12" if self.unit == "%" else f"numbers of {self.unit!r}"
        cells.note(f"is read as {meaning}.")

    def _shares(self, values: pl.Series) -> pl.Series:
        table, name = self.cells.table, self.cells.text.name
        has_sign = self.written.str.contains("%", literal=True)
        bare = (~has_sign & (values != 0)).arg_true()
        if len(bare) and name not in table.find_all(table.options.number):
            raise self.cells.error(
                bare[0],
                "has no % in a column of percentages, and may be a percentage or a share. Add the %, or use "
                f"--number {shlex.quote(name)} if such cells are shares, with 0.3 for 30%.",
            )
        return (values / 100).zip_with(has_sign.fill_null(False), values)


def first_code(text: pl.Series) -> str | None:
    codes = text.filter(text.str.contains(CODE))
    return codes[0] if len(codes) else None


def _values(numerals: pl.Series, mark: str) -> pl.Series:
    digits = numerals.str.replace_all(rf"[^\w+\-{mark}]", "").str.replace(",", ".", literal=True)
    return digits.cast(pl.Float64, strict=False)


def _common_unit(text: pl.Series) -> str | None:
    sample = text.drop_nulls().head(1000).str.extract_groups(UNIT).struct.unnest()
    units = sample.select(pl.coalesce(pl.all())).to_series()
    for unit in units.drop_nulls().mode():
        if (units == unit).sum() >= SHARE_WITH_UNIT * len(units):
            return unit
    return None


def _without_unit(text: pl.Series, unit: str | None) -> pl.Series:
    if unit is None:
        return text
    escaped = pl.escape_regex(unit)
    leading = rf"^([(+\-]?){escaped} ?|" if not re.search(r"\w", unit) else ""
    return text.str.replace(rf"{leading} ?{escaped}$", "${1}")


def _with_plain_sign(text: pl.Series) -> pl.Series:
    """Typesetters and accountants write -12 with a longer dash, as (12), or as 12-."""
    text = text.str.replace_all("[\N{MINUS SIGN}\N{EN DASH}]", "-")
    return text.str.replace(r"^\((.+)\)$|^(.+)-$", "-${1}${2}")
