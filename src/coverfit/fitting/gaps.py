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
from coverfit.frames.observed import Observed
from coverfit.frames.series import as_array, is_sparse
from coverfit.frames.tables import Given
from coverfit.model.model import Model
from coverfit.model.predictor import Predictor
from coverfit.promise.bounds import needs
from coverfit.promise.order import quantile, spread_of
from coverfit.promise.ranks import rows_needed
from coverfit.tables.encoding import Encoder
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


class Needs(NamedTuple):
    """Of some held rows."""

    values: np.ndarray  # (rows, shares)
    weights: np.ndarray
    shares: tuple[float, ...]

    @classmethod
    def of(cls, model: Model, raw: np.ndarray, rows: Observed) -> Needs:
        plain, shares = model.promise.unrounded(), range(len(model.shares))
        values = np.column_stack([needs(plain, raw[:, :, share], rows.labels) for share in shares])
        return cls(values, np.ones(len(rows)) if rows.weights is None else rows.weights, model.shares)

    def summary(self, among: Any = 1.0) -> np.ndarray:
        """Each share's offset, and last the needs' spread. `among` weighs each row from 0 to 1."""
        among = np.broadcast_to(among, len(self.values))
        values, weights = self.values[among > 0], (among * self.weights)[among > 0]
        levels = np.minimum(np.array(self.shares) * (1 + 1 / len(self.values)), 1)
        found = [
            quantile(each, level, None, weights)[0] for each, level in zip(values.T, levels, strict=True)
        ]
        return np.r_[found, spread_of(self.values[among >= among.max() / 2, 0])]

    def at_most(self, among: np.ndarray, spread: float) -> np.ndarray:
        """An upper confidence limit for that summary. Few rows are taken to have about this `spread`."""
        if not (count := among.sum()):
            return np.full(len(self.shares) + 1, np.inf)
        found, trust = self.summary(among), count / (count + 3)
        found[-1] = max(found[-1], spread_of(self.values[:, 0]) / 2, 1e-300) ** trust * spread ** (1 - trust)
        return found + found[-1] * (2.5 / np.sqrt(count) + 2 / count)


def gaps_of(held: Held, given: Table) -> Gaps | None:
    """Blank each column, and see how much more the held rows need than those do that lack nothing."""
    first, encoder = held[0][0], held[0][0].encoder
    gaps = [Gap(column.name) for column in encoder.fitted if column.parts or column.values is not None]
    gaps += [Gap(each.name, code) for each in encoder.categorical if (code := each.code_of.get(None))]
    if not gaps:
        return None
    total, wanted = sum(len(rows) for _, rows in held), max(USUAL_ROWS, 10 * rows_needed(first.promise))
    held = [(model, rows[np.arange(0, len(rows), max(total // wanted, 1))]) for model, rows in held]
    rows = Observed.joined([rows for _, rows in held])
    inputs, fitted = (
        first.inputs(rows.table),
        first.inputs(given[:: len(given) * len(gaps) // MOST_CELLS + 1]),
    )
    shares = {gap: float(has_gap(fitted, *gap).mean()) for gap in gaps}

    def raw(blanked: Sequence[Gap]) -> np.ndarray:
        parts = [model.raw(_blanked(part.table, blanked, model.predictor)) for model, part in held]
        return np.concatenate(parts)

    def needed(blanked: Sequence[Gap]) -> np.ndarray:
        try:
            found = Needs.of(first, raw(blanked), rows).summary()
        except CoverfitError:  # a regressor that refuses such rows here will in prediction too
            return usual
        # A gap may mean something, such as "nothing was spent". The rows that really have it then need less.
        real = np.all([has_gap(inputs, *gap) for gap in blanked], 0)
        return np.minimum(found, given_needs.at_most(real, found[-1]))

    def rooms(found: np.ndarray) -> np.ndarray:
        # Where a limit alone keeps the share, the offset is minus infinity.
        extra = np.subtract(
            found, usual, out=np.zeros_like(found), where=(found > usual) & np.isfinite(usual)
        )
        return np.nan_to_num(extra, posinf=0) / np.r_[np.ones(len(usual) - 1), usual[-1] or np.inf]

    given_needs = Needs.of(first, as_given := raw(()), rows)
    usual, blocks = given_needs.summary(), _blocks(shares)
    alone, inflation = (
        np.array(list(map(needed, blocks))),
        np.array([[_inflation(encoder, each)] for each in blocks]),
    )
    order = np.argsort((inflation * rooms(alone))[:, -2], kind="stable")
    blocks, alone, inflation = [blocks[place] for place in order], alone[order], inflation[order]
    # Several gaps cost no more than the worst of them together with all that do less harm.
    together, size = np.empty_like(alone), len(blocks)
    for step in (1, 1, 2, 4, 8, 48):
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
        usual[:-1] = Needs.of(first, found.moved(as_given, inputs), rows).summary()[:-1]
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
