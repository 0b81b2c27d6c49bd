"""Rows that differ from the fitted ones in a way that a prediction can see, and what they get for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.adjustments.adjustment import Adjustment, Inputs
from coverfit.promise.arrays import entries
from coverfit.promise.bounds import widened
from coverfit.wording import setting

KEEPS_THE_SHARE = "Their bounds are set to keep the share without it."


@dataclass(frozen=True)
class Gaps(Adjustment):
    """What a missing value or an unseen category adds to a row's offsets, for the columns that had none."""

    columns: tuple[str, ...]
    alone: np.ndarray  # (columns, shares) for a row with this one gap
    among_others: np.ndarray  # (columns, shares) for a row whose other gaps do less harm
    stretches: np.ndarray | None = None  # (columns, 2) alone, and among others

    def moved(self, raw: np.ndarray, rows: Inputs) -> np.ndarray:
        extra = self._largest(rows, self.alone, self.among_others)
        return raw if extra is None else widened(rows.signs, raw, extra)

    def stretch(self, rows: Inputs) -> Any:
        extra = None if self.stretches is None else self._largest(rows, *np.hsplit(self.stretches - 1, 2))
        return None if extra is None else 1 + extra[:, 0]

    def _largest(self, rows: Inputs, alone: np.ndarray, among_others: np.ndarray) -> Any:
        """Over each row's gaps. None if no row has any."""
        flags = np.column_stack([_has_gap(rows, name).astype(np.float64) for name in self.columns])
        if not rows.may_have(flags):
            return None
        return (np.where(flags.sum(1)[:, None, None] > 1, among_others, alone) * flags[:, :, None]).max(1)

    def reasons(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray, str]]:
        for name in self.columns:
            if not (mask := _has_gap(rows, name)).any():
                continue
            if rows.encoder.column(name).values is None:
                yield name, mask, f"have no value of {name!r}, which every fitted row had. {KEEPS_THE_SHARE}"
            elif rows.encoder.column(name).has_unseen(mask):
                yield name, mask, f"have a value of {name!r} not seen in fitting. {KEEPS_THE_SHARE}"


def _has_gap(rows: Inputs, name: str) -> np.ndarray:
    return np.isnan(rows.column(name)) if rows.encoder.column(name).values is None else rows.column(name) == 0


@dataclass(frozen=True)
class Margins(Adjustment):
    """What a row needs more, by the band of some column that it lies in."""

    column: str
    edges: tuple[float, ...]  # ascending: the last value of each band but the highest
    amounts: np.ndarray  # (bands, shares)
    stretches: np.ndarray | None = None  # (bands,)

    def bands(self, values: np.ndarray) -> np.ndarray:
        return (values[:, None] > np.array(self.edges)).astype(np.int64).sum(1)

    def moved(self, raw: np.ndarray, rows: Inputs) -> np.ndarray:
        return widened(rows.signs, raw, entries(self.amounts, self.bands(rows.column(self.column))))

    def stretch(self, rows: Inputs) -> Any:
        return (
            None if self.stretches is None else entries(self.stretches, self.bands(rows.column(self.column)))
        )


@dataclass(frozen=True)
class Trend(Adjustment):
    """Growth in time, which the learner does not see. It is 0 at `origin`."""

    column: str
    slope: float  # at the origin, on the scale of raw bounds, for each second or step
    origin: float
    rate: float = 0.0  # at which the slope itself grows; 0 for a straight line
    most_doublings: float = 5.0  # of compound growth after the fit

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def at(self, times: np.ndarray) -> np.ndarray:
        since = np.where(np.isnan(times), 0.0, times - self.origin)
        if not self.rate:
            return self.slope * since
        growth = np.exp(np.minimum(self.rate * since, self.most_doublings * np.log(2)))
        return self.slope * ((growth - 1) / self.rate)

    def moved(self, raw: np.ndarray, rows: Inputs) -> np.ndarray:
        return raw + self.at(rows.column(self.column))[:, None, None]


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
