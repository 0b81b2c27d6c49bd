"""What the workbook reader cannot see in an .xlsx file, mended in a copy of its sheets before it reads them.

It knows no number formats, takes a formula without a saved value for an empty cell, and makes room for every
cell up to the farthest one. A workbook that would swell past memory is refused first.
"""

from __future__ import annotations

import io
import re
import zipfile
from functools import reduce
from pathlib import Path
from xml.etree import ElementTree

from coverfit.datafiles.memory import check_size, check_unpacked, most_bytes
from coverfit.errors import CoverfitError

UNSAVED_FORMULA = "#FORMULA!"
BYTES_PER_PLACE = 32  # the reader's, for every place in the rectangle around the cells
BYTES_PER_COLUMN = 2**16  # of address space, which Arrow and Polars reserve however few the rows are
SHEET_ROWS, SHEET_COLUMNS = 1_048_576, 16_384
_CELL = re.compile(rb"(?s)<((?:\w+:)?)c (?=[^>]*?\br=\"([A-Z]+)(\d+)\")([^>]*)(?<!/)>(.*?)</\1c>")
_VALUE = re.compile(rb"<(?:\w+:)?[vt](?: [^>]*)?(?<!/)>([^<]*)")
_FORMULA = re.compile(rb"<(?:\w+:)?f[ />]")
_STYLE, _TYPE = re.compile(rb'\bs="(\d+)"'), re.compile(rb'\bt="(\w+)"')
_FAR = re.compile(rb'\br="(?:[A-Z]{3,}\d+|[A-Z]+\d{6,})"')
_UNPLACED = re.compile(rb"<(?:\w+:)?c(?=[ >])(?![^>]*\br=)")
_SHARED = re.compile(rb't="s"[^>]*><(?:\w+:)?v>(\d+)')
_ODS_TAG = re.compile(rb"<table:(table|table-row|(?:covered-)?table-cell)(?=[ />])([^>]*)")
_REPEATS = re.compile(rb'-repeated="(\d{1,18})"')


def prepared(path: Path) -> Path | bytes:
    """The workbook itself where nothing needs mending."""
    if not zipfile.is_zipfile(path):
        return path
    with zipfile.ZipFile(path) as archive:
        _check_packing(path, archive)
        names = archive.namelist()
        if "content.xml" in names:
            _check_ods(path, archive.read("content.xml"))
        if "xl/workbook.xml" not in names:
            return path
        book = _Book(path, archive)
        sheets = {
            name: mended
            for name in names
            if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name) and (mended := book.mended(archive.read(name)))
        }
        if not sheets:
            return path
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as target:
            for name in dict.fromkeys(names):
                target.writestr(name, sheets.get(name) or archive.read(name))
        return copy.getvalue()


def _check_packing(path: Path, archive: zipfile.ZipFile) -> None:
    check_unpacked(path, sum(member.file_size for member in archive.infolist()))
    if damaged := archive.testzip():  # the reader would go on past a size that is stated too small
        raise zipfile.BadZipFile(f"{damaged} is damaged")


def _check_extent(path: Path, rows: int, columns: int) -> None:
    size = columns * (rows * BYTES_PER_PLACE + BYTES_PER_COLUMN)
    if rows > SHEET_ROWS or columns > SHEET_COLUMNS or size > most_bytes():
        from xlsxwriter.utility import xl_col_to_name

        raise CoverfitError(
            f"A sheet of {path} has cells as far as column {xl_col_to_name(columns - 1)} and row {rows:,}, "
            "which is more than a sheet or memory holds. Delete any stray cells, or save the table as CSV."
        )


def _check_ods(path: Path, content: bytes) -> None:
    """One number can repeat a row, a cell or a space. Empty cells after the last filled one take no room."""
    row = column = height = width = 0
    for tag in _ODS_TAG.finditer(content):
        repeats = int(_found(_REPEATS, tag[2]) or 1)
        if tag[1] == b"table":
            row = height = width = 0
        elif tag[1] == b"table-row":
            row, column = row + repeats, 0
        else:
            column += repeats
            if b"value" in tag[2] and (row > height or column > width):
                height, width = row, max(width, column)
                _check_extent(path, height, width)
    check_size(str(path), sum(map(int, re.findall(rb'text:c="(\d{1,18})"', content))))


class _Book:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self.archive = path, archive
        # Programs that cannot calculate save a 0 for each formula, and ask the spreadsheet to do it.
        self.is_uncalculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        styles = self._part("styles")
        codes = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/*")}
        formats = (codes.get(each.get("numFmtId"), "") for each in styles.iterfind("{*}cellXfs/*"))
        plain = {str(style).encode(): re.sub(r'[\\"]', "", code) for style, code in enumerate(formats)}
        self.padded = {style: code for style, code in plain.items() if re.fullmatch(r"00+([- ]0+)*", code)}

    def mended(self, sheet: bytes) -> bytes | None:
        self._check_swelling(sheet)
        if not (self.padded or _FORMULA.search(sheet) or _FAR.search(sheet)):
            return None
        strings = ["".join(each.itertext()) for each in self._part("sharedStrings")]
        blank = {str(place).encode() for place, text in enumerate(strings) if not text.strip()}
        calculated = {
            cell[2] for cell in _CELL.finditer(sheet) if _FORMULA.search(cell[5]) and _value(cell) != b"0"
        }
        columns, rows = {b"A"}, {1}

        def mend(cell: re.Match[bytes]) -> bytes:
            value, style, kind = _value(cell), _found(_STYLE, cell[4]), _found(_TYPE, cell[4])
            text = None
            if _FORMULA.search(cell[5]):
                is_stand_in = self.is_uncalculated and value == b"0" and cell[2] not in calculated
                text = UNSAVED_FORMULA if is_stand_in or (not value and kind != b"str") else None
            elif value in blank if kind == b"s" else not value.strip():
                return b""
            if text is None and style in self.padded and kind in (b"", b"n") and value.isdigit():
                text = _with_zeros(value.decode(), self.padded[style])
            columns.add(cell[2])
            rows.add(int(cell[3]))
            if text is None:
                return cell[0]
            p, place = cell[1].decode(), (cell[2] + cell[3]).decode()
            return f'<{p}c r="{place}" t="inlineStr"><{p}is><{p}t>{text}</{p}t></{p}is></{p}c>'.encode()

        sheet = _CELL.sub(mend, sheet)
        column = max(columns, key=lambda letters: (len(letters), letters)).decode()
        width = reduce(lambda sum, letter: 26 * sum + ord(letter) - 64, column, 0)
        _check_extent(self.path, max(rows), width)
        return sheet

    def _check_swelling(self, sheet: bytes) -> None:
        """The reader copies a shared text into each cell, and counts its way to a cell with no address."""
        if "xl/sharedStrings.xml" in self.archive.namelist():
            sizes = list(map(len, re.split(rb"</(?:\w+:)?si>", self.archive.read("xl/sharedStrings.xml"))))
            places = (int(cell[1]) for cell in _SHARED.finditer(sheet))
            check_size(str(self.path), sum(sizes[place] for place in places if place < len(sizes)))
        if _UNPLACED.search(sheet):
            rows = re.split(rb"<(?:\w+:)?row\b", sheet)[1:]
            numbers = map(int, re.findall(rb'\br="(\d{1,18})"', sheet))
            width = max((len(re.findall(rb"<(?:\w+:)?c[ />]", row)) for row in rows), default=1)
            _check_extent(self.path, max([len(rows), *numbers]), width)

    def _part(self, name: str) -> ElementTree.Element:
        if f"xl/{name}.xml" not in self.archive.namelist():
            return ElementTree.Element(name)
        return ElementTree.fromstring(self.archive.read(f"xl/{name}.xml"))


def _value(cell: re.Match[bytes]) -> bytes:
    return b"".join(_VALUE.findall(cell[5]))


def _found(pattern: re.Pattern[bytes], text: bytes) -> bytes:
    found = pattern.search(text)
    return found[1] if found else b""


def _with_zeros(digits: str, code: str) -> str:
    """123 in the format 000-00 is 001-23."""
    places = code.count("0")
    digits = digits.zfill(places)
    shown = iter(digits[-places:])
    return digits[:-places] + "".join(next(shown) if mark == "0" else mark for mark in code)
