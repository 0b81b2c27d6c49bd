"""Which outcomes a model has counted, so that each counts once.

Any hash of one row's values can be undone by trying values. So the ledger holds only hashes of row IDs, or
else how many rows each update had at each time, and digests of several rows together.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.tables.hashing import hashed, number_bits
from coverfit.wording import counted, setting

MOST_REMEMBERED = 131_072  # entries: IDs, or times of an update
FEWEST_DIGESTED = 4  # rows; a short digest of so many has countless other sources
NEW, TOO_EARLY = -1, -2
SAME, SAME_LABELS, CHANGED, UNKNOWN = range(4)


class Outcomes(NamedTuple):
    """What the ledger sees of each given row."""

    times: np.ndarray
    labels: np.ndarray
    features: np.ndarray  # uint64 hashes
    ids: np.ndarray | None  # uint64 hashes

    def take(self, rows: np.ndarray) -> Outcomes:
        return Outcomes(
            self.times[rows],
            self.labels[rows],
            self.features[rows],
            None if self.ids is None else self.ids[rows],
        )

    def digest(self) -> np.ndarray:
        """Of the labels and of the features, the labels' mean, and the last run's; NaN for few rows."""
        if len(self.times) < FEWEST_DIGESTED:
            return np.full(4, np.nan)
        labels, features = (
            hashed([(self.times + 0.0).view(np.uint64), bits])
            for bits in (number_bits(self.labels), self.features)
        )
        return np.array(
            [labels.sum() % 2**32, features.sum() % 2**32, self.labels.mean(), self.runs()[-1]], float
        )

    def near(self, digest: np.ndarray) -> bool:
        """Saved with fewer digits, the same rows keep their mean far better than other rows would."""
        slack = 0.004 * self.labels.std() / np.sqrt(len(self.labels)) if (self.labels % 1).any() else 0
        return bool(abs(self.labels.mean() - digest[2]) < slack)

    def runs(self) -> np.ndarray:
        """A digest of every `FEWEST_DIGESTED` successive rows."""
        rows = hashed([(self.times + 0.0).view(np.uint64), number_bits(self.labels), self.features])
        return np.convolve(rows % 2**30, np.ones(FEWEST_DIGESTED), "valid")


@dataclass(frozen=True)
class Ledger:
    closed: float  # rows up to this time were fitted, calibrated on, or counted and forgotten
    crowded: bool  # many fitted rows share each time
    # For each entry, in the order of the updates:
    times: np.ndarray
    counts: np.ndarray
    updates: np.ndarray  # its update's number, from 1
    ids: np.ndarray  # empty without `row_id`
    digests: np.ndarray  # (updates, 4), of the latest ones
    rows: int = 0  # all outcomes ever counted
    last: int = 0  # the latest update's number

    @classmethod
    def start(cls, times: np.ndarray) -> Ledger:
        """From the times of the calibration rows."""
        crowded, none = len(times) > 1.5 * len(np.unique(times)), np.zeros(0, np.int64)
        return cls(
            float(times.max()), crowded, np.zeros(0), none, none, np.zeros(0, np.uint64), np.zeros((0, 4))
        )

    def has_seen(self, times: np.ndarray) -> np.ndarray:
        """Which times the model has learned from. One mistyped year says nothing of the days before it."""
        return (times <= self.closed) | np.isin(times, self.times)

    def match(self, given: Outcomes) -> np.ndarray:
        """For each row, the number of the update that counted it, or `NEW` or `TOO_EARLY`."""
        found = np.where(given.times <= self.closed, TOO_EARLY, NEW)
        if given.ids is not None:
            order = np.argsort(self.ids)
            known = np.isin(given.ids, self.ids)
            found[known] = self.updates[order[np.searchsorted(self.ids[order], given.ids[known])]]
        elif len(seen := np.flatnonzero((found == NEW) & np.isin(given.times, self.times))):
            found[seen] = self._by_time(given.take(seen))
        return found

    def compared(self, given: Outcomes, matched: np.ndarray) -> np.ndarray:
        """For each row of a counted update: `SAME`, `SAME_LABELS`, `CHANGED` or `UNKNOWN`.

        Only a digest can tell, so only for an update that is given again whole.
        """
        found, first = np.full(len(matched), UNKNOWN), self.last - len(self.digests) + 1
        sizes, order = (
            np.bincount(self.updates, self.counts, self.last + 1),
            np.argsort(matched, kind="stable"),
        )
        updates, starts = np.unique(matched[order], return_index=True)
        for update, rows in zip(updates, np.split(order, starts[1:]), strict=True):
            if update >= max(first, 1) and len(rows) == sizes[update] >= FEWEST_DIGESTED:
                again, known = given.take(rows), self.digests[update - first]
                labels, features = again.digest()[:2] == known[:2]
                found[rows] = (
                    SAME if labels and features else SAME_LABELS if labels or again.near(known) else CHANGED
                )
        if given.ids is not None:
            order, seen = np.argsort(self.ids), np.flatnonzero(matched > 0)
            entries = order[np.searchsorted(self.ids[order], given.ids[seen])]
            found[seen[self.times[entries] != given.times[seen]]] = CHANGED
        return found

    def holds_all_after(self, update: int, matched: np.ndarray) -> bool:
        """Whether the matched rows are all the outcomes of the later updates."""
        later = np.unique(self.updates[self.updates > update])
        return (
            len(later) == self.last - update
            and np.count_nonzero(matched > update) == self.counts[self.updates > update].sum()
        )

    def with_update(self, new: Outcomes) -> Ledger:
        times, counts = (
            np.unique(new.times, return_counts=True)
            if new.ids is None
            else (new.times, np.ones(len(new.times), np.int64))
        )
        entries = [
            np.r_[self.times, times],
            np.r_[self.counts, counts],
            np.r_[self.updates, np.full(len(times), self.last + 1)],
        ]
        ids, closed = self.ids if new.ids is None else np.r_[self.ids, new.ids], self.closed
        if len(entries[0]) > MOST_REMEMBERED:
            closed = float(np.partition(entries[0], -MOST_REMEMBERED - 1)[-MOST_REMEMBERED - 1])
            kept = entries[0] > closed
            entries, ids = [each[kept] for each in entries], ids[kept] if len(ids) else ids
        digests = np.vstack([self.digests, new.digest()])[-(MOST_REMEMBERED // 32) :]
        return Ledger(
            closed,
            self.crowded,
            entries[0],
            entries[1],
            entries[2],
            ids,
            digests,
            self.rows + len(new.times),
            self.last + 1,
        )

    def _by_time(self, given: Outcomes) -> np.ndarray:
        """For rows whose times all have earlier outcomes."""
        digest = given.digest()
        if len(same := np.flatnonzero((self.digests[:, :2] == digest[:2]).any(1))):
            return np.full(len(given.times), self.last - len(self.digests) + 1 + same[-1])
        times, counts = np.unique(given.times, return_counts=True)
        order = np.argsort(self.times, kind="stable")
        running = np.r_[0, np.cumsum(self.counts[order])]
        first, stop = (
            running[np.searchsorted(self.times[order], times, side=side)] for side in ("left", "right")
        )
        # If these rows are given again, those of each time come in the order in which they were counted.
        codes = np.searchsorted(times, given.times)
        places = first[codes] + turns(codes)
        again = np.where(
            places < stop[codes],
            self.updates[order][np.searchsorted(running, places, side="right").clip(max=len(order)) - 1],
            NEW,
        )
        equal, votes = counts == stop - first, self._votes(given, again)
        patterned = equal.sum() >= 3 and equal.mean() > 0.5 and np.ptp(counts[equal]) > 0
        if (votes and np.mean(votes) >= 1 / 3) or patterned:
            return again
        if not votes and not (
            self.crowded
            or (len(codes) >= FEWEST_DIGESTED and len(codes) > 1.5 * len(times) and np.ptp(given.labels))
        ):
            return again
        if not votes and equal.sum() >= 2 and equal.mean() >= 0.5:
            return again
        fresh = np.full(len(codes), NEW)
        # A batch that starts among the rows of the last one holds that one's last rows.
        if (
            len(codes) >= FEWEST_DIGESTED
            and len(self.digests)
            and len(end := np.flatnonzero(given.runs() == self.digests[-1, 3]))
        ):
            fresh[: end[0] + FEWEST_DIGESTED] = self.last
            return fresh
        if votes or (len(times) == 1 and not equal[0]):
            return fresh
        raise CoverfitError(
            f"{counted(len(codes), 'row')} of this update share their time with outcomes that are already "
            "counted, and the model cannot tell whether they are new or given again. Fit it with "
            f"{setting('row_id')}, the column that identifies an outcome, or always give all rows of a time "
            "together."
        )

    def _votes(self, given: Outcomes, again: np.ndarray) -> list[bool]:
        """For each earlier update with a digest that these rows could hold whole: whether they do."""
        first = self.last - len(self.digests) + 1
        sizes, present = (
            np.bincount(each, weights, self.last + 1)
            for each, weights in ((self.updates, self.counts), (again[again > 0], None))
        )
        whole = np.flatnonzero(
            (present == sizes) & (sizes >= FEWEST_DIGESTED) & (np.arange(len(sizes)) >= first)
        )
        votes = []
        for update in whole[-20:]:
            rows = given.take(np.flatnonzero(again == update))
            digest, known = rows.digest(), self.digests[update - first]
            votes.append(bool((digest[:2] == known[:2]).any() or rows.near(known)))
        return votes


def turns(keys: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have its key."""
    order = np.argsort(keys, kind="stable")
    found = np.empty(len(keys), np.int64)
    found[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return found
