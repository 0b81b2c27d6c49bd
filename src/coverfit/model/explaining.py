"""Why a bound is what it is: Shapley values, by sampling permutations (Štrumbelj and Kononenko 2014).

A walk starts at a reference row and takes over the explained row's values, one column at a time. Each column
is credited with the change that it makes. Every walk is also made in reverse order, which is exact for
interactions of two columns. Reference rows are made up from each column's typical values, since a model holds
no training row. All rows take the same walks, so an explanation does not depend on the rest of its batch.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.model.model import Model
from coverfit.model.predictor import CELLS_AT_ONCE
from coverfit.promise.bounds import finished
from coverfit.tables.encoding import FittedColumn
from coverfit.tables.sparse import SparseTable
from coverfit.tables.table import Column, Table

PREDICTIONS = 270  # for each explained row, unless a single pair of walks takes more
MOST_REFERENCES = 64
MOST_IMPORTANCES = 5_000  # columns; the cost grows with their square
IMPORTANCE_ROWS = 64
IMPORTANCE_CELLS = 20_000_000


@dataclass(frozen=True, eq=False)
class Explanation:
    """`base + contributions.sum(axis=1)` is each row's bound before rounding and limits.

    Intervals and lists of shares add the same last axes to both as they do to `predict`.
    """

    base: np.ndarray  # the mean bound of the reference rows; a single number for a single bound
    contributions: np.ndarray  # (rows, columns) in the label's units
    columns: tuple[str, ...]


def explain(model: Model, table: Table) -> Explanation:
    if isinstance(table, SparseTable):
        raise CoverfitError("A wide sparse matrix is not explained. Pass a few of its rows with .toarray().")
    model.refuse(model.inputs(table))
    base, contributions = _shapley_values(familiar := _for_known_subjects(model), table)
    if traits := [name for each in model.adjustments for name in each.traits]:
        # What being new adds goes to the columns that show it.
        shown = np.isin(model.encoder.columns, traits)
        shown |= not shown.any()
        contributions[:, shown] += (_bounds(model, table) - _bounds(familiar, table))[:, None] / shown.sum()
    contributions = _on_every_column(model, contributions.swapaxes(0, 1)).swapaxes(0, 1)
    shaped = model.promise.as_asked(contributions.reshape(-1, *base.shape))
    return Explanation(
        model.promise.as_asked(base[None])[0],
        shaped.reshape(*contributions.shape[:2], *shaped.shape[1:]),
        model.columns,
    )


def importances(model: Model) -> np.ndarray:
    """Each column's mean absolute contribution over made-up rows, as a share of all columns' total."""
    if len(model.columns) > MOST_IMPORTANCES:
        raise AttributeError(f"feature_importances_ exists for up to {MOST_IMPORTANCES:,} columns.")
    rows = int(np.clip(IMPORTANCE_CELLS / (2 * len(model.encoder.columns) ** 2), 2, IMPORTANCE_ROWS))
    _, contributions = _shapley_values(_for_known_subjects(model), _made_up(model, rows, seed=1))
    sizes = _on_every_column(model, np.abs(contributions).mean((0, 2, 3)))
    return sizes / (sizes.sum() or 1.0)


def line_of(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """A linear model's slopes, with the columns last, and its intercept.

    Text, dates and `by` columns have no single slope. They get NaN; the intercept holds their mean effect.
    """
    model = _for_known_subjects(model)
    fitted, typical = model.encoder.fitted, _made_up(model, MOST_REFERENCES, seed=0)
    sloped = [
        position
        for position, column in enumerate(fitted)
        if column.kind not in ("text", "date", "empty") and column.name not in model.groups.by
    ]
    # Row 1 holds each such column's highest typical value, and the other rows its lowest.
    columns, lows, steps = list(typical.columns.values()), np.zeros(len(fitted)), np.ones(len(fitted))
    for position in sloped:
        known = columns[position].values[np.isfinite(columns[position].values)]
        if len(known):
            lows[position], steps[position] = known.min(), np.ptp(known) or 1.0
        values = lows[position] + steps[position] * (np.arange(MOST_REFERENCES) == 1)
        columns[position] = replace(columns[position], values=values)

    def bounds(rows: np.ndarray, raised: np.ndarray) -> np.ndarray:
        picks = dict.fromkeys(range(len(fitted)), rows) | {each: 1 * (raised == each) for each in sloped}
        return model.unfinished(Table.of([columns[position][chosen] for position, chosen in picks.items()]))

    lowest = bounds(np.arange(MOST_REFERENCES), np.full(MOST_REFERENCES, -1))
    slopes = np.full((len(fitted), *lowest.shape[1:]), np.nan)
    for some in _pieces(np.array(sloped, int), len(fitted)):
        slopes[some] = (bounds(np.zeros_like(some), some) - lowest[0]) / steps[some, None, None]
    intercept = lowest.mean(0) - np.tensordot(lows[sloped], slopes[sloped], 1)
    slopes = model.promise.as_asked(_on_every_column(model, slopes))
    return np.moveaxis(slopes, 0, -1), model.promise.as_asked(intercept[None])[0]


def _for_known_subjects(model: Model) -> Model:
    """Mixed rows would all pass for new subjects, so a walk leaves out what those get."""
    return replace(model, adjustments=tuple(each for each in model.adjustments if not each.traits))


def _on_every_column(model: Model, values: np.ndarray) -> np.ndarray:
    """From the features along the first axis to all columns, with 0 for those that are not features."""
    spread = np.zeros((len(model.columns), *values.shape[1:]))
    spread[[name not in model.unread for name in model.columns]] = values
    return spread


def _shapley_values(model: Model, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The base `(ends, shares)`, and the contributions `(rows, features, ends, shares)`."""
    fitted = model.encoder.fitted
    width, random = len(fitted), np.random.default_rng(0)
    count = int(np.clip(PREDICTIONS // max(2 * (width - 1), 1), 1, MOST_REFERENCES))
    references = _made_up(model, count, seed=0)
    # In each column the reference rows come first, and then the explained ones.
    stacked = [_stacked(each, references.column(each.name), table.column(each.name)) for each in fitted]
    starts, ends = _bounds(model, Table.of([column[:count] for column in stacked])), _bounds(model, table)

    contributions = np.zeros((len(table), width, *starts.shape[1:]))
    for reference, start in enumerate(starts):
        forward = random.permutation(width)
        turns = np.stack([forward, width - 1 - forward])  # (walks, columns): when each column is taken over
        for rows in _pieces(np.arange(len(table)), 2 * width * width):
            path = np.empty((len(rows), 2, width + 1, *start.shape))
            path[:, :, 0], path[:, :, -1] = start, ends[rows, None]
            for steps in _pieces(np.arange(1, width), 2 * width * len(rows)):
                mixed = [
                    column[np.where(turn[:, None] < steps, count + rows[:, None, None], reference).ravel()]
                    for column, turn in zip(stacked, turns.T, strict=True)
                ]
                path[:, :, steps] = _bounds(model, Table.of(mixed)).reshape(len(rows), 2, -1, *start.shape)
            contributions[rows] += np.diff(path, axis=2)[:, [[0], [1]], turns].mean(1) / count
    return starts.mean(0), contributions


def _bounds(model: Model, table: Table) -> np.ndarray:
    return finished(model.promise.unrounded(), model.rows(table), model.offsets).bounds


def _pieces(items: np.ndarray, cells_each: int) -> list[np.ndarray]:
    size = max(CELLS_AT_ONCE // cells_each, 1)
    return [items[start : start + size] for start in range(0, len(items), size)]


def _made_up(model: Model, rows: int, seed: int) -> Table:
    if not any(column.typical for column in model.encoder.fitted):
        raise CoverfitError(
            "This model's file does not hold the typical values of its columns, which an explanation starts "
            "from. Fit it again with this release."
        )
    return model.encoder.made_up(rows, seed)


def _stacked(fitted: FittedColumn, references: Column, given: Column) -> Column:
    if fitted.kind == "empty":
        return Column.joined([references, given])
    given = fitted.dates(given) if fitted.kind == "date" else given.as_kind(fitted.kind)
    if given.values.dtype == np.float32:  # as float64 its groups would be spelled differently
        references = replace(references, values=references.values.astype(np.float32))
    return Column.joined([references, given])
