"""What a model with a time column keeps of its outcomes, and how they move its bounds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from coverfit.adjustments.correction import Correction
from coverfit.adjustments.ledger import Ledger
from coverfit.adjustments.tracking import Tracker
from coverfit.promise.bounds import covers, finish, to_raw
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows

MOST_SNAPSHOTS = 10
MOST_SNAPSHOT_CELLS = 10_000  # over all snapshots, at about a kilobyte each
FEWEST_SNAPSHOT_ROWS = 8  # between two snapshots, whose difference would give single outcomes away
LAGS = 2.0 ** np.arange(
    -7, 1
)  # in spans: where the bands of a prediction's distance from the last outcome begin
LAG_GAIN = 0.03
TIE_RISK = 0.002  # that true labels tie with the bound for so long without exceeding it


@dataclass(frozen=True)
class Snapshot:
    """The state after some update."""

    tracker: Tracker
    correction: Correction | None  # None in a model of format 1, and with `confidence`
    lag_margins: (
        np.ndarray
    )  # (lags, shares): what a row needs more when the latest outcome is older than usual
    usual_lag: float = 0.0  # of the last batch's latest row
    ties: int = 0  # labels on the bound since the last one beyond it
    update: int = 0
    rows: int = 0

    def corrected(
        self, promise: Promise, raw: np.ndarray, groups: np.ndarray | None, times: np.ndarray
    ) -> np.ndarray:
        """Raw bounds as they stand now. An export traces this."""
        if self.correction is None:
            return raw
        lags, steps = (
            (times - self.correction.now) / self.correction.span,
            np.diff(self.lag_margins, axis=0, prepend=0),
        )
        margins = (lags[:, None] > np.maximum(LAGS, 1.25 * self.usual_lag)).astype(np.float64) @ steps
        return self.correction(raw, groups, times) + np.array(promise.signs)[:, None] * margins[:, None]

    def bounds(self, promise: Promise, rows: Rows, times: np.ndarray) -> np.ndarray:
        return finish(
            promise,
            self.corrected(promise, rows.bounds, rows.groups, times),
            self.tracker.offsets.of_rows(rows.groups),
        )


@dataclass(frozen=True)
class History:
    current: Snapshot
    ledger: Ledger
    clustering: np.ndarray  # of the calibration rows' misses; see `clustering_by_length`
    days: tuple[float, float] | None = None  # how alike a day's errors were, and those of successive days
    longest_ties: int = 8  # the most that true labels would give in a row
    past: tuple[Snapshot, ...] = ()  # oldest first
    spells: tuple[float, ...] = ()  # by share: the calibration rows' `day_clustering`, if days form spells

    def after(self, promise: Promise, rows: Rows, times: np.ndarray) -> History:
        """After one batch of outcomes with their uncorrected raw bounds. The ledger stays as it is."""
        order = np.lexsort(
            (rows.labels, times)
        )  # so that not even rounding depends on the order they came in
        rows, times, before = rows.take(order), times[order], self.current
        ties = 0
        if rows.censored is None:
            sold_out, ties = self.piled_up(promise, rows, before.bounds(promise, rows, times), times)
            rows = rows._replace(censored=sold_out)
        correction, usual_lag = before.correction, before.usual_lag
        if correction is not None and np.mean(times < correction.now) > 0.1:
            # Where slow outcomes arrive late, their own times would make the latest rows look ever faster.
            times = np.full(len(times), max(float(np.quantile(times, 0.99)), correction.now))
        judged = rows._replace(
            bounds=rows.bounds if correction is None else correction(rows.bounds, rows.groups, times)
        )
        error = (
            float(before.tracker.cells[-1].distance[-1]) / 3 if correction is None else correction.error / 2
        )
        judged = with_whole_labels(promise, judged, raw=True, tail=error)[0]
        rows, margins = judged._replace(bounds=rows.bounds), before.lag_margins
        if correction is not None:
            usual_lag = (
                max(float(np.quantile(times, 0.99)) - correction.now, 0) / correction.span or usual_lag
            )
            margins = self._lag_margins(promise, rows, times, correction.error)
            correction = correction.after(rows._replace(labels=to_raw(promise, rows.labels)), times)
        current = Snapshot(
            before.tracker.after(promise, judged),
            correction,
            margins,
            usual_lag,
            ties,
            before.update + 1,
            before.rows + len(times),
        )
        return replace(self, current=current, past=self._kept())

    def piled_up(
        self, promise: Promise, rows: Rows, bounds: np.ndarray, times: np.ndarray
    ) -> tuple[np.ndarray, int]:
        """The labels that seem cut short at an upper bound, as sales are by stock, and the ties so far."""
        nothing, labels = np.zeros(len(rows.labels), bool), rows.labels[:, None]
        if promise.side == "lower":
            return nothing, 0
        upper = bounds[:, -1]
        if promise.round_to or promise.allowed or promise.notation or (labels % 1 == 0).all():
            step = 1.0 if (labels % 1 == 0).all() else 0.0
            rounded = np.rint(upper) if (labels > upper).any() else np.floor(upper)
            tied, beyond = (
                labels >= (rounded if step else upper),
                labels > (np.ceil(upper) if step else upper),
            )
            enough = self.longest_ties
        else:
            # Late outcomes were cut at an earlier bound. A file may hold a bound with fewer digits.
            upper = np.hstack([upper, *(each.bounds(promise, rows, times)[:, -1] for each in self.past[-3:])])
            slack = 2e-3 * float(self.current.tracker.cells[-1].distance[-1])
            tied, beyond = np.abs(labels - upper) <= slack, labels > upper + slack
            enough = 1 if (labels == upper).any() else 3
        # A quiet spell rests on 0 or on the lower limit, and a limit above is no stock.
        tied &= (labels != 0) & (labels > promise.limits[0]) & (upper < promise.limits[1])
        # The stock follows one of the bounds: the one that no label exceeds, and most labels meet.
        counts = np.where(beyond.any(0), -1, tied.sum(0))
        ties = 0 if counts.max() < 0 else self.current.ties + int(counts.max())
        return tied[:, counts.argmax()] if ties >= enough else nothing, ties

    def rolled_back(self, snapshot: Snapshot) -> History:
        return replace(
            self, current=snapshot, past=tuple(each for each in self.past if each.update < snapshot.update)
        )

    def _lag_margins(self, promise: Promise, rows: Rows, times: np.ndarray, error: float) -> np.ndarray:
        """Judge earlier states by these rows, as a user with late outcomes would have used them."""
        margins, shares = self.current.lag_margins, np.array(promise.shares)
        excess, seen = np.zeros_like(margins), np.zeros(len(LAGS))
        for snapshot in self.past:
            assert snapshot.correction is not None
            lags = (times - snapshot.correction.now) / snapshot.correction.span
            if (late := lags > max(1.25 * self.current.usual_lag, LAGS[0])).any():
                bounds = replace(snapshot, lag_margins=margins, usual_lag=0.0).bounds(
                    promise, rows.take(late), times[late]
                )
                bands = np.searchsorted(LAGS, lags[late]) - 1
                np.add.at(excess, bands, shares - covers(promise, bounds, rows.labels[late]))
                seen += np.bincount(bands, minlength=len(LAGS))
        unit = shares * (1 - shares)
        # One break in the series must not widen every stale bound for months.
        excess = np.minimum(excess, 3 * (1 - shares) * seen[:, None])
        return np.maximum(margins + error * LAG_GAIN * excess / (seen[:, None] * unit + 1), 0)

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
