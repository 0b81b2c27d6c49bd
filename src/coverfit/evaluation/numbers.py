"""Numbers as people read them."""

from __future__ import annotations

import math

import numpy as np


def amount(value: float) -> str:
    """About three significant digits, and powers of ten only for the very large and the very small."""
    if value == 0 or not math.isfinite(value) or not 1e-4 <= abs(value) < 1e12:
        return f"{value:.3g}"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def in_full(value: float) -> str:
    """Every digit that tells `value` from its neighbours."""
    return (
        f"{value:g}" if float(f"{value:g}") == value and abs(value) < 1e6 else repr(value).removesuffix(".0")
    )


def share_text(share: float, detail: float | None = None) -> str:
    """A measured share, with enough decimals to show a difference of `detail`.

    By default that is its distance from 0 or 1, so that only all rows read as 100%.
    """
    if not 0 < share < 1:
        return f"{share:.0%}"
    decimals = 1 - math.floor(math.log10(100 * (detail or min(share, 1 - share))))
    return f"{share:.{min(max(decimals, 1), 6)}%}"


def round_cuts(values: np.ndarray, pieces: int) -> np.ndarray:
    """Round numbers that cut finite `values` into about `pieces` equal parts. Each cut opens a part."""
    lowest, highest = values.min(), values.max()
    cuts = np.quantile(values, np.arange(1, pieces) / pieces, method="higher")
    if (cuts == lowest).any() and lowest < highest:
        # So many rows share the lowest value that they make a part of their own.
        cuts = np.r_[cuts, values[values > lowest].min()]
    cuts = np.unique(cuts[cuts > lowest])
    gaps = np.diff(np.r_[lowest, cuts, np.inf])
    gaps = np.minimum(gaps[:-1], gaps[1:])
    # Rounding down by less than the gaps keeps the cuts apart, and equal values on the side they were.
    rounded = [_round_down(float(cut), float(gap) / 2) for cut, gap in zip(cuts, gaps, strict=True)]
    return np.array(rounded, float)


def _round_down(value: float, slack: float) -> float:
    if not 1e-300 < slack < 1e300:
        return value
    decimals = -math.floor(math.log10(slack))
    nearest = round(value, decimals)
    return nearest if nearest <= value else round(nearest - 10.0**-decimals, decimals)
