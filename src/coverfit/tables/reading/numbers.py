"""Numbers as people write them: either decimal mark, grouped thousands, a sign and a unit."""

from __future__ import annotations

import re

import polars as pl

from coverfit.tables.reading.cells import Cells

OTHER_MARK = {".": ",", ",": "."}
CODE = r"^(0\d+|\d{16,})$"  # a number would lose the zeros of 00123, or the last digits of a long key
UNIT = r"(\p{Sc})|\d ?([^\d\s.,:()+\-][^\d.,:()]{0,7})$"
SHARE_WITH_UNIT = 0.9


def _grammar(mark: str) -> str:
    group = f"[{OTHER_MARK[mark]} '\N{RIGHT SINGLE QUOTATION MARK}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d\d\d?)*{group}\d{{3}})"
    return rf"^[+-]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"


class Numerals:
    """A column's cells without their unit, and which of them each decimal mark can read."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        text = cells.text
        self.unit = None
        self.are_plain = text.cast(pl.Float64, strict=False).count() == text.count()
        if not self.are_plain:
            self.unit = _common_unit(text) or cells.layout.get("unit")
            text = _with_plain_sign(_without_unit(text, self.unit))
        self.text = text
        self.readable = {mark: text.str.contains(_grammar(mark)).fill_null(False) for mark in OTHER_MARK}

    def readable_somehow(self) -> pl.Series:
        return self.readable["."] | self.readable[","]

    def proven_mark(self) -> str | None:
        """The mark that reads more cells: 1,5 and 1.234,5 prove a comma, and 1,234 proves nothing."""
        points, commas = self.readable["."].sum(), self.readable[","].sum()
        return None if points == commas else "." if points > commas else ","

    def read(self, likely_mark: str | None) -> pl.Series:
        """`likely_mark` is what other columns or fitting showed, for a column that proves nothing."""
        cells = self.cells
        mark = cells.table.options.decimal or self.proven_mark() or self._unproven_mark(likely_mark)
        digits = self.text.set(~self.readable[mark], None)
        if mark == "," or not self.are_plain:
            digits = digits.str.replace_all(rf"[^\w+\-{mark}]", "").str.replace(",", ".", literal=True)
        values = digits.cast(pl.Float64, strict=False)
        values = cells.checked(values, "a number" + " with a decimal comma" * (mark == ","))
        self._settle_unit()
        return values / 100 if self.unit == "%" else values

    def _unproven_mark(self, likely_mark: str | None) -> str:
        unclear = (self.readable["."] & self.text.str.contains("[.,]")).arg_true()
        if unclear.is_empty():
            return "."
        separator = self.cells.table.separator
        if self.text.str.contains(",").any() or separator == ";":
            is_open = likely_mark is None
        else:
            # In a workbook or a file split by commas, 1.234 may be a plain number beside a typed 1,5.
            is_open = likely_mark == "," and separator in (",", None)
        if is_open:
            raise self.cells.error(
                unclear[0],
                "may hold a decimal mark or a thousands separator. Name the decimal mark with "
                "--decimal point or --decimal comma.",
            )
        return likely_mark or "."

    def _settle_unit(self) -> None:
        cells, fitted = self.cells, self.cells.layout.get("unit")
        if self.unit == fitted or self.unit is None:
            return
        if fitted is not None:
            position = cells.text.str.contains(self.unit, literal=True).arg_true()[0]
            raise cells.error(
                position, f"is in {self.unit!r}, but the model was fitted on {fitted!r}. Convert it."
            )
        cells.layout["unit"] = self.unit
        cells.note(
            "is read as shares: 12% is 0.12." if self.unit == "%" else f"is read as numbers of {self.unit!r}."
        )


def first_code(text: pl.Series) -> str | None:
    codes = text.filter(text.str.contains(CODE))
    return codes[0] if len(codes) else None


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
