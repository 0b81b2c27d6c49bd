"""Adjustments that no fit makes any more, and that files of format 2 hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.adjustments.adjustment import Adjustment, Inputs
from coverfit.adjustments.unlike_rows import Gaps
from coverfit.graphs.graph import Graph
from coverfit.promise.bounds import Offsets, widened
from coverfit.tables.dates import remainder
from coverfit.wording import listed, setting

# Model files hold hashes that these two define, so they must never change.
PRIME = 67_108_859  # below 2**26, so that float64 holds the product of two residues exactly
MULTIPLIER = 40_499_221


@dataclass(frozen=True)
class KnownSubjects:
    """A short hash of each fitted subject's traits. Many other values share each hash."""

    columns: tuple[str, ...]
    steps: tuple[float, ...]  # per column, well under the distance between two fitted values
    modulus: int
    marks: np.ndarray  # ascending

    def marks_of(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """From each column's float64 numbers, seconds or category codes. An export traces this."""
        marks: Any = 0.0
        for each, step in zip(values, self.steps, strict=True):
            whole = np.where(np.isnan(each), -1.0, np.rint(np.clip(each / step, -1e300, 1e300)))
            marks = remainder((marks + remainder(whole, PRIME)) * MULTIPLIER, PRIME)
            marks = remainder(
                marks * marks + marks * 3, PRIME
            )  # a linear hash would keep neighbours apart evenly
        return remainder(marks, self.modulus)


@dataclass(frozen=True)
class Newcomers(Adjustment):
    """A second bound, for subjects that fitting never saw."""

    columns: tuple[str, ...]  # that tell subjects apart
    known: KnownSubjects | None  # None where every row gets this bound
    offsets: Offsets
    usual_offsets: Offsets  # the model's, which follow, and so are taken off here
    graph: Graph | None = None  # None where the model's own graph serves
    gaps: Gaps | None = None  # of that graph
    too_few: bool = False  # the fitted subjects could not give such a bound

    @property
    def reads(self) -> tuple[str, ...]:
        return () if self.known is None else self.known.columns

    @property
    def traits(self) -> tuple[str, ...]:
        return self.reads

    def words(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray]]:
        yield "new subject", self.among(rows) * 1.0

    def among(self, rows: Inputs) -> Any:
        """A mask for the rows of new subjects."""
        if self.known is None:
            return np.ones(1, bool)
        marks = self.known.marks_of(list(map(rows.column, self.known.columns)))
        return ~rows.is_in(marks, self.known.marks)

    def moved(self, raw: np.ndarray, rows: Inputs) -> np.ndarray:
        if not rows.may_have(new := self.among(rows)):
            return raw
        theirs = raw if self.graph is None else rows.run(self.graph)
        theirs = theirs if self.gaps is None else self.gaps.moved(theirs, rows)
        # A group that a later count has added is an unseen one here.
        known = [len(table) - 1 for table in self.offsets.tables]
        groups = (
            rows.groups if rows.groups is None or not rows.groups.shape[1] else np.minimum(rows.groups, known)
        )
        extra = self.offsets.of_rows(groups) - self.usual_offsets.of_rows(groups)
        return np.where(new[:, None, None], widened(rows.signs, theirs, extra), raw)

    def refused(self, rows: Inputs) -> np.ndarray | None:
        return self.among(rows) if self.too_few else None

    def refusal(self, row: int) -> str:
        return (
            f"Row {row} (counting from 0) belongs to a subject that fitting never saw, by "
            f"{listed(self.columns, 6)}, and the fitted subjects were too few for a promise about new ones. "
            "Fit on more subjects, or promise less."
        )


@dataclass(frozen=True)
class Drift(Adjustment):
    """The labels move along this date column, and the model was not told that it orders the rows."""

    column: str
    last: float  # in seconds: about the latest fitted date

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def refused(self, rows: Inputs) -> np.ndarray:
        """A few later rows among many are only the edge of a random split."""
        votes = np.where(rows.column(self.column) > self.last, 1.0, -1.0)
        return 0 * votes + votes.sum(0, keepdims=True) > 0

    def refusal(self, row: int) -> str:
        return (
            f"These rows are later by {self.column!r} than all fitted ones, and the labels drift along it, "
            "so the bounds would cover far less than promised. Fit again with "
            f"{setting('time', self.column)}."
        )
