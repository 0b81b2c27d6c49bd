"""The two ends of a history, which decide what is forecast: stray rows, and periods that are cut short."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import numpy as np

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.series.frequency import MOST_STRAYS, Frequency
from coverfit.tables.dates import on_clock
from coverfit.tables.table import Column
from coverfit.wording import counted, row_names

FEWEST_PERIODS = 10  # that show what is usual
LEAST_LEAP = 4  # periods; a shorter one before the last rows may be a holiday
PAUSE_CHANCE = 1e-6
RECENT = 30  # periods, which hold the quiet ones of a day or a week
LEAST_LACKING = 0.03  # of a usual period's rows
AS_SHORT = 0.05  # the part of the whole periods whose rows may stop as early, as before a holiday

Found = Iterator[tuple[np.ndarray, str]]  # rows, and what to say of them


def refuse_far_rows(frequency: Frequency, times: Column, periods: np.ndarray, labelled: np.ndarray) -> None:
    """A mistyped year would add a long stretch of periods without a row."""
    inside = (periods >= periods[labelled].min()) & (periods <= periods[labelled].max())
    distinct, rows = np.unique(periods[inside], return_counts=True)
    leaps, before = np.diff(distinct), rows.cumsum()[:-1]
    outer = np.minimum(before, rows.sum() - before) <= MOST_STRAYS
    if outer.all():
        return
    inner, is_long = leaps[~outer], len(distinct) > FEWEST_PERIODS
    # Among rare rows a long pause is no surprise: it is geometric, at their rate.
    unlikely = (1 - 1 / inner.mean()) ** (leaps - 1) < PAUSE_CHANCE
    far = outer & unlikely & (leaps > max(2 * inner.max(), LEAST_LEAP if is_long else FEWEST_PERIODS))
    far |= is_long & (leaps > 3 * (leaps.sum() - leaps))
    if far.any():
        early = before < rows.sum() / 2
        first = distinct[1:][far & early].max(initial=distinct[0])
        last = distinct[:-1][far & ~early].min(initial=distinct[-1])
        strays = np.flatnonzero(inside & ((periods < first) | (periods > last)))
        raise CoverfitError(
            f"{row_names(strays)} {'have' if strays[1:].size else 'has'} {times.name!r} far from most "
            f"others: {times[strays[:1]].texts()[0]}, where those run from {frequency.text(first)} to "
            f"{frequency.text(last)}. Correct that, or leave such rows out."
        )


def rows_to_leave_out(
    frequency: Frequency, times: Column, periods: np.ndarray, labelled: np.ndarray
) -> np.ndarray:
    """A mask of the labelled rows that would make a false first or last period. It warns of them."""
    kept = labelled.copy()
    for find in (_past_the_end, _in_short_periods):
        rows = np.flatnonzero(kept)
        for found, message in find(frequency, times, periods, rows):
            kept[found] = False
            warnings.warn(message, CoverfitWarning, stacklevel=2)
    return labelled & ~kept


def _past_the_end(frequency: Frequency, times: Column, periods: np.ndarray, rows: np.ndarray) -> Found:
    """A few last rows, where every recent period has three times as many."""
    distinct, counts = np.unique(periods[rows], return_counts=True)
    later = counts[::-1].cumsum()[::-1]
    end, noun = np.count_nonzero(later > MOST_STRAYS), frequency.noun
    if 1 < end < len(later) and 3 * later[end] <= (usual := counts[max(end - RECENT, 0) : end].min()):
        strays, last = rows[periods[rows] >= distinct[end]], frequency.text(distinct[end - 1])
        message = (
            f"{row_names(strays)}: left out, since all others end with {last} and a {noun} has {usual:,} "
            f"rows or more. Correct the {times.name!r}, or add the rest of that {noun}."
        )
        yield strays, message


def _in_short_periods(frequency: Frequency, times: Column, periods: np.ndarray, rows: np.ndarray) -> Found:
    """The rows to sum, if they start late in their first period or stop early in their last."""
    if not frequency.sums:
        return
    distinct, codes = np.unique(periods[rows], return_inverse=True)
    starts, ends = (frequency.starts(distinct + each)[codes] for each in (0, 1))
    since, until = _open_time(on_clock(times.values[rows], frequency.clock), starts, ends)
    for name, code, margins in (("first", 0, since), ("last", len(distinct) - 1, until)):
        if len(distinct) > 2 and _is_cut_short(codes, code, margins):
            found = rows[codes == code]
            message = (
                f"The rows cover the {name} {frequency.noun}, from {frequency.text(distinct[code])}, only in "
                f"part, so it is left out ({counted(len(found), 'row')})."
            )
            yield found, message + (" The forecast starts with it." if code else "")


def _open_time(clock: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
    """The days since the start and until the end, without the weekdays that never have a row."""
    day = np.timedelta64(1, "D")
    closed = ~np.isin(np.arange(7), (clock.astype("datetime64[D]").astype(int) + 3) % 7)
    spans = [(starts, clock), (clock, ends)]
    if not closed.any():
        return [(stop - start) / day for start, stop in spans]
    return [
        (stop - start) / day - np.busday_count(start.astype("M8[D]"), stop.astype("M8[D]"), closed.tolist())
        for start, stop in spans
    ]


def _is_cut_short(codes: np.ndarray, code: int, margins: np.ndarray) -> bool:
    """Whether that period's rows stay further from its edge than those of nearly all whole periods."""
    nearest = np.full(codes.max() + 1, np.inf)
    np.minimum.at(nearest, codes, margins)
    whole = (codes > 0) & (codes < codes.max())
    lacking = np.mean(margins[whole] < nearest[code])
    return bool(lacking > LEAST_LACKING and np.mean(nearest[1:-1] >= nearest[code]) <= AS_SHORT)
