"""Durations and sizes, read from text as schedulers, Python and spreadsheets write them.

A column has few *shapes*: its cells with every digit as 0, such as `0-00:00:00` or `00.0 MB`. Each shape is
parsed once, which gives the worth of each of its digits. The cells are then sums of digits times worths.
"""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.units.notation import MINUTE, PANDAS_DAYS, PYTHON_DAYS, SECOND, SLURM_DAYS, TIME_UNITS, Notation

PAIRS = ("h:mm", "m:ss")
KINDS = ("duration", "size", "decimal size")
EXAMPLES = {"duration": "a duration such as 1:30:00 or 1h 30m", "size": "a size such as 512 MB or 2Gi"}
LONGEST = 60  # characters

_ZEROS = str.maketrans("123456789", "0" * 9)
_NUMBER = r"0+(?:[.,]0+)*"
_CLOCK = re.compile(r"-?(?:(0+)([-.]| days?,? \+?))?(0+):(00)(?::(00))?([.,]0+)?")
_DAYS_HOURS = re.compile(r"(0{1,3})-(00?)")
_PART = re.compile(rf"-?({_NUMBER})( ?)([^\W\d_]+)(,? ?)")
_ISO = re.compile(rf"-?P(?:({_NUMBER})D)?(?:T(?:({_NUMBER})H)?(?:({_NUMBER})M)?(?:({_NUMBER})S)?)?")
# After a space, a lone letter is more likely kelvins or tonnes. Slurm's 4Gn is 4G for each node.
_SIZE = re.compile(rf"-?({_NUMBER})(?:( ?)((?i:[kmgtp]i?b|[kmgtp]i|bytes)|B)|()([kKMGTP])n?)")


class Field(NamedTuple):
    """One number of a shape."""

    start: int
    end: int
    unit: str
    below_sixty: bool = False


@dataclass(frozen=True)
class Shape:
    text: str
    measure: str | None  # "duration" or "size"; None for a bare whole number
    style: str  # as in a `Notation`, or "pair" for 12:30
    fields: tuple[Field, ...]
    gap: str = ""
    joint: str = ""

    def numbers(self) -> list[str]:
        return [self.text[field.start : field.end] for field in self.fields]


class UnclearError(CoverfitError):
    """The cell at `position` has two readings, which differ in `what`: "pair" or "mark"."""

    def __init__(self, what: str, position: int, text: str) -> None:
        super().__init__(what, position, text)
        self.what, self.position, self.text = what, position, text

    def __str__(self) -> str:
        if self.what == "pair":
            return (
                f"{self.text!r} may be hours and minutes, or minutes and seconds. Write durations with all "
                "three, as in 12:30:00 or 0:12:30, or convert them to timedelta values."
            )
        return f"{self.text!r} may hold a decimal comma or a thousands separator. Write it without the comma."


class Quantities:
    """Cells that may be durations or sizes. `rows` says how often each stands in its column."""

    def __init__(self, texts: Sequence[str], rows: np.ndarray | None = None) -> None:
        self.texts = texts
        shapes = "\0".join(texts).translate(_ZEROS).split("\0")
        if len(shapes) != len(texts):
            shapes = [text.translate(_ZEROS) for text in texts]
        codes = {shape: code for code, shape in enumerate(dict.fromkeys(shapes))}
        self.codes = np.fromiter(map(codes.__getitem__, shapes), np.int64, len(shapes))
        self.shapes = [_shape(shape) for shape in codes]
        self.rows = np.bincount(self.codes, rows, len(codes))
        self.zeros = sum(1 if rows is None else rows[at] for at in self._cells("0") if texts[at] == "0")

    def measure(self) -> str | None:
        """What most cells are: "duration", "size" or neither. A bare 0 goes with both."""
        for measure in EXAMPLES:
            shapes = self._of(measure)
            if not any(":" in shape.text for shape in shapes):  # 2-12 is a range, unless among clocks
                shapes = [shape for shape in shapes if shape.joint != SLURM_DAYS]
            units = {field.unit for shape in shapes for field in shape.fields}
            # Alone, these are metres, thousands and billions.
            is_other = units in ({"m"}, {"k"}) and all(shape.style == "units" for shape in shapes)
            if "B" in units and max(map(len, units)) == 1 and not any(shape.gap for shape in shapes):
                is_other = True
            rows = sum(rows for shape, rows in zip(self.shapes, self.rows, strict=True) if shape in shapes)
            if not is_other and 2 * rows > self.rows.sum() - self.zeros:
                return measure
        return None

    def notation(self, measure: str, pair: str | None = None, mark: str | None = None) -> Notation:
        """The column's form. `pair` and `mark` serve where its cells leave the matter open."""
        shapes = self._of(measure)
        mark = self._mark(shapes, mark)
        if not shapes:
            return Notation(measure, units=("s" if measure == "duration" else "B",), pair=pair, mark=mark)
        usual = max(shapes, key=lambda shape: self.rows[self.shapes.index(shape)])
        decimals = max(len(number.partition(mark)[2]) for shape in shapes for number in shape.numbers())
        notation = Notation(measure, gap=usual.gap, decimals=decimals, mark=mark)
        if measure == "size":
            notation = _size_notation(notation, shapes)
        else:
            notation = _duration_notation(replace(notation, pair=self._pair(shapes, pair)), usual, shapes)
            notation = replace(notation, bands=self._duration_bands(notation))
        return notation.for_slurm() if notation.is_slurms else notation

    def values(self, notation: Notation) -> np.ndarray:
        """Seconds or bytes, and NaN for a cell that is not one."""
        values = np.full(len(self.texts), np.nan)
        texts, order = np.array(self.texts, object), np.argsort(self.codes, kind="stable")
        ends = np.bincount(self.codes, minlength=len(self.shapes)).cumsum()
        for shape, cells in zip(self.shapes, np.split(order, ends[:-1]), strict=False):
            if shape is None or (worths := _worths(shape, notation)) is None:
                continue
            width = len(shape.text)
            digits = texts[cells].astype(f"U{width}").view(np.int32).reshape(-1, width) - ord("0")
            # Whole worths first, so that the sum is exact wherever a float can hold it.
            whole = np.trunc(worths)
            found = np.rint(digits @ whole + digits @ (worths - whole))
            tens = [field.start for field in shape.fields if field.below_sixty]
            sound = (digits[:, tens] < 6).all(1)
            if shape.measure is None and notation.kind != "decimal size":
                sound &= found == 0  # Kubernetes means bytes by a bare number. Others mean many things.
            values[cells[sound]] = found[sound] / notation.ticks
        return values

    def _of(self, measure: str) -> list[Shape]:
        return [shape for shape in self.shapes if shape is not None and shape.measure == measure]

    def _cells(self, text: str) -> list[int]:
        codes = [code for code, shape in enumerate(self.shapes) if shape is not None and shape.text == text]
        return np.flatnonzero(self.codes == codes[0]).tolist() if codes else []

    def _unclear(self, what: str, shape: Shape) -> UnclearError:
        position = self._cells(shape.text)[0]
        return UnclearError(what, position, self.texts[position])

    def _mark(self, shapes: list[Shape], given: str | None) -> str:
        def proves(mark: str, shape: Shape) -> bool:
            other, numbers = "," if mark == "." else ".", shape.numbers()
            if shape.style != "units" and mark in "".join(numbers):
                return True
            return any(_split(number, mark) and not _split(number, other) for number in numbers)

        proven = [mark for mark in ".," if any(proves(mark, shape) for shape in shapes)]
        if len(proven) == 1:
            return proven[0]
        with_comma = [shape for shape in shapes if "," in "".join(shape.numbers())]
        with_point = [shape for shape in shapes if "." in "".join(shape.numbers())]
        # A `given` of "" says that a point may well separate thousands in this file.
        if not proven and not given and (unclear := with_comma or (with_point if given == "" else [])):
            raise self._unclear("mark", unclear[0])
        return given or "."

    def _pair(self, shapes: list[Shape], given: str | None) -> str | None:
        pairs = [shape for shape in shapes if shape.style == "pair"]
        # Slurm leaves out the hours of a short time, and never the seconds.
        has_days = any((shape.joint, shape.style) == (SLURM_DAYS, "h:mm:ss") for shape in shapes)
        if given is None and (has_days or any(shape.style == "m:ss" for shape in shapes)):
            return "m:ss"
        if given is None and pairs:
            raise self._unclear("pair", pairs[0])
        return given

    def _duration_bands(self, notation: Notation) -> tuple[tuple[float, float], ...]:
        """As fine as the cells are written: 345ms, 2.3s and 1m 23s have a step each."""
        finest = np.zeros(len(self.shapes), np.int64)
        for code, shape in enumerate(self.shapes):
            if shape is not None and shape.measure and (worths := _worths(shape, notation)) is not None:
                finest[code] = max(round(np.abs(worths[worths != 0]).min()), 1)
        overall = math.gcd(*finest.tolist()) or SECOND
        if overall >= SECOND or notation.style != "units":
            return ((0.0, float(overall)),)
        starts = (0, SECOND, MINUTE)
        band = np.searchsorted(starts[1:], np.abs(self.values(notation)) * SECOND, "right")
        steps = [math.gcd(*finest[np.unique(self.codes[band == each])].tolist()) for each in range(3)]
        steps = [math.gcd(step or overall, SECOND) for step in steps]
        return tuple(zip(map(float, starts), map(float, steps), strict=True))


def is_quantity(value: Any) -> bool:
    return isinstance(value, str | datetime.timedelta | np.timedelta64)


def read_quantity(value: Any, notation: Notation | None = None) -> float | None:
    """One duration or size, such as "15min" or "1Gi", read as labels in `notation` are. None if it is not."""
    if not isinstance(value, str):
        is_wanted = notation is None or notation.kind == "duration"
        return float(np.timedelta64(value, "us") / np.timedelta64(1, "s")) if is_wanted else None
    cell = Quantities([value.strip()])
    if (shape := cell.shapes[0]) is None:
        return None
    if notation is None:
        notation = Notation(shape.measure or "size", pair="m:ss")
    elif shape.style == "pair" and notation.pair is None:
        raise UnclearError("pair", 0, value)
    found = float(cell.values(replace(notation, mark="."))[0])
    return None if math.isnan(found) else found


def _shape(text: str) -> Shape | None:
    if len(text) > LONGEST:
        return None
    if text and not text.strip("0"):
        return Shape(text, None, "units", (Field(0, len(text), ""),))
    if found := _SIZE.fullmatch(text):
        return Shape(text, "size", "units", (Field(*found.span(1), found[3] or found[5]),), found[2] or "")
    if found := _CLOCK.fullmatch(text):
        return _clock_shape(found)
    if found := _DAYS_HOURS.fullmatch(text):
        days, hours = Field(*found.span(1), "d"), Field(*found.span(2), "h")
        return Shape(text, "duration", "h:mm", (days, hours), joint=SLURM_DAYS)
    if (found := _ISO.fullmatch(text)) and found.lastindex:
        fields = (Field(*found.span(group), unit) for group, unit in enumerate("dhms", 1) if found[group])
        return Shape(text, "duration", "iso", tuple(fields))
    parts = list(_PART.finditer(text))
    # Capitals alone are other things: 3D, 5M.
    sizes = [TIME_UNITS.get(part[3] if len(part[3]) < 3 else part[3].lower(), 0) for part in parts]
    descend = all(larger > smaller for larger, smaller in pairwise([*sizes, 0]))
    if parts and descend and "".join(part[0] for part in parts) == text:
        fields = (Field(*part.span(1), part[3]) for part in parts)
        return Shape(text, "duration", "units", tuple(fields), parts[0][2], parts[0][4])
    return None


def _clock_shape(found: re.Match[str]) -> Shape | None:
    days, joint, _, _, seconds, fraction = found.groups("")
    if fraction and days and not seconds:
        return None
    style = "h:mm:ss" if seconds else "m:ss" if fraction else "h:mm" if days else "pair"
    units = {"h:mm:ss": "hms", "m:ss": "ms", "h:mm": "hm", "pair": "hm"}[style]
    fields = [Field(*found.span(group), unit, group > 3) for group, unit in enumerate(units, 3)]
    fields[-1] = fields[-1]._replace(end=found.end())
    if days:
        fields.insert(0, Field(*found.span(1), "d"))
    if "day" in joint:
        joint = PYTHON_DAYS if "," in joint else PANDAS_DAYS
    return Shape(found[0], "duration", style, tuple(fields), joint=joint)


def _split(number: str, mark: str) -> tuple[str, str] | None:
    """What stands before and after the decimal `mark`, if the other one only separates thousands."""
    group = "," if mark == "." else r"\."
    found = re.fullmatch(rf"(0+|0{{1,3}}(?:{group}000)+)(?:[{mark}](0+))?", number)
    return None if found is None else (found[1], found[2] or "")


def _worths(shape: Shape, notation: Notation) -> np.ndarray | None:
    """What a 1 counts for at each place of `shape`, in microseconds or bytes. None if it cannot be read."""
    if shape.measure not in (None, notation.measure) or (shape.style == "pair" and notation.pair is None):
        return None
    worths = np.zeros(len(shape.text))
    for field, number in zip(shape.fields, shape.numbers(), strict=True):
        mark = notation.mark if shape.style == "units" else "," if "," in number else "."
        if (split := _split(number, mark)) is None:
            return None
        size = notation.size_of(field.unit) if field.unit else 1
        if shape.style == "pair" and notation.pair == "m:ss":
            size //= 60
        places = [place for place in range(field.start, field.end) if shape.text[place] == "0"]
        is_negative = shape.text[0] == "-" and (field.unit == "d" or "days" not in shape.joint)
        for power, place in enumerate(reversed(places)):
            worths[place] = (-size if is_negative else size) * 10**power / 10 ** len(split[1])
    return worths


def _spellings(notation: Notation, units: set[str]) -> tuple[str, ...]:
    """One for each size, ascending. The longest is the plural."""
    by_size = {notation.size_of(unit): unit for unit in sorted(units, key=lambda unit: (len(unit), unit))}
    return tuple(by_size[size] for size in sorted(by_size))


def _size_notation(notation: Notation, shapes: list[Shape]) -> Notation:
    units = {shape.fields[0].unit for shape in shapes}
    binary = {unit for unit in units if "i" in unit.lower()}
    # Slurm and Nextflow mean 1,024 by K and KB. Whoever writes Ki, or kB, means 1,000 by the others.
    if binary or units & {"k", "kB"}:
        notation = replace(notation, kind="decimal size")
    spellings = _spellings(notation, binary | (units & {"B"}) if binary else units)
    sizes = [notation.size_of(unit) for unit in spellings][: None if notation.decimals else 1]
    bands = tuple((float(size), max(size / 10**notation.decimals, 1.0)) for size in sizes)
    return replace(notation, units=spellings, bands=bands)


def _duration_notation(notation: Notation, usual: Shape, shapes: list[Shape]) -> Notation:
    if usual.style == "iso":
        return replace(notation, style="iso", gap="")
    if usual.style == "units":
        alike = [shape for shape in shapes if shape.style == "units"]
        units = _spellings(notation, {field.unit for shape in alike for field in shape.fields})
        joint = next((shape.joint for shape in alike if shape.fields[1:]), " ")
        return replace(notation, units=units, joint=joint)
    clocks = [shape for shape in shapes if shape.style not in ("units", "iso")]
    styles = {notation.pair if shape.style == "pair" else shape.style for shape in clocks}
    first_fields = (shape.numbers()[bool(shape.joint)] for shape in clocks)
    style = str(styles.pop()) if len(styles) == 1 else "h:mm:ss"
    joint = max(shape.joint for shape in clocks)
    pair = style if style in PAIRS and joint != SLURM_DAYS else notation.pair
    digits, decimals = min(2, *map(len, first_fields)), min(notation.decimals, 6)
    return replace(notation, style=style, pair=pair, joint=joint, digits=digits, decimals=decimals)
