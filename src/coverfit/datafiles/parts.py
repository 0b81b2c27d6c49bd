"""Many Parquet files as one table that is read in batches."""

from __future__ import annotations

import glob
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError
from coverfit.wording import counted, listed

if TYPE_CHECKING:
    import pyarrow.parquet as pq

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
BATCH_ROWS = 65_536
MOST_BATCH_CELLS = 2**24  # so that a batch of a very wide table stays small too
FileName = str | os.PathLike[str]


class Piece(NamedTuple):
    """A row group: the smallest part of a file that can be read without the rows before it."""

    path: Path
    row_group: int
    rows: int


def expand(sources: FileName | Iterable[FileName]) -> list[Path]:
    """The files that names, patterns and folders of Parquet files stand for, each once."""
    paths: dict[str, Path] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        path = Path(source).expanduser()
        if path.is_dir():
            found = [file for file in path.rglob("*") if file.suffix.lower() in PARQUET_SUFFIXES]
        else:
            # A name that exists is not a pattern, whatever brackets it holds.
            found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))
        # As pyarrow does, pass over what writers hide, such as _temporary/, unless it is named.
        found = [
            file for file in found if not any(part[0] in "._" for part in set(file.parts) - set(path.parts))
        ]
        if not found:
            what = "Parquet file in the folder" if path.is_dir() else "file"
            raise CoverfitError(f"There is no {what} {source}. Check the name and the current folder.")
        paths |= {os.path.realpath(file): file for file in sorted(found)}
    return list(paths.values())


class ParquetParts:
    """Parquet files with the same columns. Making one reads their metadata only."""

    def __init__(self, sources: FileName | Iterable[FileName]) -> None:
        self.paths = expand(sources)
        self.pieces: list[Piece] = []
        self.bytes_in_memory = 0
        schemas = {}
        for path in self.paths:
            with _opened(path) as file:
                schemas[path] = _schema(path, file)
                for index in range(file.num_row_groups):
                    group = file.metadata.row_group(index)
                    self.bytes_in_memory += _decoded_size(group)
                    if group.num_rows:
                        self.pieces.append(Piece(path, index, group.num_rows))
        self.rows = sum(piece.rows for piece in self.pieces)
        self.schema = _common_schema(schemas)

    @property
    def name(self) -> str:
        others = len(self.paths) - 1
        return f"{self.paths[0]} and {counted(others, 'more file')}" if others else str(self.paths[0])

    def file_of_each_row(self) -> np.ndarray:
        """Positions in `paths`."""
        positions = {path: position for position, path in enumerate(self.paths)}
        files = [positions[piece.path] for piece in self.pieces]
        return np.repeat(files, [piece.rows for piece in self.pieces])

    def batches(self, first_piece: int = 0) -> Iterator[pl.DataFrame]:
        """Frames of 1 to `BATCH_ROWS` rows with the types of `schema`."""
        names = self.schema.names()
        rows = min(BATCH_ROWS, max(MOST_BATCH_CELLS // max(len(names), 1), 1))
        for path, run in groupby(self.pieces[first_piece:], lambda piece: piece.path):
            with _opened(path) as file:
                row_groups = [piece.row_group for piece in run]
                for batch in file.iter_batches(rows, row_groups, names, use_threads=False):
                    frame = pl.DataFrame(batch)
                    yield pl.DataFrame([frame[name].cast(self.schema[name]) for name in names])

    def between(self, start: int, stop: int) -> Iterator[pl.DataFrame]:
        """The rows from `start` up to `stop`, in batches. Row groups outside of them are not read."""
        ends = list(accumulate(piece.rows for piece in self.pieces))
        first = bisect_right(ends, start)
        position = ends[first - 1] if first else 0
        for batch in self.batches(first):
            if position >= stop:
                return
            if len(inside := batch[max(start - position, 0) : stop - position]):
                yield inside
            position += batch.height


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    import pyarrow as pa  # a command that reads only text never pays for it
    import pyarrow.parquet as pq

    try:
        # Without a buffer size, or with pre-buffering, Arrow loads a whole row group however large it is.
        with pq.ParquetFile(path, buffer_size=2**18, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, pl.exceptions.PolarsError, OSError) as error:
        raise CoverfitError(f"Cannot read {path} as Parquet: {str(error).splitlines()[0]}") from error


def _schema(path: Path, file: pq.ParquetFile) -> pl.Schema:
    import pyarrow as pa

    names = file.schema_arrow.names
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1})
        raise CoverfitError(f"{path} has more than one column named {listed(repeated)}. Rename the others.")
    return pl.DataFrame(pa.Table.from_batches([], file.schema_arrow)).schema


def _decoded_size(group: pq.RowGroupMetaData) -> int:
    """Eight bytes a number. Text takes a 16-byte view a row, besides its characters."""
    chunks = (group.column(index) for index in range(group.num_columns))
    return sum(
        16 * chunk.num_values + chunk.total_uncompressed_size
        if chunk.physical_type == "BYTE_ARRAY"
        else 8 * chunk.num_values
        for chunk in chunks
    )


def _common_schema(schemas: dict[Path, pl.Schema]) -> pl.Schema:
    (first, common), *others = schemas.items()
    for path, schema in others:
        if different := sorted(set(schema) ^ set(common)):
            raise CoverfitError(
                f"{first} and {path} differ in the columns {listed(different)}. Give like files."
            )
        for name, dtype in schema.items():
            if dtype == common[name]:
                continue
            if len({_family(dtype), _family(common[name])} - {pl.Null}) > 1:
                raise CoverfitError(
                    f"Column {name!r} is {dtype} in {path}, but {common[name]} in the files before it. "
                    "Save them with one type."
                )
            both = [pl.DataFrame(schema={name: each}) for each in (common[name], dtype)]
            is_text = pl.String in (_family(dtype), _family(common[name]))
            common[name] = pl.String() if is_text else pl.concat(both, how="vertical_relaxed").dtypes[0]
    return common


def _family(dtype: pl.DataType) -> object:
    """Types of one family widen to a common one without a change of meaning."""
    if dtype.is_numeric():
        return pl.Float64
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime, dtype.time_zone
    return pl.String if dtype in (pl.Categorical, pl.Enum) else dtype.base_type()
