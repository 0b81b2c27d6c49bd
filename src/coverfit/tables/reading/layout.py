"""Cells to typed columns, and the layout that lets a later file be read in the same way.

A layout is plain JSON: the file's `separator` and `decimal` mark, the user's spellings of `missing`, and
under `columns` each column's `kind`, with its `unit`, `order` of day and month, time `zone` or `offset`,
whether it `orders_rows`, and the `words` that look missing but are categories.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

import polars as pl

from coverfit.errors import CoverfitError
from coverfit.tables.columns import TRUTHS, as_text, kind_of
from coverfit.tables.encoding import Encoder
from coverfit.tables.reading.cells import MISSING, MISSING_UNLESS_TEXT, Cells, blanked
from coverfit.tables.reading.dates import Dates, clock_times
from coverfit.tables.reading.numbers import Numerals, first_code
from coverfit.tables.reading.table import Table

Layout = dict[str, Any]
SAMPLE_CELLS = 1000  # enough to see what most of a column is; every cell is checked afterwards
NOTABLE_SHARE = 0.1  # of numbers in a column of text


def fitted_layout(encoder: Encoder, saved: Layout | None) -> Layout:
    """A model's layout. One fitted in Python has saved none, and is read by its encoder's kinds."""
    saved = saved or {}
    columns = dict(saved.get("columns", {}))
    for column in encoder.fitted:
        words = [value for value in column.values or () if value and value.lower() in MISSING]
        known = {"kind": column.kind, "zone": column.zone, "words": words}
        columns[column.name] = known | columns.get(column.name, {})
    return saved | {"columns": columns}


def typed(table: Table, names: Sequence[str], layout: Layout) -> tuple[pl.DataFrame, Layout]:
    """The columns `names`, under those names, and `layout` completed by what they showed.

    A column whose kind `layout` gives is read as that kind; any other is read as most of its cells are.
    """
    missing = sorted({*layout.get("missing", ()), *table.options.missing})
    layouts = {name: dict(layout.get("columns", {}).get(name, {})) for name in names}
    headers = {name: table.find(name) for name in names}
    _apply_chosen_kinds(table, headers, layouts)
    columns = {name: _column(table, table.cells[headers[name]], layouts[name], missing) for name in names}

    # Numbers are finished last, since one column's 1,5 settles what another's 1,234 means.
    numerals = {name: column for name, column in columns.items() if isinstance(column, Numerals)}
    proven = {column.proven_mark() for column in numerals.values()} - {None}
    if not proven and layout.get("separator") == table.separator:
        proven = {layout.get("decimal")}
    likely_mark = table.options.decimal or (proven.pop() if len(proven) == 1 else None)
    frame = pl.DataFrame(
        {
            name: column.read(likely_mark) if isinstance(column, Numerals) else column
            for name, column in columns.items()
        }
    )
    return frame, {
        "separator": table.separator,
        "decimal": likely_mark,
        "missing": missing,
        "columns": layouts,
    }


def _apply_chosen_kinds(table: Table, headers: dict[str, str], layouts: dict[str, Layout]) -> None:
    chosen = {table.find(name): "text" for name in table.options.text}
    for header in map(table.find, table.options.number):
        if chosen.setdefault(header, "number") != "number":
            raise CoverfitError(f"--text and --number both name {header!r}. Keep one of them.")
    for name, header in headers.items():
        if header in chosen and layouts[name].setdefault("kind", chosen[header]) != chosen[header]:
            raise CoverfitError(
                f"Column {header!r} cannot be read as {chosen[header]} here. Drop --{chosen[header]}."
            )


def _column(table: Table, given: pl.Series, layout: Layout, missing: list[str]) -> pl.Series | Numerals:
    kind = layout.get("kind")
    is_parsed = kind in ("number", "boolean", "date", "time", "duration") or layout.get("orders_rows")
    if table.format == "parquet" and not (is_parsed and kind_of(given) == "text"):
        return _already_typed(given, layout, missing)
    trimmed = given.cast(pl.String).str.strip_chars(" \t\r\n\0\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}")
    trimmed = blanked(trimmed, ["", *(spelling.strip().lower() for spelling in missing)])
    if kind in ("text", "empty"):
        return _categories(trimmed, layout)
    plain = blanked(_normalized(trimmed, "NFKC"), MISSING + MISSING_UNLESS_TEXT)
    cells = Cells(table, plain, layout, may_be_text=kind is None and not layout.get("orders_rows"))
    kind = layout["kind"] = kind or _infer_kind(cells, trimmed)
    if kind == "number":
        return Numerals(cells)
    if kind == "date":
        return Dates(cells).read()
    if kind == "time":
        return cells.checked(clock_times(cells), "a time of day such as 18:30")
    if kind == "boolean":
        return cells.checked(_truths(plain, TRUTHS | {"1": True, "0": False}), "true or false")
    if kind == "duration":
        raise CoverfitError(
            f"The model needs durations in {given.name!r}, which only Parquet files can hold."
        )
    return _categories(trimmed, layout, cells)


def _already_typed(given: pl.Series, layout: Layout, missing: list[str]) -> pl.Series:
    if missing:
        given = pl.select(pl.when(~as_text(given).is_in(missing)).then(given)).to_series()
    if kind_of(given) == "date" and "kind" not in layout:
        layout["zone"] = getattr(given.dtype, "time_zone", None)
    if layout.setdefault("kind", kind_of(given)) != "text":
        return given
    text = as_text(given)
    if "words" not in layout:
        layout["words"] = text.filter(text.str.to_lowercase().is_in(MISSING)).unique().sort().to_list()
    return text


def _infer_kind(cells: Cells, trimmed: pl.Series) -> str:
    present = cells.text.drop_nulls()
    if present.is_empty():
        return "text" if blanked(trimmed, MISSING).count() else "empty"
    sample = Cells(cells.table, present.gather_every(len(present) // SAMPLE_CELLS + 1), {}, True)
    numerals = Numerals(sample).readable_somehow()
    if sample.are_mostly(numerals):
        code = None if cells.layout.get("orders_rows") else first_code(cells.text)
        if code is not None:
            cells.note(f"has codes such as {code!r}, and is read as categories; --number changes that.")
        return "number" if code is None else "text"
    if Dates(sample).are_dates():
        return "date"
    if sample.are_mostly(clock_times(sample).is_not_null()):
        return "time"
    if _truths(present, TRUTHS).null_count() == 0:
        return "boolean"
    if cells.layout.get("orders_rows"):
        return "date"
    if numerals.sum() >= NOTABLE_SHARE * len(numerals):
        word = sample.text.filter(~numerals)[0]
        cells.note(f"has numbers among text such as {word!r}, and is read as categories.")
    return "text"


def _truths(text: pl.Series, spellings: dict[str, bool]) -> pl.Series:
    return text.str.to_lowercase().replace_strict(spellings, default=None, return_dtype=pl.Boolean)


def _categories(trimmed: pl.Series, layout: Layout, new: Cells | None = None) -> pl.Series:
    """`new` is given when the column is first seen, so that its oddities are told once."""
    text = _normalized(trimmed, "NFC")
    values = text.drop_nulls().unique().sort()
    if "words" not in layout:
        # Among codes of two capitals, NA is Namibia or North America.
        are_codes = len(values) > 1 and values.str.contains("^[A-Z]{2}$").all()
        layout["words"] = ["NA"] if are_codes else []
    absent = values.filter(values.str.to_lowercase().is_in(MISSING) & ~values.is_in(layout["words"]))
    alike = values.filter(
        values.str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".").is_duplicated()
    )
    if new is not None and len(alike := alike.filter(~alike.is_in(absent.to_list()))) > 1:
        first, second = sorted(alike, key=lambda value: unicodedata.normalize("NFKC", value).lower())[:2]
        new.note(f"has both {first!r} and {second!r}, which count as different categories.")
    return text.replace(absent.to_list(), None) if len(absent) else text


def _normalized(text: pl.Series, form: Any) -> pl.Series:
    is_ascii = text.str.len_bytes().sum() == text.str.len_chars().sum()
    return text if is_ascii else text.str.normalize(form)
