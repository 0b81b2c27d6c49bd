"""The periods by which coverage over time is shown."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from coverfit.evaluation.numbers import in_full, round_cuts

MOST_PERIODS = 36
FEWEST_ROWS = 50  # in an average period; fewer show only noise
# Each unit as a NumPy unit, a multiple of it, and a shift: 1970 began on a Thursday, and weeks on Monday.
_UNITS = {
    "second": ("s", 1, 0),
    "minute": ("m", 1, 0),
    "10 minutes": ("m", 10, 0),
    "hour": ("h", 1, 0),
    "6 hours": ("h", 6, 0),
    "day": ("D", 1, 0),
    "week": ("D", 7, 3),
    "month": ("M", 1, 0),
    "quarter": ("M", 3, 0),
    "year": ("Y", 1, 0),
    "5 years": ("Y", 5, 0),
    "25 years": ("Y", 25, 0),
}


@dataclass(frozen=True)
class Timeline:
    """The periods that have rows, in order."""

    column: str
    unit: str  # such as "week"; "period" where times are plain numbers
    starts: np.ndarray
    names: tuple[str, ...]

    @classmethod
    def of(cls, column: str, times: np.ndarray) -> Timeline | None:
        """`times` are datetime64 values or numbers, none missing. None if they make a single period."""
        most = int(np.clip(len(times) // FEWEST_ROWS, 4, MOST_PERIODS))
        if times.dtype.kind != "M":
            starts = np.r_[times.min(), round_cuts(times.astype(float), most)]
            names = tuple(f"from {in_full(start)}" for start in starts.tolist())
            return cls(column, "period", starts, names) if len(starts) > 1 else None
        distinct = np.unique(times)
        fitting = [unit for unit in _UNITS if np.ptp(_steps(distinct[[0, -1]], unit)) < most] or ["25 years"]
        steps = {unit: np.unique(_steps(distinct, unit)) for unit in fitting}
        # Of units that part the rows alike, the largest: plain dates are days, not stretches of six hours.
        unit = max(reversed(fitting), key=lambda unit: len(steps[unit]))
        code, multiple, shift = _UNITS[unit]
        starts = (steps[unit] * multiple - shift).astype(f"datetime64[{code}]")
        names = tuple(_name(start, unit) for start in starts)
        return cls(column, unit, starts.astype(times.dtype), names) if len(starts) > 1 else None

    def codes(self, times: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, times, side="right") - 1


def _steps(times: np.ndarray, unit: str) -> np.ndarray:
    code, multiple, shift = _UNITS[unit]
    return (times.astype(f"datetime64[{code}]").astype(np.int64) + shift) // multiple


def _name(start: np.datetime64, unit: str) -> str:
    text = str(start).replace("T", " ")
    if unit == "quarter":
        return f"{text[:-3]} Q{int(text[-2:]) // 3 + 1}"
    if unit == "week":
        return f"week of {text}"
    return f"{text}:00" if _UNITS[unit][0] == "h" else text
