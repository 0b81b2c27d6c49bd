"""What kind of value a user has given for a parameter."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np


def exact(number: float) -> Fraction:
    """The decimal that the user typed: `0.68 * 75` is then 51, where floats give a little more."""
    return Fraction(str(number))


def is_listed(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def as_list(value: Any) -> list[Any]:
    """None, one value or several."""
    return [] if value is None else list(value) if is_listed(value) else [value]


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def is_word(value: Any, word: str) -> bool:
    """As `value == word`, for a value that may be an array."""
    return isinstance(value, str) and value == word
