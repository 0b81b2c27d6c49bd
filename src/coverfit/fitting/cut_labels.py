"""Labels that are cut short: finding them when the user has said nothing, and refusing too many."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from coverfit.errors import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.findings import ImmatureRows
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.dates import DAY
from coverfit.tables.hashing import column_bits
from coverfit.tables.table import Column
from coverfit.wording import percent, setting

FEWEST_CELL_ROWS = 30
MOST_CELLS = 50
MOST_COLUMNS = 200
STRAY = 0.05  # rows above a cap, for each one on it
# Chosen on `benchmarks.ordinary`, where up to a tenth of net times equal the gross time.
FOLLOWS, MOST_WHOLE = 0.25, 0.125
THINNING = 1.3  # 1 for an even spread below a cap, and from 1.4 for a normal tail
MATURE = 0.985  # a period is mature once this share of its outcomes has had the time to come in
# Microseconds in the units that a label may give a duration in.
DURATION_UNITS = {"seconds": 1e6, "minutes": 6e7, "hours": 3.6e9, "days": DAY, "weeks": 7 * DAY}


def completed_for_count(promise: Promise, rows: Rows) -> Rows:
    """Rows with raw bounds, their cut labels completed. Refuses a share that rests on guessed ones."""
    whole, guessed = with_whole_labels(promise, rows, raw=True)
    shown = 1 - float(np.average(guessed, weights=rows.weights)) if guessed.any() else 1.0
    if promise.side != "lower" and shown < max(promise.shares, default=0):
        raise too_much_cut(promise, shown)
    return whole


def check_showable(promise: Promise, observed: Observed) -> None:
    """Refuse a share that reaches into labels of which the rows say nothing."""
    if observed.censored is None or not observed.cut_labels or promise.side == "lower":
        return
    weights = np.ones(len(observed)) if observed.weights is None else observed.weights
    partitions = [np.zeros(len(observed), np.int64)]
    for column in list(observed.table.columns.values())[:MOST_COLUMNS]:
        values, codes = np.unique(column_bits(column), return_inverse=True)
        if len(values) <= MOST_CELLS or column.name in promise.by:
            partitions.append(codes)
    hidden = 0.0
    for codes in partitions:
        largest = np.full(codes.max() + 1, -np.inf)
        np.maximum.at(largest, codes[~observed.censored], observed.labels[~observed.censored])
        beyond = (
            observed.censored
            & (observed.labels >= largest[codes])
            & ((np.bincount(codes) >= FEWEST_CELL_ROWS)[codes] | (codes.max() == 0))
        )
        hidden = max(hidden, float(np.average(beyond, weights=weights)))
    if 1 - hidden < promise.shares[-1]:
        raise too_much_cut(promise, 1 - hidden)


def too_much_cut(promise: Promise, highest: float) -> InfeasibleError:
    return InfeasibleError(
        "So many labels are cut short that these rows can show a share of at most "
        f"{math.floor(highest * 100)}%, and not {percent(promise.shares[-1])}: no uncut label tells how far "
        "the rest would go. Promise less, or give rows that were cut later."
    )


def check_uncapped(observed: Observed) -> None:
    """Refuse labels that pile up on another column, which they hardly ever exceed."""
    labels = observed.labels
    numbers = {name: each.floats() for name, each in observed.table.columns.items() if each.kind == "number"}
    for name, caps in numbers.items():
        room = caps - labels
        at_cap = (room == 0) & (labels > labels.min())
        step = np.min(room, where=room > 0, initial=np.inf)
        # Whole numbers meet by chance, and then as often miss by one.
        by_chance = max(2 * np.count_nonzero(room == step), np.count_nonzero(room < 0) / STRAY)
        if not max(10, 0.02 * len(labels), by_chance) < at_cap.sum() < 0.95 * np.count_nonzero(room >= 0):
            continue
        # A label that is merely cut moves with its cap only in the cut rows. A part moves with its whole.
        others = [each for key, each in numbers.items() if key != name][:MOST_CELLS]
        design = np.column_stack([caps, *others])[np.isfinite(caps)]
        scaled = Scaler.standard(design).scaled(design, 1e3)
        slope = np.linalg.lstsq(scaled, (labels - labels.mean())[np.isfinite(caps)], rcond=1e-6)[0][0]
        is_part = slope * scaled[:, 0].std() > (at_cap.mean() + FOLLOWS) * design[:, 0].std()
        # A cap that moves with the label cuts off a tail, so the rows thin out towards it.
        below = np.stack([room, room / np.maximum(np.abs(caps), step)])[:, room > 0]
        near, far = np.quantile(below, [0.2, 0.6], axis=1)
        is_part &= at_cap.mean() <= MOST_WHOLE and (near < THINNING * (far - near) / 2).all()
        if len(np.unique(labels[at_cap])) >= 3 and not is_part:
            raise CoverfitError(
                f"The label hardly ever exceeds {name!r}, and equals it in {at_cap.sum():,} of "
                f"{len(labels):,} rows. If it is cut short there, as sales are by stock, a bound would cover "
                f"far less of the real label: mark those rows with {setting('censored')}. If it is whole, "
                f"say {setting('censored', False)}."
            )


class Immature(NamedTuple):
    """The latest rows, whose slow outcomes have not come in yet."""

    rows: np.ndarray  # a mask
    finding: ImmatureRows


def immature_period(times: Column, labels: np.ndarray) -> Immature | None:
    """Found where the label is a duration from the row's time, and all of them end by one moment."""
    if labels.min() < 0 or len(labels) < 100:
        return None
    starts, usual = times.floats(), float(np.median(labels))
    early = np.sort(labels[starts <= np.quantile(starts, 0.3)])

    def evidence(unit: float) -> float:
        """The rows that should have outlasted the latest end. Without such a moment that is about one."""
        ends = starts + labels * unit
        allowed = (ends.max() - starts) / unit
        crowded = np.count_nonzero(ends >= ends.max() - usual * unit / 2) >= 5
        if not crowded or allowed.min() > usual or np.ptp(ends) < 2 * usual * unit:
            return 0.0
        return float(np.sum(1 - np.searchsorted(early, allowed, side="right") / len(early)))

    units = DURATION_UNITS if times.kind == "date" else {"steps": 1.0}
    name = max(units, key=lambda name: evidence(units[name]))
    if evidence(units[name]) < 15:
        return None
    allowed, enough = (
        (np.max(starts + labels * units[name]) - starts) / units[name],
        np.quantile(early, MATURE),
    )
    if (rows := allowed < enough).mean() > 0.8 or allowed.max() < 1.25 * enough:
        raise TooFewRowsError(
            f"The labels look like {name} from {times.name!r}, and all end by one moment, so the slow "
            "outcomes are still missing. Too few rows are old enough to have them. Give a longer history."
        )
    first = str(times[np.flatnonzero(rows)[[starts[rows].argmin()]]].texts()[0])
    return Immature(
        rows, ImmatureRows(int(rows.sum()), first[:16] if times.kind == "date" else first, name, times.name)
    )
