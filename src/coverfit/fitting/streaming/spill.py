"""Rows of numbers, set down on disk to be read again."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from coverfit.promise.rows import Rows

BUCKET_BYTES = 2**26


class Spill:
    """Blocks of records in a file without a name, which vanishes even if the process is killed."""

    def __init__(self, folder: Path | None) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by __exit__)
        self.blocks: list[tuple[int, int]] = []  # each block's first record, and its number of records
        self.rows, self.record = 0, np.dtype([])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.file.close()

    def append(self, **columns: np.ndarray | None) -> None:
        arrays = {name: values for name, values in columns.items() if values is not None}
        self.record = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in arrays.items()])
        records = np.empty(len(next(iter(arrays.values()))), self.record)
        for name, values in arrays.items():
            records[name] = values
        self.file.seek(self.rows * self.record.itemsize)
        self.file.write(records.view(np.uint8).data)
        self.blocks.append((self.rows, len(records)))
        self.rows += len(records)

    def shuffled(self, size: int, seed: list[int], skip: int = 0) -> Iterator[np.ndarray]:
        """Batches of about `size` records in random order, without end. The first `skip` are not read.

        A bucket takes every n-th share of each block, and blocks were shuffled when they were appended, so
        each bucket is a random sample of all rows that fits in memory.
        """
        count = -(-self.rows * self.record.itemsize // BUCKET_BYTES)
        starts, lengths = np.array(self.blocks).T
        for turn in range(2**62):
            bucket = turn % count
            firsts, stops = (starts + lengths * edge // count for edge in (bucket, bucket + 1))
            batches = -(-int((stops - firsts).sum()) // size)
            if skip < batches:
                records = np.concatenate(list(map(self._read, firsts, stops - firsts)))
                order = np.random.default_rng([*seed, turn]).permutation(len(records))
                yield from (records[rows] for rows in np.array_split(order, batches)[skip:])
            skip = max(skip - batches, 0)

    def _read(self, first: int, count: int) -> np.ndarray:
        records = np.empty(count, self.record)
        self.file.seek(first * self.record.itemsize)
        self.file.readinto(records.view(np.uint8).data)
        return records


class RowSpill(Spill):
    """Rows to count, in the form that the counting layer reads many times over."""

    def __iter__(self) -> Iterator[Rows]:
        for block in self.blocks:
            records = self._read(*block)
            yield Rows(**{name: np.ascontiguousarray(records[name]) for name in self.record.names or ()})
