"""The local clock of a history's times, also where they come in UTC or with bare offsets."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from coverfit.tables.dates import on_clock
from coverfit.tables.table import Column

HOUR = np.timedelta64(1, "h")
# One zone for each common pair of an offset and a rule of daylight saving.
USUAL_ZONES = [
    f"{region}/{city}"
    for region, cities in {
        "Europe": "London Berlin Helsinki",
        "America": "New_York Chicago Denver Los_Angeles Anchorage Halifax St_Johns Santiago Sao_Paulo",
        "Australia": "Sydney Adelaide",
        "Pacific": "Auckland",
        "Asia": "Jerusalem Kolkata",
        "Africa": "Cairo",
    }.items()
    for city in cities.split()
]


def from_clock(clock: np.ndarray, zone: str | None, fold: int = 0) -> np.ndarray:
    """The inverse of `on_clock`. `fold` picks the first or the second of a repeated time, as in PEP 495."""
    if zone in (None, "UTC"):
        return clock
    distinct, places = np.unique(clock, return_inverse=True)
    local = (each.replace(tzinfo=ZoneInfo(str(zone)), fold=fold) for each in distinct.tolist())
    return clock - np.array([each.utcoffset() for each in local], "timedelta64[us]")[places]


def zone_of_offsets(text: Column) -> str | None:
    """A zone that gives dates written with offsets the clock that they show."""
    words = Column.of_text(text.name, text.words)
    moments, clock = (words.as_kind("date", own_clock=own).values for own in (False, True))
    moments, firsts = np.unique(moments, return_index=True)
    offsets = clock[firsts] - moments
    changes = np.flatnonzero(np.diff(offsets))[:100]
    tested = np.unique(np.r_[changes, changes + 1, np.linspace(0, len(moments) - 1, 50).astype(int)])
    pairs = list(zip(moments[tested].tolist(), offsets[tested].tolist(), strict=True))

    def zones() -> Iterator[str]:
        if not len(changes) and -12 <= (hours := offsets[0] / HOUR) <= 14 and hours % 1 == 0:
            yield f"Etc/GMT{-int(hours):+}" if hours else "UTC"  # these names have the sign reversed
        yield from USUAL_ZONES
        yield from sorted(name for name in available_timezones() if "/" in name)

    def offset(moment: datetime, zone: str) -> object:
        return moment.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)).utcoffset()

    return next((zone for zone in zones() if all(offset(at, zone) == shown for at, shown in pairs)), None)


def zone_of_shifts(moments: np.ndarray) -> str | None:
    """The zone whose daylight saving explains why these sorted times in UTC move by an hour, if one does."""

    def regularity(zone: str | None) -> tuple[int, bool]:
        clock = on_clock(moments, zone)
        hours, counts = np.unique(clock - clock.astype("datetime64[D]"), return_counts=True)
        return int(counts @ counts), bool(hours[0] == np.timedelta64(0))

    steps = np.diff(moments) / HOUR
    if np.median(steps) < 2 or (steps % 1).any() or np.gcd.reduce(steps.astype(int)) > 1:
        return None
    best = max(USUAL_ZONES, key=regularity)
    return best if regularity(best)[0] > regularity(None)[0] else None
