"""Which outcomes a model has counted, so that none counts twice."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError
from coverfit.fitting.observed import Observed
from coverfit.tables.columns import KIND_WORDS, as_kind, as_text, kind_of, require_columns
from coverfit.tables.encoding import Encoder, time_values

MOST_REMEMBERED = 131_072  # rows, at 16 bytes each


@dataclass(frozen=True)
class Ledger:
    """The marks and times of the latest outcomes. No value of a row can be read back from its mark."""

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

    def state(self) -> dict[str, Any]:
        return dict(vars(self))


def times_of(encoder: Encoder, frame: pl.DataFrame, column: str) -> np.ndarray:
    """The time column as float64, if it is of the kind it had in fitting. Dates become microseconds."""
    require_columns(frame.columns, [column])
    fitted, found = encoder.fitted[encoder.columns.index(column)], kind_of(frame[column])
    if found not in (fitted.kind, "text", "empty"):
        raise CoverfitError(
            f"The time column {column!r} held {KIND_WORDS[fitted.kind]} in fitting and holds "
            f"{KIND_WORDS[found]} now, so the rows cannot be put in order. Give it as it was in fitting."
        )
    times = fitted.dates(frame[column]) if fitted.kind == "date" else as_kind(frame[column], fitted.kind)
    return time_values(times.to_frame(), column).astype(np.float64)


def marks_of(
    encoder: Encoder, observed: Observed, times: np.ndarray, files: np.ndarray | int = 0
) -> np.ndarray:
    """A 64-bit hash of each row's time, features and label.

    Equal rows are told apart by their turn within their file, so a row that two `files` share has one mark.
    Numbers are hashed as float32, whose digits survive a trip through a text file.
    """
    frame = observed.table.frame
    marks = _mixed((times + 0.0).view(np.uint64))
    for numbers in (*encoder.transform(frame).numbers.T, observed.labels):
        with np.errstate(over="ignore"):
            short = np.where(np.isnan(numbers), np.nan, numbers).astype(np.float32) + np.float32(0)
        marks = _mixed(marks ^ short.view(np.uint32))
    for name in encoder.category_names:
        # The text itself, since rare values share one code. Polars' own hash changes between releases.
        text = as_text(frame[name]).fill_null("")
        hashes = {value: zlib.crc32(value.encode()) for value in text.unique()}
        marks = _mixed(marks ^ text.replace_strict(hashes, return_dtype=pl.UInt64).to_numpy())
    keys = marks + np.asarray(files, np.uint64)
    order = np.argsort(keys)
    turns = np.empty(len(marks), np.uint64)
    turns[order] = np.arange(len(marks)) - np.searchsorted(keys[order], keys[order])
    return _mixed(marks + turns)


def _mixed(bits: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser: every input bit reaches every output bit."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
