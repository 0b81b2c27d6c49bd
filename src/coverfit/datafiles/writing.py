"""A table's own cells, with new columns beside them, as CSV, TSV, Parquet or a workbook."""

from __future__ import annotations

import io
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from coverfit.datafiles.layout import Layout
from coverfit.datafiles.parts import PARQUET_SUFFIXES
from coverfit.datafiles.quantity_cells import as_durations
from coverfit.datafiles.sheet import Sheet, name_key
from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.files import replacing
from coverfit.frames.series import as_column

EXCEL_ROWS, EXCEL_COLUMNS, EXCEL_CHARACTERS = 1_048_575, 16_384, 32_767
FORMULA = r"^\s*([=@]|[+-].*[(|!])"


@dataclass(frozen=True)
class Extended:
    table: Sheet
    added: pl.DataFrame
    decimal: str  # the mark of the table's own numbers
    categories: frozenset[str]  # the table's columns that are text, however they look

    @classmethod
    def of(cls, table: Sheet, added: pl.DataFrame, layout: Layout, names: Collection[str] = ()) -> Extended:
        """For a table that was read by `layout`. The columns `names` name something, be they read or not."""
        read = (name for name, column in layout["columns"].items() if column["kind"] == "text")
        texts = set(map(name_key, [*read, *names]))
        # A workbook's numbers stay numbers, or a lookup in that workbook would not find them.
        numbers = {name for name, marks in table.numeric.items() if marks.gather(table.rows - 1).all()}
        categories = frozenset(name for name in table.cells.columns if name_key(name) in texts) - numbers
        # Only a file that is not split by commas has room for a decimal comma in the new columns.
        uses_commas = table.separator not in (",", None) and layout["decimal"] == ","
        return cls(table, added, "," if uses_commas else ".", categories)


def writer_for(path: Path | None) -> Callable[[Iterable[Extended]], None]:
    """What writes that file whole or not at all. None stands for standard output."""
    write = _format_writer(path)

    def write_whole(batches: Iterable[Extended]) -> None:
        rest = iter(batches)
        first = next(rest)  # before there is a draft, which a process that memory kills would leave behind
        with nullcontext(sys.stdout.buffer) if path is None else replacing(path) as file:
            write(file, chain([first], rest))

    return write_whole


def _format_writer(path: Path | None) -> Callable[[BinaryIO, Iterable[Extended]], None]:
    suffix = ".csv" if path is None else path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return _write_parquet
    if suffix == ".xlsx":
        return _write_excel
    if suffix in (".csv", ".tsv", ".txt"):
        return lambda file, batches: _write_text(file, batches, suffix, may_mark=path is not None)
    raise CoverfitError(
        f"Cannot tell which format {path} should have. End it in .csv, .tsv, .xlsx or .parquet."
    )


def _write_text(file: BinaryIO, batches: Iterable[Extended], suffix: str, may_mark: bool) -> None:
    formulas = 0
    for position, batch in enumerate(batches):
        table = batch.table
        if nested := _nested(table.cells):
            raise CoverfitError(
                f"Column {nested[0]!r} cannot be written as text. Write a .parquet file instead."
            )
        cells = table.cells.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
        if table.format != "parquet":
            cells = cells.with_columns(pl.col(pl.String).replace("", None))  # or Polars writes "" in each
        if table.format != "text":
            texts = [column for column in cells if column.dtype == pl.String]
            texts += [pl.Series(cells.columns)] if position == 0 else []
            formulas += sum(int(column.str.contains(FORMULA).sum()) for column in texts)
        numbers = pl.col(pl.Float64).cast(pl.String).str.strip_suffix(".0")
        added = batch.added.with_columns(numbers.str.replace(".", batch.decimal, literal=True))
        frame = cells.hstack(added).with_columns(pl.col(pl.Duration).dt.to_string())
        separator = "\t" if suffix == ".tsv" else table.separator or ","
        text = frame.write_csv(separator=separator, include_header=position == 0)
        # Without a byte-order mark, Excel takes UTF-8 for Windows text.
        marked = position == 0 and may_mark and not table.plain_utf8
        file.write(text.encode("utf-8-sig" if marked else "utf-8"))
    if formulas:
        warnings.warn(
            f"{formulas:,} text cells would run as formulas if a spreadsheet opened this output. "
            "Write an .xlsx file to keep them text.",
            CoverfitWarning,
            stacklevel=2,
        )


def _nested(frame: pl.DataFrame) -> list[str]:
    """The columns of lists, records or bytes."""
    return [name for name, dtype in frame.schema.items() if dtype.is_nested() or dtype == pl.Binary]


def _write_parquet(file: BinaryIO, batches: Iterable[Extended]) -> None:
    import pyarrow.parquet as pq

    tables = (_with_types(batch).to_arrow() for batch in batches)
    first = next(tables)
    with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_excel(file: BinaryIO, batches: Iterable[Extended]) -> None:
    from xlsxwriter.exceptions import FileCreateError

    frame = pl.concat(_within_excel_limits(map(_with_types, batches)))
    # Excel has no time zones, and keeps 15 digits of a number.
    frame = frame.with_columns(pl.col(pl.Datetime(time_zone="*")).dt.replace_time_zone(None))
    frame = frame.with_columns(
        column.cast(pl.String)
        for column in frame
        if column.dtype.is_integer() and (column.cast(pl.Float64).abs() >= 1e15).any()
    )
    try:
        file.write(_workbook(frame))
    except FileCreateError as error:  # it wraps what its temporary files met
        raise error.args[0] from None


class _StaysOpen(io.BytesIO):
    """After a failure, XlsxWriter leaves an archive that writes to its file once more as it is collected."""

    def close(self) -> None:
        pass


def _workbook(frame: pl.DataFrame) -> bytes:
    import xlsxwriter

    packed, options = _StaysOpen(), {"constant_memory": True, "nan_inf_to_errors": True}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Not `with`, which would go on to pack the workbook after a failure.
        book = xlsxwriter.Workbook(packed, options | {"tmpdir": folder})
        sheet = book.add_worksheet()
        # `write` would take text such as =1+1 or {=A1} for a formula, and an address for a link.
        sheet.add_write_handler(str, lambda sheet, *cell: sheet.write_string(*cell))
        sheet.freeze_panes(1, 0)
        sheet.write_row(0, 0, frame.columns, book.add_format({"bold": True}))
        patterns = {
            pl.Date: "yyyy-mm-dd",
            pl.Datetime: "yyyy-mm-dd hh:mm:ss",
            pl.Time: "hh:mm:ss",
            pl.Duration: "[h]:mm:ss",
        }
        for position, (name, dtype) in enumerate(frame.schema.items()):
            pattern = next((pattern for kind, pattern in patterns.items() if dtype == kind), "General")
            width = max(len(name), len(pattern)) + 2
            sheet.set_column(position, position, width, book.add_format({"num_format": pattern}))
        for position, row in enumerate(frame.iter_rows(), 1):
            sheet.write_row(position, 0, row)
        book.close()
    return packed.getvalue()


def _within_excel_limits(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    rows = 0
    for frame in frames:
        rows += frame.height
        texts = (column for column in frame if column.dtype == pl.String)
        if (
            rows > EXCEL_ROWS
            or frame.width > EXCEL_COLUMNS
            or _nested(frame)
            or any((column.str.len_chars() > EXCEL_CHARACTERS).any() for column in texts)
        ):
            raise CoverfitError(
                f"A sheet holds at most {EXCEL_ROWS:,} rows, {EXCEL_COLUMNS:,} columns and "
                f"{EXCEL_CHARACTERS:,} characters a cell, and no lists or bytes. Write Parquet instead."
            )
        yield frame


def _with_types(batch: Extended) -> pl.DataFrame:
    cells = batch.table.cells
    if batch.table.format != "parquet":
        cells = cells.with_columns(pl.col(pl.String).replace("", None))
        texts = cells.drop(batch.categories, strict=False).select(pl.col(pl.String))
        cells = cells.with_columns(_restored(text, batch) for text in texts)
    is_sheet = batch.table.format == "excel"
    return cells.hstack([_as_durations(column) if is_sheet else column for column in batch.added])


def _restored(text: pl.Series, batch: Extended) -> pl.Series:
    """Numbers, or a workbook's dates, where every cell is plainly one. Anything else stays text."""
    whole = r"-?(0|[1-9]\d{0,14})"
    if text.str.contains(f"^{whole}$").all():
        return text.cast(pl.Int64) if text.count() else text
    if text.str.contains(rf"^{whole}([{batch.decimal}]\d+(e[+-]?\d+)?|e-\d+)?$").all():
        values = text.str.replace(",", ".").cast(pl.Float64)
        return values if _digits(values.cast(pl.String)).equals(_digits(text)) else text
    if batch.table.format == "excel":
        dtypes: Any = (pl.Date, pl.Datetime, pl.Time)
        for dtype, pattern in zip(dtypes, ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%H:%M:%S"), strict=True):
            values = text.str.strptime(dtype, pattern, strict=False)
            if values.dt.to_string(pattern).equals(text):
                return values
        return _as_durations(text)
    return text


def _as_durations(text: pl.Series) -> pl.Series:
    """A workbook's durations are read as 44:32:00."""
    if text.dtype != pl.String or not text.str.contains(r"^\d{1,6}:[0-5]\d:[0-5]\d(\.\d+)?$").all():
        return text
    seconds = as_column("", text).as_kind("duration").floats()
    return as_durations(pl.Series(text.name, seconds, nan_to_null=True))


def _digits(numerals: pl.Series) -> pl.Series:
    return numerals.str.replace_all(r"e.*|\D", "").str.strip_chars("0")
