"""The record of what was promised and what was counted, and its plain sentences."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coverfit.errors import InfeasibleError
from coverfit.promise.bounds import covers
from coverfit.promise.calibration import Calibration
from coverfit.promise.findings import FitFinding
from coverfit.promise.order import WEIGHT_SLACK, Population, Reduce, Values, alone
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import Basis, codes
from coverfit.promise.rows import Rows, mapped
from coverfit.wording import MOST_NAMES, join, percent, setting, share_text

_WHERE = {"upper": "at or below the bound", "lower": "at or above the bound", "both": "inside the interval"}
UNSTEADY = (
    "A recount did not give the calibrated count: the model predicts a row differently from one call to the "
    "next. Make it deterministic, and independent of the rest of the batch."
)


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
    fill_rate: float | None = None  # the met share of the labels' sum, if that was promised


@dataclass(frozen=True, repr=False)
class Certificate:
    """`rows`, `required` and `covered` count all rows. With several shares, the last two are tuples."""

    promise: Promise
    tallies: tuple[Tally, ...]
    time: str | None = None
    found: tuple[FitFinding, ...] = ()  # what fitting found in the rows, and did about it
    subjects: int = 0  # how many the counted rows belong to, if they were counted by subject
    cluster: tuple[str, ...] = ()  # the columns that name them, if the user did
    folds: int = 0  # how many fits shared the counted rows out, if every row was also fitted
    censored: int = 0  # the counted rows whose labels were cut short

    @property
    def findings(self) -> tuple[str, ...]:
        return tuple(map(str, self.found))

    @property
    def evidence(self) -> str:
        """A promise is "counted" where it has a finite-sample guarantee, and otherwise "estimated"."""
        forward = self.time is not None and self.holds_on == "new"
        by_units = self.promise.fill_rate and self.holds_on == "new"
        return "estimated" if self.folds or self.censored or forward or by_units else "counted"

    @property
    def statement(self) -> str:
        """The promise, with how many groups have one."""
        within = []
        for column in self.promise.by:
            own, pooled = self._split(column)
            some = f"{len(own):,} of the {len(own + pooled):,} values of {column}"
            within.append(some if pooled else f"each {column}")
        return sentence(self.promise, within, "the rows of new subjects" if self.cluster else "new rows")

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

    def _split(self, column: str) -> tuple[list[str], list[str]]:
        """A column's groups that have a promise of their own, and those that are pooled."""
        pooled = {str(tally.group): tally.pooled for tally in self.tallies if tally.column == column}
        return [name for name in pooled if not pooled[name]], [name for name in pooled if pooled[name]]

    @property
    def details(self) -> list[str]:
        """The counts, and whatever qualifies them."""
        promise, lines = self.promise, []
        kind = "training rows" if self.holds_on == "training" else "calibration rows, kept out of training,"
        if self.folds:
            kind = "rows, each held out of one fit,"
        whose = f"for the average of their {self.subjects:,} subjects" if self.subjects else "of their weight"
        for tally in self.overall:
            if tally.fill_rate is not None:
                lines.append(
                    f"{self.evidence.capitalize()}: the bounds of {tally.rows:,} {kind} meet "
                    f"{share_text(tally.fill_rate)} of their demand, and cover {tally.covered:,} of them."
                )
                continue
            share = f" for {percent(tally.share)}" if tally.share and len(promise.shares) > 1 else ""
            weight = "" if tally.weight_covered is None else f", {tally.weight_covered:.1%} {whose}"
            lines.append(
                f"{self.evidence.capitalize()}{share}: {tally.covered:,} of {tally.rows:,} {kind} are "
                f"covered{weight} ({tally.required:,} required)."
            )
        for column in promise.by:
            own, pooled = self._split(column)
            rest = f" Too few rows, so pooled and without one: {join(pooled)}." if pooled else ""
            some = f"{len(own):,} of {len(own + pooled):,}"
            lines.append(f"By {column}: {some} have a promise of their own.{rest}")
        if limited := [tally for tally in self.tallies if tally.by_limit]:
            lines.append(
                f"A limit alone keeps the promise{_place(limited)}: enough labels lie at or beyond it."
            )
        if tied := [tally for tally in self.tallies if tally.tied]:
            lines.append(
                f"Ties decide the count{_place(tied)}: some rows are equal, or too close to tell apart, "
                "so it is the smallest one above the required count."
            )
        if self.time is not None and self.holds_on == "new":
            lines.append(
                f"These are the latest rows by {self.time}. To outlast drift, the promise needs update."
            )
        if self.folds:
            lines.append(
                f"The share is estimated from {self.folds} fits, so that every row also teaches the model. "
                "That delivers the share in practice, but proves only about twice the promised misses. For a "
                f"proof, set {setting('calibration_size')}."
            )
        if self.censored:
            lines.append(
                f"{self.censored:,} of these labels are cut short, so the count is estimated. It assumes "
                "that a cut label would have gone on as the uncut labels of like rows do."
            )
        return [*lines, *self.findings]

    def __repr__(self) -> str:
        return "\n".join([f"Promise: {self.statement}", *self.details])


def certify(
    calibration: Calibration,
    batches: Iterable[Rows],
    names: Sequence[Sequence[str]] = (),
    *,
    reduce: Reduce = alone,
) -> Certificate:
    """Recount from final bounds, and raise unless every count is the one that calibration intended.

    `names` holds the groups' names for each `by` column.
    """
    promise, weighted = calibration.targets.promise, calibration.targets.basis is not Basis.ROWS
    if (subjects := calibration.subjects) is not None:
        batches = mapped(subjects.shared_out, batches)
    misses = mapped(lambda batch: (batch, ~covers(promise, batch.bounds, batch.labels)), batches)
    columns: list[tuple[int | None, Sequence[str | None]]] = [(None, [None]), *enumerate(names)]
    tallies: list[Tally] = []
    for share in range(promise.shape[1]):
        for column, groups in columns:
            counted = Population(_parts(misses, share, column, weighted), len(groups), reduce)
            found = list(_tallies(calibration, share, column, groups, counted))
            tallies += _with_fill_rates(found, batches, column, reduce) if promise.fill_rate else found
    return Certificate(promise, tuple(tallies), subjects=0 if subjects is None else subjects.count)


def _tallies(
    calibration: Calibration,
    share: int,
    column: int | None,
    groups: Sequence[str | None],
    counted: Population,
) -> Iterator[Tally]:
    """One share's tallies in one column's groups. A row's value in `counted` is 0 if it is covered."""
    promise, whole = calibration.targets.promise, calibration.targets.basis.is_whole
    place = 0 if column is None else column + 1
    so_far = [decisions[place] for decisions in calibration.decisions[: share + 1]]
    decision, zeros, totals = so_far[-1], np.zeros(len(groups)), counted.totals
    weight = counted.count_up_to(zeros)
    rows = totals.weight if whole else totals.rows
    covered = weight if whole else counted.count_up_to(zeros, weighted=False)
    # With groups, the offset of all rows only serves unseen ones, and decides no count.
    decides = decision.own & (column is not None or not promise.by)
    exact = promise.holds_on == "training" and len(promise.by) < 2
    short, inexact = weight < decision.target * WEIGHT_SLACK, ~decision.tied & (covered != decision.required)
    if not promise.fill_rate and (decides & (short | (exact & inexact))).any():
        raise InfeasibleError(UNSTEADY)
    # Weighted groups can reach their shares with fewer rows than one offset for all would need.
    required = decision.required if whole else np.minimum(decision.required, covered)
    unbounded = np.all([each.unbounded for each in so_far], axis=0)
    by_limit = decides & np.isfinite(promise.grid.limits).any() & unbounded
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


def _with_fill_rates(
    tallies: list[Tally], batches: Iterable[Rows], column: int | None, reduce: Reduce
) -> list[Tally]:
    def sums(amounts: Callable[[Rows], np.ndarray]) -> np.ndarray:
        parts = mapped(lambda rows: Values(amounts(rows), codes(rows, column), rows.weights), batches)
        return Population(parts, len(tallies), reduce).sum(lambda part: part.values)

    met, demand = (
        sums(lambda rows: np.clip(rows.bounds[:, 0, 0], 0, rows.labels)),
        sums(lambda rows: rows.labels),
    )
    rates = np.divide(met, demand, out=np.ones_like(met), where=demand > 0).tolist()
    found = [
        replace(tally, required=tally.covered, weight_covered=None, fill_rate=round(rate, 6))
        for tally, rate in zip(tallies, rates, strict=True)
    ]
    if any(
        not each.pooled and rate < (each.share or 0) - 1e-9 for each, rate in zip(found, rates, strict=True)
    ):
        raise InfeasibleError(UNSTEADY)
    return found


def _parts(
    misses: Iterable[tuple[Rows, np.ndarray]], share: int, column: int | None, weighted: bool
) -> Iterable[Values]:
    return mapped(
        lambda pair: Values(pair[1][:, share], codes(pair[0], column), pair[0].weights if weighted else None),
        misses,
    )


def _one_or_all(counts: Iterable[int]) -> int | tuple[int, ...]:
    found = tuple(counts)
    return found[0] if len(found) == 1 else found


def sentence(promise: Promise, groups: Sequence[str] = (), rows: str = "new rows") -> str:
    """The promise alone. It always says which rows it is about."""
    where = _WHERE[promise.side]
    if promise.count is not None:
        return f"{promise.count:,} of the training rows lie {where}. This is a count, not a forecast."
    percents = [percent(share) for share in promise.shares]
    shares = join(percents)
    if len(percents) > MOST_NAMES:
        shares = f"{percents[0]}, {percents[1]}, ... and {percents[-1]}"
    within = f", for {join(groups or [f'each {column}' for column in promise.by])}" if promise.by else ""
    if promise.fill_rate:
        demand = f"{shares} of the {'weighted ' * promise.weighted}demand"
        if promise.holds_on == "training":
            return f"The bounds meet {demand} in the training rows{within}. This is a count, not a forecast."
        return f"The bounds can be expected to meet at least {demand} in {rows} like the given ones{within}."
    weight = "the weight of " if promise.weighted else ""
    if promise.holds_on == "training":
        return f"{shares} of {weight}the training rows lie {where}{within}. This is a count, not a forecast."
    rows = f"At least {shares} of {weight}{rows} like the given ones"
    if promise.confidence is None:
        return f"{rows} can be expected to lie {where}{within}."
    return f"{rows} will lie {where}{within}, with {percent(promise.confidence)} confidence."


def _place(tallies: Sequence[Tally]) -> str:
    names = list(dict.fromkeys(f"{tally.column} {tally.group}" for tally in tallies if tally.column))
    return f" for {join(names)}" if names else ""
