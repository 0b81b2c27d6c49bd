"""What the pages are made of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.promise.promise import Promise
from coverfit.report.rendering import Picture
from coverfit.wording import setting

Item = TypeVar("Item")

MOST_DETAILED = 5  # shares with figures of their own
_KINDS = {"upper": "Upper bound", "lower": "Lower bound", "both": "Interval"}


@dataclass(frozen=True)
class Banner:
    tone: str  # "good", "bad" or "open"
    headline: str
    lines: Sequence[str]
    evidence: str  # whether it is counted or estimated


@dataclass(frozen=True)
class Section:
    title: str
    finding: str
    picture: Picture | None = None
    caption: str = ""
    table: Sequence[Sequence[str]] = ()  # header first
    fold: str = ""  # what to call the table, if it starts folded


def title_of(promise: Promise, target: str | None) -> str:
    return _KINDS[promise.side] + ("" if target is None else f" for {target}")


def topic_of(promise: Promise) -> str:
    return "Demand met" if promise.fill_rate else "Coverage"


def with_unit(promise: Promise, unit: str | None) -> Promise:
    if unit and promise.grid.notation is not None:
        raise CoverfitError(
            f"The labels are {promise.grid.notation.measure}s, which have units. Leave {setting('unit')} out."
        )
    return replace(promise, grid=replace(promise.grid, unit=str(unit or "")))


def plain_units(promise: Promise, what: str) -> str:
    """A sentence on figures that are bare numbers, though the labels are durations or sizes."""
    if promise.grid.notation is None:
        return ""
    return f" {what} are reckoned in {'seconds' if promise.grid.notation.kind == 'duration' else 'bytes'}."


def detailed(shares: Sequence[Item]) -> list[Item]:
    """A few that span all the shares, since a page with figures for 99 of them would be of no use."""
    places = np.linspace(0, len(shares) - 1, min(len(shares), MOST_DETAILED))
    return [shares[round(place)] for place in places]
