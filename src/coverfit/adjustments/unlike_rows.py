"""Rows that differ from the fitted ones in a way that a prediction can see, and what they get for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.graphs.graph import Graph
from coverfit.promise.bounds import Offsets
from coverfit.tables.dates import as_floats, on_clock
from coverfit.tables.encoding import Encoder, FittedColumn
from coverfit.tables.sparse import WHOLE_ROW, whole_rows
from coverfit.tables.table import Column, Table

MOST_DOUBLINGS = 5  # of compound growth after the fit
PRIME = 67_108_859  # below 2**26, so that float64 holds the product of two residues exactly
MULTIPLIER = 40_499_221
MARKS_PER_SUBJECT = 1024  # so a new subject passes for a known one about once in as many


@dataclass(frozen=True)
class Gaps:
    """What a missing value or an unseen category adds to a row's offsets, for the columns that had none."""

    columns: tuple[str, ...]
    alone: np.ndarray  # (columns, shares) for a row with this one gap
    among_others: np.ndarray  # (columns, shares) for a row whose other gaps do less harm

    def flags(self, encoder: Encoder, table: Table) -> np.ndarray:
        """`(rows, columns)`."""
        return np.column_stack([has_gap(encoder.column(name), table.column(name)) for name in self.columns])

    def extra(self, flags: np.ndarray) -> np.ndarray:
        """`(rows, shares)`. An export traces this."""
        ones = flags.astype(np.float64)
        several = ones.sum(1)[:, None, None] > 1
        return (np.where(several, self.among_others, self.alone) * ones[:, :, None]).max(1)


def has_gap(fitted: FittedColumn, given: Column) -> np.ndarray:
    if fitted.values is not None:
        return fitted.codes(given) == 0
    if fitted.kind == "date":
        return fitted.dates(given).missing
    return given.as_kind(fitted.kind).missing


@dataclass(frozen=True)
class KnownSubjects:
    """A short hash of each fitted subject's traits. Many other values share each hash."""

    columns: tuple[str, ...]
    steps: tuple[float, ...]  # per column, well under the distance between two fitted values
    modulus: int
    marks: np.ndarray  # ascending

    @classmethod
    def of(cls, encoder: Encoder, table: Table, columns: tuple[str, ...]) -> KnownSubjects:
        values = _plain(encoder, table, columns)
        gaps = [np.diff(np.unique(each[np.isfinite(each)])).min(initial=1) for each in values]
        known = cls(
            columns, tuple(float(2 ** np.floor(np.log2(gap / 4))) for gap in gaps), PRIME, np.zeros(0)
        )
        known = replace(known, modulus=min(MARKS_PER_SUBJECT * len(np.unique(known.marks_of(values))), PRIME))
        # The model cannot tell rare categories apart, so it knows no subject by one.
        rare = [
            each == 0
            for name, each in zip(columns, values, strict=True)
            if name != WHOLE_ROW and encoder.column(name).values is not None
        ]
        return replace(
            known, marks=np.unique(known.marks_of(values)[~np.any([np.zeros(len(table), bool), *rare], 0)])
        )

    def marks_of(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """From each column's float64 numbers, seconds or category codes. An export traces this."""
        marks: Any = 0.0
        for each, step in zip(values, self.steps, strict=True):
            whole = np.where(np.isnan(each), -1.0, np.rint(np.clip(each / step, -1e300, 1e300)))
            marks = _remainder((marks + _remainder(whole, PRIME)) * MULTIPLIER, PRIME)
            marks = _remainder(
                marks * marks + marks * 3, PRIME
            )  # a linear hash would keep neighbours apart evenly
        return _remainder(marks, self.modulus)

    def lacks(self, encoder: Encoder, table: Table) -> np.ndarray:
        """Which rows belong to new subjects."""
        marks = self.marks_of(_plain(encoder, table, self.columns))
        return np.r_[self.marks, -1][np.searchsorted(self.marks, marks)] != marks


@dataclass(frozen=True)
class Newcomers:
    """The bound for subjects that fitting never saw."""

    known: KnownSubjects | None  # None where every row gets this bound
    offsets: Offsets
    graph: Graph | None = None  # None where the model's own graph serves
    gaps: Gaps | None = None
    refused: bool = False  # the fitted subjects were too few to give such a bound

    def among(self, encoder: Encoder, table: Table) -> np.ndarray:
        return np.ones(len(table), bool) if self.known is None else self.known.lacks(encoder, table)


@dataclass(frozen=True)
class Trend:
    """Growth in time, which the learner does not see. It is 0 at `origin`."""

    column: str
    slope: float  # at the origin, on the scale of raw bounds, for each second or step
    origin: float
    rate: float = 0.0  # at which the slope itself grows; 0 for a straight line

    def __call__(self, times: np.ndarray) -> np.ndarray:
        since = np.where(np.isnan(times), 0.0, times - self.origin)
        return self.slope * (
            (np.exp(np.minimum(self.rate * since, MOST_DOUBLINGS * np.log(2))) - 1) / self.rate
            if self.rate
            else since
        )


@dataclass(frozen=True)
class Drift:
    """The labels move along this date column, and the model was not told that it orders the rows."""

    column: str
    last: float  # in seconds: about the latest fitted date


def plain_values(encoder: Encoder, table: Table, name: str) -> np.ndarray:
    """A column as an exported file takes it: numbers, or seconds on its clock. Categories come as codes."""
    if name == WHOLE_ROW:
        return whole_rows(table, encoder.columns)
    fitted, given = encoder.column(name), table.column(name)
    if fitted.values is not None:
        return fitted.codes(given).astype(np.float64)
    if fitted.kind == "date":
        column = fitted.dates(given)
        return as_floats(on_clock(column.values, column.zone)) / 1e6
    return given.as_kind(fitted.kind).floats()


def _plain(encoder: Encoder, table: Table, columns: Sequence[str]) -> list[np.ndarray]:
    return [plain_values(encoder, table, name) for name in columns]


def _remainder(values: np.ndarray, modulus: int) -> np.ndarray:
    return values - modulus * np.floor(values / modulus)
