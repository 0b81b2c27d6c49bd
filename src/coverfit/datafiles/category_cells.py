"""Text cells as categories."""

from __future__ import annotations

import shlex
from typing import Any

import polars as pl

from coverfit.datafiles.cells import MISSING, TextCells, normalized, trimmed

SPREADSHEET_ERROR = r"^#[A-Z/0]+[!?]$"


def categories(given: pl.Series, layout: dict[str, Any], new: TextCells | None = None) -> pl.Series:
    """`new` is given when the column is first seen, so that its oddities are told once."""
    text = normalized(given, "NFC")
    values = text.drop_nulls().unique().sort()
    absent = values.filter(values.str.to_lowercase().is_in(MISSING))
    if layout.get("is_name"):
        odd = absent.to_list() + values.filter(values.str.contains(SPREADSHEET_ERROR)).to_list()
        if new is not None and odd:
            new.note(f"has {odd[0]!r}, read as a name; --missing {shlex.quote(odd[0])} changes that.")
        absent = absent.clear()
    elif "words" not in layout:
        # Among codes of two capitals, NA is Namibia or North America.
        are_codes = len(values) > 1 and values.str.contains("^[A-Z]{2}$").all()
        layout["words"] = ["NA"] if are_codes else []
    absent = absent.filter(~absent.is_in(layout.get("words", [])))
    if new is not None:
        kept = values.filter(~values.is_in(absent.to_list()))
        keys = _key(kept.str.normalize("NFKC").str.to_lowercase().str.strip_suffix("."))
        if keys.is_duplicated().any():
            first, second = kept.filter(keys == keys.filter(keys.is_duplicated()).min())[:2]
            new.note(f"has both {first!r} and {second!r}, which count as different categories.")
    return text.replace(absent.to_list(), None) if len(absent) else text


def as_fitted(given: pl.Series, read: pl.Series, values: list[str]) -> pl.Series:
    """The categories `read` from the cells `given`, spelled like the `values` of fitting.

    A model fitted on a frame may know "A " or "true", where a file gives "A" or "True".
    """
    known = pl.Series(values, dtype=pl.String)
    spellings = dict(zip(_key(known), known, strict=True))
    alike = _key(read).replace_strict(spellings, default=None, return_dtype=pl.String)
    exact = (pl.when(text.is_in(values)).then(text) for text in (given.cast(pl.String), read))
    return pl.select(pl.when(read.is_not_null()).then(pl.coalesce(*exact, alike, read))).to_series()


def _key(text: pl.Series) -> pl.Series:
    text = normalized(trimmed(text), "NFC").str.replace(r"^(-?\d+)\.0+$", "${1}")
    return text.str.replace("(?i)^true$", "true").str.replace("(?i)^false$", "false")
