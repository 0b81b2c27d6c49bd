"""The interface of an adjustment, and the rows as it sees them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Self

import numpy as np

from coverfit.graphs.graph import Graph
from coverfit.promise.bounds import widened
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.dates import as_floats, on_clock
from coverfit.tables.encoding import Encoder
from coverfit.tables.sparse import WHOLE_ROW, whole_rows
from coverfit.tables.table import Table
from coverfit.threads import in_pieces

NOTABLE = 0.05  # the stretch, less 1, from which a row is said to have got room


class Adjustment:
    """A step between the graph and the offset. `predict`, `export` and `explain` walk a model's in order.

    An export traces `moved`, `stretch` and `refused`, so `graphs/tracing.py` has rules for them.
    """

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns that an export needs for it."""
        return ()

    @property
    def traits(self) -> tuple[str, ...]:
        """The columns that it judges only together, so that a mix of two rows would pass for a new one."""
        return ()

    def moved(self, raw: np.ndarray, rows: Inputs) -> np.ndarray:
        """Raw bounds `(rows, ends, shares)` after this step."""
        return raw

    def stretch(self, rows: Inputs) -> Any:
        """`(rows,)`: by what factor the rows' errors are larger than usual. Other shares follow that."""
        return None

    def refused(self, rows: Inputs) -> np.ndarray | None:
        """A mask for the rows that cannot be promised anything. `predict` raises, and an export gives NaN."""
        return None

    def refusal(self, row: int) -> str:
        raise NotImplementedError

    def reasons(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray, str]]:
        """Why it moved some rows, for a warning: the column, a mask, and what those rows have."""
        return iter(())

    def words(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray]]:
        """For `diagnose`: a word, and by how much it stretches each row's errors, less 1."""
        return iter(())

    def after(self, promise: Promise, outcomes: Rows) -> Self:
        """Itself, once it has learned from rows with the raw bounds that it was given."""
        return self


class Room(Adjustment):
    """Widens the rows that differ from the fitted ones in one way, by what held-out rows needed for that."""

    word: str

    def room(self, rows: Inputs) -> Any:
        """`(rows, shares + 1)`: what each share's ends move outward, and last the stretch less 1.

        None if no row gets any.
        """
        raise NotImplementedError

    def moved(self, raw: np.ndarray, rows: Inputs) -> np.ndarray:
        room = rows.room(self)
        return raw if room is None else widened(rows.signs, raw, room[:, :-1])

    def stretch(self, rows: Inputs) -> Any:
        room = rows.room(self)
        return None if room is None else 1 + room[:, -1]

    def words(self, rows: Inputs) -> Iterator[tuple[str, np.ndarray]]:
        if (room := rows.room(self)) is not None:
            yield self.word, room[:, -1]


@dataclass(frozen=True)
class Widest(Room):
    """One difference often shows in several ways, as a new ID does. So a row gets the largest room."""

    parts: tuple[Room, ...]

    def room(self, rows: Inputs) -> Any:
        found = [room for room in map(rows.room, self.parts) if room is not None]
        return reduce(np.maximum, found) if found else None


@dataclass
class Inputs:
    """The rows of a table. An export has a subclass whose arrays are traced."""

    signs: tuple[float, ...]
    encoder: Encoder
    groups: Any  # (rows, `by` columns) codes; None without groups
    table: Any
    _columns: dict[str, Any] = field(default_factory=dict)
    _rooms: dict[int, tuple[Room, Any]] = field(default_factory=dict)

    def column(self, name: str) -> np.ndarray:
        """As float64: numbers, seconds on the column's clock, or category codes."""
        if name not in self._columns:
            self._columns[name] = plain_values(self.encoder, self.table, name)
        return self._columns[name]

    def room(self, source: Room) -> Any:
        if id(source) not in self._rooms:
            self._rooms[id(source)] = source, source.room(self)
        return self._rooms[id(source)][1]

    def run(self, graph: Graph) -> np.ndarray:
        return graph(self.encoder.transform(self.table))

    def in_pieces(self, function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
        """For a function of single rows that takes much memory for each."""
        return in_pieces(lambda rows: function(values[rows]), len(values), 256)

    def is_in(self, values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
        return np.r_[ascending, np.nan][np.searchsorted(ascending, values)] == values

    def may_have(self, mask: np.ndarray) -> bool:
        """False only if no row is marked, so that work for those can be skipped."""
        return bool(mask.any())


def plain_values(encoder: Encoder, table: Table, name: str) -> np.ndarray:
    """A column as an exported file takes it: numbers, or seconds on its clock. Categories come as codes."""
    if name == WHOLE_ROW:
        return whole_rows(table, encoder.columns)
    given = table.column(name)
    if not encoder.reads(name):
        return given.floats()
    fitted = encoder.column(name)
    if fitted.values is not None:
        return fitted.codes(given).astype(np.float64)
    if fitted.kind == "date":
        column = fitted.dates(given)
        return as_floats(on_clock(column.values, column.zone)) / 1e6
    return given.as_kind(fitted.kind).floats()
