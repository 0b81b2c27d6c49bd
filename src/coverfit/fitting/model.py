"""A fitted model: its predictor, and the offsets that keep its promise."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.fitting.history import History
from coverfit.fitting.observed import Table
from coverfit.fitting.predictor import Predictor
from coverfit.nn.losses import Loss, named_loss, own_loss
from coverfit.promise.bounds import Offsets, finish
from coverfit.promise.terms import Promise
from coverfit.tables.groups import Groups


@dataclass(frozen=True)
class Model:
    promise: Promise
    shares: tuple[float, ...]  # ascending; a count appears as its share
    predictor: Predictor
    groups: Groups
    offsets: Offsets  # those in force
    history: History | None = None  # for a forecast with a time column

    @property
    def outcomes(self) -> int:
        """How many rows updates have counted."""
        return 0 if self.history is None else self.history.ledger.rows

    def bounds(self, table: Table) -> np.ndarray:
        """Final bounds `(rows, ends, shares)`, shares ascending."""
        return finish(self.promise, self.raw(table), self.offsets.of_rows(self.groups.codes(table.frame)))

    def raw(self, table: Table) -> np.ndarray:
        """The predictor's raw bounds, all of them finite."""
        raw = self.predictor.raw(table)
        if not np.isfinite(raw).all():
            row = int(np.isfinite(raw).all((1, 2)).argmin())
            raise CoverfitError(
                f"The model gives no finite bound for row {row}. Check it for extreme values."
            )
        return raw

    def warn_of_unseen(self, table: Table) -> None:
        unseen = self.predictor.encoder.unseen(table.frame)
        for column, codes in zip(self.promise.by, self.groups.codes(table.frame).T, strict=True):
            unseen.pop(column, None)
            if rows := int((codes < 0).sum()):
                _warn(rows, len(table), column, "They get the pooled offset, and no promise of their own.")
        for column, rows in unseen.items():
            _warn(rows, len(table), column, "They are treated as rare values, and may be covered less often.")

    def state(self) -> dict[str, Any]:
        return {
            "promise": self.promise.state(),
            "shares": list(self.shares),
            "predictor": self.predictor.state(),
            "groups": self.groups.state(),
            "offsets": self.offsets.state(),
            "history": None if self.history is None else self.history.state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], learner: Any) -> Model:
        return cls(
            Promise.from_state(state["promise"]),
            tuple(state["shares"]),
            Predictor.from_state(state["predictor"], learner),
            Groups.from_state(state["groups"]),
            Offsets.from_state(state["offsets"]),
            None if state["history"] is None else History.from_state(state["history"]),
        )


def loss_in_own_units(
    loss: Any, side: str, shares: tuple[float, ...], spread: float, labels: np.ndarray
) -> Loss:
    """The `loss` parameter as a `Loss`. Huber's loss turns linear at the labels' `spread`."""
    if isinstance(loss, str):
        return named_loss(loss, side, shares, huber_delta=spread)
    return own_loss(loss, torch.tensor(labels))


def _warn(rows: int, total: int, column: str, consequence: str) -> None:
    message = f"{rows:,} of {total:,} rows have a value of {column!r} not seen in fitting. {consequence}"
    warnings.warn(message, CoverfitWarning, stacklevel=4)
