"""What a row needs when it lacks a value or has a new category. Held-out rows show that, once blanked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from coverfit.adjustments.unlike_rows import Gaps, has_gap
from coverfit.errors import CoverfitError
from coverfit.fitting.rooms import Held, room_between
from coverfit.frames.series import as_array, is_sparse
from coverfit.frames.tables import Given
from coverfit.model.predictor import Predictor
from coverfit.promise.ranks import rows_needed
from coverfit.tables.encoding import Encoder
from coverfit.tables.sparse import SparseTable
from coverfit.tables.table import Column, Table

UNSEEN = "\0"  # a category that no table has
COMMON = 0.03  # the share of rows from which a gap is no surprise beside others, for learner and count
MOST_BLOCKS = 24  # of columns that are blanked by themselves
USUAL_ROWS = 400
SLIGHT = 0.4  # in spreads of the needs; such moves stretch the errors by under a tenth
MOST_CELLS = 5_000_000  # in which the fitted rows' gaps are counted
MOST_INFLATION = 0.15  # more would loosen the rows in which such a column is merely missing


class Gap(NamedTuple):
    column: str
    code: int = 0  # as for `Gaps.codes`


def gaps_of(held: Held, given: Table) -> Gaps | None:
    """Blank each column, and see how much more the held rows need than those do that lack nothing."""
    model, encoder = held.model, held.model.encoder
    gaps = [Gap(column.name) for column in encoder.fitted if column.parts or column.values is not None]
    gaps += [Gap(each.name, code) for each in encoder.categorical if (code := each.code_of.get(None))]
    if not gaps:
        return None
    wanted = max(USUAL_ROWS, 10 * rows_needed(model.promise))
    held, few = held.thinned(wanted), held.thinned(wanted // 6)
    inputs, fitted = (
        model.inputs(held.rows.table),
        model.inputs(given[:: len(given) * len(gaps) // MOST_CELLS + 1]),
    )
    shares = {gap: float(has_gap(fitted, *gap).mean()) for gap in gaps}

    def raw(some: Held, blanked: Sequence[Gap]) -> np.ndarray:
        return np.concatenate(
            [each.raw(_blanked(rows.table, blanked, each.predictor)) for each, rows in some.parts]
        )

    def needed(blanked: Sequence[Gap]) -> np.ndarray:
        try:
            # Most columns move the bounds little, and then a few rows' moves can stand for all.
            slight = np.sqrt(np.mean((moves := raw(few, blanked) - few.raw) ** 2)) < SLIGHT * usual[-1]
            moved = held.raw + np.resize(moves, held.raw.shape) if slight else raw(held, blanked)
        except CoverfitError:  # a regressor that refuses such rows here will in prediction too
            return usual
        # A gap may mean something, such as "nothing was spent". The rows that really have it then need less.
        real = np.all([has_gap(inputs, *gap) for gap in blanked], 0)
        found = held.needs(moved).summary()
        return np.minimum(found, given_needs.at_most(real, found[-1]))

    def rooms(found: np.ndarray) -> np.ndarray:
        return room_between(usual, found, usual[-1])

    given_needs = held.needs(held.raw)
    usual, blocks = given_needs.summary(), _blocks(shares)
    alone, inflation = (
        np.array(list(map(needed, blocks))),
        np.array([[_inflation(encoder, each)] for each in blocks]),
    )
    order = np.argsort((inflation * rooms(alone))[:, -2], kind="stable")
    blocks, alone, inflation = [blocks[place] for place in order], alone[order], inflation[order]
    # Several gaps cost no more than the worst of them together with all that do less harm.
    together, size = np.empty_like(alone), len(blocks)
    for step in (1, 2, 6, 48):
        if size > 0:
            together[:size] = needed(list(chain(*blocks[:size]))) if size > 1 else alone[0]
        size -= step
    columns, codes = zip(*chain(*blocks), strict=True)
    sizes, usual_shares = list(map(len, blocks)), np.array([shares[gap] for gap in chain(*blocks)])
    surprises = np.exp(-usual_shares / COMMON)
    surprises /= 1 + 3 * surprises @ usual_shares  # among very many columns, some gap is always there
    # Held rows that have gaps raise the usual offsets, until they get their own room.
    for _ in range(6 if usual_shares.any() else 1):
        single = inflation * rooms(alone)
        several = np.maximum.accumulate(np.maximum(rooms(together), single))
        found = Gaps(
            columns, codes, single.repeat(sizes, 0), several.repeat(sizes, 0), usual_shares, surprises
        )
        usual[:-1] = held.needs(found.moved(held.raw, inputs)).summary()[:-1]
    return found


def _blocks(shares: dict[Gap, float]) -> list[list[Gap]]:
    """The gaps that are blanked together. The most common ones stand alone."""
    common = sorted(filter(shares.__getitem__, shares), key=lambda gap: -shares[gap])[:MOST_BLOCKS]
    others = [gap for gap in shares if gap not in common]
    places = np.array_split(range(len(others)), MOST_BLOCKS)
    return [[gap] for gap in common] + [[others[place] for place in each] for each in places if len(each)]


def _inflation(encoder: Encoder, block: Sequence[Gap]) -> float:
    """A few fitted categories understate how much new ones differ, about as Student's law says."""
    known = max(0 if gap.code else len(encoder.column(gap.column).values or ()) for gap in block)
    return 1 + min(3 / known, MOST_INFLATION) if known else 1.0


def _blanked(table: Table, gaps: Sequence[Gap], predictor: Predictor) -> Table:
    def blank(name: str, code: int) -> Column:
        if code or (fitted := predictor.encoder.column(name)).values is None:
            return Column.empty(name, len(table))
        texts = table.column(name).texts() if fitted.parts else [""] * len(table)  # its words stay
        return Column.of_text(name, [f"{text or ''} {UNSEEN}" for text in texts])

    blanks = {gap.column: blank(*gap) for gap in gaps}
    blanked, names = replace(table, columns=table.columns | blanks), blanks.keys()
    if getattr(predictor.own, "scaler", True) is not None:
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
