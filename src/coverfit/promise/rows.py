"""The rows that a promise is counted on, in memory or batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

Given = TypeVar("Given")
Item = TypeVar("Item")


class Rows(NamedTuple):
    bounds: np.ndarray  # (rows, ends, shares) float64: raw for calibration, final for a recount
    labels: np.ndarray  # (rows,) float64
    groups: np.ndarray | None = None  # (rows, `by` columns) codes from 0
    weights: np.ndarray | None = None  # (rows,) positive

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        if any(part.weights is not None for part in parts):
            parts = [
                part._replace(weights=np.ones(len(part.labels))) if part.weights is None else part
                for part in parts
            ]
        fields: Any = (None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True))
        return cls(*fields)

    def take(self, rows: np.ndarray | slice) -> Rows:
        fields: Any = (None if values is None else values[rows] for values in self)
        return Rows(*fields)


@dataclass(frozen=True)
class _Lazy(Generic[Given, Item]):
    function: Callable[[Given], Item]
    batches: Iterable[Given]

    def __iter__(self) -> Iterator[Item]:
        return map(self.function, self.batches)


def mapped(function: Callable[[Given], Item], batches: Iterable[Given]) -> Iterable[Item]:
    """`function` of each batch, readable many times: kept for a list, and redone for a stream."""
    return list(map(function, batches)) if isinstance(batches, list) else _Lazy(function, batches)
