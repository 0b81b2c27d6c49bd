"""Choose the offsets that keep a promise."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from coverfit.errors import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.promise.bounds import Offsets, finish_share, finished, needs, resting_offset
from coverfit.promise.margins import Noise, least_loss, safe_gap
from coverfit.promise.order import WEIGHT_SLACK, Population, Reduce, Totals, Values, alone
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import Basis, Targets, codes, rows_needed, too_few_rows
from coverfit.promise.rows import Rows, SubjectSizes, mapped
from coverfit.wording import percent, setting

# Final bounds (rows, ends, shares) and labels to losses (rows, shares).
RowLoss = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Placement(NamedTuple):
    """What chooses among the offsets that give the same count."""

    epsilon: float = float(np.finfo(np.float64).eps)  # the precision of the raw bounds
    loss: RowLoss | None = None  # for a training count


PLAIN = Placement()
HALVINGS = 24  # for a fill rate: they find an offset to five digits


class Decision(NamedTuple):
    """One share's result for the groups of one column, or for all rows as a single group."""

    offsets: np.ndarray
    own: np.ndarray  # the group has enough rows for a promise of its own
    target: np.ndarray  # the weight to cover
    required: np.ndarray  # the same in rows
    tied: np.ndarray
    unbounded: np.ndarray  # the deciding need is -inf, so any offset would do


class Calibration(NamedTuple):
    offsets: Offsets
    targets: Targets
    decisions: list[list[Decision]]  # by share: all rows, then each `by` column
    subjects: SubjectSizes | None = None


def calibrate(
    promise: Promise,
    batches: Iterable[Rows],
    sizes: Sequence[int] = (),
    placement: Placement = PLAIN,
    *,
    heaviest: Sequence[np.ndarray] = (),
    reduce: Reduce = alone,
) -> Calibration:
    """Find each share's offsets in ascending order, from raw bounds.

    `batches` is read many times. `sizes` is the number of groups in each `by` column.
    `heaviest` holds the largest weights among all given rows, overall and by group, if weights are uneven.
    """
    targets = Targets.of(promise, batches, sizes, reduce, heaviest if promise.holds_on == "new" else ())
    if (
        promise.holds_on == "training"
        or promise.fill_rate
        or (subjects := SubjectSizes.of(batches, reduce)) is None
    ):
        return _calibrate(targets, batches, sizes, placement, reduce)
    if subjects.count < (needed := rows_needed(promise, targets.risk)):
        remedy = f"but there are {subjects.count:,}. Give more, or promise less."
        raise too_few_rows(promise, needed, remedy, "subjects")
    # A new subject is like one of these, whatever its size (Lee, Barber and Willett). Large subjects
    # hold most rows, though, and may be the hard ones. So keep the share in both senses.
    senses = {Basis.SUBJECTS: subjects.shared_out, Basis.SUBJECTS_ROWS: subjects.averaged}
    by_subject, by_row = (
        _calibrate(replace(targets, basis=basis), mapped(weighted, batches), sizes, placement, reduce)
        for basis, weighted in senses.items()
    )
    return by_subject._replace(offsets=by_subject.offsets.at_least(by_row.offsets), subjects=subjects)


def _calibrate(
    targets: Targets, batches: Iterable[Rows], sizes: Sequence[int], placement: Placement, reduce: Reduce
) -> Calibration:
    promise, (epsilon, loss) = targets.promise, placement
    if targets.basis is Basis.ROWS:
        batches = mapped(lambda batch: batch._replace(weights=None), batches)
    noise = _noise(promise, batches, epsilon, reduce)
    offsets = Offsets.zeros(list(sizes), promise.shape[1])
    decisions = []
    for share in range(promise.shape[1]):
        # With several columns a row's offset is not its group's, so no group's loss stands alone.
        kind = _FillRate if promise.fill_rate else _Share
        step = kind(targets, share, batches, offsets, noise, reduce, loss if len(sizes) < 2 else None)
        overall = step.decide(None, 1)
        if not overall.own[0]:
            raise TooFewRowsError(
                f"Too few rows to cover {percent(targets.shares[-1])} of the weight: one row weighs too much "
                "beside the rest. Give more rows or more even weights, or promise less."
            )
        decisions.append([overall, *(step.decide(column, size) for column, size in enumerate(sizes))])
        offsets.tables[0][-1, share] = overall.offsets[0]
        for column, decision in enumerate(decisions[-1][1:]):
            fallback = max(overall.offsets[0], step.pooled_offset(column, decision.own))
            offsets.tables[column][:-1, share] = np.where(decision.own, decision.offsets, fallback)
            offsets.tables[column][-1, share] = fallback
    return Calibration(offsets, targets, decisions)


@dataclass
class _Share:
    """The calibration of one share, given the offsets of the smaller ones."""

    targets: Targets
    index: int
    batches: Iterable[Rows]
    offsets: Offsets
    noise: Noise
    reduce: Reduce
    loss: RowLoss | None

    def __post_init__(self) -> None:
        self.promise = self.targets.promise
        self.with_needs = mapped(lambda batch: (batch, self._needs(batch)), self.batches)

    def decide(self, column: int | None, size: int) -> Decision:
        population = self._population(lambda batch: codes(batch, column), size)
        totals = self.targets.with_unseen(population.totals, column)
        own = self.targets.has_enough_rows(totals)
        target = self.targets.weight_to_cover(totals, self.targets.shares[self.index])
        deciding = np.where(own, population.select(target), 0)
        if np.isposinf(deciding).any():
            reached = population.count_up_to(np.full(size, np.finfo(float).max))
            raise self._out_of_reach(population.totals, reached, np.isposinf(deciding))
        unbounded = np.isneginf(deciding)
        if unbounded.any():
            deciding = np.where(unbounded, self._resting_offset(), deciding)
        if self.promise.holds_on == "new":
            offsets = deciding + self.noise.around(deciding)
        else:
            offsets = self._exact_offsets(population, deciding, column)
        if self.targets.basis.is_whole:
            required, tied = target, population.count_up_to(offsets) > target
        else:
            required = population.count_up_to(deciding, weighted=False)
            tied = population.count_up_to(offsets, weighted=False) > required
        return Decision(offsets, own, target, np.where(own, required, 0), tied & own, unbounded)

    def pooled_offset(self, column: int, own: np.ndarray) -> float:
        """The offset of the small groups together, or their largest need if even they are too few."""
        if own.all():
            return -np.inf
        population = self._population(lambda batch: own[codes(batch, column)].astype(np.int64), 2)
        share, totals = self.targets.shares[self.index], population.totals
        if self.targets.basis.by_subject:
            totals = self.targets.with_unseen(totals, None)
        deciding = population.select(self.targets.weight_to_cover(totals, share))
        if np.isposinf(deciding[0]):
            deciding = population.largest_up_to(np.full(2, np.finfo(float).max))
        return deciding[0] + self.noise.around(deciding[0]) if np.isfinite(deciding[0]) else -np.inf

    def _exact_offsets(self, population: Population, deciding: np.ndarray, column: int | None) -> np.ndarray:
        low, high = safe_gap(population, deciding, self.noise)
        if self.loss is None:
            return low
        high = np.where(np.isinf(high), low + np.abs(low) + self.noise.span, high)
        tolerance = 1e-5 * (self.noise.span + float(np.abs(low).max() + (high - low).max()))
        return least_loss(lambda offsets: self._loss_at(offsets, column), low, high, tolerance)

    def _loss_at(self, offsets: np.ndarray, column: int | None) -> np.ndarray:
        def losses(batch: Rows) -> Values:
            assert self.loss is not None
            groups = codes(batch, column)
            moved = offsets if groups is None else offsets[groups]
            bounds = finish_share(self.promise.on(batch), self._raw(batch), moved, self._previous(batch))
            every_share = np.repeat(bounds[:, :, None], self.promise.shape[1], axis=2)
            return Values(self.loss(every_share, batch.labels)[:, self.index], groups, batch.weights)

        population = Population(mapped(losses, self.batches), len(offsets), self.reduce)
        return population.sum(lambda part: part.values)

    def _population(self, groups: Callable[[Rows], np.ndarray | None], size: int) -> Population:
        parts = mapped(lambda pair: Values(pair[1], groups(pair[0]), pair[0].weights), self.with_needs)
        return Population(parts, size, self.reduce)

    def _needs(self, batch: Rows) -> np.ndarray:
        return needs(self.promise.on(batch), self._raw(batch), batch.labels, self._previous(batch))

    def _raw(self, batch: Rows) -> np.ndarray:
        return batch.bounds[:, :, self.index]

    def _previous(self, batch: Rows) -> np.ndarray | None:
        if self.index == 0:
            return None
        smaller = batch._replace(bounds=batch.bounds[:, :, : self.index])
        return finished(self.promise, smaller, self.offsets).bounds[..., -1]

    def _resting_offset(self) -> float:
        found = [
            resting_offset(self.promise.on(batch), self._raw(batch), self._previous(batch))
            for batch in self.batches
        ]
        return -float(self.reduce(np.array([-min(found, default=np.inf)]), "max")[0])

    def _out_of_reach(self, totals: Totals, reached: np.ndarray, short: np.ndarray) -> InfeasibleError:
        """`reached` is each group's weight within the limits, which is too little in the `short` ones."""
        shares = (share / 1000 for share in range(int(self.targets.shares[self.index] * 1000), 0, -1))
        to_cover = self.targets.weight_to_cover
        keeps = (share for share in shares if (to_cover(totals, share) <= reached)[short].all())
        most = next(keeps, None)
        less = f"promise at most {percent(most)}" if most else "promise less"
        low, high = map(self.promise.grid.limit, self.promise.grid.limits)
        within, wider = f"the limits ({low}, {high})", "Widen the limits"
        if self.promise.grid.allowed:
            within, wider = f"the allowed values, {low} to {high},", f"Add values to {setting('round_to')}"
        return InfeasibleError(
            f"No bound within {within} covers {percent(round(self.targets.shares[self.index], 6))} of the "
            f"rows{' in every group' if self.promise.by else ''}: too many labels lie beyond them. "
            f"{wider}, or {less}."
        )


class _FillRate(_Share):
    """Conformal risk control (Angelopoulos et al. 2022): bisect for the least offsets that reach it.

    Its proof needs a largest possible label. In place of that, the count allows for one more usual miss.
    """

    def decide(self, column: int | None, size: int) -> Decision:
        population = self._population(lambda batch: codes(batch, column), size)
        totals = self.targets.with_unseen(population.totals, column)
        offsets, demand = self._least_offsets(lambda batch: codes(batch, column), totals)
        own = (totals.rows >= rows_needed(self.promise)) & ((demand > 0) | (column is None))
        if np.isposinf(offsets[own]).any():
            low, high = map(self.promise.grid.limit, self.promise.grid.limits)
            raise InfeasibleError(
                f"No bound within the limits ({low}, {high}) meets {percent(self.promise.shares[0])} of the "
                "demand: too much of it lies beyond them. Widen the limits, or promise less."
            )
        none, covered = np.zeros(size, bool), population.count_up_to(offsets, weighted=False)
        return Decision(offsets, own, self.promise.shares[0] * demand, np.where(own, covered, 0), none, none)

    def pooled_offset(self, column: int, own: np.ndarray) -> float:
        def pools(batch: Rows) -> np.ndarray:
            return own[codes(batch, column)].astype(np.int64)

        if own.all():
            return -np.inf
        offsets, demand = self._least_offsets(pools, self._population(pools, 2).totals)
        return offsets[0] if demand[0] > 0 and np.isfinite(offsets[0]) else -np.inf

    def _least_offsets(self, groups: Callable[[Rows], Any], totals: Totals) -> tuple[np.ndarray, np.ndarray]:
        """By group, and infinite where the limits allow none. Also returns the groups' sums of labels."""
        size, missed_share = len(totals.rows), 1 - self.promise.shares[0]

        def unmet(offsets: np.ndarray) -> Population:
            def part(batch: Rows) -> Values:
                moved = offsets if (group := groups(batch)) is None else offsets[group]
                bounds = finish_share(self.promise.on(batch), self._raw(batch), moved)[:, 0]
                return Values(batch.labels - np.clip(bounds, 0, batch.labels), group, batch.weights)

            return Population(mapped(part, self.batches), size, self.reduce)

        def least(allowed: np.ndarray) -> np.ndarray:
            low, high = np.full(size, -reach), np.full(size, reach)
            for _ in range(HALVINGS):
                middle = (low + high) / 2
                enough = unmet(np.sinh(middle) * unit).sum(lambda part: part.values) <= allowed
                low, high = np.where(enough, low, middle), np.where(enough, middle, high)
            return np.where(high < reach, np.sinh(high) * unit, np.inf)

        # On the scale of asinh, a wild label costs the search few of its digits.
        unit, reach = 1e-6 * (self.noise.span or self.noise.magnitude or 1.0), 40.0
        labels = mapped(lambda batch: Values(batch.labels, groups(batch), batch.weights), self.batches)
        demand = Population(labels, size, self.reduce).sum(lambda part: part.values)
        offsets = least(missed_share * demand * WEIGHT_SLACK)
        if self.promise.holds_on == "new":
            left = unmet(np.where(np.isfinite(offsets), offsets, 0))
            miss = left.sum(lambda part: part.values) / np.maximum(
                left.sum(lambda part: part.values > 0), 1e-300
            )
            room = totals.heaviest * np.maximum(
                miss - missed_share * demand / np.maximum(totals.weight, 1e-300), 0
            )
            safer = least(np.maximum(missed_share * demand * WEIGHT_SLACK - room, 0))
            offsets = np.where(np.isfinite(safer), safer, offsets)
        # Where nothing was sold, any offset would do, and the learner's bound stands.
        offsets = np.where(demand > 0, offsets, 0.0)
        return offsets + self.noise.around(np.where(np.isfinite(offsets), offsets, 0)), demand


def _noise(promise: Promise, batches: Iterable[Rows], epsilon: float, reduce: Reduce) -> Noise:
    # For the raw bounds and the labels on their scale: the highest, and minus the lowest. Then the link's.
    extremes = np.full(5, -np.inf)
    for batch in batches:
        if batch.labels.size:
            link, step = promise.on(batch).link, promise.grid.step or 0
            bounds = np.array([batch.bounds.max(), -batch.bounds.min()])
            labels = link.to_raw(batch.labels + step).max(), -link.to_raw(batch.labels).min()
            bounds[~np.isfinite(bounds)] = np.inf
            extremes = np.maximum(extremes, [*bounds, *labels, link.rounding])
    highest, minus_lowest, highest_label, minus_lowest_label, rounding = reduce(extremes, "max")
    if np.isneginf(highest):
        raise TooFewRowsError("There are no rows to count. Give at least one.")
    if np.isposinf(highest + minus_lowest):
        raise CoverfitError(
            "The model predicts NaN or infinity for some rows, so they cannot be counted. "
            "Check its inputs, and train it with a lower learning rate."
        )
    # A row near the boundary has a bound near its label, so a wild bound elsewhere must not widen the margin.
    magnitude = min(max(highest, minus_lowest), max(highest_label, minus_lowest_label))
    span = min(highest + minus_lowest, highest_label + minus_lowest_label)
    return Noise(magnitude + rounding, span, epsilon)
