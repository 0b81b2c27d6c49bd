"""The rows that a promise is counted on, in memory or batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

Source = TypeVar("Source")
Item = TypeVar("Item")


class Rows(NamedTuple):
    bounds: np.ndarray  # (rows, ends, shares) float64: raw for calibration, final for a recount
    labels: np.ndarray  # (rows,) float64
    groups: np.ndarray | None = None  # (rows, `by` columns) codes from 0
    weights: np.ndarray | None = None  # (rows,) positive


@dataclass(frozen=True)
class _Lazy(Generic[Source, Item]):
    function: Callable[[Source], Item]
    batches: Iterable[Source]

    def __iter__(self) -> Iterator[Item]:
        return map(self.function, self.batches)


def mapped(function: Callable[[Source], Item], batches: Iterable[Source]) -> Iterable[Item]:
    """`function` of each batch, readable many times: kept for a list, and redone for a stream."""
    return list(map(function, batches)) if isinstance(batches, list) else _Lazy(function, batches)
