"""The record of what was promised and what was counted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from coverfit.errors import InfeasibleError
from coverfit.promise.bounds import covers
from coverfit.promise.calibration import Calibration
from coverfit.promise.order import WEIGHT_SLACK, Part, Population, Reduce, alone
from coverfit.promise.rows import Rows, mapped
from coverfit.promise.targets import codes
from coverfit.promise.terms import Promise
from coverfit.promise.wording import describe


@dataclass(frozen=True, slots=True)
class Tally:
    """One share's count, over all rows or in one group. Whole training weights count as repeated rows."""

    share: float | None  # None when a count was promised
    column: str | None  # None for all rows
    group: str | None
    rows: int
    required: int
    covered: int
    pooled: bool = False  # too few rows for a promise of its own
    tied: bool = False  # ties made the count larger than required
    by_limit: bool = False  # a limit alone keeps the promise
    weight_covered: float | None = None  # the covered share of the weight, for other weights


@dataclass(frozen=True, repr=False)
class Certificate:
    """`rows`, `required` and `covered` count all rows. With several shares, the last two are tuples."""

    promise: Promise
    tallies: tuple[Tally, ...]
    time: str | None = None

    @property
    def overall(self) -> tuple[Tally, ...]:
        return tuple(tally for tally in self.tallies if tally.column is None)

    @property
    def groups(self) -> tuple[Tally, ...]:
        return tuple(tally for tally in self.tallies if tally.column is not None)

    @property
    def pooled(self) -> tuple[tuple[str | None, str | None], ...]:
        """The `(column, group)` pairs that have no promise of their own."""
        return tuple(dict.fromkeys((tally.column, tally.group) for tally in self.tallies if tally.pooled))

    @property
    def holds_on(self) -> str:
        return self.promise.holds_on

    @property
    def rows(self) -> int:
        return self.tallies[0].rows

    @property
    def required(self) -> int | tuple[int, ...]:
        return _one_or_all(tally.required for tally in self.overall)

    @property
    def covered(self) -> int | tuple[int, ...]:
        return _one_or_all(tally.covered for tally in self.overall)

    @property
    def tied(self) -> bool:
        return any(tally.tied for tally in self.tallies)

    def __repr__(self) -> str:
        return describe(self.promise, self.tallies, self.time)

    def state(self) -> dict[str, Any]:
        tallies = [list(astuple(tally)) for tally in self.tallies]
        return {"promise": self.promise.state(), "tallies": tallies, "time": self.time}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Certificate:
        tallies = tuple(Tally(*values) for values in state["tallies"])
        return cls(Promise.from_state(state["promise"]), tallies, state["time"])


def certify(
    calibration: Calibration,
    batches: Iterable[Rows],
    names: Sequence[Sequence[str]] = (),
    *,
    time: str | None = None,
    reduce: Reduce = alone,
) -> Certificate:
    """Recount from final bounds, and raise unless every count is the one that calibration intended.

    `names` holds the groups' names for each `by` column.
    """
    promise, weighted = calibration.targets.promise, calibration.targets.weighted
    misses = mapped(lambda batch: (batch, ~covers(promise, batch.bounds, batch.labels)), batches)
    columns: list[tuple[int | None, Sequence[str | None]]] = [(None, [None]), *enumerate(names)]
    tallies: list[Tally] = []
    for share in range(promise.shape[1]):
        for column, groups in columns:
            counted = Population(_parts(misses, share, column, weighted), len(groups), reduce)
            tallies += _tallies(calibration, share, column, groups, counted)
    return Certificate(promise, tuple(tallies), time)


def _tallies(
    calibration: Calibration,
    share: int,
    column: int | None,
    groups: Sequence[str | None],
    counted: Population,
) -> Iterator[Tally]:
    """One share's tallies in one column's groups. A row's value in `counted` is 0 if it is covered."""
    promise, whole = calibration.targets.promise, calibration.targets.whole
    so_far = [
        decisions[0 if column is None else column + 1] for decisions in calibration.decisions[: share + 1]
    ]
    decision, zeros, totals = so_far[-1], np.zeros(len(groups)), counted.totals
    weight = counted.count_up_to(zeros)
    rows, covered = (
        (totals.weight, weight) if whole else (totals.rows, counted.count_up_to(zeros, weighted=False))
    )
    # With groups, the offset of all rows only serves unseen ones, and decides no count.
    decides = decision.own & (column is not None or not promise.by)
    exact = promise.holds_on == "training" and len(promise.by) < 2
    short, inexact = weight < decision.target * WEIGHT_SLACK, ~decision.tied & (covered != decision.required)
    if (decides & (short | (exact & inexact))).any():
        raise InfeasibleError(
            "A recount did not give the calibrated count: the model predicts a row differently from one "
            "call to the next. Make it deterministic, and independent of the rest of the batch."
        )
    # Weighted groups can reach their shares with fewer rows than one offset for all would need.
    required = decision.required if whole else np.minimum(decision.required, covered)
    by_limit = (
        decides & np.isfinite(promise.limits).any() & np.all([each.unbounded for each in so_far], axis=0)
    )
    for group, name in enumerate(groups):
        yield Tally(
            share=promise.shares[share] if promise.shares else None,
            column=None if column is None else promise.by[column],
            group=name,
            rows=int(rows[group]),
            required=int(required[group]),
            covered=int(covered[group]),
            pooled=not decision.own[group],
            tied=bool(decides[group] and decision.tied[group]),
            by_limit=bool(by_limit[group]),
            weight_covered=None if whole or not rows[group] else float(weight[group] / totals.weight[group]),
        )


def _parts(
    misses: Iterable[tuple[Rows, np.ndarray]], share: int, column: int | None, weighted: bool
) -> Iterable[Part]:
    return mapped(
        lambda pair: Part(pair[1][:, share], codes(pair[0], column), pair[0].weights if weighted else None),
        misses,
    )


def _one_or_all(counts: Iterable[int]) -> int | tuple[int, ...]:
    found = tuple(counts)
    return found[0] if len(found) == 1 else found
