"""Rows that differ from the fitted ones in a way that a prediction can see, and what they get for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.adjustments.adjustment import NOTABLE, Adjustment, Inputs, Room
from coverfit.promise.arrays import entries
from coverfit.promise.bounds import widened
from coverfit.promise.link import Link
from coverfit.tables.encoding import exceeds_chance
from coverfit.wording import setting

MISSING = "Their bounds are set to keep the share without it."
UNSEEN = (
    "They get the room that fitted values needed when hidden. That is too little if the new values are of "
    "another kind, such as later years."
)
MOST_GROWTH = 1e6
MOST_LOG_ROOM = np.log(2)  # on a logarithmic scale a room multiplies the bound, and would explode


@dataclass(frozen=True)
class Gaps(Room):
    """What a missing value or an unseen category adds to a row's offsets."""

    columns: tuple[str, ...]  # a category that was missing in fitting too stands here twice
    codes: tuple[int, ...]  # that such a category then has; 0 for an unseen one
    alone: np.ndarray  # (columns, shares + 1) for a row with this one gap
    among_others: np.ndarray  # the same for a row whose other gaps do less harm
    usual: np.ndarray  # (columns,) the share of the fitted rows with this gap
    surprises: np.ndarray  # (columns,) 1 for a gap that no fitted row had, and 0 for a common one
    word = "gap"

    def flags(self, rows: Inputs) -> Any:
        gaps = zip(self.columns, self.codes, strict=True)
        return np.column_stack([has_gap(rows, name, code).astype(np.float64) for name, code in gaps])

    def room(self, rows: Inputs) -> Any:
        if not rows.may_have(flags := self.flags(rows)):
            return None
        several = np.clip(flags @ self.surprises[:, None] - 1, 0, 1)[:, :, None]
        return ((self.alone + several * (self.among_others - self.alone)) * flags[:, :, None]).max(1)

    def reasons(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray, str]]:
        if rows.room(self) is None:
            return
        for name, code, usual, mask in zip(
            self.columns, self.codes, self.usual, self.flags(rows).T > 0, strict=True
        ):
            if not exceeds_chance(mask, usual):
                continue
            if code or rows.encoder.column(name).values is None:
                had = "most fitted rows" if usual else "every fitted row"
                yield name, mask, f"have no value of {name!r}, which {had} had. {MISSING}"
            else:
                yield name, mask, f"have a value of {name!r} not seen in fitting. {UNSEEN}"


def has_gap(rows: Inputs, name: str, code: int) -> np.ndarray:
    values = rows.column(name)
    return np.isnan(values) if rows.encoder.column(name).values is None else values == code


@dataclass(frozen=True)
class Later(Room):
    """Room for rows beyond the fitted ones in columns that tell the time, by their own distance."""

    columns: tuple[str, ...]
    lasts: np.ndarray  # (columns,) about the latest fitted values; dates are in seconds
    horizons: np.ndarray  # (columns,) how far ahead the rooms were measured
    rooms: np.ndarray  # (columns, shares + 1) at that distance
    most: float = MOST_GROWTH  # times those rooms
    word = "later"

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns

    def room(self, rows: Inputs) -> Any:
        ahead = (np.column_stack(list(map(rows.column, self.columns))) - self.lasts) / self.horizons
        if not rows.may_have(ahead > 0):
            return None
        return (np.minimum(growth(ahead), self.most)[:, :, None] * self.rooms).max(1)

    def reasons(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray, str]]:
        if rows.room(self) is None:
            return
        for name, last, horizon, room in zip(
            self.columns, self.lasts, self.horizons, self.rooms, strict=True
        ):
            topic = (
                f"are later by {name!r} than all fitted rows. Their bounds are widened by how the labels "
                f"have drifted so far. To follow the drift, fit with {setting('time', name)}."
            )
            if (mask := growth((rows.column(name) - last) / horizon) * room[-1] > NOTABLE).any():
                yield name, mask, topic


def growth(ahead: np.ndarray) -> np.ndarray:
    """How errors grow with the distance in time: up to 1 as in a random walk, and beyond as under a trend."""
    ahead = np.where(ahead > 0, np.minimum(ahead, MOST_GROWTH), 0.0)
    return np.maximum(np.sqrt(ahead), ahead)


def most_growth(rooms: np.ndarray, link: Link) -> float:
    """How many times `rooms`, `(..., shares + 1)`, a row may get."""
    most = np.inf if link.is_linear else MOST_LOG_ROOM / (rooms[..., :-1].max() + 1e-300)
    return float(min(most, MOST_GROWTH))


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
