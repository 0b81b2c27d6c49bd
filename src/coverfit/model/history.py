"""What a model with a time column keeps beside its offsets: how they move, and which outcomes are counted."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

import numpy as np

from coverfit.model.encoding import Encoder
from coverfit.model.hashing import hashed, number_bits, text_bits
from coverfit.model.table import Table
from coverfit.promise.tracking import Tracker

MOST_REMEMBERED = 131_072  # rows, at 16 bytes each


@dataclass(frozen=True)
class Ledger:
    """The marks and times of the latest outcomes."""

    closed: float  # rows up to this time were fitted, calibrated on, or counted and forgotten
    marks: np.ndarray
    times: np.ndarray
    rows: int = 0  # all outcomes ever counted

    @classmethod
    def start(cls, last_time: float) -> Ledger:
        return cls(last_time, np.zeros(0, np.uint64), np.zeros(0))

    def has_seen(self, times: np.ndarray) -> np.ndarray:
        """Which times the model has learned from. One mistyped year says nothing of the days before it."""
        return (times <= self.closed) | np.isin(times, self.times)

    def admit(self, marks: np.ndarray, times: np.ndarray) -> tuple[Ledger, np.ndarray]:
        """The ledger with these rows in it, and the positions of those that are new."""
        new = np.flatnonzero((times > self.closed) & ~np.isin(marks, self.marks[self.times >= times.min()]))
        # In an order of their own, so that not even rounding depends on the order they came in.
        new = new[np.unique(marks[new], return_index=True)[1]]
        marks, times, closed = np.r_[self.marks, marks[new]], np.r_[self.times, times[new]], self.closed
        if len(times) > MOST_REMEMBERED:
            closed = float(np.partition(times, -MOST_REMEMBERED - 1)[-MOST_REMEMBERED - 1])
            marks, times = marks[times > closed], times[times > closed]
        return Ledger(closed, marks, times, self.rows + len(new)), new


@dataclass(frozen=True)
class History:
    tracker: Tracker
    ledger: Ledger
    clustering: np.ndarray  # of the calibration rows' misses; see `clustering_by_length`


def marks_of(encoder: Encoder, table: Table, labels: np.ndarray, times: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row's time, features and label. Equal rows are told apart by their turn.

    Numbers are hashed as float32, whose digits survive a trip through a text file.
    """
    # The text itself, since rare values share one code.
    texts = (text_bits(table.column(column.name)) for column in encoder.categorical)
    numbers = map(number_bits, (*encoder.transform(table).numbers.T, labels))
    marks = hashed(chain([(times + 0.0).view(np.uint64)], numbers, texts))
    order = np.argsort(marks)
    turns = np.empty(len(marks), np.uint64)
    turns[order] = np.arange(len(marks)) - np.searchsorted(marks[order], marks[order])
    return hashed([marks + turns])
