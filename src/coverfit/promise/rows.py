"""The rows that a promise is counted on, in memory or batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from coverfit.promise.order import Reduce

Given = TypeVar("Given")
Item = TypeVar("Item")

_BUCKETS = 2**20


class Rows(NamedTuple):
    bounds: np.ndarray  # (rows, ends, shares) float64: raw for calibration, final for a recount
    labels: np.ndarray  # (rows,) float64
    groups: np.ndarray | None = None  # (rows, `by` columns) codes from 0
    weights: np.ndarray | None = None  # (rows,) positive
    subjects: np.ndarray | None = None  # (rows,) whole numbers; the rows of one subject count as one
    censored: np.ndarray | None = None  # (rows,) true where the real label is at least this one
    times: np.ndarray | None = None  # (rows,) seconds on the time column's clock, or its numbers
    scales: np.ndarray | None = None  # (rows, 2) the centre and scale of each row's own link
    outcomes: np.ndarray | None = None  # (rows,) equal where rows bound one outcome, from earlier to later
    spans: np.ndarray | None = None  # what other shares need; see `Model.spans`

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        if any(part.weights is not None for part in parts):
            parts = [
                part._replace(weights=np.ones(len(part.labels))) if part.weights is None else part
                for part in parts
            ]
        if any(part.censored is not None for part in parts):
            parts = [
                part._replace(censored=np.zeros(len(part.labels), bool)) if part.censored is None else part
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


@dataclass(frozen=True)
class SubjectSizes:
    """How many rows each subject has, within each group if there is one `by` column."""

    count: int
    sizes: np.ndarray  # by bucket

    @classmethod
    def of(cls, batches: Iterable[Rows], reduce: Reduce) -> SubjectSizes | None:
        """None where the rows have no subjects."""
        if not reduce(
            np.array([float(next((batch.subjects is not None for batch in batches), False))]), "max"
        )[0]:
            return None
        found = np.zeros((2, _BUCKETS))
        for batch in batches:
            found += [
                np.bincount(_buckets(rows), minlength=_BUCKETS)
                for rows in (batch._replace(groups=None), batch)
            ]
        found = reduce(found, "sum")
        return cls(int(np.count_nonzero(found[0])), found[1])

    def shared_out(self, batch: Rows) -> Rows:
        return _divided(batch, self.sizes[_buckets(batch)])

    def averaged(self, batch: Rows) -> Rows:
        return _divided(batch, np.full(len(batch.labels), self.sizes.sum() / np.count_nonzero(self.sizes)))


def _buckets(batch: Rows) -> np.ndarray:
    """Subjects that fall into one bucket count as one, which errs on the safe side."""
    assert batch.subjects is not None
    buckets = (batch.subjects % _BUCKETS).astype(np.int64)
    return (
        (buckets + batch.groups[:, 0] * 648_055) % _BUCKETS
        if batch.groups is not None and batch.groups.shape[1] == 1
        else buckets
    )


def _divided(batch: Rows, sizes: np.ndarray) -> Rows:
    return batch._replace(weights=(1 if batch.weights is None else batch.weights) / sizes)
