"""What a file is by its first bytes: compressed text, or a format that is not read."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from coverfit.datafiles.memory import BYTES_PER_CELL, LONGEST_LINE, check_size, check_unpacked
from coverfit.errors import CoverfitError
from coverfit.wording import listed

CHUNK = 2**24
SAVE = "Save the table as CSV or Parquet."
FOREIGN = {
    rb"PAR1[\0-\x1f]": "a Parquet file. Unpack it if need be, and end its name in .parquet.",
    rb"\xd0\xcf\x11\xe0": "an old Office file. If it is a workbook, end its name in .xls.",
    rb'(?s).{8}\{"__metadata__":\{"coverfit"': "a coverfit model, not data. Check the order of the files.",
    rb"SQLite format 3": f"an SQLite database. {SAVE}",
    rb"(?s).{8}DUCK\W": f"a DuckDB database. {SAVE}",
    rb"ARROW1|FEA1\0": f"an Arrow (Feather) file. {SAVE}",
    rb"\x89HDF": f"an HDF5 file. {SAVE}",
    rb"\x93NUMPY": f"a NumPy array. {SAVE}",
    rb"\x80[\x02-\x05]": f"a Python pickle. {SAVE}",
    rb"Obj\x01": f"an Avro file. {SAVE}",
    rb"ORC[\0-\x08\x11]": f"an ORC file. {SAVE}",
    rb"RD[AX][23]\n|X\n\0\0\0": f"an R data file. {SAVE}",
    rb"<stata_dta>": f"a Stata file. {SAVE}",
    rb"\$FL[23]": f"an SPSS file. {SAVE}",
    rb"\0{12}\xc2\xea\x81\x60": f"a SAS file. {SAVE}",
    rb"%PDF-": f"a PDF document. {SAVE}",
    rb"\x89PNG|\xff\xd8\xff": f"a picture. {SAVE}",
    rb"(?s).{257}ustar": "a tar archive. Unpack it.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)": f"an HTML or XML document. {SAVE}",
    rb'(\xef\xbb\xbf)?\s*(\{\s*"[^"]*"\s*:|\[\s*[\[{]\s*["\d])': f"JSON. {SAVE}",
    rb"[^\n|,;\t]*\n-{3,}( +-{3,})+ *\r?\n": (
        "text in aligned columns, whose cells may be cut short. Save it with a separator; from Slurm, use "
        "sacct --parsable2."
    ),
}


def text_bytes(path: Path) -> bytes:
    """The file's content, unpacked."""
    check_size(str(path), path.stat().st_size)
    content = path.read_bytes()
    for start, unpack in _UNPACKERS.items():
        if re.match(start, content):
            content = _unpacked(path, unpack)
            break
    for start, what in FOREIGN.items():
        if re.match(start, content[:4096]):
            raise CoverfitError(f"{path} is {what}")
    _check_lines(path, content)
    return content


def _check_lines(path: Path, content: bytes) -> None:
    start = 0
    while len(content) - start > LONGEST_LINE:
        end = max(content.rfind(mark, start, start + LONGEST_LINE + 1) for mark in (b"\n", b"\r"))
        if end < 0:
            raise CoverfitError(
                f"{path} has a line of over {LONGEST_LINE:,} bytes, which is the limit. Drop some columns, "
                "or shorten the longest cells."
            )
        start = end + 1


def _unpacked(path: Path, unpack: Callable[[Path], Any]) -> bytes:
    """It stops where the content is past a limit, so that a small file cannot take long to refuse."""
    content, lines = bytearray(), 0
    try:
        with unpack(path) as file:
            while chunk := file.read(CHUNK):
                content += chunk
                lines += chunk.count(b"\n")
                check_size(str(path), BYTES_PER_CELL * lines)
                check_unpacked(path, len(content))
                if len(chunk) > LONGEST_LINE and b"\n" not in chunk and b"\r" not in chunk:
                    break
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise CoverfitError(f"Cannot unpack {path} ({error}). Copy it again, or unpack it first.") from error
    return bytes(content)


def _only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|(^|/)\.", name)]
        if "xl/workbook.xml" in names or "content.xml" in names:
            ending = ".ods" if "content.xml" in names else ".xlsx"
            raise CoverfitError(f"{path} is a workbook. End its name in {ending}.")
        if len(names) != 1:
            raise CoverfitError(f"{path} is an archive of {listed(names) or 'nothing'}. Unpack the table.")
        return archive.open(names[0])


_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: import_module("pyarrow").input_stream(str(path), compression="zstd"),
    rb"PK\x03\x04": _only_member,
}
