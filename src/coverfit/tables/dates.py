"""Dates as microseconds since 1970: read from text, put on a clock, and split into calendar parts."""

from __future__ import annotations

import datetime
import re
from zoneinfo import ZoneInfo

import numpy as np

DAY = 86_400e6
DAYS_PER_YEAR = 365.2425
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)
_LONE_DIGIT = re.compile(r"(?<![\d.])\d(?!\d)")
_PYTHON_SPAN = (
    -719_000 * int(DAY),
    2_932_000 * int(DAY),
)  # about the years 1 to 9999, which `datetime` can hold


def parse_date(text: str) -> datetime.datetime:
    """Only ISO 8601, since any other order of day and month would be a guess."""
    if text[4:5] != "-" or "W" in text:
        raise ValueError(text)
    return datetime.datetime.fromisoformat(_padded(text))


def parse_time(text: str) -> datetime.time:
    if ":" not in text:
        raise ValueError(text)
    return datetime.time.fromisoformat(_padded(text))


def microseconds(moment: datetime.date, *, own_clock: bool = False) -> int:
    """Since 1970: in UTC for a moment with an offset, unless it is read on its `own_clock`."""
    if not isinstance(moment, datetime.datetime):
        moment = datetime.datetime(moment.year, moment.month, moment.day)
    offset = None if own_clock else moment.utcoffset()
    since = moment.replace(tzinfo=None) - _EPOCH
    return (since - offset if offset else since) // _MICROSECOND


def seconds_of_day(time: datetime.time) -> float:
    return time.hour * 3600 + time.minute * 60 + time.second + time.microsecond / 1e6


def as_floats(dates: np.ndarray) -> np.ndarray:
    """`datetime64[us]` as float64 microseconds, with NaN for a missing date."""
    return np.where(np.isnat(dates), np.nan, dates.view(np.int64))


def on_clock(dates: np.ndarray, zone: str | None) -> np.ndarray:
    """What the clocks of `zone` show at these `datetime64[us]` in UTC."""
    if zone in (None, "UTC"):
        return dates
    clock = ZoneInfo(str(zone))

    def offsets(moments: np.ndarray) -> np.ndarray:
        in_utc = (
            datetime.datetime.fromtimestamp(0, datetime.UTC) + each * _MICROSECOND
            for each in moments.tolist()
        )
        return np.array([moment.astimezone(clock).utcoffset() for moment in in_utc], "timedelta64[us]")

    moments = np.minimum(np.maximum(dates.view(np.int64), _PYTHON_SPAN[0]), _PYTHON_SPAN[1])
    if len(moments) < 3:
        return dates + offsets(moments)
    days, day_of_row = np.unique(moments // int(DAY), return_inverse=True)
    morning, night = offsets(days * int(DAY)), offsets((days + 1) * int(DAY))
    shifts = morning[day_of_row]
    # Only the rows of a day on which the clocks change need asking one by one.
    changing = (morning != night)[day_of_row]
    shifts[changing] = offsets(moments[changing])
    return dates + shifts


def calendar(moments: np.ndarray, part: str) -> np.ndarray:
    """One part of float64 microseconds. It is plain arithmetic, so that an export can trace it."""
    if part == "year":
        return 1970 + moments / (DAY * DAYS_PER_YEAR)
    days = np.floor(moments / DAY)
    if part == "hour":
        return (moments - days * DAY) / (DAY / 24)
    if part == "weekday":
        return remainder(days + 3, 7) + 1
    # Howard Hinnant's civil_from_days, whose years start in March and repeat after 400.
    day = remainder(days + 719_468, 146_097)
    year = np.floor((day - np.floor(day / 1460) + np.floor(day / 36_524) - np.floor(day / 146_096)) / 365)
    since_march = day - (365 * year + np.floor(year / 4) - np.floor(year / 100))
    if part == "day of month":
        return since_march - np.floor((153 * np.floor((5 * since_march + 2) / 153) + 2) / 5) + 1
    is_leap = (remainder(year, 4) == 0) & ((remainder(year, 100) > 0) | (year == 0))
    return np.where(since_march >= 306, since_march - 305, since_march + 60 + is_leap)


def remainder(values: np.ndarray, period: int) -> np.ndarray:
    return values - period * np.floor(values / period)


def _padded(text: str) -> str:
    return _LONE_DIGIT.sub(r"0\g<0>", text)
