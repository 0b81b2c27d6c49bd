"""Shares, amounts, lists, tables and the names of settings, as people read them."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

MOST_NAMES = 8


def as_keyword(name: str, value: Any) -> str:
    return name if value is ... else f"{name}={value!r}"


# How the caller writes a setting. The command line puts its own spelling here.
SPELLING: ContextVar[Callable[[str, Any], str]] = ContextVar("spelling", default=as_keyword)


def setting(name: str, value: Any = ...) -> str:
    """A parameter in a message: `holds_on='new'` in Python, and `--holds-on new` in a command."""
    return SPELLING.get()(name, value)


# For each argument that a command has read from a file: its name, and the rows' numbers in a spreadsheet.
FILE_ROWS: ContextVar[Mapping[str, tuple[str, Any]]] = ContextVar("file rows")


def row_names(positions: Iterable[Any], source: str = "X") -> str:
    """Rows of the argument `source`, to open a sentence: 'Rows 3 and 9 of sales.csv'."""
    file, numbers = FILE_ROWS.get({}).get(source, ("", ()))
    names = list(dict.fromkeys(str(numbers[int(each)] if file else each) for each in positions))
    where = f"of {file}" if file else f"of {source} " * (source != "X") + "(counting from 0)"
    return f"{'Rows' if names[1:] else 'Row'} {join(names)} {where}"


def percent(share: float) -> str:
    """A share as its exact percentage: 0.9 gives '90%', and 0.995 gives '99.5%'."""
    return f"{share * 100:.10g}%"


def share_text(share: float, detail: float | None = None) -> str:
    """A measured share, with enough decimals to show a difference of `detail`.

    By default that is its distance from 0 or 1, so that only all rows read as 100%.
    """
    if not 0 < share < 1:
        return f"{share:.0%}"
    decimals = 1 - math.floor(math.log10(100 * (detail or min(share, 1 - share))))
    return f"{share:.{min(max(decimals, 1), 6)}%}"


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


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def join(names: Sequence[str], last: str = "and") -> str:
    """'a, b and c', cut short when there are many."""
    if len(names) > MOST_NAMES:
        names = [*names[: MOST_NAMES - 1], f"{len(names) - MOST_NAMES + 1:,} more"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {last} {names[-1]}"


def listed(names: Sequence[str], most: int = 20) -> str:
    """Names in quotes, as a user would have to type them."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def suggestion(name: str, present: Sequence[str]) -> str:
    """A sentence that offers the nearest name, or else lists the names."""
    folded = {other.casefold(): other for other in present}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.7)
    return f"Did you mean {folded[close[0]]!r}?" if close else f"Its columns are {listed(present)}."


def text_table(table: Sequence[Sequence[str]], justify: Callable[[str, int], str]) -> list[str]:
    """One line for each row. The first column is flush left, and `justify` pads the others."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["   ".join([name.ljust(first), *map(justify, rest, widths)]).rstrip() for name, *rest in table]
