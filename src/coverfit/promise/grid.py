"""The values that a bound may take: rounding and limits.

On even steps a bound is rounded inward, and the offset makes up for it. Where steps differ on the scale of
raw bounds, no one offset could. There a bound moves outward to the next value.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from coverfit.errors import CoverfitError
from coverfit.promise.arguments import exact, is_listed, is_number
from coverfit.promise.arrays import NUMPY, Arrays
from coverfit.units.notation import Notation
from coverfit.units.quantities import EXAMPLES, is_quantity, read_quantity
from coverfit.wording import amount, in_full, setting

MOST_ALLOWED = 1_000
NO_LIMITS = (-math.inf, math.inf)


@dataclass(frozen=True)
class Grid:
    """`rounded` and `edge` are inverses: a value is rounded to cover a label once it reaches its edge."""

    step: float | None = None
    allowed: tuple[float, ...] = ()  # ascending, where `round_to` is a list
    limits: tuple[float, float] = NO_LIMITS
    notation: Notation | None = None  # how labels that are durations or sizes are written
    allowance: float = 0.0  # how far a value moves outward before it is rounded inward to a step
    unit: str = ""  # what a page calls the units of other labels
    _fraction: tuple[float, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        """The outermost allowed values are the limits."""
        object.__setattr__(self, "_fraction", tuple(map(float, exact(self.step or 1).as_integer_ratio())))
        if self.allowed:
            inside = [value for value in self.allowed if self.limits[0] <= value <= self.limits[1]]
            if len(inside) < 2:
                raise CoverfitError(
                    f"{setting('round_to')} must list at least two values within the limits, and has "
                    f"{len(inside)}. Add values, or widen {setting('limits')}."
                )
            object.__setattr__(self, "limits", (inside[0], inside[-1]))

    @classmethod
    def of(cls, round_to: Any, limits: Any) -> Grid:
        """From a user's arguments, before the labels are known."""
        return _checked(round_to, limits, None)

    @classmethod
    def for_labels(cls, notation: Notation | None, round_to: Any, limits: Any) -> Grid:
        """For labels in `notation`, or plain numbers. It decides what the user's "1G" or "12:30" means."""
        for name, given in (("round_to", round_to), ("limits", limits)):
            for value in given if is_listed(given) else [given]:
                _check_form(name, value, notation)
        return _checked(round_to, limits, notation)

    @property
    def is_free(self) -> bool:
        """Whether a bound may take any value within the limits."""
        return self.step is None and not self.allowed and self.notation is None

    def rounded(self, values: Any, sign: float, xp: Arrays = NUMPY) -> Any:
        """Upper ends (1), lower ends (-1), or the nearest values (0), without the limits."""
        if self.step is None:
            return self._next(values, sign, xp)
        if self.allowance:
            values = values + xp.constant(sign * self.allowance, values)
        return self._multiple(values, -sign, xp)

    def edge(self, labels: Any, sign: float) -> Any:
        """The innermost value whose rounded bound covers each label."""
        if self.step is None:
            return self._next(labels, -sign, NUMPY)
        return self._multiple(labels, sign, NUMPY) - sign * self.allowance

    def reaching(self, lowest: float, highest: float) -> Grid:
        """Without the limits that labels in this range overstep, so that any share of them can be covered."""
        low, high = self.limits
        limits = (low if lowest >= low else -math.inf, high if highest <= high else math.inf)
        outer = [label for label in (lowest, highest) if not low <= label <= high]
        return replace(self, limits=limits, allowed=self.allowed and tuple(sorted({*self.allowed, *outer})))

    def amount(self, value: float) -> str:
        """A distance or a bound in the labels' units, for a sentence."""
        if self.notation is not None:
            return self.notation.roughly(value)
        if self.unit in ("$", "£", "¥", "€"):
            return f"{'-' if value < 0 else ''}{self.unit}{amount(abs(value))}"
        return f"{amount(value)}{'' if self.unit == '%' else ' '}{self.unit}".rstrip()

    def limit(self, value: float) -> str:
        """A limit or an allowed value, for a message."""
        return in_full(value) if self.notation is None or math.isinf(value) else self.amount(value)

    def _multiple(self, values: Any, direction: float, xp: Arrays) -> Any:
        """The next multiple of the step upward (1), downward (-1), or the nearest (0)."""
        step, numerator, denominator = (
            xp.constant(each or 1, values) for each in (self.step, *self._fraction)
        )
        steps = xp.rint(values / step)
        # Dividing whole numbers gives the decimal itself: 3 / 10 is 0.3, and 3 * 0.1 is not.
        falls_short = direction * (values - steps * numerator / denominator) > 0
        return xp.where(falls_short, steps + direction, steps) * numerator / denominator

    def _next(self, values: Any, direction: float, xp: Arrays) -> Any:
        """The first allowed or writable value strictly above (1) or below (-1), or the nearest (0)."""
        if not self.allowed:
            return values if self.notation is None else self.notation.snap(values, direction, strictly=True)
        # One more value at each end, which the limits cut off. A positive one stays so, for its logarithm.
        first, last = self.allowed[0], self.allowed[-1]
        ladder = (first / 2 if first > 0 else 2 * first - 1, *self.allowed, last + (abs(last) or 1))
        found = xp.constant(ladder[0], values)
        for below, above in pairwise(ladder):
            edge = xp.constant(
                above if direction < 0 else below if direction else below / 2 + above / 2, values
            )
            found = xp.where(
                values > edge if direction < 0 else values >= edge, xp.constant(above, values), found
            )
        return found


def plain_values(given: Any) -> Any:
    """`round_to` or `limits` as JSON values that mean the same."""
    if is_listed(given):
        return [plain_values(value) for value in given]
    return f"{read_quantity(given):.6f}s" if is_quantity(given) and not isinstance(given, str) else given


def _check_form(name: str, value: Any, notation: Notation | None) -> None:
    if notation is None and is_quantity(value):
        raise CoverfitError(
            f"{setting(name)} has {value!r}, but the labels are plain numbers. Give a number in their units."
        )
    if notation is None or value is None or (is_number(value) and value in (0, *NO_LIMITS)):
        return
    if not is_quantity(value) or read_quantity(value, notation) is None:
        raise CoverfitError(
            f"The labels are {notation.measure}s, so {setting(name)} takes {EXAMPLES[notation.measure]}; got "
            f"{value!r}."
        )


def _read(value: Any, notation: Notation | None) -> Any:
    """A duration or size as a number. Anything else stays as it is."""
    number = read_quantity(value, notation) if is_quantity(value) else None
    return value if number is None else number


def _checked(round_to: Any, limits: Any, notation: Notation | None) -> Grid:
    if is_listed(round_to):
        allowed = [_read(value, notation) for value in round_to]
        if not 2 <= len(allowed) <= MOST_ALLOWED or not all(
            is_number(value) and math.isfinite(value) for value in allowed
        ):
            raise CoverfitError(
                f"As a list, {setting('round_to')} must have 2 to {MOST_ALLOWED:,} finite values, such as 2, "
                f"8 and 16; got {round_to!r:.200}."
            )
        ladder = tuple(sorted({float(exact(value)) for value in allowed}))
        return Grid(None, ladder, _limits(limits, None, notation), notation)
    step = _read(round_to, notation)
    if step is not None and not (is_number(step) and 0 < step < math.inf):
        raise CoverfitError(
            f"{setting('round_to')} must be a positive number, such as 1 or 0.1, a duration or size, such as "
            f"15min or 1Gi, or a list of allowed values; got {round_to!r}."
        )
    return Grid(step and float(exact(step)), (), _limits(limits, step, notation), notation)


def _limits(limits: Any, round_to: float | None, notation: Notation | None) -> tuple[float, float]:
    if limits is None:
        return NO_LIMITS
    ends = [_read(end, notation) for end in limits] if is_listed(limits) else []
    if len(ends) == 2:
        low, high = (open_end if end is None else end for end, open_end in zip(ends, NO_LIMITS, strict=True))
    if len(ends) != 2 or not (is_number(low) and is_number(high) and low < high):
        raise CoverfitError(
            f"{setting('limits')} must be 'auto', None or (low, high) with low below high; got {limits!r}. "
            "Write None for an open end."
        )
    if round_to is not None:
        step = exact(round_to)
        low = low if math.isinf(low) else math.ceil(exact(low) / step) * step
        high = high if math.isinf(high) else math.floor(exact(high) / step) * step
        if low > high:
            raise CoverfitError(
                f"No multiple of {setting('round_to', round_to)} lies within {setting('limits', limits)}. "
                "Widen them."
            )
    return float(low), float(high)
