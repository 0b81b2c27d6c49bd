"""What a model with a time column keeps of its outcomes, and how they move its bounds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.adjustments.adjustment import Adjustment, Inputs
from coverfit.adjustments.correction import Correction
from coverfit.adjustments.ledger import Ledger
from coverfit.adjustments.tracking import Tracker
from coverfit.adjustments.unlike_rows import Later, most_growth
from coverfit.promise.bounds import covers, finished, widened
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.link import Link
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows

MOST_SNAPSHOTS = 10
MOST_SNAPSHOT_CELLS = 10_000  # over all snapshots, at about a kilobyte each
FEWEST_SNAPSHOT_ROWS = 8  # between two snapshots
LAG_GAIN = 0.03
GLANCE_ROWS = 200  # of a large batch; they usually rule out that an earlier bound cut its labels
LAG_ROWS = 10_000  # of a batch, by which earlier states are judged; more would barely steady the step
LONGEST_TRIAL = 1 / 4  # spans; a long pause between two batches tries no margin
TIE_RISK = 0.002  # that true labels tie with the bound for so long without exceeding it


@dataclass(frozen=True)
class LagMargins:
    """What a row needs more when the latest outcome is older than usual. Lags are in spans."""

    amounts: np.ndarray  # (bands, shares)
    usual: float = 0.0  # the lag of the last batch's latest row
    bands: tuple[float, ...] = tuple(2.0**power for power in range(-7, 1))  # where each begins
    tolerance: float = 1.25  # times the usual lag, before a row counts as late
    rooms: np.ndarray | None = None  # (shares + 1,) as the fit measured them, one span later than usual
    most_lateness: float = 1e6
    judged: float = 0.0  # up to this lag, the learned amounts have replaced the fit's rooms

    @classmethod
    def zeros(cls, shares: int) -> LagMargins:
        return cls(np.zeros((len(cls.bands), shares)))

    def at(self, lags: np.ndarray) -> np.ndarray:
        reached = lags[:, None] > np.maximum(self.bands, self.tolerance * self.usual)
        learned = reached.astype(np.float64) @ np.diff(self.amounts, axis=0, prepend=0)
        return learned if self.rooms is None else learned + self.lateness(lags)[:, None] * self.rooms[:-1]

    def lateness(self, lags: np.ndarray) -> np.ndarray:
        """As in a random walk, since the fit has already continued any steady trend."""
        beyond = lags - self.tolerance * max(self.usual, self.judged)
        return np.minimum(np.sqrt(np.where(beyond > 0, beyond, 0.0)), self.most_lateness)

    def with_rooms(self, rooms: np.ndarray, link: Link) -> LagMargins:
        return replace(self, rooms=rooms, most_lateness=most_growth(rooms, link))

    def later(self, passed: float, amounts: np.ndarray) -> LagMargins:
        """After a batch that ends so many spans later than the one before."""
        # A lag has been tried a few times once outcomes have been followed for twice as long.
        judged = min(self.judged + min(passed, LONGEST_TRIAL) / 2, self.bands[-1])
        return replace(self, amounts=amounts, usual=passed or self.usual, judged=judged)


@dataclass(frozen=True)
class Snapshot:
    """The state after some update."""

    tracker: Tracker
    correction: Correction | None  # None where only the offsets follow the outcomes
    lags: LagMargins
    ties: int = 0  # labels on the bound since the last one beyond it
    update: int = 0
    rows: int = 0

    def corrected(
        self, signs: tuple[float, ...], raw: np.ndarray, groups: np.ndarray | None, times: Any
    ) -> np.ndarray:
        if self.correction is None:
            return raw
        lags = (times - self.correction.now) / self.correction.frame.span
        return widened(signs, self.correction(raw, groups, times), self.lags.at(lags))

    def bounds(self, promise: Promise, rows: Rows) -> np.ndarray:
        """Final bounds from uncorrected raw ones."""
        raw = self.corrected(promise.signs, rows.bounds, rows.groups, rows.times)
        return finished(promise, rows._replace(bounds=raw), self.tracker.offsets).bounds


@dataclass(frozen=True)
class Dependence:
    """How the calibration rows' errors hung together in time, which a later verdict allows for."""

    clustering: np.ndarray  # of their misses; see `clustering_by_length`
    days: tuple[float, float] | None = None  # how alike a day's errors were, and those of successive days
    persistent: tuple[float, ...] = ()  # by share: their `day_clustering`, if successive days were alike


@dataclass(frozen=True)
class History(Adjustment):
    """It comes last among a model's adjustments, and its tracker gives the model's offsets."""

    column: str  # the time
    current: Snapshot
    ledger: Ledger
    dependence: Dependence
    longest_ties: int = 8  # the most that true labels would give in a row
    past: tuple[Snapshot, ...] = ()  # oldest first

    @property
    def reads(self) -> tuple[str, ...]:
        return () if self.current.correction is None else (self.column,)

    def moved(self, raw: np.ndarray, rows: Inputs) -> np.ndarray:
        return (
            self.current.corrected(rows.signs, raw, rows.groups, rows.column(self.column))
            if self.reads
            else raw
        )

    def stretch(self, rows: Inputs) -> Any:
        correction = self.current.correction
        return correction and correction.scale(rows.groups, rows.column(self.column)) * (1 + self._late(rows))

    def words(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray]]:
        yield Later.word, self._late(rows)

    def _late(self, rows: Inputs) -> Any:
        """The stretch, less 1, of rows that are further from the latest outcome than usual."""
        correction, lags = self.current.correction, self.current.lags
        if correction is None or lags.rooms is None:
            return 0.0
        return lags.rooms[-1] * lags.lateness(
            (rows.column(self.column) - correction.now) / correction.frame.span
        )

    def after(self, promise: Promise, outcomes: Rows) -> History:
        """The ledger stays as it is."""
        rows, ties = self.with_sold_out(promise, outcomes)
        assert outcomes.times is not None
        order = np.lexsort((rows.labels, outcomes.times))  # so that not even rounding depends on their order
        rows, times, before = rows.take(order), outcomes.times[order], self.current
        correction, lags, grown = before.correction, before.lags, 1.0
        if correction is None:
            tail = float(before.tracker.cells[-1].distance[-1]) / 3
            judged = with_whole_labels(promise, rows, raw=True, tail=tail)[0]
        else:
            latest = max(float(np.quantile(times, 0.99)), correction.now)
            if np.mean(times < correction.now) > 0.1:
                # Where slow outcomes arrive late, their own times would make later rows look ever faster.
                times = np.full(len(times), latest)
            judged = rows._replace(bounds=correction(rows.bounds, rows.groups, times), times=times)
            judged = with_whole_labels(promise, judged, raw=True, tail=correction.error / 2)[0]
            rows = judged._replace(bounds=rows.bounds)
            passed = (latest - correction.now) / correction.frame.span
            lags = lags.later(passed, self._lag_amounts(promise, rows, correction.error))
            raw_labels = rows._replace(labels=promise.link.to_raw(rows.labels))
            # The correction answers a batch as large as the calibration rows in full, so neither the scale
            # nor the tracker may answer it again. A smaller one still shows them how far predictions lag.
            answered = min(len(times) / before.tracker.cells[-1].calibrated[-1], 1) ** 3
            scale = correction.present_scale
            correction = correction.after(raw_labels, times, before.tracker.resolution(rows), answered)
            grown = correction.present_scale / scale
            change = correction(rows.bounds, rows.groups, times) - judged.bounds
            judged = judged._replace(bounds=judged.bounds + answered * change)
        tracker = before.tracker.after(promise, judged).with_errors_grown(grown)
        current = Snapshot(tracker, correction, lags, ties, before.update + 1, before.rows + len(times))
        return replace(self, current=current, past=self._kept())

    def with_sold_out(self, promise: Promise, rows: Rows) -> tuple[Rows, int]:
        """With the labels marked that seem cut short at an upper bound, as sales are by stock.

        Rows that say which labels are cut are believed. Also returns the ties so far.
        """
        if rows.censored is not None or promise.side == "lower":
            return rows, 0
        if rows.outcomes is None:
            sold_out, ties = self._piled_up(promise, rows)
            return rows._replace(censored=sold_out), ties
        # The stock followed the last bound that was set for an outcome.
        _, lasts, outcome_of = np.unique(rows.outcomes[::-1], return_index=True, return_inverse=True)
        sold_out, ties = self._piled_up(promise, rows.take(len(rows.labels) - 1 - lasts))
        return rows._replace(censored=sold_out[outcome_of[::-1]]), ties

    def _piled_up(self, promise: Promise, rows: Rows) -> tuple[np.ndarray, int]:
        labels, upper = rows.labels[:, None], self.current.bounds(promise, rows)[:, -1]
        if (labels % 1 == 0).all():
            tied = labels >= (np.rint(upper) if (labels > upper).any() else np.floor(upper))
            beyond, enough = labels > np.ceil(upper), self.longest_ties
        elif not promise.grid.is_free:
            tied, beyond, enough = labels >= upper, labels > upper, self.longest_ties
        else:
            # Late outcomes were cut at an earlier bound. A file may hold a bound with fewer digits.
            upper = np.hstack(
                [upper, *(each.bounds(promise, rows)[:, -1] for each in self._stocked_by(promise, rows))]
            )
            link, slack = promise.on(rows).link, 2e-3 * float(self.current.tracker.cells[-1].distance[-1])
            with np.errstate(invalid="ignore"):
                excess = (link.to_raw(rows.labels) - link.to_raw(upper.T)).T
            tied, beyond, enough = (
                np.abs(excess) <= slack,
                excess > slack,
                1 if (labels == upper).any() else 3,
            )
        # Slow sales rest on 0 or on the lower limit, and a limit above is no stock.
        lowest, highest = promise.grid.limits
        tied &= (labels != 0) & (labels > lowest) & (upper < highest)
        # The stock follows one of the bounds: the one that no label exceeds, and most labels meet.
        counts = np.where(beyond.any(0), -1, tied.sum(0))
        ties = 0 if counts.max() < 0 else self.current.ties + int(counts.max())
        return tied[:, counts.argmax()] & (ties >= enough), ties

    def _stocked_by(self, promise: Promise, rows: Rows) -> list[Snapshot]:
        """The latest earlier states, without those whose bounds some labels clearly exceed."""
        if len(rows.labels) <= GLANCE_ROWS:
            return list(self.past[-3:])
        some, clearly = rows.take(slice(GLANCE_ROWS)), float(self.current.tracker.cells[-1].distance[-1]) / 10
        link = promise.on(some).link
        return [
            each
            for each in self.past[-3:]
            if not (
                link.to_raw(some.labels) > link.to_raw(each.bounds(promise, some)[:, -1, -1]) + clearly
            ).any()
        ]

    def rolled_back(self, snapshot: Snapshot) -> History:
        return replace(
            self, current=snapshot, past=tuple(each for each in self.past if each.update < snapshot.update)
        )

    def _lag_amounts(self, promise: Promise, rows: Rows, error: float) -> np.ndarray:
        """Judge earlier states by these rows, as a user with late outcomes would have used them."""
        margins, shares = self.current.lags, np.array(promise.shares)
        excess, seen = np.zeros_like(margins.amounts), np.zeros(len(margins.bands))
        learned = replace(margins, usual=0.0, rooms=None)
        rows = rows.take(slice(None, None, len(rows.labels) // LAG_ROWS + 1))
        for snapshot in self.past:
            assert snapshot.correction is not None and rows.times is not None
            lags = (rows.times - snapshot.correction.now) / snapshot.correction.frame.span
            if (late := lags > max(margins.tolerance * margins.usual, margins.bands[0])).any():
                bounds = replace(snapshot, lags=learned).bounds(promise, rows.take(late))
                bands = np.searchsorted(margins.bands, lags[late]) - 1
                np.add.at(excess, bands, shares - covers(promise, bounds, rows.labels[late]))
                seen += np.bincount(bands, minlength=len(seen))
        unit = shares * (1 - shares)
        # One break in the series must not widen every stale bound for months.
        excess = np.minimum(excess, 3 * (1 - shares) * seen[:, None])
        return np.maximum(margins.amounts + error * LAG_GAIN * excess / (seen[:, None] * unit + 1), 0)

    def _kept(self) -> tuple[Snapshot, ...]:
        """The past with the current state in it, thinned out with age."""
        if self.past and self.current.rows - self.past[-1].rows < FEWEST_SNAPSHOT_ROWS:
            return self.past
        past = [*self.past, self.current]
        most = min(MOST_SNAPSHOTS, max(MOST_SNAPSHOT_CELLS // len(self.current.tracker.cells[0].offset), 1))
        if len(past) > most:
            ages = np.array([self.current.update + 1 - each.update for each in past])
            crowding = np.r_[ages[:-2] / ages[2:], np.inf]
            del past[
                0 if most < 3 or ages[0] > 64 * max(ages[-2] - ages[-1], 1) else 1 + int(crowding.argmin())
            ]
        return tuple(past)


def longest_ties(rows: Rows) -> int:
    """From counted rows with final bounds: the longest run of ties that whole labels give by chance."""
    upper = rows.bounds[:, -1, -1]
    ties = np.count_nonzero((rows.labels == np.floor(upper)) & (rows.labels != 0))
    beyond = np.count_nonzero(rows.labels > np.ceil(upper))
    return math.ceil(math.log(TIE_RISK) / math.log((ties + 1) / (ties + beyond + 2)))
