"""A fitted model: its predictor, and the offsets that keep its promise."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from coverfit.errors import CoverfitError, RowsWarning
from coverfit.model.encoding import Encoder, Features
from coverfit.model.graph import Graph
from coverfit.model.groups import Groups
from coverfit.model.history import History
from coverfit.model.table import Table
from coverfit.promise.bounds import Offsets, finish
from coverfit.promise.promise import Promise
from coverfit.records import UNSAVED
from coverfit.wording import percent

CELLS_AT_ONCE = 4_000_000
SET_ASIDE = (
    "Your regressor is set aside: it seems to have been trained on the rows to fit, "
    "or their labels do not vary."
)


class OwnLearner(Protocol):
    """A user's own module or regressor. Its output is one more input of the graph."""

    def __call__(self, table: Table, features: Features) -> np.ndarray: ...

    def saved(self) -> dict[str, Any]:
        """What a model file keeps to restore or recognise it."""


@dataclass(frozen=True)
class Predictor:
    """All that was learned from the fitted rows. It knows nothing of offsets."""

    encoder: Encoder
    graph: Graph
    own: OwnLearner | None = field(default=None, metadata=UNSAVED)

    def raw(self, table: Table) -> np.ndarray:
        """Raw bounds `(rows, ends, shares)`, all of them finite."""
        size = max(CELLS_AT_ONCE // max(len(self.encoder.columns), 20), 1)
        pieces = (
            [table]
            if len(table) <= size
            else (table[start : start + size] for start in range(0, len(table), size))
        )
        raw = np.concatenate([self._raw(piece) for piece in pieces])
        if not np.isfinite(raw).all():
            row = int(np.isfinite(raw).all((1, 2)).argmin())
            raise CoverfitError(
                f"The model gives no finite bound for row {row}. Check it for extreme values."
            )
        return raw

    def precision(self, table: Table) -> float:
        """The relative rounding error of raw bounds. A user's regressor may compute in float32."""
        own = self._own_output(table[:1], self.encoder.transform(table[:1]))
        return float(np.finfo(np.float64 if own is None else own.dtype).eps)

    def _raw(self, table: Table) -> np.ndarray:
        features = self.encoder.transform(table)
        return self.graph(features, self._own_output(table, features))

    def _own_output(self, table: Table, features: Features) -> np.ndarray | None:
        return self.own(table, features) if self.own is not None and self.graph.reads_own else None


@dataclass(frozen=True)
class Model:
    promise: Promise
    shares: tuple[float, ...]  # ascending; a count appears as its share
    predictor: Predictor
    groups: Groups
    offsets: Offsets  # those in force
    label_spread: float  # of the fitted labels, or of their logarithms
    listed_shares: tuple[float, ...] | None = None  # in the user's order, when `cover` is a list
    time: str | None = None  # the column that orders the rows
    history: History | None = None  # for a forecast with a time column
    target: str | None = None  # the labels' name
    named: bool = True  # whether the fitted columns had names

    @property
    def encoder(self) -> Encoder:
        return self.predictor.encoder

    @property
    def outcomes(self) -> int:
        """How many rows updates have counted."""
        return 0 if self.history is None else self.history.ledger.rows

    @property
    def bound_names(self) -> list[str]:
        ends, listed = (
            ["lower", "upper"] if self.promise.side == "both" else ["bound"],
            self.listed_shares or (),
        )
        suffixes = [f"_{percent(share)[:-1]}" for share in listed] if len(listed) > 1 else [""]
        return [end + suffix for end in ends for suffix in suffixes]

    def bounds(self, table: Table) -> np.ndarray:
        """Final bounds `(rows, ends, shares)`, shares ascending."""
        return finish(self.promise, self.predictor.raw(table), self.offsets.of_rows(self.groups.codes(table)))

    def unfinished(self, table: Table) -> np.ndarray:
        """Raw bounds with their offsets, before rounding and limits."""
        offsets = self.offsets.of_rows(self.groups.codes(table))
        return self.predictor.raw(table) + np.array(self.promise.signs)[:, None] * offsets[:, None]

    def as_asked(self, bounds: np.ndarray) -> np.ndarray:
        """`(rows, ends, shares)` with only the axes that the user asked for, and their order of shares."""
        listed = self.listed_shares
        bounds = bounds[:, :, 0] if listed is None else bounds[:, :, np.searchsorted(self.shares, listed)]
        return bounds[:, 0] if bounds.shape[1] == 1 else bounds

    def warn_of_unseen(self, table: Table) -> None:
        rare = "They are treated as rare values, and may be covered less often."
        unseen = {
            column: (rows, rare)
            for column, rows in self.encoder.unseen(table).items()
            if column not in self.groups.by
        }
        for column, codes in zip(self.groups.by, self.groups.codes(table).T, strict=True):
            if rows := int((codes < 0).sum()):
                unseen[column] = rows, "They get the pooled offset, and no promise of their own."
        for column, (rows, consequence) in unseen.items():
            warnings.warn(
                RowsWarning(
                    rows, len(table), f"have a value of {column!r} not seen in fitting. {consequence}"
                ),
                stacklevel=3,
            )
