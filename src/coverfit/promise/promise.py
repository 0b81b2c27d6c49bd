"""What is promised: the shares, the side, the rows it holds on, and the values a bound may take."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError, check_choice
from coverfit.records import UNSAVED
from coverfit.units.notation import Notation
from coverfit.units.quantities import EXAMPLES, is_quantity, read_quantity
from coverfit.wording import amount, in_full, setting

DEFAULT_COVER = 0.9
MOST_SHARES = 99
MOST_ALLOWED = 1_000
NO_LIMITS = (-math.inf, math.inf)
SIGNS = {"upper": (1.0,), "lower": (-1.0,), "both": (-1.0, 1.0)}


@dataclass(frozen=True)
class Promise:
    """A checked promise. Build one from a user's arguments with `Promise.of`.

    Bounds travel as arrays of shape `(rows, ends, shares)`: one end for a bound, lower and upper for an
    interval, and the shares in ascending order.
    """

    shares: tuple[float, ...] = (DEFAULT_COVER,)  # ascending; empty when `count` is given
    count: int | None = None
    side: str = "upper"
    holds_on: str = "new"
    confidence: float | None = None
    by: tuple[str, ...] = ()
    round_to: float | None = None
    limits: tuple[float, float] = NO_LIMITS
    logarithmic: bool = False  # raw bounds and offsets are logarithms
    inward: bool = False  # logarithmic bounds are rounded inward, as a model of format 1 was counted
    weighted: bool = False  # the shares are of the rows' weight
    knee: float | None = None  # raw bounds are `asinh(bound / knee)`, so offsets grow with bounds above it
    allowed: tuple[float, ...] = ()  # ascending, where `round_to` is a list
    notation: Notation | None = None  # how labels that are durations or sizes are written
    unit: str = field(default="", metadata=UNSAVED)  # what a page calls the units of other labels

    def __post_init__(self) -> None:
        """The outermost allowed values are the limits."""
        if self.allowed:
            inside = [value for value in self.allowed if self.limits[0] <= value <= self.limits[1]]
            if len(inside) < 2:
                raise CoverfitError(
                    f"{setting('round_to')} must list at least two values within the limits, and has "
                    f"{len(inside)}. Add values, or widen {setting('limits')}."
                )
            object.__setattr__(self, "limits", (inside[0], inside[-1]))

    @classmethod
    def of(
        cls,
        cover: Any = None,
        count: Any = None,
        side: Any = "upper",
        holds_on: Any = "new",
        confidence: Any = None,
        by: tuple[str, ...] = (),
        round_to: Any = None,
        limits: Any = None,
        logarithmic: bool = False,
    ) -> Promise:
        """Check each argument and refuse the combinations that have no meaning."""
        check_choice("side", side, SIGNS)
        check_choice("holds_on", holds_on, ("new", "training"))
        if count is not None:
            _check_count(count, cover, holds_on, by)
        if confidence is not None and holds_on == "training":
            raise CoverfitError(
                f"{setting('confidence')} has no meaning with {setting('holds_on', 'training')}, where the "
                f"count is exact. Drop confidence, or use {setting('holds_on', 'new')}."
            )
        return cls(
            shares=() if count is not None else tuple(sorted(listed_shares(cover))),
            count=None if count is None else int(count),
            side=side,
            holds_on=holds_on,
            confidence=None if confidence is None else _share(setting("confidence"), confidence),
            by=by,
            logarithmic=logarithmic,
            **_values(round_to, limits, None),
        )

    def for_labels(self, notation: Notation | None, round_to: Any, limits: Any) -> Promise:
        """For labels in `notation`, or plain numbers. It decides what the user's "1G" or "12:30" means."""
        for name, given in (("round_to", round_to), ("limits", limits)):
            for value in given if is_listed(given) else [given]:
                _check_form(name, value, notation)
        return replace(self, notation=notation, **_values(round_to, limits, notation))

    def unrounded(self) -> Promise:
        """With bounds that may take any value."""
        return replace(self, round_to=None, allowed=(), notation=None, limits=NO_LIMITS)

    def reaching(self, lowest: float, highest: float) -> Promise:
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

    @property
    def signs(self) -> tuple[float, ...]:
        """The direction in which a growing offset moves each end."""
        return SIGNS[self.side]

    @property
    def shape(self) -> tuple[int, int]:
        """The `(ends, shares)` of one row's bounds."""
        return len(self.signs), max(len(self.shares), 1)

    def check_weights(self, *, equal: bool) -> None:
        """Refuse weights where they have no meaning."""
        if self.count is not None:
            raise CoverfitError(
                f"{setting('count')} is a number of rows, so it cannot be weighted. Use cover instead."
            )
        if self.confidence is not None and not equal:
            raise CoverfitError(
                f"{setting('confidence')} needs rows of equal weight, since its binomial law counts rows. "
                f"Drop confidence or {setting('sample_weight')}."
            )

    def check_labels(self, lowest: float) -> None:
        if self.logarithmic and lowest <= 0:
            raise CoverfitError(
                f"{setting('loss', 'relative')} divides by the label, so labels must be positive; one is "
                f"{lowest:g}. Drop such rows, or use {setting('loss', 'absolute')}."
            )

    def shares_among(self, rows: int) -> tuple[float, ...]:
        """The shares to train for: a count becomes its share of `rows`."""
        if self.count is None:
            return self.shares
        if self.count > rows:
            raise CoverfitError(
                f"{setting('count')} must be between 1 and the number of rows, {rows}; got {self.count}."
            )
        # Half a row less still rounds up to the count, and keeps the share strictly below 1.
        return ((self.count - 0.5) / rows,)


def exact(number: float) -> Fraction:
    """The decimal that the user typed: `0.68 * 75` is then 51, where floats give a little more."""
    return Fraction(str(number))


def is_listed(cover: Any) -> bool:
    """Whether `cover` is a list of shares, so that bounds get a last axis over them."""
    return isinstance(cover, Iterable) and not isinstance(cover, str) and getattr(cover, "ndim", 1) > 0


def listed_shares(cover: Any, *, repeats: bool = False, name: str = "") -> list[float]:
    """The checked shares, in the user's order. They may repeat when each belongs to a label of its own."""
    if cover is None:
        return [DEFAULT_COVER]
    name = name or setting("cover")
    shares = [_share(name, share) for share in (cover if is_listed(cover) else [cover])]
    if not shares or not (repeats or len(set(shares)) == len(shares) <= MOST_SHARES):
        raise CoverfitError(f"{name} must list 1 to {MOST_SHARES} shares, none of them twice; got {cover!r}.")
    return shares


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)


def _share(name: str, value: Any) -> float:
    if _is_number(value) and 0 < value < 1:
        # Through text, so that a float32 0.9 means 0.9.
        return float(exact(value))
    remedy = ""
    if _is_number(value) and 1 < value < 100:
        remedy = f" For {value:g}%, write {float(exact(value) / 100)}."
    elif _is_number(value) and value == 1 and name == setting("cover"):
        remedy = f" To cover every given row, use {setting('count')} with {setting('holds_on', 'training')}."
    raise CoverfitError(f"{name} must be a number strictly between 0 and 1; got {value!r}.{remedy}")


def _check_count(count: Any, cover: Any, holds_on: str, by: tuple[str, ...]) -> None:
    if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 1:
        raise CoverfitError(
            f"{setting('count')} must be a whole number between 1 and the number of rows; got {count!r}."
        )
    if cover is not None:
        raise CoverfitError("cover and count both say how many rows to cover. Give one of them.")
    if by:
        raise CoverfitError(
            f"{setting('count')} is one number for all rows, so it cannot hold by group. Use cover instead."
        )
    if holds_on != "training":
        raise CoverfitError(
            f"{setting('count')} is a number of the given rows, so it needs "
            f"{setting('holds_on', 'training')}. For a promise about new rows, use cover."
        )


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
    if notation is None or value is None or (_is_number(value) and value in (0, *NO_LIMITS)):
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


def _values(round_to: Any, limits: Any, notation: Notation | None) -> dict[str, Any]:
    """The fields of a promise that say which values a bound may take."""
    if is_listed(round_to):
        allowed = [_read(value, notation) for value in round_to]
        if not 2 <= len(allowed) <= MOST_ALLOWED or not all(
            _is_number(value) and math.isfinite(value) for value in allowed
        ):
            raise CoverfitError(
                f"As a list, {setting('round_to')} must have 2 to {MOST_ALLOWED:,} finite values, such as 2, "
                f"8 and 16; got {round_to!r:.200}."
            )
        ladder = tuple(sorted({float(exact(value)) for value in allowed}))
        return {"allowed": ladder, "limits": _limits(limits, None, notation)}
    step = _read(round_to, notation)
    if step is not None and not (_is_number(step) and 0 < step < math.inf):
        raise CoverfitError(
            f"{setting('round_to')} must be a positive number, such as 1 or 0.1, a duration or size, such as "
            f"15min or 1Gi, or a list of allowed values; got {round_to!r}."
        )
    return {"round_to": step and float(exact(step)), "limits": _limits(limits, step, notation)}


def _limits(limits: Any, round_to: float | None, notation: Notation | None) -> tuple[float, float]:
    if limits is None:
        return NO_LIMITS
    ends = [_read(end, notation) for end in limits] if is_listed(limits) else []
    if len(ends) == 2:
        low, high = (open_end if end is None else end for end, open_end in zip(ends, NO_LIMITS, strict=True))
    if len(ends) != 2 or not (_is_number(low) and _is_number(high) and low < high):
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
