"""The rows of a text file or a workbook, each a list of text cells."""

from __future__ import annotations

import codecs
import csv
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from itertools import islice
from pathlib import Path
from xml.etree.ElementTree import ParseError

import charset_normalizer
import fastexcel
import polars as pl

from coverfit.datafiles.containers import text_bytes
from coverfit.datafiles.memory import BYTES_PER_CELL, LONGEST_LINE, check_size
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.xlsx import prepared
from coverfit.errors import CoverfitError
from coverfit.wording import listed

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # given more choice, the detector garbles mostly-ASCII files
SEPARATORS = "\t;|,"  # in a tie the comma loses, since it may be a decimal mark
SAMPLE_LINES = 100
SAMPLE_CHARACTERS = 2**21  # ends the sample early, where lines are very long
EARLY_DATE = r"^1[89]\d\d-\d\d-\d\d "
EXCEL_ERRORS = {"Div0": "#DIV/0!", "NA": "#N/A", "Name": "#NAME?", "Num": "#NUM!", "Ref": "#REF!"}

csv.field_size_limit(LONGEST_LINE)


@dataclass(frozen=True)
class RawRows:
    rows: Iterator[list[str]]
    separator: str | None = None
    plain_utf8: bool = False
    notes: tuple[str, ...] = ()
    numeric: tuple[pl.Series, ...] = ()  # per column of a sheet: which cells are numbers, not text
    elapsed: tuple[bool, ...] = ()  # per column of a sheet: whether it has a format such as [h]:mm


def text_grid(path: Path, options: ReadOptions) -> RawRows:
    """Rows come from the `csv` module, because Polars pads a short line without a word."""
    content = text_bytes(path)
    encoding = _encoding(path, content, options)

    def lines() -> Iterator[str]:
        try:
            stream = io.TextIOWrapper(io.BytesIO(content), encoding, newline="")
            yield stream.readline().removeprefix("\ufeff")
            yield from stream
        except (UnicodeError, LookupError) as error:
            raise CoverfitError(
                f"{path} cannot be read as {encoding} text. Name its encoding, as in --encoding cp1250."
            ) from error

    sample: list[str] = []
    for line in islice(lines(), SAMPLE_LINES):
        sample.append(line)
        if sum(map(len, sample)) > SAMPLE_CHARACTERS:
            break
    if "\0" in sample[0].strip("\0\r\n"):
        raise _not_text(path)
    declared = re.fullmatch(r'"?sep=(.)"?', sample[0].rstrip("\r\n"))
    separator = options.separator or (declared[1] if declared else _separator(sample))
    check_size(str(path), BYTES_PER_CELL * (content.count(separator.encode()) + content.count(b"\n")))
    # Spaces that follow every separator are layout; any others belong to their cells.
    split_lines = [line for line in sample if separator in line][:2] or [separator]
    spaced = all(line.count(separator) == line.count(separator + " ") for line in split_lines)
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    notes = () if is_utf8 or options.encoding else (f"Read as {encoding} text; --encoding changes that.",)
    plain = is_utf8 and not content.startswith(codecs.BOM_UTF8)
    return RawRows(_checked(path, reader), separator, plain, notes)


def _encoding(path: Path, content: bytes, options: ReadOptions) -> str:
    if options.encoding:
        return options.encoding
    # A one-character sample leaves the choice to strict decoding. With more, the library judges how
    # language-like the text is, and takes a small UTF-8 table of symbols for Windows text.
    best = charset_normalizer.from_bytes(content, steps=1, chunk_size=1, cp_isolation=ENCODINGS).best()
    if best is None:
        raise _not_text(path)
    return best.encoding


def _not_text(path: Path) -> CoverfitError:
    return CoverfitError(
        f"{path} is not UTF-8, UTF-16 or Windows text. Name its encoding, as in --encoding cp1250; "
        "a workbook or a Parquet file needs its usual ending (.xlsx, .parquet)."
    )


def _separator(lines: list[str]) -> str:
    def agreeing_rows(separator: str) -> int:
        widths = Counter(len(row) for row in csv.reader(lines, delimiter=separator) if len(row) > 1)
        return max(widths.values(), default=0)

    # One name above numbers such as 1,5 is a single column with decimal commas.
    are_numbers = all(re.fullmatch(r"(-?\d+(,\d+)?)?\s*", line) for line in lines[1:])
    if are_numbers and "," not in lines[0] and "," in "".join(lines):
        return ";"
    best = max(SEPARATORS, key=agreeing_rows)
    return best if 2 * agreeing_rows(best) > sum(bool(line.strip()) for line in lines[:3]) else ","


def _checked(path: Path, reader: Iterator[list[str]]) -> Iterator[list[str]]:
    done = 0
    try:
        for row in reader:
            yield row
            done += 1
    except csv.Error as error:
        raise CoverfitError(
            f'{path}, row {done + 1}: a quote (") opens a cell and does not close it ({error}). '
            f"Close it within {LONGEST_LINE:,} characters, and double any quote inside the cell."
        ) from error


def excel_grid(path: Path, options: ReadOptions) -> RawRows:
    try:
        book = fastexcel.read_excel(prepared(path))
        name = _sheet_name(path, book, options)
        cells, elapsed = _sheet_cells(book, name)
        # Read as floats, the text "5.000" would pass for a number. As a truth value, no text does.
        truths = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="boolean").to_polars()
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, ParseError) as error:
        raise CoverfitError(
            f"Cannot read {path} as a workbook ({str(error).splitlines()[0]}). "
            "Save it again as .xlsx or .csv, without a password. If it is text, end its name in .csv."
        ) from error
    others = [other for other in book.sheet_names if other != name]
    notes = (f"Read the sheet {name!r}, not {listed(others)}; --sheet changes that.",)
    return RawRows(
        map(list, cells.iter_rows()),
        notes=notes if others and not options.sheet else (),
        numeric=tuple(column.is_not_null() for column in truths),
        elapsed=elapsed,
    )


def _sheet_name(path: Path, book: fastexcel.ExcelReader, options: ReadOptions) -> str:
    names = book.sheet_names
    if options.sheet is not None:
        found = [name for name in names if name.casefold().strip() == options.sheet.casefold().strip()]
        if not found:
            raise CoverfitError(f"{path} has no sheet {options.sheet!r}. Its sheets are {listed(names)}.")
        return found[0]
    if len(names) == 1:
        return names[0]
    sheets = (book.load_sheet(name, header_row=None, dtypes="string") for name in names)
    sizes = {sheet.name: sheet.height * sheet.width for sheet in sheets if sheet.visible == "visible"}
    # Notes and lookup lists are small beside the data. Sheets of like size leave the choice open.
    tables = [name for name, size in sizes.items() if size and 10 * size >= max(sizes.values())]
    if len(tables) > 1:
        raise CoverfitError(f"{path} has data in the sheets {listed(tables)}. Choose one with --sheet.")
    return (tables or names)[0]


def _sheet_cells(book: fastexcel.ExcelReader, name: str) -> tuple[pl.DataFrame, tuple[bool, ...]]:
    load = partial(book.load_sheet, name, header_row=None, skip_rows=0)
    batch, errors = load(dtypes="string").to_arrow_with_errors()
    columns = list(map(_in_full, pl.DataFrame(batch), load(dtypes="float").to_polars()))
    elapsed = [False] * len(columns)
    # As text, the library gives a time or a duration as a date soon after the calendar's start.
    early = [place for place, text in enumerate(columns) if text.str.contains(EARLY_DATE).any()]
    if early:
        spans = load(dtypes="duration").to_polars()
        # Only its guess at a type tells a duration's format from a date's, so show it one row.
        kinds = cache(lambda row: [each.dtype for each in load(skip_rows=row, n_rows=1).selected_columns])
        for place in early:
            if len(rows := spans[:, place].is_not_null().arg_true()):
                elapsed[place] = kinds(rows[-1])[place] == "duration"
                columns[place] = _with_clocks(columns[place], spans[:, place], elapsed[place])
    failures: dict[int, dict[int, str]] = {}
    for error in errors.errors if errors else ():
        row, column = error.offset_position
        failures.setdefault(column, {})[row] = _unread_cell(error.detail)
    for column, cells in failures.items():
        columns[column].scatter(list(cells), list(cells.values()))
    return pl.DataFrame(list(map(_without_midnights, columns))), tuple(elapsed)


def _in_full(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """As text, the library rounds numbers to nine decimals."""
    rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return (numbers.cast(pl.String).zip_with(rounded, text) if rounded.any() else text).fill_null("")


def _with_clocks(text: pl.Series, spans: pl.Series, is_elapsed: bool) -> pl.Series:
    """Times and durations as 06:00:00 or 1452:00:00, from their `spans` since the calendar's start."""
    lengths = spans.abs()
    # A sum of times may keep the format h:mm, and nobody keeps dates of the calendar's first year alone.
    is_clock = (lengths < timedelta(days=1)) | (is_elapsed or (lengths < timedelta(days=366)).all())
    clocks = pl.concat_str(
        pl.when(spans < timedelta(0)).then(pl.lit("-")).otherwise(pl.lit("")),
        lengths.dt.total_hours().cast(pl.String).str.zfill(2),
        lengths.dt.total_milliseconds().cast(pl.Datetime("ms")).dt.to_string(":%M:%S%.f"),
    )
    return pl.select(pl.when(is_clock).then(clocks)).to_series().fill_null(text).alias(text.name)


def _unread_cell(detail: str) -> str:
    """The library gives no text for an error, nor for a time in an .ods file, but its complaint has them."""
    if span := re.search(r'DurationIso\("(-?)PT(\d+)H(\d+)M([\d.]+)S', detail):
        return "{}{}:{}:{}".format(*span.groups())
    code = re.search(r"Error\((\w+)\)", detail)
    return EXCEL_ERRORS.get(code[1] if code else "", "#VALUE!")


def _without_midnights(text: pl.Series) -> pl.Series:
    if text.str.contains(r"^\d{4}-\d\d-\d\d ").sum() == text.str.ends_with(" 00:00:00").sum():
        return text.str.strip_suffix(" 00:00:00")
    return text
