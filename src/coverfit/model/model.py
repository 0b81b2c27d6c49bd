"""A fitted model: table -> encoder -> graph -> adjustments, in order -> offset -> link -> grid -> bounds."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import scipy

from coverfit.adjustments.adjustment import NOTABLE, Adjustment, Inputs, Room, Widest
from coverfit.adjustments.history import History
from coverfit.errors import CoverfitError, RowsWarning
from coverfit.model.predictor import Predictor
from coverfit.promise.bounds import Offsets, finished, widened
from coverfit.promise.paths import CountedNeeds
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.encoding import Encoder, exceeds_chance
from coverfit.tables.groups import Groups
from coverfit.tables.hashing import row_marks
from coverfit.tables.table import Table

Kind = TypeVar("Kind", bound=Adjustment)
TRADEOFF = ("cover", "loss", "mean_bound", "mean_lower_bound", "fill_rate")


@dataclass(frozen=True)
class Roles:
    """What the columns of a model's tables are for, apart from being features."""

    columns: tuple[str, ...] = ()  # every fitted one, in order
    named: bool = True  # whether they had names
    target: str | None = None  # the labels' name
    time: str | None = None
    subject: tuple[str, ...] = ()  # their joint values name a row's subject
    row_id: tuple[str, ...] = ()
    scales: tuple[str, ...] = ()  # the centre and the scale of each row's own link


@dataclass(frozen=True)
class Errors:
    """The kind of the counted rows' errors."""

    unit: float  # their spread, in raw bounds
    offset: float  # the usual one of the first share
    whole: bool  # the labels were whole numbers
    least: float  # 0 if no label was negative, and otherwise `-inf`


@dataclass(frozen=True, eq=False)
class Scores:
    """What the counted rows showed, beyond the promised shares. See `any_share` and `distribution`."""

    errors: Errors
    needs: CountedNeeds
    places: np.ndarray  # the distinct codes of where their labels lay in their distributions
    masses: np.ndarray  # the share of the rows at each
    tradeoff: dict[str, list[float]] = field(default_factory=dict)

    def table(self) -> Any:
        names = [name for name in TRADEOFF if name in self.tradeoff]
        return import_module("polars").DataFrame({name: self.tradeoff[name] for name in names})


@dataclass(frozen=True)
class Model:
    promise: Promise
    shares: tuple[float, ...]  # ascending; a count appears as its share
    predictor: Predictor
    groups: Groups
    offsets: Offsets  # those in force; all 0 before the count
    label_spread: float  # of the fitted labels, or of their logarithms
    roles: Roles
    adjustments: tuple[Adjustment, ...] = ()
    scores: Scores | None = None  # what the count keeps for other shares

    @property
    def encoder(self) -> Encoder:
        return self.predictor.encoder

    @property
    def columns(self) -> tuple[str, ...]:
        return self.roles.columns or self.encoder.columns

    @cached_property
    def unread(self) -> frozenset[str]:
        """The columns that a prediction does not need."""
        return frozenset(self.columns) - frozenset(self.encoder.columns)

    @cached_property
    def steps(self) -> tuple[Adjustment, ...]:
        """The adjustments as they are walked: first all rooms as one."""
        rooms = tuple(each for each in self.adjustments if isinstance(each, Room))
        return (Widest(rooms), *(each for each in self.adjustments if not isinstance(each, Room)))

    @property
    def history(self) -> History | None:
        return self.find(History)

    @property
    def outcomes(self) -> int:
        """How many rows updates have counted."""
        return 0 if self.history is None else self.history.ledger.rows

    def find(self, kind: type[Kind]) -> Kind | None:
        return next((each for each in self.adjustments if isinstance(each, kind)), None)

    def without(self, kind: type[Adjustment]) -> Model:
        return replace(
            self, adjustments=tuple(each for each in self.adjustments if not isinstance(each, kind))
        )

    def adjusted(self, *adjustments: Adjustment | None) -> Model:
        """With these as its last adjustments, in place of any of their kinds."""
        added = tuple(filter(None, adjustments))
        kept = (each for each in self.adjustments if not isinstance(each, tuple(map(type, added))))
        return replace(self, adjustments=(*kept, *added))

    def bounds(self, table: Table) -> np.ndarray:
        """Final bounds `(rows, ends, shares)`, shares ascending."""
        return finished(self.promise, self.rows(table), self.offsets).bounds

    def raw(self, table: Table) -> np.ndarray:
        """Raw bounds after every adjustment."""
        return self.rows(table).bounds

    def unfinished(self, table: Table) -> np.ndarray:
        """Raw bounds with their offsets, before the link and the grid."""
        rows = self.rows(table)
        return widened(self.promise.signs, rows.bounds, self.offsets.of_rows(rows.groups))

    def rows(self, table: Table, *, spans: bool = False) -> Rows:
        """Raw bounds after every adjustment, with the rows' groups and links. Their labels are empty."""
        return self.walk(self.predictor.outputs(table), self.inputs(table), spans=spans)

    def inputs(self, table: Table) -> Inputs:
        return Inputs(self.promise.signs, self.encoder, self.groups.codes(table), table)

    def walk(self, outputs: np.ndarray, inputs: Inputs, *, spans: bool = False) -> Rows:
        """The one way from the graph's outputs through the adjustments. An export traces it."""
        raw = self.predictor.promised(outputs)
        for adjustment in self.steps:
            raw = adjustment.moved(raw, inputs)
        scales = np.column_stack(list(map(inputs.column, self.roles.scales))) if self.roles.scales else None
        rows = Rows(raw, np.empty(raw.shape[0]), inputs.groups, scales=scales)
        return rows._replace(spans=self.spans(outputs, inputs)) if spans else rows

    def spans(self, outputs: np.ndarray, inputs: Inputs) -> np.ndarray:
        """`(rows, ends, 1 + rungs + scores)`: the adjustments' stretch, and then the distances, stretched.

        A rung's is from the nearest promised share, and a quantile's from the first.
        """
        stretch = 1 + 0 * outputs[:, :, :1]
        for adjustment in self.steps:
            if (factors := adjustment.stretch(inputs)) is not None:
                stretch = stretch * factors[:, None, None]
        if not (
            starts := [*map(self.nearest_share, self.predictor.rungs), *[0] * len(self.predictor.scores)]
        ):
            return stretch
        return np.concatenate(
            [stretch, stretch * (outputs[:, :, len(self.shares) :] - outputs[:, :, starts])], 2
        )

    def nearest_share(self, share: float) -> int:
        return int(np.abs(scipy.special.ndtri(self.shares) - scipy.special.ndtri(share)).argmin())

    def asked(self, table: Table, *, spans: bool = False) -> Rows:
        """`rows` for a user, who is told of those that are refused or unlike the fitted ones."""
        inputs = self.inputs(table)
        self.refuse(inputs)
        rows = self.walk(self.predictor.outputs(table), inputs, spans=spans)
        self._warn(inputs)
        return rows

    def diagnosis(self, table: Table) -> np.ndarray:
        """For each row, the word of the adjustment that widens it most."""
        inputs, found = self.inputs(table), {"ordinary": np.full(len(table), NOTABLE)}
        for adjustment in self.adjustments:
            for word, sizes in adjustment.words(inputs):
                found[word] = np.maximum(found.get(word, np.zeros(len(table))), sizes)
        return np.array(list(found), object)[np.argmax(list(found.values()), 0)]

    def counted_scores(self) -> Scores:
        if self.scores is None:
            raise CoverfitError(
                "This model's file holds only its own share. Other shares, chances, means and the tradeoff "
                "need a new fit."
            )
        return self.scores

    def refuse(self, inputs: Inputs) -> None:
        for adjustment in self.adjustments:
            if (mask := adjustment.refused(inputs)) is not None and mask.any():
                raise CoverfitError(adjustment.refusal(int(mask.argmax())))

    def after(self, outcomes: Rows) -> Model:
        """After one batch of outcomes, whose raw bounds are those of the model without its history."""
        adjustments = tuple(each.after(self.promise, outcomes) for each in self.adjustments)
        return replace(self, adjustments=adjustments).following()

    def following(self, history: History | None = None) -> Model:
        """With the offsets of its history, or of this one in its place."""
        model = self.adjusted(history)
        assert model.history is not None
        return replace(model, offsets=model.history.current.tracker.offsets)

    def subjects_of(self, table: Table) -> np.ndarray | None:
        """Marks that are equal for the rows of one subject, if the model and the table know of any."""
        names = self.roles.subject
        return row_marks(table, names) if names and set(names) <= set(table.names) else None

    def _warn(self, inputs: Inputs) -> None:
        """One warning for each column: the last of those below that applies."""
        topics: dict[str, tuple[Any, str]] = {}
        for name, (outside, topic) in self.encoder.outside(inputs.table).items():
            topics[name] = outside, f"have {topic}. Their bounds are extrapolated, and may cover less often."
        for column in self.encoder.categorical:
            # Rare values are not stored, so they look unseen.
            if exceeds_chance(unknown := inputs.column(column.name) == 0, column.rare_share):
                topic = (
                    f"have a value of {column.name!r} not seen in fitting. They are treated as rare values."
                )
                topics[column.name] = unknown.sum(), topic
        for adjustment in self.adjustments:
            topics |= {name: (mask.sum(), topic) for name, mask, topic in adjustment.reasons(inputs)}
        for name, codes in zip(self.groups.by, inputs.groups.T, strict=True):
            pooled = "They get the pooled offset, and no promise of their own."
            topics[name] = (codes < 0).sum(), f"have a value of {name!r} not seen in fitting. {pooled}"
        if any(rows for name, (rows, _) in topics.items() if name):  # a column says more than the whole row
            topics.pop("", None)
        for rows, topic in topics.values():
            if rows:
                warnings.warn(RowsWarning(int(rows), len(inputs.table), topic), stacklevel=5)
