"""A wide sparse matrix as a table."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from coverfit.tables.hashing import hashed, number_bits
from coverfit.tables.table import Column, Table, require_columns

MOST_DENSE = 200  # a narrower matrix is an ordinary table
FULLEST = 20
WHOLE_ROW = "the whole row"  # a column of hashes, by which equal rows are found


@dataclass(frozen=True)
class SparseTable(Table):
    """`columns` holds only the fullest few, and `WHOLE_ROW`. `column` makes any other dense when asked."""

    matrix: Any = None  # SciPy's, compressed by row
    places: dict[str, int] = field(default_factory=dict)  # of every column, in order

    @classmethod
    def of_matrix(cls, matrix: Any, names: Sequence[str], source: Any = None) -> Table:
        places = {name: place for place, name in enumerate(names)}
        table = cls({}, matrix.shape[0], source, None, matrix, places)
        if len(names) <= MOST_DENSE:
            return Table.of([table.column(name) for name in names], source)
        fullest = np.argsort(-np.bincount(matrix.indices, minlength=len(names)), kind="stable")[:FULLEST]
        shown = [table.column(names[place]) for place in sorted(fullest)]
        shown.append(Column(WHOLE_ROW, "number", whole_rows(table, names)))
        return replace(table, columns={column.name: column for column in shown})

    @property
    def names(self) -> list[str]:
        return list(self.places)

    def column(self, name: str) -> Column:
        if name in self.columns:
            return self.columns[name]
        if name not in self.places:
            require_columns(self.names, [name])
        matrix, values = self._by_column, np.zeros(self.rows)
        stored = slice(*matrix.indptr[self.places[name] : self.places[name] + 2])
        values[matrix.indices[stored]] = matrix.data[stored]
        return Column.of(name, "number", values)

    def __getitem__(self, rows: np.ndarray | slice) -> Table:
        few = super().__getitem__(rows)
        return SparseTable(few.columns, few.rows, few.source, few.positions, self.matrix[rows], self.places)

    def followed_by(self, others: Sequence[Table]) -> Table:
        from scipy.sparse import vstack

        if not all(isinstance(other, SparseTable) for other in others):
            return super().followed_by(others)
        parts: list[Any] = [self, *others]
        return self.of_matrix(vstack([part.matrix for part in parts], "csr"), self.names)

    def without(self, names: Collection[str]) -> Table:
        """The columns keep their places, and hold only zeros."""
        if not names:
            return self
        matrix = self.matrix.copy()
        matrix.data[np.isin(matrix.indices, [self.places[name] for name in names if name in self.places])] = 0
        matrix.eliminate_zeros()
        return replace(self.of_matrix(matrix, self.names, self.source), positions=self.positions)

    def finite(self) -> Any:
        """The matrix, with 0 for each missing or infinite value."""
        if np.isfinite(self.matrix.data).all():
            return self.matrix
        matrix = self.matrix.copy()
        matrix.data = np.nan_to_num(matrix.data, posinf=0, neginf=0)
        return matrix

    @cached_property
    def _by_column(self) -> Any:
        return self.matrix.tocsc()


def whole_rows(table: Table, names: Sequence[str]) -> np.ndarray:
    """A whole number for each row, which is the same be the table sparse or dense."""

    def marks(places: Any, values: np.ndarray) -> np.ndarray:
        bits = hashed([np.asarray(places, np.uint64), number_bits(values)]) >> np.uint64(28)
        return np.where(values == 0, 0.0, bits)

    if isinstance(table, SparseTable):
        matrix = table.matrix
        rows = np.repeat(np.arange(len(table)), np.diff(matrix.indptr))
        return np.bincount(rows, marks(matrix.indices, matrix.data), len(table))
    total = np.zeros(len(table))
    for place, name in enumerate(names):
        total += marks([place], table.column(name).as_kind("number").floats())
    return total
