"""A file of any supported format as a `Sheet`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from coverfit.datafiles.grids import excel_grid, text_grid
from coverfit.datafiles.header import table_of
from coverfit.datafiles.memory import check_size
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.parts import PARQUET_SUFFIXES, ParquetParts, expand
from coverfit.datafiles.sheet import NoRowsError, Sheet, check_columns
from coverfit.errors import CoverfitError

EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def are_parquet(paths: Sequence[Path]) -> bool:
    others = [path for path in paths if path.suffix.lower() not in PARQUET_SUFFIXES]
    if others and len(paths) > 1:
        raise CoverfitError(
            f"Only Parquet files can be read several at a time, and {others[0]} is not one. Give one file."
        )
    return not others


def read_table(paths: Sequence[Path], options: ReadOptions) -> Sheet:
    """All the rows of one text file, one workbook, or any number of Parquet files."""
    if are_parquet(paths):
        parts = _checked_parts(paths, options)
        check_size(parts.name, parts.bytes_in_memory)
        return parquet_table(parts, pl.concat(parts.batches()), options)
    read = excel_grid if paths[0].suffix.lower() in EXCEL_SUFFIXES else text_grid
    return table_of(str(paths[0]), read(paths[0], options), options)


def read_second(name: str, options: ReadOptions) -> Sheet:
    """A command's second file, whose rows are skipped as NAME:ROW."""
    return read_table(expand(name), replace(options, row_prefix=f"{name}:"))


def read_batches(paths: Sequence[Path], options: ReadOptions) -> Iterator[Sheet]:
    """Parquet files a batch at a time, and any other file whole."""
    if not are_parquet(paths):
        yield read_table(paths, options)
        return
    parts, done = _checked_parts(paths, options), 0
    for batch in parts.batches():
        yield parquet_table(parts, batch, options, done)
        done += batch.height


def parquet_table(
    parts: ParquetParts, cells: pl.DataFrame, options: ReadOptions, rows_before: int = 0
) -> Sheet:
    rows = pl.int_range(rows_before + 1, rows_before + cells.height + 1, eager=True)
    indexes = tuple(name for name in cells.columns if name.startswith("__index_level_"))  # saved by pandas
    return Sheet(parts.name, cells, rows, "parquet", options, unnamed=indexes)


def _checked_parts(paths: Sequence[Path], options: ReadOptions) -> ParquetParts:
    parts = ParquetParts(paths)
    check_columns(parts.schema.names())
    if parts.rows == 0:
        table = parquet_table(parts, pl.DataFrame(schema=parts.schema), options)
        raise NoRowsError(f"There are no rows of data in {parts.name}.", table)
    if options.skip_row and any(map(options.skipped_in, paths)):
        raise CoverfitError("--skip-row is for text files and workbooks. Filter Parquet files beforehand.")
    return parts
