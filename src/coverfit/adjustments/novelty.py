"""How far a row lies from every fitted one, without holding any of them, and its room for that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from coverfit.adjustments.adjustment import NOTABLE, Inputs, Room
from coverfit.promise.arrays import entries
from coverfit.tables.dates import remainder
from coverfit.tables.encoding import exceeds_chance
from coverfit.wording import listed

WORD = 16  # bits in an entry of the filter
BITS_PER_CELL = 12  # so one empty cell in about as many passes for an occupied one
MOST_BITS = 2**26


@dataclass(frozen=True)
class Ranks:
    """Each column's values as about their ranks: a broken line. The arrays are `(columns, pieces)`."""

    columns: tuple[str, ...]
    starts: np.ndarray
    lengths: np.ndarray
    slopes: np.ndarray

    def __getitem__(self, kept: np.ndarray) -> Ranks:
        return Ranks(
            tuple(compress(self.columns, kept)), self.starts[kept], self.lengths[kept], self.slopes[kept]
        )

    def values(self, rows: Inputs) -> Any:
        return np.column_stack(list(map(rows.column, self.columns)))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """A missing value lies in the middle."""
        values = np.where(np.isnan(values), self.starts[:, self.starts.shape[1] // 2], values)
        return (np.minimum(np.maximum(values[:, :, None] - self.starts, 0), self.lengths) * self.slopes).sum(
            2
        )


@dataclass(frozen=True)
class Novelty:
    """The share of several shifted grids in which no fitted row lies in the row's cell.

    This is a distance-sensitive Bloom filter (Kirsch and Mitzenmacher 2006). A grid's vote fades to 0 at the
    walls of its cells, which makes the score continuous.
    """

    ranks: Ranks
    axes: np.ndarray  # (columns, columns) from ranks to places, in which a cell is 1 wide
    shifts: np.ndarray  # (grids, columns)
    multipliers: np.ndarray  # (grids, columns) whole numbers, which hash a cell
    occupied: np.ndarray  # uint16, with a bit for each hash

    def __call__(self, rows: Inputs) -> Any:
        return rows.in_pieces(self.of_values, self.ranks.values(rows))

    def of_values(self, values: np.ndarray) -> np.ndarray:
        hashes, votes = self._cells(values, WORD * len(self.occupied) - 1)
        words = np.floor(hashes / WORD)
        powers = entries(2.0 ** np.arange(WORD), (hashes - WORD * words).astype(np.int64))
        bits = remainder(np.floor(entries(self._words, words.astype(np.int64)) / powers), 2)
        return 1 - (votes * bits).sum(0) / votes.sum(0)

    def knowing(self, values: np.ndarray) -> Novelty:
        """With the cells of these rows, and no others."""
        pieces = np.array_split(values, len(values) // 1024 + 1)
        cells = len(np.unique(np.concatenate([self._cells(each, 2**31 - 1, 1)[0][0] for each in pieces])))
        bits = np.zeros(WORD * (min(cells * len(self.shifts) * BITS_PER_CELL, MOST_BITS) // WORD + 8), bool)
        for piece in pieces:
            bits[self._cells(piece, len(bits) - 1)[0].astype(np.int64)] = True
        return replace(self, occupied=np.packbits(bits, bitorder="little").view("<u2"))

    @cached_property
    def _words(self) -> np.ndarray:
        return self.occupied.astype(np.float64)

    def _cells(self, values: np.ndarray, hashes: int, grids: int | None = None) -> tuple[Any, Any]:
        """`(grids, rows)` each: the hash of the row's cell, and its distance to the nearest wall."""
        # With the rows last, NumPy's inner loops are long.
        places = self.axes.T @ self.ranks(values).transpose(1, 0) + self.shifts[:grids, :, None]
        cells = np.floor(places)
        off_centre = places - cells - 0.5
        marks = (self.multipliers[:grids, None] @ remainder(cells, 2**16))[:, 0]
        return remainder(marks, hashes), 0.25 + 1e-12 - (off_centre * off_centre).max(1)


@dataclass(frozen=True)
class Unfamiliar(Room):
    novelty: Novelty
    ramp: tuple[float, float]  # the scores between which the room fades in
    full: np.ndarray  # (shares + 1,)
    usual: float  # the share of the counted rows that got any room
    subjects: int = 0  # how many were fitted, where the columns name subjects
    word = "unfamiliar"

    @property
    def reads(self) -> tuple[str, ...]:
        return self.novelty.ranks.columns

    @property
    def traits(self) -> tuple[str, ...]:
        return self.reads

    def room(self, rows: Inputs) -> Any:
        return faded(self.novelty(rows), self.ramp)[:, None] * self.full

    def words(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray]]:
        stretches = rows.room(self)[:, -1]
        yield self.word, np.minimum(stretches, 1.01 * NOTABLE)  # any other word says more
        if self.subjects:  # a new ID is also an unseen category, or a later number
            named = ~np.isnan(self.novelty.ranks.values(rows)).any(1)
            yield "new subject", np.where(named & (stretches > NOTABLE), np.inf, 0)

    def reasons(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray, str]]:
        if exceeds_chance(mask := rows.room(self)[:, -1] > NOTABLE, self.usual):
            what = (
                f"are of new subjects, by {listed(self.reads, 6)}"
                if self.subjects
                else "lie far from all fitted rows"
            )
            yield "", mask, f"{what}. They get the room that such rows needed when held out."


def faded(scores: np.ndarray, ramp: tuple[float, float]) -> np.ndarray:
    return np.clip((scores - ramp[0]) / (ramp[1] - ramp[0]), 0, 1)
