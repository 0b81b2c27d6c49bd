"""The form in which a column writes its durations or sizes, and the values that this form can hold.

Durations are counted in seconds and are whole microseconds. Sizes are whole bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal
from itertools import count
from typing import Any

import numpy as np

SECOND = 1_000_000
MINUTE, HOUR, DAY = 60 * SECOND, 3_600 * SECOND, 86_400 * SECOND
TIME_UNITS = {
    name: size
    for size, names in {
        1: "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s",
        1_000: "ms",
        SECOND: "s sec secs second seconds",
        MINUTE: "m min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        7 * DAY: "week weeks",
    }.items()
    for name in names.split()
}
PANDAS_DAYS, PYTHON_DAYS = " days ", " days, "
SLURM_DAYS, SLURM_UNITS = "-", ("K", "M", "G", "T")
_ROUGH_STEPS = {DAY: HOUR, HOUR: MINUTE, MINUTE: SECOND, SECOND: SECOND // 10, 1000: 100, 0: 1}  # from: step


@dataclass(frozen=True)
class Notation:
    kind: str  # "duration", "size", or "decimal size" where MB and M are powers of 1,000
    style: str = "units"  # or "timedelta", "iso", "h:mm:ss", "h:mm" or "m:ss"
    units: tuple[str, ...] = ()  # as the column spells them, ascending
    gap: str = ""  # between a number and its unit
    joint: str = ""  # between the parts of 1m 23s, or between a clock's days and its hours
    digits: int = 1  # of a clock's first field
    decimals: int = 0
    mark: str = "."
    pair: str | None = None  # what 12:30 means: "h:mm" or "m:ss"
    # From which value on each step applies, in microseconds or bytes. The first applies below that too.
    bands: tuple[tuple[float, float], ...] = ((0.0, 1.0),)

    @property
    def measure(self) -> str:
        return "duration" if self.kind == "duration" else "size"

    @property
    def ticks(self) -> int:
        """The whole steps in a value of 1."""
        return SECOND if self.kind == "duration" else 1

    @property
    def is_slurms(self) -> bool:
        """Whether the column has Slurm's days, or sizes with lone capitals."""
        if self.kind == "size":
            return bool(self.units) and set(self.units) <= {*SLURM_UNITS, "P"}
        return self.joint == SLURM_DAYS

    def for_slurm(self) -> Notation:
        """The nearest form that sbatch reads. It takes no fractions, and 04:00 is four minutes to it."""
        if self.kind == "duration":
            step = max(self.bands[0][1], float(SECOND))
            bands = ((0.0, step),)
            return Notation(self.kind, "h:mm:ss", joint=SLURM_DAYS, digits=2, pair=self.pair, bands=bands)
        # The largest unit that is as fine as the cells are: 1.50G gives M.
        sizes = [self.size_of(unit) for unit in SLURM_UNITS]
        step = max((size for size in sizes if size <= self.bands[0][1]), default=sizes[0])
        units = tuple(unit for unit in SLURM_UNITS if unit in self.units or self.size_of(unit) == step)
        return Notation(self.kind, units=units, mark=self.mark, bands=((0.0, float(step)),))

    def size_of(self, unit: str) -> int:
        """In microseconds or bytes."""
        if self.kind == "duration":
            return TIME_UNITS[unit.lower()]
        base = 1000 if self.kind == "decimal size" and "i" not in unit.lower() else 1024
        return base ** "BKMGTP".index(unit[0].upper())

    def snap(self, values: Any, direction: float, *, strictly: bool = False) -> Any:
        """The next value of this form upward (1), downward (-1), or the nearest (0). It is traceable."""
        step: Any = self.bands[0][1]
        for start, size in self.bands[1:]:
            edge = start / self.ticks
            step = np.where(values > edge if direction < 0 else values >= edge, size, step)
        steps = np.rint(values * self.ticks / step)
        beyond = direction * (values - np.rint(steps * step) / self.ticks)
        steps = steps + direction * (beyond >= 0 if strictly else beyond > 0)
        return np.rint(steps * step) / self.ticks

    def write(self, values: np.ndarray) -> np.ndarray:
        """As `timedelta64` or as text. Whole microseconds and bytes read back exactly."""
        whole = np.rint(values * self.ticks)
        if self.style == "timedelta":
            return whole.clip(-(2**62), 2**62).astype("timedelta64[us]")
        distinct, places = np.unique(whole, return_inverse=True)
        texts = [None if np.isnan(each) else self._text(int(each)) for each in distinct.tolist()]
        return np.array(texts, object)[places].reshape(values.shape)

    def roughly(self, value: float) -> str:
        """For a sentence: about three digits, in units that need no key."""
        if self.kind == "duration":
            size = abs(value) * SECOND
            step = next(step for start, step in _ROUGH_STEPS.items() if size >= start)
            units = ("s", "min", "h", "d") if size >= SECOND else ("ms",)
            plain = Notation("duration", units=units, gap=" ", joint=" ")
            return plain._text(round(value * SECOND / step) * step)
        unit = self._size_units(abs(value))[0]
        number = value / self.size_of(unit)
        return f"{number:,.0f}{self.gap}{unit}" if abs(number) >= 100 else f"{number:.3g}{self.gap}{unit}"

    def _text(self, whole: int) -> str:
        if self.is_slurms:
            return self._slurm_text(whole)
        if whole < 0 and self.joint in (PANDAS_DAYS, PYTHON_DAYS):  # only their days are negative
            return self._clock(whole)
        if self.kind != "duration":
            text = self._size(abs(whole))
        elif self.style == "iso":
            text = "PT" + self._parts(abs(whole), ("S", "M", "H"))
        else:
            text = self._parts(abs(whole), self.units) if self.style == "units" else self._clock(abs(whole))
        return f"-{text}" if whole < 0 else text

    def _slurm_text(self, whole: int) -> str:
        """A value between whole seconds or kilobytes, as `round_to` can give, goes up to the next."""
        finest = SECOND if self.kind == "duration" else self.size_of("K")
        whole = -(-whole // finest) * finest
        if self.kind == "duration":
            return "-" * (whole < 0) + self.for_slurm()._clock(abs(whole))
        # The column's own units come first, and then the larger.
        units = sorted(SLURM_UNITS, key=lambda unit: (unit in self.units, self.size_of(unit)), reverse=True)
        unit = next(unit for unit in units if whole % self.size_of(unit) == 0)
        return f"{whole // self.size_of(unit)}{unit}"

    def _clock(self, whole: int) -> str:
        days, whole = divmod(whole, DAY) if self.joint else (0, whole)
        minutes, rest = divmod(whole, MINUTE)
        fraction = f"{rest % SECOND:06}".rstrip("0").ljust(self.decimals, "0")
        seconds = f":{rest // SECOND:02}" + (self.mark + fraction if fraction else "")
        if self.style == "m:ss":
            return f"{minutes:0{self.digits}}{seconds}"
        clock = f"{minutes // 60:0{self.digits}}:{minutes % 60:02}"
        if rest or self.style == "h:mm:ss":
            clock += seconds
        return f"{days}{self.joint}{clock}" if days or self.joint == PANDAS_DAYS else clock

    def _parts(self, whole: int, units: tuple[str, ...]) -> str:
        """Whole numbers of the larger units, and the rest in the smallest."""
        if whole >= SECOND and self.decimals and self.size_of(units[-1]) >= SECOND:
            units = tuple(unit for unit in units if self.size_of(unit) >= SECOND)  # 2.3s, not 2s 300ms
        parts = []
        for unit in units[:0:-1]:
            number, whole = divmod(whole, self.size_of(unit))
            if number:
                parts.append(f"{number}{self.gap}{unit}")
        if whole or not parts:
            parts.append(self._exactly(whole, units[0]))
        return self.joint.join(parts)

    def _size(self, whole: int) -> str:
        units = self._size_units(whole)
        fitting = (self._in_unit(whole, unit, self.decimals) for unit in units)
        return next(filter(None, fitting), None) or self._exactly(whole, units[-1])

    def _size_units(self, size: float) -> list[str]:
        """Those that `size` reaches, descending."""
        return [unit for unit in self.units[:0:-1] if self.size_of(unit) <= size] + [self.units[0]]

    def _exactly(self, whole: int, unit: str) -> str:
        return next(filter(None, (self._in_unit(whole, unit, decimals) for decimals in count())))

    def _in_unit(self, whole: int, unit: str, decimals: int) -> str | None:
        """None if so many decimals cannot hold the value."""
        size, scale = self.size_of(unit), 10**decimals
        digits = (2 * whole * scale + size) // (2 * size)
        if 2 * abs(digits * size - whole * scale) >= scale:
            return None
        number = format(Decimal(f"{digits}e-{decimals}"), "f")
        if decimals:
            number = number.rstrip("0").rstrip(".")
        return f"{number.replace('.', self.mark)}{self.gap}{unit}"


TIMEDELTA = Notation("duration", "timedelta")
