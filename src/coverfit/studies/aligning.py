"""Tables in plain text."""

from __future__ import annotations

from collections.abc import Callable, Sequence


def aligned(table: Sequence[Sequence[str]], justify: Callable[[str, int], str]) -> list[str]:
    """One line for each row. The first column is flush left, and `justify` pads the others."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["   ".join([name.ljust(first), *map(justify, rest, widths)]).rstrip() for name, *rest in table]
