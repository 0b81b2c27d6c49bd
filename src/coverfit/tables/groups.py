"""The groups within which a promise holds: the values of each `by` column, and each row's among them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.tables.table import Table, require_columns

MOST_GROUPS = 200_000  # per column
MISSING_GROUP = "(missing)"


@dataclass(frozen=True)
class Groups:
    by: tuple[str, ...]
    names: tuple[tuple[str, ...], ...]  # per column: numbers in their order, then text, then missing

    @classmethod
    def fit(cls, table: Table, by: tuple[str, ...]) -> Groups:
        require_columns(table.names, by)
        return cls.of({column: table.column(column).counts() for column in by})

    @classmethod
    def of(cls, values: Mapping[str, Collection[str | None]]) -> Groups:
        for column, found in values.items():
            check_group_limit(column, len(found))
        names = ({value or MISSING_GROUP for value in found} for found in values.values())
        return cls(tuple(values), tuple(tuple(sorted(each, key=_place)) for each in names))

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.names))

    @cached_property
    def code_of(self) -> list[dict[str | None, int]]:
        known: list[dict[Any, int]] = [
            {name: code for code, name in enumerate(names)} for names in self.names
        ]
        return [{**dict.fromkeys([None, ""], codes.get(MISSING_GROUP, -1)), **codes} for codes in known]

    def codes(self, table: Table) -> np.ndarray:
        """Positions in `names`, of shape `(rows, columns)`; -1 for a group not seen in fitting."""
        codes = np.empty((len(table), len(self.by)), np.int64)
        for position, (name, code_of) in enumerate(zip(self.by, self.code_of, strict=True)):
            codes[:, position] = table.column(name).codes(code_of, -1, np.int64)
        return codes


def check_group_limit(column: str, groups: int) -> None:
    if groups > MOST_GROUPS:
        raise CoverfitError(
            f"Column {column!r} has {groups:,} different values, and the limit for groups is "
            f"{MOST_GROUPS:,}. Group by a coarser column."
        )


def _place(name: str) -> tuple[bool, float, str]:
    try:
        number = float(name)
    except ValueError:
        number = math.inf
    return name == MISSING_GROUP, math.inf if math.isnan(number) else number, name
