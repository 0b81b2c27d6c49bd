"""What a row needs when it lacks a value or has a new category. Held-out rows show that, once blanked."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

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
from coverfit.tables.sparse import SparseTable
from coverfit.tables.table import Column, Table

UNSEEN = "\0"  # a category that no table has
COMMON = 0.03  # the share of rows from which a gap is no surprise beside others, for learner and count
MOST_BLOCKS = 24  # of columns that are blanked by themselves
USUAL_ROWS = 500
MOST_CELLS = 5_000_000  # in which the fitted rows' gaps are counted
MOST_INFLATION = 0.15  # more would loosen the rows in which such a column is merely missing

Held = Sequence[tuple[Model, Observed]]  # rows, each with a model that has not learned from them


class Gap(NamedTuple):
    column: str
    code: int = 0  # as for `Gaps.codes`


def gaps_of(held: Held, given: Table) -> Gaps | None:
    """Blank each column, and see how much more the held rows need than those do that lack nothing."""
    first = held[0][0]
    encoder, promise = first.encoder, first.promise
    gaps = [Gap(column.name) for column in encoder.fitted if column.parts or column.values is not None]
    gaps += [Gap(each.name, code) for each in encoder.categorical if (code := each.code_of.get(None))]
    if not gaps:
        return None
    total, wanted = sum(len(rows) for _, rows in held), max(USUAL_ROWS, 10 * rows_needed(promise))
    held = [(model, rows[np.arange(0, len(rows), max(total // wanted, 1))]) for model, rows in held]
    rows = Observed.joined([rows for _, rows in held])
    plain = promise.unrounded()

    def raw(blanked: Sequence[Gap]) -> np.ndarray:
        return np.concatenate(
            [model.raw(_blanked(part.table, blanked, model.predictor)) for model, part in held]
        )

    def measured(raw: np.ndarray) -> np.ndarray:
        """Each share's offset, and last the errors' spread."""
        levels = np.minimum(np.array(first.shares) * (1 + 1 / len(raw)), 1)
        found = [needs(plain, raw[:, :, share], rows.labels) for share in range(len(levels))]
        offsets = [
            quantile(each, level, None, rows.weights)[0] for each, level in zip(found, levels, strict=True)
        ]
        return np.r_[offsets, spread_of(found[0])]

    def needed(blanked: Sequence[Gap]) -> np.ndarray:
        with suppress(CoverfitError):  # a regressor that refuses such rows here will in prediction too
            return measured(raw(blanked))
        return usual

    def rooms(found: np.ndarray) -> np.ndarray:
        # Where a limit alone keeps the share, the offset is minus infinity.
        extra = np.subtract(
            found, usual, out=np.zeros_like(found), where=(found > usual) & np.isfinite(usual)
        )
        return np.nan_to_num(extra, posinf=0) / np.r_[np.ones(len(usual) - 1), usual[-1] or np.inf]

    usual = measured(as_given := raw(()))
    blocks = [
        [gaps[place] for place in each]
        for each in np.array_split(range(len(gaps)), min(len(gaps), MOST_BLOCKS))
    ]
    # A few fitted categories understate how much new ones differ, about as Student's law says.
    known = np.array(
        [
            max(len(encoder.column(gap.column).values or ()) * (not gap.code) for gap in block)
            for block in blocks
        ]
    )
    inflation = 1 + np.where(known, np.minimum(3 / known.clip(1), MOST_INFLATION), 0)[:, None]
    alone = np.array(list(map(needed, blocks)))
    order = np.argsort((inflation * rooms(alone))[:, -2], kind="stable")
    blocks, alone, inflation = [blocks[place] for place in order], alone[order], inflation[order]
    # Several gaps cost no more than the worst of them together with all that do less harm.
    together, size = np.empty_like(alone), len(blocks)
    for step in (1, 1, 2, 4, 8, 16):
        if size > 0:
            together[:size] = needed(list(chain(*blocks[:size]))) if size > 1 else alone[0]
        size -= step
    columns, codes = zip(*chain(*blocks), strict=True)
    sizes, none = list(map(len, blocks)), np.zeros(len(gaps))
    found = Gaps(columns, codes, alone, together, none, none)
    shares = found.flags(first.inputs(given[:: len(given) * len(gaps) // MOST_CELLS + 1])).mean(0)
    surprises = np.exp(-shares / COMMON)
    found = replace(found, usual=shares, surprises=surprises / (1 + 3 * surprises @ shares))
    # Held rows that have gaps raise the usual offsets, until they get their own room.
    for _ in range(6 if shares.any() else 1):
        single = inflation * rooms(alone)
        several = np.maximum.accumulate(np.maximum(rooms(together), single))
        found = replace(found, alone=single.repeat(sizes, 0), among_others=several.repeat(sizes, 0))
        usual[:-1] = measured(found.moved(as_given, first.inputs(rows.table)))[:-1]
    return found


def _blanked(table: Table, gaps: Sequence[Gap], predictor: Predictor) -> Table:
    def blank(name: str, code: int) -> Column:
        if code or (fitted := predictor.encoder.column(name)).values is None:
            return Column.empty(name, len(table))
        texts = table.column(name).texts() if fitted.parts else [""] * len(table)  # its words stay
        return Column.of_text(name, [f"{text or ''} {UNSEEN}" for text in texts])

    blanks = {gap.column: blank(*gap) for gap in gaps}
    blanked, names = replace(table, columns=table.columns | blanks), blanks.keys()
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
