"""A fitted model: its predictor, and the offsets that keep its promise."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from coverfit.adjustments.history import History
from coverfit.adjustments.unlike_rows import Drift, Gaps, Newcomers, Trend, has_gap, plain_values
from coverfit.errors import CoverfitError, RowsWarning
from coverfit.graphs.graph import Graph, Probe
from coverfit.promise.bounds import Offsets, finish
from coverfit.promise.promise import Promise
from coverfit.records import UNSAVED
from coverfit.tables.encoding import Encoder, Features
from coverfit.tables.groups import Groups
from coverfit.tables.hashing import row_marks
from coverfit.tables.table import Table
from coverfit.wording import listed, percent, setting

CELLS_AT_ONCE = 4_000_000
PROBE_ROWS = 8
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
    trend: Trend | None = None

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

    def probe(self) -> Probe:
        return self.graph.probe(self.encoder.transform(self.encoder.made_up(PROBE_ROWS)))

    def _raw(self, table: Table) -> np.ndarray:
        features = self.encoder.transform(table)
        raw = self.graph(features, self._own_output(table, features))
        return (
            raw
            if self.trend is None
            else raw + self.trend(plain_values(self.encoder, table, self.trend.column))[:, None, None]
        )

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
    inputs: tuple[str, ...] = ()  # every fitted column in order, where some are not features
    together: tuple[str, ...] = ()  # the columns whose joint values name a row's subject
    monotone: dict[str, int] = field(default_factory=dict)  # columns along which the bound keeps an order
    gaps: Gaps | None = None
    newcomers: Newcomers | None = None
    drift: Drift | None = None
    row_id: tuple[str, ...] = ()

    @property
    def encoder(self) -> Encoder:
        return self.predictor.encoder

    @property
    def columns(self) -> tuple[str, ...]:
        return self.inputs or self.encoder.columns

    @cached_property
    def unread(self) -> frozenset[str]:
        """The columns that a prediction does not need."""
        return frozenset(self.columns) - frozenset(self.encoder.columns)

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

    def predict(self, table: Table, as_numbers: bool = False) -> np.ndarray:
        self._refuse_unlike_rows(table)
        bounds = self.bounds(table)
        self._warn_of_unlike_rows(table)
        notation, asked = self.promise.notation, self.as_asked(bounds)
        return asked if notation is None or as_numbers else notation.write(asked)

    def bounds(self, table: Table) -> np.ndarray:
        """Final bounds `(rows, ends, shares)`, shares ascending."""
        return finish(self.promise, *self._raw_and_offsets(table))

    def raw(self, table: Table) -> np.ndarray:
        """The predictor's raw bounds, widened for gaps."""
        raw = self.predictor.raw(table)
        if self.gaps is not None and (flags := self.gaps.flags(self.encoder, table)).any():
            rows = flags.any(1)
            raw[rows] = self.widened(raw[rows], self.gaps.extra(flags[rows]))
        return raw

    def clock(self, table: Table) -> np.ndarray:
        """The rows' times as the correction takes them."""
        return plain_values(self.encoder, table, str(self.time))

    def widened(self, raw: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """Raw bounds with each end moved outwards by `amounts` `(rows or 1, shares)`."""
        return raw + np.array(self.promise.signs)[:, None] * amounts[:, None]

    @cached_property
    def for_newcomers(self) -> Model:
        new = self.newcomers
        assert new is not None
        if new.graph is None:
            return replace(self, offsets=new.offsets, newcomers=None)
        return replace(
            self,
            predictor=Predictor(self.encoder, new.graph),
            offsets=new.offsets,
            gaps=new.gaps,
            newcomers=None,
        )

    def subjects_of(self, table: Table) -> np.ndarray | None:
        """Marks that are equal for the rows of one subject, if the model and the table know of any."""
        return (
            row_marks(table, self.together)
            if self.together and set(self.together) <= set(table.names)
            else None
        )

    def _raw_and_offsets(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        if self.newcomers is None or not (new := self.newcomers.among(self.encoder, table)).any():
            raw, codes = self.raw(table), self.groups.codes(table)
            if self.history is not None and self.history.current.correction is not None:
                raw = self.history.current.corrected(self.promise, raw, codes, self.clock(table))
            return raw, self.offsets.of_rows(codes)
        raw, offsets = (
            np.empty((len(table), *self.promise.shape)),
            np.empty((len(table), self.promise.shape[1])),
        )
        for model, rows in ((self, np.flatnonzero(~new)), (self.for_newcomers, np.flatnonzero(new))):
            if len(rows):
                part = table[rows]
                raw[rows], offsets[rows] = model.raw(part), model.offsets.of_rows(self.groups.codes(part))
        return raw, offsets

    def unfinished(self, table: Table) -> np.ndarray:
        """Raw bounds with their offsets, before rounding and limits."""
        return self.widened(*self._raw_and_offsets(table))

    def as_asked(self, bounds: np.ndarray) -> np.ndarray:
        """`(rows, ends, shares)` with only the axes that the user asked for, and their order of shares."""
        listed = self.listed_shares
        bounds = bounds[:, :, 0] if listed is None else bounds[:, :, np.searchsorted(self.shares, listed)]
        return bounds[:, 0] if bounds.shape[1] == 1 else bounds

    def _refuse_unlike_rows(self, table: Table) -> None:
        if (
            self.newcomers is not None
            and self.newcomers.refused
            and (new := self.newcomers.among(self.encoder, table)).any()
        ):
            raise CoverfitError(
                f"Row {int(new.argmax())} (counting from 0) belongs to a subject that fitting never saw, by "
                f"{listed(self.together, 6)}, and the fitted subjects were too few for a promise about new "
                "ones. Fit on more subjects, or promise less."
            )
        # A few later rows among many are only the edge of a random split.
        if (
            self.drift is not None
            and np.mean(plain_values(self.encoder, table, self.drift.column) > self.drift.last) > 0.5
        ):
            raise CoverfitError(
                f"These rows are later by {self.drift.column!r} than all fitted ones, and the labels drift "
                "along it, so the bounds would cover far less than promised. Fit again with "
                f"{setting('time', self.drift.column)}."
            )

    def _warn_of_unlike_rows(self, table: Table) -> None:
        guarded = () if self.gaps is None else self.gaps.columns
        widened = "Their bounds are set to keep the share without it."
        topics: dict[str, tuple[Any, str]] = {}
        for name, (outside, topic) in self.encoder.outside(table).items():
            topics[name] = outside, f"have {topic}. Their bounds are extrapolated, and may cover less often."
        for name, unseen in self.encoder.unseen(table).items():
            consequence = widened if name in guarded else "They are treated as rare values."
            topics[name] = unseen, f"have a value of {name!r} not seen in fitting. {consequence}"
        for column in (self.encoder.column(name) for name in guarded):
            if column.values is None and (
                rows := np.count_nonzero(has_gap(column, table.column(column.name)))
            ):
                topics[column.name] = (
                    rows,
                    f"have no value of {column.name!r}, which every fitted row had. {widened}",
                )
        for name, codes in zip(self.groups.by, self.groups.codes(table).T, strict=True):
            consequence = "They get the pooled offset, and no promise of their own."
            topics[name] = (
                np.count_nonzero(codes < 0),
                f"have a value of {name!r} not seen in fitting. {consequence}",
            )
        for rows, topic in topics.values():
            if rows:
                warnings.warn(RowsWarning(int(rows), len(table), topic), stacklevel=4)
