"""Rows that are read a batch at a time, and this process's shard of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from coverfit.fitting.observed import Observed
from coverfit.nn import team
from coverfit.tables.parts import BATCH_ROWS


@dataclass(frozen=True)
class Source:
    rows: int
    read: Callable[[int, int], Iterator[Observed]]  # the rows from a start to a stop, the same on every call

    @classmethod
    def of(cls, observed: Observed) -> Source:
        def read(start: int, stop: int) -> Iterator[Observed]:
            return (
                observed[first : min(first + BATCH_ROWS, stop)] for first in range(start, stop, BATCH_ROWS)
            )

        return cls(len(observed), read)

    def shard(self, seed: int) -> Iterator[tuple[Observed, np.ndarray]]:
        """This process's batches, with each row's draw from [0, 1).

        Every split is a range of draws. A draw depends on the row's position alone, so the splits are random
        however the files are sorted, and the same in every pass and for any number of processes.
        """
        start, stop = (self.rows * rank // team.size() for rank in (team.rank(), team.rank() + 1))
        for batch in self.read(start, stop):
            random = np.random.Generator(np.random.PCG64(seed).advance(start))
            yield batch, random.random(len(batch))
            start += len(batch)

    def between(self, low: float, high: float, seed: int) -> Iterator[Observed]:
        """This process's rows whose draws lie from `low` up to `high`."""
        for batch, draws in self.shard(seed):
            chosen = (low <= draws) & (draws < high)
            if chosen.any():
                yield batch if chosen.all() else batch[np.flatnonzero(chosen)]
