"""Hashes of rows that stay the same in every release, and however the values were stored."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable
from functools import reduce

import numpy as np

from coverfit.tables.table import Column, Table


def hashed(columns: Iterable[np.ndarray]) -> np.ndarray:
    """One uint64 for each row, from columns of unsigned integers."""
    return reduce(lambda marks, bits: _mixed(marks ^ bits), columns, np.zeros(1, np.uint64))


def number_bits(numbers: np.ndarray) -> np.ndarray:
    """Of the float32 nearest each number, with one pattern for NaN and one for 0."""
    with np.errstate(over="ignore"):
        return (np.where(np.isnan(numbers), np.nan, numbers).astype(np.float32) + np.float32(0)).view(
            np.uint32
        )


def text_bits(column: Column) -> np.ndarray:
    return column.looked_up(lambda text: zlib.crc32((text or "").encode(errors="surrogatepass")), np.uint64)


def text_marks(column: Column) -> np.ndarray:
    """64 bits for each value as text, so that no two of a million IDs are likely to share them."""
    return column.looked_up(
        lambda text: int.from_bytes(
            hashlib.blake2b((text or "").encode(errors="surrogatepass"), digest_size=8).digest()
        ),
        np.uint64,
    )


def column_bits(column: Column) -> np.ndarray:
    """A missing value is 0 in every kind of column."""
    if column.kind == "text":
        return text_bits(column)
    values = column.floats()
    short = number_bits(values).view(np.float32).astype(np.float64)
    # Whole numbers may be dates or IDs, of which every digit matters.
    kept = np.where(values == np.floor(values), values + 0.0, short)
    return np.where(np.isnan(values), np.uint64(0), kept.view(np.uint64) ^ np.uint64(1))


def _mixed(bits: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser: every input bit reaches every output bit."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def row_marks(table: Table, columns: Iterable[str]) -> np.ndarray:
    """Equal for the rows that agree in these columns. Text and long IDs keep all their digits."""
    found = map(table.column, columns)
    return hashed(
        text_marks(column) if column.kind == "text" or column.values.dtype == object else column_bits(column)
        for column in found
    )


def name_marks(table: Table, columns: Iterable[str]) -> np.ndarray:
    """As `row_marks` for columns that name something, so that 101 and "101" are the same name."""
    return hashed(text_marks(table.column(name)) for name in columns)
