"""What a row needs when it lacks a value that all fitted rows had. Held-out rows show that, once blanked."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import narwhals as nw
import numpy as np

from coverfit.adjustments.unlike_rows import Gaps
from coverfit.errors import CoverfitError
from coverfit.frames.observed import Observed
from coverfit.frames.series import as_array, is_sparse
from coverfit.frames.tables import Given
from coverfit.model.model import Model
from coverfit.model.predictor import Predictor
from coverfit.promise.bounds import needs
from coverfit.promise.order import quantile, spread_of
from coverfit.promise.ranks import rows_needed
from coverfit.tables.encoding import FittedColumn
from coverfit.tables.sparse import SparseTable
from coverfit.tables.table import Column, Table

UNSEEN = "\0"  # a category that no table has
MOST_RARE_SHARE = 0.2  # with more, rare values are ordinary rows, which the count already includes
MOST_BLOCKS = 24  # of columns that are blanked by themselves
USUAL_ROWS = 500
MOST_INFLATION = 0.15  # more would loosen the rows in which such a column is merely missing

Held = Sequence[tuple[Model, Observed]]  # rows, each with a model that has not learned from them


def gaps_of(held: Held, given: Table) -> Gaps | None:
    """Blank each column that had no gaps among the `given` rows, and see how much more the held rows need."""
    encoder, promise = held[0][0].encoder, held[0][0].promise
    columns = [column.name for column in encoder.fitted if _had_no_gaps(column, given)]
    if not columns:
        return None
    total, wanted = sum(len(rows) for _, rows in held), max(USUAL_ROWS, 10 * rows_needed(promise))
    held = [(model, rows[np.arange(0, len(rows), max(total // wanted, 1))]) for model, rows in held]
    rows = Observed.joined([rows for _, rows in held])
    plain = promise.unrounded()

    def measured(blanked: Sequence[str]) -> np.ndarray:
        """Each share's offset, and last the errors' spread."""
        raw = np.concatenate(
            [model.raw(_blanked(part.table, blanked, model.predictor)) for model, part in held]
        )
        levels = np.minimum(np.array(held[0][0].shares) * (1 + 1 / len(raw)), 1)
        found = [needs(plain, raw[:, :, share], rows.labels) for share in range(len(levels))]
        offsets = [
            quantile(each, level, None, rows.weights)[0] for each, level in zip(found, levels, strict=True)
        ]
        return np.r_[offsets, spread_of(found[0])]

    usual = measured(())

    def extra(blanked: Sequence[str]) -> np.ndarray:
        with suppress(CoverfitError):  # a regressor that refuses such rows here will in prediction too
            # Where a limit alone keeps the share, the offset is minus infinity.
            found = measured(blanked)
            return np.subtract(found, usual, out=np.zeros_like(usual), where=found > usual)
        return np.zeros_like(usual)

    places = np.array_split(np.arange(len(columns)), min(len(columns), MOST_BLOCKS))
    blocks = [[columns[place] for place in block] for block in places]
    # A few fitted categories understate how much new ones differ, about as Student's law says.
    known = [max(len(encoder.column(name).values or ()) for name in block) for block in blocks]
    inflation = [1 + min(3 / count, MOST_INFLATION) if count else 1.0 for count in known]
    alone = np.array([factor * extra(block) for factor, block in zip(inflation, blocks, strict=True)])
    order = np.argsort(alone[:, -2], kind="stable")
    blocks, alone = [blocks[place] for place in order], alone[order]
    # Several gaps cost no more than the worst of them together with all that do less harm.
    together, size = np.empty_like(alone), len(blocks)
    for step in (1, 1, 2, 4, 8, 16):
        if size > 0:
            together[:size] = extra(list(chain(*blocks[:size]))) if size > 1 else alone[0]
        size -= step
    sizes = list(map(len, blocks))
    together = np.maximum.accumulate(np.maximum(together, alone))
    alone, together = np.repeat(alone, sizes, 0), np.repeat(together, sizes, 0)
    stretches = 1 + np.column_stack([alone[:, -1], together[:, -1]]) / (usual[-1] or np.inf)
    return Gaps(tuple(chain(*blocks)), alone[:, :-1], together[:, :-1], stretches)


def _had_no_gaps(column: FittedColumn, given: Table) -> bool:
    if column.values is not None:
        return column.rare_share < MOST_RARE_SHARE
    return bool(column.parts) and not given.column(column.name).missing.any()


def _blanked(table: Table, names: Sequence[str], predictor: Predictor) -> Table:
    def blank(name: str) -> Column:
        if predictor.encoder.column(name).values is None:
            return Column.empty(name, len(table))
        return Column(name, "text", np.zeros(len(table), np.int32), [UNSEEN])

    blanked = replace(table, columns=table.columns | {name: blank(name) for name in names})
    if not names or getattr(predictor.own, "scaler", True) is not None:
        return blanked
    # A user's regressor reads the rows in their own form.
    data, order, rows = table.source
    kept: Any = slice(None) if table.positions is None else table.positions
    places = [order.index(name) for name in names]
    if is_sparse(data):
        data = data[kept].tolil()
        data[:, places] = np.nan
        return SparseTable.of_matrix(data.tocsr(), order, Given(data.tocsr(), order, rows))
    if isinstance(data, np.ndarray):
        with_nan = np.result_type(data.dtype, np.float32) if data.dtype.kind in "biuf" else object
        data = data[kept].astype(with_nan)
        data[:, places] = np.nan
    elif isinstance(data, dict):
        data = {
            key: [None] * len(table) if name in names else as_array(data[key], name)[kept]
            for name, key in zip(order, data, strict=True)
        }
    else:
        # Unlike a literal, this keeps each column's type, and its library's own mark for a missing value.
        missing = [nw.when(column.is_null()).then(column) for column in map(nw.nth, places)]
        data = nw.from_native(data)[kept, :].with_columns(missing).to_native()
    return replace(blanked, source=Given(data, order, rows), positions=None)
