"""What a row needs when it lacks a value that all fitted rows had. Held-out rows show that, once blanked."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from coverfit.adjustments.unlike_rows import Gaps
from coverfit.errors import CoverfitError
from coverfit.frames.observed import Observed
from coverfit.frames.series import as_array, is_from, is_sparse
from coverfit.frames.tables import Given
from coverfit.model.model import Model
from coverfit.model.predictor import Predictor
from coverfit.promise.bounds import needs
from coverfit.promise.order import quantile
from coverfit.promise.ranks import rows_needed
from coverfit.tables.sparse import SparseTable
from coverfit.tables.table import Column, Table

UNSEEN = "\0"  # a category that no table has
MOST_RARE_SHARE = 0.2  # with more, rare values are ordinary rows, which the count already includes
MOST_BLOCKS = 24  # of columns that are blanked by themselves
USUAL_ROWS = 500
MOST_DOUBT = 0.15  # more would loosen the rows in which such a column is merely missing

Held = Sequence[tuple[Model, Observed]]  # rows, each with a model that has not learned from them


def gaps_of(held: Held, given: Table) -> Gaps | None:
    """Blank each column that had no gaps among the `given` rows, and see how much more the held rows need."""
    encoder, promise = held[0][0].encoder, held[0][0].promise
    columns = [
        column.name
        for column in encoder.fitted
        if (
            column.rare_share < MOST_RARE_SHARE
            if column.values is not None
            else column.parts and not given.column(column.name).missing.any()
        )
    ]
    if not columns:
        return None
    total, wanted = sum(len(rows) for _, rows in held), max(USUAL_ROWS, 10 * rows_needed(promise))
    held = [(model, rows[np.arange(0, len(rows), max(total // wanted, 1))]) for model, rows in held]
    rows = Observed.joined([rows for _, rows in held])
    plain = promise.unrounded()

    def offsets(blanked: Sequence[str]) -> np.ndarray:
        raw = np.concatenate(
            [model.raw(_blanked(part.table, blanked, model.predictor)) for model, part in held]
        )
        levels = np.minimum(np.array(promise.shares) * (1 + 1 / len(raw)), 1)
        return np.array(
            [
                quantile(needs(plain, raw[:, :, share], rows.labels), level, None, rows.weights)[0]
                for share, level in enumerate(levels)
            ]
        )

    usual = offsets(())

    def extra(blanked: Sequence[str]) -> np.ndarray:
        with suppress(CoverfitError):  # a regressor that refuses such rows here will in prediction too
            # Where a limit alone keeps the share, the offset is minus infinity.
            found = offsets(blanked)
            return np.subtract(found, usual, out=np.zeros_like(usual), where=found > usual)
        return np.zeros_like(usual)

    blocks = [
        [columns[place] for place in block]
        for block in np.array_split(np.arange(len(columns)), min(len(columns), MOST_BLOCKS))
    ]
    # A few fitted categories understate how much new ones differ, about as Student's law says.
    known = [max(len(encoder.column(name).values or ()) for name in block) for block in blocks]
    doubt = [1 + min(3 / count, MOST_DOUBT) if count else 1.0 for count in known]
    alone = np.array([factor * extra(block) for factor, block in zip(doubt, blocks, strict=True)])
    order = np.argsort(alone[:, -1], kind="stable")
    blocks, alone = [blocks[place] for place in order], alone[order]
    # Several gaps cost no more than the worst of them together with all that do less harm.
    together, size = np.empty_like(alone), len(blocks)
    for step in (1, 1, 2, 4, 8, 16):
        if size > 0:
            together[:size] = extra(list(chain(*blocks[:size]))) if size > 1 else alone[0]
        size -= step
    sizes = list(map(len, blocks))
    together = np.maximum.accumulate(np.maximum(together, alone))
    return Gaps(tuple(chain(*blocks)), np.repeat(alone, sizes, 0), np.repeat(together, sizes, 0))


def _blanked(table: Table, names: Sequence[str], predictor: Predictor) -> Table:
    def blank(name: str) -> Column:
        is_text = predictor.encoder.column(name).values is not None
        return (
            Column(name, "text", np.zeros(len(table), np.int32), [UNSEEN])
            if is_text
            else Column.empty(name, len(table))
        )

    blanked = replace(table, columns=table.columns | {name: blank(name) for name in names})
    if not names or getattr(predictor.own, "scaler", True) is not None:
        return blanked
    # A user's regressor reads the rows in their own form.
    data, order, rows = table.source
    kept = slice(None) if table.positions is None else table.positions
    if is_from("pandas", data, "DataFrame"):
        data = data.iloc[kept].copy()
        for position in map(order.index, names):
            data.isetitem(position, data.iloc[:, position].mask(np.ones(len(data), bool)))
    elif is_sparse(data):
        data = data[kept].tolil()
        data[:, [order.index(name) for name in names]] = np.nan
        return SparseTable.of_matrix(data.tocsr(), order, Given(data.tocsr(), order, rows))
    elif isinstance(data, np.ndarray):
        data = data[kept].astype(
            np.result_type(data.dtype, np.float32) if data.dtype.kind in "biuf" else object
        )
        data[:, [order.index(name) for name in names]] = np.nan
    elif isinstance(data, dict):
        data = {
            key: [None] * len(table) if name in names else as_array(data[key], name)[kept]
            for name, key in zip(order, data, strict=True)
        }
    else:
        data = data[kept]
        data = data.with_columns(data.to_series(order.index(name)).clear(len(table)) for name in names)
    return replace(blanked, source=Given(data, order, rows), positions=None)
