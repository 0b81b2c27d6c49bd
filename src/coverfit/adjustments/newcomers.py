"""The bound for subjects that fitting never saw, and how a row is known to be of one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.adjustments.adjustment import Adjustment, Inputs, plain_values
from coverfit.adjustments.unlike_rows import Gaps
from coverfit.graphs.graph import Graph
from coverfit.promise.bounds import Offsets, widened
from coverfit.tables.encoding import Encoder
from coverfit.tables.sparse import WHOLE_ROW
from coverfit.tables.table import Table
from coverfit.wording import listed

# Model files hold hashes that these two define, so they must never change.
PRIME = 67_108_859  # below 2**26, so that float64 holds the product of two residues exactly
MULTIPLIER = 40_499_221
MARKS_PER_SUBJECT = 1024  # so a new subject passes for a known one about once in as many


@dataclass(frozen=True)
class KnownSubjects:
    """A short hash of each fitted subject's traits. Many other values share each hash."""

    columns: tuple[str, ...]
    steps: tuple[float, ...]  # per column, well under the distance between two fitted values
    modulus: int
    marks: np.ndarray  # ascending

    @classmethod
    def of(cls, encoder: Encoder, table: Table, columns: tuple[str, ...]) -> KnownSubjects:
        values = [plain_values(encoder, table, name) for name in columns]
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


@dataclass(frozen=True)
class Newcomers(Adjustment):
    columns: tuple[str, ...]  # that tell subjects apart
    known: KnownSubjects | None  # None where every row gets this bound
    offsets: Offsets
    usual_offsets: Offsets  # the model's, which follow, and so are taken off here
    graph: Graph | None = None  # None where the model's own graph serves
    gaps: Gaps | None = None  # of that graph
    too_few: bool = False  # the fitted subjects could not give such a bound
    spread: float = 1.0  # of their errors, over that of known subjects

    @property
    def reads(self) -> tuple[str, ...]:
        return () if self.known is None else self.known.columns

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

    def stretch(self, rows: Inputs) -> Any:
        return np.where(self.among(rows), self.spread, 1.0)

    def refused(self, rows: Inputs) -> np.ndarray | None:
        return self.among(rows) if self.too_few else None

    def refusal(self, row: int) -> str:
        return (
            f"Row {row} (counting from 0) belongs to a subject that fitting never saw, by "
            f"{listed(self.columns, 6)}, and the fitted subjects were too few for a promise about new ones. "
            "Fit on more subjects, or promise less."
        )


def _remainder(values: np.ndarray, modulus: int) -> np.ndarray:
    return values - modulus * np.floor(values / modulus)
