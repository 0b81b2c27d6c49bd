"""The columns that are known ahead: their numbers, and the checks of a plan that gives them."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.tables.encoding import Encoder
from coverfit.tables.table import Column, Table
from coverfit.wording import amount, counted, row_names

MOST_INDICATORS = 12  # for the most frequent values of a text column
NEAR, FAR = 0.25, 3.0  # beyond the fitted range, in its widths: a plan gets a warning, or is refused
FAR_RATIO = 5  # a positive column acts by its ratio, so a plan near 0 is far too
USUAL_PERIODS = 26  # the latest, which show a series' usual price


@dataclass(frozen=True)
class Ahead:
    """Turns the columns that are known ahead (exogenous regressors) into standardized numbers."""

    encoder: Encoder
    indicators: tuple[tuple[int, ...], ...]  # for each text column, the codes that get a number
    logarithmic: tuple[bool, ...]  # for each number; a price acts by its ratio
    centres: tuple[float, ...] = ()
    spreads: tuple[float, ...] = ()

    @classmethod
    def fit(cls, table: Table) -> Ahead:
        encoder = Encoder.fit(table)
        features = encoder.transform(table)
        frequent = (np.argsort(-np.bincount(codes), kind="stable") for codes in features.categories.T)
        plain = cls(
            encoder,
            tuple(tuple(codes[1 : MOST_INDICATORS + 1].tolist()) for codes in frequent),
            tuple((np.nanmin(features.numbers, 0, initial=np.inf) > 0).tolist()),
        )
        numbers = np.ma.masked_invalid(plain(table))
        spreads = numbers.std(0).filled(1)
        spreads = np.where(spreads > 0, spreads, 1)
        return replace(plain, centres=tuple(numbers.mean(0).filled(0)), spreads=tuple(spreads))

    def __call__(self, table: Table) -> np.ndarray:
        features = self.encoder.transform(table)
        numbers = np.where(self.logarithmic, np.log(np.maximum(features.numbers, 1e-9)), features.numbers)
        flags = (
            codes[:, None] == np.array(kept)
            for codes, kept in zip(features.categories.T, self.indicators, strict=True)
        )
        numbers = np.column_stack([numbers, *flags])
        return (numbers - self.centres) / self.spreads if self.centres else numbers

    def check_plan(self, plan: Table, rows: np.ndarray, history: Table, source: str) -> None:
        """Name the cells of these rows of the argument `source` that the fit says little about."""
        for fitted in self.encoder.fitted if len(rows) else ():
            column = plan.column(fitted.name)[rows]
            if (empty := column.missing).any() and not _is_often_empty(history.column(fitted.name)):
                cell = _cell(column, rows, empty, source)
                raise CoverfitError(f"{cell}, and the history has a value there. Fill it in.")
            if fitted.values is not None:
                if (unseen := (fitted.codes(column) == 0) & ~empty).any():
                    cell = _cell(column, rows, unseen, source)
                    message = (
                        f"{cell}, which the fit has hardly seen, so the bound allows for no effect of it."
                    )
                    warnings.warn(message, CoverfitWarning, stacklevel=2)
            elif fitted.extremes or fitted.kind == "boolean":
                (low, high), values = fitted.extremes or (0, 1), column.as_kind("number").floats()
                # A price that has hardly moved may still be cut by a part of itself.
                width = max(high - low, max(low, 0) / 5)
                beyond = np.maximum(low - values, values - high)
                fit = f"the {amount(low)} to {amount(high)} of the fit"
                if (far := (beyond > FAR * width) | ((low > 0) & (values < low / FAR_RATIO))).any():
                    raise CoverfitError(
                        f"{_cell(column, rows, far, source)}, far outside {fit}, so its effect is unknown. "
                        "Correct it, perhaps its unit, or plan a value within that range."
                    )
                if (near := beyond > NEAR * width).any():
                    message = f"{_cell(column, rows, near, source)}, outside {fit}, so its effect is a guess."
                    warnings.warn(message, CoverfitWarning, stacklevel=2)

    def leaps(self, past: np.ndarray, planned: np.ndarray) -> np.ndarray:
        """The places in `planned` of positive numbers that suit other series, but not their own.

        Such a price is over twice or under half all of its series', and further off than any series moved.
        """
        columns = np.flatnonzero(self.logarithmic)
        past, planned = (each[..., columns] * np.array(self.spreads)[columns] for each in (past, planned))
        low, high = np.fmin.reduce(past, 1, keepdims=True), np.fmax.reduce(past, 1, keepdims=True)
        found = np.argwhere(
            np.maximum(low - planned, planned - high) > np.fmax.reduce(high - low, initial=np.log(2))
        )
        found[:, 2] = columns[found[:, 2]]
        return found


def usual_numbers(past: np.ndarray) -> np.ndarray | None:
    """Each series' medians, from `(series, periods, numbers)`. None if a column mostly has other values."""
    recent = np.ma.masked_invalid(past[:, -USUAL_PERIODS:])
    middle = np.maximum(recent.count(1) - 1, 0)[:, None] // 2
    usual = np.take_along_axis(np.sort(recent.filled(np.nan), 1), middle, 1)
    return usual if ((recent == usual).mean((0, 1)).filled(0) >= 0.5).all() else None


def _is_often_empty(column: Column) -> bool:
    """Then an empty cell is a value like any other, as under the name of a promotion."""
    return bool(column.missing.mean() > 0.2)


def _cell(column: Column, rows: np.ndarray, marked: np.ndarray, source: str) -> str:
    first, count = np.flatnonzero(marked)[:1], int(marked.sum())
    value = "empty" if column.missing[first] else column[first].texts()[0]
    others = f" ({counted(count, 'such row')} in all)" * (count > 1)
    return f"{row_names(rows[first], source)} has {column.name!r} {value}{others}"
