"""Rows to a table: finding the header, and noticing rows that are not data."""

from __future__ import annotations

import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import chain, compress, islice

import polars as pl

from coverfit.datafiles.grids import RawRows
from coverfit.datafiles.number_cells import NUMBER
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.sheet import NoRowsError, Sheet, check_columns
from coverfit.datafiles.slurm import fold_steps
from coverfit.datafiles.totals import settle_totals
from coverfit.errors import CoverfitError
from coverfit.tables.encoding import check_width
from coverfit.wording import counted, listed

SEARCHED_ROWS = 100
MOST_EMPTY_ROWS = 1_100_000  # beyond one for each filled row; a spreadsheet may export all its 1,048,576
CELLS_AT_ONCE = 2**18  # Python's strings take several times the room of a frame's

Row = tuple[int, list[str]]  # its number and its cells


def table_of(name: str, source: RawRows, options: ReadOptions) -> Sheet:
    skipped = options.skipped_in(name)
    left_out: set[int] = set()
    rows = _filled(name, source.rows, skipped, left_out)
    top = list(islice(rows, max(SEARCHED_ROWS, options.header_row or 0)))
    if not top:
        raise CoverfitError(f"{name} is empty. It needs a row of column names, and rows of data below it.")
    start = _header_position(name, top, options, left_out)
    header_row, header = top[start]
    headers = [unicodedata.normalize("NFC", cell).strip() for cell in header]
    names = [header or f"column_{position}" for position, header in enumerate(headers, 1)]
    check_columns(names)
    if repeated := [header for header, times in Counter(names).items() if times > 1]:
        raise CoverfitError(
            f"{name}, row {header_row}: more than one column is named {listed(repeated)}. Rename the others, "
            "or give the row of the column names with --header-row."
        )
    cells, numbers = _collect(_even(name, chain(top[start + 1 :], rows), headers, options), names)
    unnamed = [column for column, header in zip(names, headers, strict=True) if not header]
    blank = [column for column in unnamed if (cells[column].str.strip_chars() == "").all()]
    table = Sheet(
        name=name,
        cells=cells.drop(blank),
        rows=numbers,
        format="text" if source.separator else "excel",
        options=options,
        separator=source.separator,
        plain_utf8=source.plain_utf8,
        unnamed=tuple(column for column in unnamed if column not in blank),
        notes=list(source.notes),
        numeric=dict(zip(names, source.numeric, strict=False)),
        elapsed=tuple(compress(names, source.elapsed)),
    )
    if cells.is_empty():
        message = f"{name} has column names in row {header_row}, but no rows of data below them."
        raise NoRowsError(message, table)
    if start:
        table.notes.append(f"Took row {header_row} as the column names, and left out the rows above it.")
    if skipped:
        table.notes.append(f"Left out {counted(len(left_out), 'row')}, as --skip-row asks.")
    skipped_among = sum(header_row < row < numbers[-1] for row in left_out)
    if empty := numbers[-1] - header_row - len(numbers) - skipped_among:
        table.notes.append(f"Left out {counted(empty, 'empty row')} among the data.")
    fold_steps(table)
    settle_totals(table)
    return table


def _filled(name: str, rows: Iterator[list[str]], skipped: list[range], left_out: set[int]) -> Iterator[Row]:
    """The numbers of the rows that are `skipped` go into `left_out`."""
    number = surplus = 0
    for number, cells in enumerate(rows, 1):
        is_filled = "".join(cells).strip()
        surplus += -1 if is_filled else 1
        if surplus > MOST_EMPTY_ROWS:
            raise CoverfitError(
                f"{name} has over {MOST_EMPTY_ROWS:,} more empty rows than filled ones, which is the limit. "
                "Delete them."
            )
        if skipped and any(number in each for each in skipped):
            left_out.add(number)
        elif is_filled:
            check_width(len(cells))
            yield number, cells
    if (last := max((each.start for each in skipped), default=0)) > number:
        raise CoverfitError(f"{name} ends at row {number}, and has no row {last}. Check --skip-row.")


def _header_position(name: str, top: list[Row], options: ReadOptions, left_out: set[int]) -> int:
    numbers = [number for number, _ in top]
    if options.header_row is not None:
        if options.header_row not in numbers:
            raise CoverfitError(f"{name} has nothing in row {options.header_row}. Check --header-row.")
        return numbers.index(options.header_row)
    filled = [[cell for cell in cells if cell.strip()] for _, cells in top]
    wordy = [not any(map(NUMBER.fullmatch, cells)) for cells in filled]
    width = statistics.median_high(map(len, filled))
    wide = [position for position, cells in enumerate(filled) if 2 * len(cells) > width]
    start = wide[0]
    for position in wide[1:]:
        # Words, with numbers below them, outrank a row that is narrower or set apart by an empty row.
        heads_numbers = wordy[position] and not all(wordy[position : position + 2])
        apart = numbers[position] - 1 not in (numbers[position - 1], *left_out)
        outranks = apart or len(filled[position]) > len(filled[start])
        if heads_numbers and outranks and _is_preamble(filled[:position], wordy, width):
            start = position
            break
    if all(map(NUMBER.fullmatch, filled[start])):
        raise CoverfitError(
            f"{name}, row {numbers[start]}: the table starts with numbers, not column names. Add a row of "
            f"names, or use --header-row {numbers[start]} if these are the names."
        )
    return start


def _is_preamble(above: list[list[str]], wordy: list[bool], width: int) -> bool:
    """Titles and 'name, value' details may stand above a header, but a full row with numbers is data."""
    return all(
        is_wordy or (len(cells) <= max(width // 2, 2) and not NUMBER.fullmatch(cells[0]) and len(above) < 12)
        for cells, is_wordy in zip(above, wordy, strict=False)
    )


def _even(name: str, rows: Iterator[Row], headers: list[str], options: ReadOptions) -> Iterator[Row]:
    """Rows of the header's width. Only empty or unnamed cells at the end may be spare or lacking."""
    width = len(headers)
    named = max(position for position, header in enumerate(headers, 1) if header)
    previous = None
    for number, cells in rows:
        if len(cells) != width:
            if len(cells) < named or "".join(cells[width:]).strip():
                rest = f", or all from there on with {options.skipping(f'{number}-')}"
                raise CoverfitError(
                    f"{name}, row {number}: the header has {named} cells, and this row {len(cells)}. Mend it "
                    f"(a cell that holds the separator needs quotes), or leave it out with "
                    f"{options.skipping(number)}{rest if previous not in (None, number - 1) else ''}. "
                    "If the header is wrong, use --header-row or --separator."
                )
            cells = (cells + [""] * width)[:width]
        previous = number
        yield number, cells


def _collect(rows: Iterator[Row], names: list[str]) -> tuple[pl.DataFrame, pl.Series]:
    schema = dict.fromkeys(names, pl.String)
    frames, numbers = [pl.DataFrame(schema=schema)], pl.Series(dtype=pl.Int64)
    while chunk := list(islice(rows, max(CELLS_AT_ONCE // len(names), 256))):
        frames.append(pl.DataFrame([cells for _, cells in chunk], schema, orient="row"))
        numbers.append(pl.Series([number for number, _ in chunk], dtype=pl.Int64))
    return pl.concat(frames), numbers
