"""Cells to typed columns, and the layout that lets a later file be read in the same way.

A layout is plain JSON: the file's `separator` and `decimal` mark, the user's spellings of `missing`, the name
of the `weight` and `censored` columns, and under `columns` each column's `kind`, with its `unit` (null for
none), `order` of day and month, time `zone` or `offset`, the `notation` of durations or sizes, its role
(`is_target`, `orders_rows`, `is_name`), whether it `keeps_offsets`, and the `words` that look missing but are
categories. A history's layout adds its `shape`, and the `spelling` of its periods.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from coverfit.datafiles.category_cells import as_fitted, categories
from coverfit.datafiles.cells import MISSING, MISSING_UNLESS_TEXT, TextCells, blanked, normalized, trimmed
from coverfit.datafiles.date_cells import Dates, are_packed_dates, clock_times, serial_dates
from coverfit.datafiles.number_cells import Marks, Numerals, first_code
from coverfit.datafiles.quantity_cells import QuantityCells, quantity_measure
from coverfit.datafiles.sheet import Sheet
from coverfit.datafiles.xlsx import UNSAVED_FORMULA
from coverfit.errors import CoverfitError
from coverfit.frames.series import as_column, polars_kind
from coverfit.tables.encoding import Encoder
from coverfit.tables.table import TRUTHS, Column
from coverfit.units.quantities import KINDS

Layout = dict[str, Any]
FLAGS = {"1": True, "0": False, "1.0": True, "0.0": False, "yes": True, "no": False}
SAMPLE_CELLS = 1000  # enough to see what most of a column is; every cell is checked afterwards
NOTABLE_SHARE = 0.1  # of numbers in a column of text


def fitted_layout(
    encoder: Encoder, saved: Layout | None, groups: Mapping[str, Sequence[str]] | None = None
) -> Layout:
    """A model's layout, with the `values` of its categories and groups.

    One fitted in Python has saved none, and is read by its encoder's kinds.
    """
    saved = saved or {}
    columns = dict(saved.get("columns", {}))
    for column in encoder.fitted:
        names = (groups or {}).get(column.name, ())
        values = [*filter(None, column.values or ()), *names]
        words = [value for value in values if value.lower() in MISSING]
        known = {"kind": column.kind, "zone": column.zone, "unit": None, "words": words, "values": values}
        columns[column.name] = known | columns.get(column.name, {})
        if names and "notation" not in columns[column.name] and _would_respell(column.kind, names):
            columns[column.name]["kind"] = "text"
    return saved | {"columns": columns}


def _would_respell(kind: str, names: Sequence[str]) -> bool:
    """Groups such as 2G, or an ID of 17 digits, are found by their text, though their feature is a number."""
    if kind in ("number", *KINDS):
        with suppress(CoverfitError):
            return Column.of_text("", names).as_kind(kind).texts() != list(names)
    return False


def with_names(layout: Layout, known: pl.DataFrame) -> Layout:
    """For a second file, whose names must match the `known` ones whatever types the two files give them."""
    columns = dict(layout["columns"])
    for column in known:
        if columns[column.name]["kind"] == "text" or column.dtype.is_integer():
            names = _as_text(column.unique()).to_list()
            columns[column.name] = {"kind": "text", "is_name": True, "values": names}
    return layout | {"columns": columns}


def typed(table: Sheet, names: Sequence[str], layout: Layout) -> tuple[pl.DataFrame, Layout]:
    """The columns `names`, under those names, and `layout` completed by what they showed.

    A column whose kind `layout` gives is read as that kind; any other is read as most of its cells are.
    """
    missing = sorted({*layout.get("missing", ()), *(table.options.missing or ())})
    layouts = {name: dict(layout.get("columns", {}).get(name, {})) for name in names}
    headers = {name: table.find(name) for name in names}
    _apply_chosen_kinds(table, headers, layouts)
    columns = {name: _column(table, table.cells[headers[name]], layouts[name], missing) for name in names}

    # Numbers are finished last, since one column's 1,5 settles what another's 1,234 means.
    marks = Marks.of(table, [column for column in columns.values() if isinstance(column, Numerals)], layout)
    read = {name: each if isinstance(each, pl.Series) else each.read(marks) for name, each in columns.items()}
    return pl.DataFrame(read), layout | {
        "separator": table.separator,
        "decimal": marks.likely,
        "missing": missing,
        "columns": {name: {"unit": None} | found for name, found in layouts.items()},
    }


def dates_among(table: Sheet, names: Sequence[str], layout: Layout) -> Iterator[pl.Series]:
    """Those of the columns that hold dates. No fit needs them, so an unclear one gets only a note."""
    for name in names:
        given = table.cells[name]
        if given.dtype in (pl.Date, pl.Datetime):
            yield given
        elif given.dtype == pl.String:
            sample = blanked(trimmed(given.head(SAMPLE_CELLS)), MISSING)
            if not Dates(TextCells(table, sample, {}, False)).are_dates():
                continue
            try:
                yield typed(table, [name], layout | {"columns": {name: {"kind": "date"}}})[0].to_series()
            except CoverfitError as error:
                table.notes.append(f"The dates in {name!r} are not used. {error}")


def _apply_chosen_kinds(table: Sheet, headers: dict[str, str], layouts: dict[str, Layout]) -> None:
    chosen = dict.fromkeys(table.find_all(table.options.text), "text")
    for header in table.find_all(table.options.number):
        if chosen.setdefault(header, "number") != "number":
            raise CoverfitError(f"--text and --number both name {header!r}. Keep one of them.")
    for name, header in headers.items():
        if header not in chosen:
            continue
        kind = "number" if layouts[name].get("is_target") else chosen[header]
        if layouts[name].setdefault("kind", kind) != chosen[header]:
            raise CoverfitError(
                f"Column {header!r} cannot be read as {chosen[header]} here. Drop --{chosen[header]}."
            )


def _column(
    table: Sheet, given: pl.Series, layout: Layout, missing: list[str]
) -> pl.Series | Numerals | QuantityCells:
    kind = layout.get("kind")
    if table.format == "excel" and (position := given.index_of(UNSAVED_FORMULA)) is not None:
        raise CoverfitError(
            f"{table.place(position)}, column {given.name!r}: the formula has no saved value. Open the "
            "workbook in a spreadsheet program, let it calculate, and save it."
        )
    if table.format == "parquet" and not _needs_parsing(given, layout):
        return _already_typed(given, layout, missing)
    text = blanked(trimmed(given), ["", *(spelling.strip().lower() for spelling in missing)])
    if kind in ("text", "empty"):
        is_new_name = layout.get("is_name") and "values" not in layout
        read = categories(text, layout, TextCells(table, text, layout, False) if is_new_name else None)
        return as_fitted(given, read, layout["values"]) if layout.get("values") else read
    plain = blanked(normalized(text, "NFKC"), MISSING + MISSING_UNLESS_TEXT)
    has_role = layout.get("orders_rows") or layout.get("is_target")
    cells = TextCells(table, plain, layout, kind is None and not has_role, missing, is_new=kind is None)
    kind = layout["kind"] = kind or _infer_kind(cells, text)
    if kind == "number":
        numeric = table.numeric.get(given.name)
        return Numerals(cells, None if numeric is None else numeric.gather(table.rows - 1))
    if kind == "date":
        return Dates(cells).read()
    if kind == "time":
        return cells.checked(clock_times(cells), "a time of day such as 18:30")
    if kind == "boolean":
        return cells.checked(_truths(plain, TRUTHS | FLAGS), "true or false")
    if kind in KINDS:
        return QuantityCells(cells)
    return categories(text, layout, cells)


def _needs_parsing(given: pl.Series, layout: Layout) -> bool:
    """Whether a Parquet column holds its values in another type than their own."""
    kind, orders_rows = layout.get("kind"), bool(layout.get("orders_rows"))
    if given.dtype.is_integer():
        return orders_rows and kind != "number" and are_packed_dates(given.cast(pl.String))
    return polars_kind(given) == "text" and (
        orders_rows
        or bool(layout.get("is_target"))
        or kind not in (None, "text", "empty")
        or (kind is None and not layout.get("is_name") and _are_quantities(given))
    )


def _are_quantities(text: pl.Series) -> bool:
    return as_column(text.name, text.head(SAMPLE_CELLS)).quantity_kind() is not None


def _already_typed(given: pl.Series, layout: Layout, missing: list[str]) -> pl.Series:
    if missing:
        numbers = _as_text(pl.Series(missing).cast(pl.Float64, strict=False)).drop_nulls()
        spellings = [*missing, *numbers] if given.dtype.is_numeric() else missing
        given = pl.select(pl.when(~_as_text(given).is_in(spellings)).then(given)).to_series()
    kind = "empty" if given.dtype.is_float() and not given.is_not_nan().any() else polars_kind(given)
    if kind == "date" and "kind" not in layout:
        layout["zone"] = getattr(given.dtype, "time_zone", None)
    if layout.get("is_target") and kind != "duration":
        kind = "number"
    if layout.setdefault("kind", kind) != "text":
        return given
    text = _as_text(given)
    if "words" not in layout:
        layout["words"] = text.filter(text.str.to_lowercase().is_in(MISSING)).unique().sort().to_list()
    return text


def _infer_kind(cells: TextCells, text: pl.Series) -> str:
    present = cells.text.drop_nulls()
    if cells.layout.get("is_name") and text.count():
        return "boolean" if _truths(text, TRUTHS).count() == text.count() else "text"
    if cells.text.name in cells.table.elapsed:
        return "duration"
    if present.is_empty() and not cells.layout.get("is_target"):
        return "text" if blanked(text, MISSING).count() else "empty"
    if cells.layout.get("orders_rows") and are_packed_dates(present):
        return "date"
    sample = TextCells(cells.table, present.gather_every(len(present) // SAMPLE_CELLS + 1), {}, True)
    if measure := quantity_measure(cells, sample):
        return measure
    if cells.layout.get("is_target"):
        return "number"
    if cells.layout.get("orders_rows") and serial_dates(present).null_count() == 0:
        return "date"
    numerals = Numerals(sample).readable_somehow()
    if sample.are_mostly(numerals):
        code = None if cells.layout.get("orders_rows") else first_code(cells.text)
        if code is not None:
            cells.note(f"has codes such as {code!r}, and is read as categories; --number changes that.")
        return "number" if code is None else "text"
    if Dates(sample).are_dates():
        return "date"
    if sample.are_mostly(clock_times(sample).is_not_null()):
        if not cells.layout.get("orders_rows") and not sample.text.str.contains("(?i)[ap]m").any():
            cells.note("is read as times of day; --durations h:mm or m:ss reads it as lengths of time.")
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


def _as_text(column: pl.Series) -> pl.Series:
    """In the spelling by which a model knows its categories."""
    if polars_kind(column) == "text":
        return column.cast(pl.String)
    return pl.Series(column.name, as_column(column.name, column).texts(), pl.String)
