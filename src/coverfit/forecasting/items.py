"""A planner's table of products, checked and matched with the series of a history."""

from __future__ import annotations

import difflib
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.forecasting.orders import check_serves, order_sizes, order_up_to
from coverfit.frames.series import as_array, is_from
from coverfit.frames.tables import as_table
from coverfit.promise.arguments import is_count
from coverfit.promise.promise import MOST_SHARES
from coverfit.series.model import ForecastModel
from coverfit.series.panel import MOST_STEPS, LongTable
from coverfit.tables.hashing import name_marks
from coverfit.tables.table import Table, require_columns
from coverfit.wording import counted, in_full, listed, row_names, setting

NEEDED, AMOUNTS, SHARES = ("lead_time", "on_hand"), ("on_order", "pack", "minimum"), ("cover", "fill_rate")
COLUMNS = (*NEEDED, *AMOUNTS, *SHARES)
ADDED = ("expected", "bound", "order")
MOST_NAMED = 100  # a planner must find each product that gets no order


@dataclass(frozen=True)
class Items:
    """Build one with `Items.of`. Each array has a value for each product."""

    table: Table
    series: tuple[str, ...]
    review: int
    lead_time: np.ndarray
    on_hand: np.ndarray
    on_order: np.ndarray
    pack: np.ndarray  # 0 where none is given
    minimum: np.ndarray
    cover: np.ndarray  # NaN where the product has none of its own
    fill_rate: np.ndarray

    @classmethod
    def of(cls, items: Any, series: tuple[str, ...], review: Any) -> Items:
        if not is_count(review):
            raise CoverfitError(
                f"{setting('review')} must be the periods between two orders, at least 1; got {review!r}."
            )
        table = as_table(items)
        require_columns(table.names, [*series, *NEEDED], setting("items"))
        if taken := [name for name in series if name in (*COLUMNS, *ADDED)]:
            raise CoverfitError(f"The orders have a column {taken[0]!r} of their own. Rename that column.")
        _warn_of_near_names([name for name in table.names if name not in series])
        for name in series:
            _refuse(table, name, table.column(name).missing, "Fill it in, or remove the row.")
        numbers = {name: _numbers(table, name) for name in COLUMNS}
        both = ~np.isnan(numbers["cover"] + numbers["fill_rate"])
        _refuse(table, "cover", both, "It also has a 'fill_rate'. Keep one of the two.")
        numbers["lead_time"] = numbers["lead_time"].astype(np.int64)
        found = cls(table, series, int(review), **numbers)
        found._refuse_repeats()
        return found

    @property
    def horizon(self) -> int:
        """The longest cycle."""
        return int(self.lead_time.max()) + self.review

    def shares(self, model: ForecastModel) -> tuple[np.ndarray, np.ndarray]:
        """Each product's share, its own or else the fitted one, and whether that is a fill rate."""
        shares, promise = np.fmax(self.cover, self.fill_rate), model.promise
        if (fitted := np.isnan(shares)).any() and len(promise.shares) > 1:
            raise CoverfitError(
                f"An order keeps one share, and this forecaster has {len(promise.shares)}. Fit it with one "
                f"{setting('cover')}, or give each product its own in a column 'cover'."
            )
        of_units = np.where(fitted, promise.fill_rate, np.isnan(self.cover))
        return np.where(fitted, promise.shares[0], shares), of_units

    def packs(self, model: ForecastModel) -> np.ndarray:
        """Each product's own, or else single units where labels are whole, and 0 for none."""
        return np.where(self.pack > 0, self.pack, model.model.counted_scores().errors.whole)

    def among(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """For these rows of a history, the product of each one's series; -1 where there is none."""
        own, wanted = self._marks(self.table), self._marks(table[rows])
        order = np.argsort(own)
        found = order[np.searchsorted(own, wanted, sorter=order).clip(max=len(own) - 1)]
        return np.where(own[found] == wanted, found, -1)

    def _marks(self, table: Table) -> np.ndarray:
        return name_marks(table, self.series) if self.series else np.zeros(len(table), np.uint64)

    def _refuse_repeats(self) -> None:
        _, firsts, codes = np.unique(self._marks(self.table), return_index=True, return_inverse=True)
        if len(again := np.flatnonzero(firsts[codes] != np.arange(len(codes)))):
            raise CoverfitError(
                f"{row_names([firsts[codes[again[0]]], again[0]], 'items')} are for the same product "
                f"({counted(len(again), 'repeat')} in all). Keep one row for each, or name every column that "
                f"tells them apart in {setting('series')}."
            )


def orders_for(model: ForecastModel, given: LongTable, items: Items, future: Any) -> Any:
    """A row for each item, in their order. Those without a forecast get no numbers."""
    check_serves(model, items.horizon)
    (shares, of_units), reading = items.shares(model), model.reading
    panel, ended = model.to_forecast(given, future)
    if len(panel.rows) and (last := int(panel.first[0]) + panel.values.shape[1] - 1) < model.closed:
        frequency = reading.frequency
        raise CoverfitError(
            f"This history ends with {frequency.text(last)}, and the model has counted the {frequency.noun}s "
            f"up to {frequency.text(model.closed)}, so the orders would be for the past. Give the latest one."
        )
    products, gone = items.among(given.table, panel.rows), items.among(given.table, ended)
    listed_here, rows = products >= 0, np.arange(len(items.table))
    if not listed_here.any():
        example = (
            f" The history has {reading.name_of(given.table, panel.rows[0])!r}." if len(products) else ""
        )
        raise CoverfitError(
            f"No product of {setting('items')}, such as {reading.name_of(items.table, 0)!r}, has a series "
            f"that goes on in the history.{example} Name the products alike in both."
        )
    for table, named, topic in (
        (given.table, panel.rows[~listed_here], f"in the history but not in {setting('items')}"),
        (
            items.table,
            np.setdiff1d(rows, np.r_[products, gone]),
            f"in {setting('items')} but not in the history",
        ),
        (items.table, gone[gone >= 0], "whose sales seem to have ended, with no row in the last periods"),
    ):
        if len(named):
            names = listed([reading.name_of(table, row) for row in named[:MOST_NAMED]], MOST_NAMED)
            warnings.warn(
                f"No order for {counted(len(named), 'product')} {topic}: {names}"
                f"{' and more' * (len(named) > MOST_NAMED)}.",
                CoverfitWarning,
                stacklevel=3,
            )
    lead_times = np.where(listed_here, items.lead_time[products], -1)
    levels = order_up_to(
        model, panel, given.table, lead_times, items.review, shares[products], of_units[products]
    )
    bound, expected = np.full((2, len(rows)), np.nan)
    bound[products[listed_here]], expected[products[listed_here]] = (each[listed_here] for each in levels[:2])
    order = order_sizes(bound, items.on_hand, items.on_order, items.packs(model), items.minimum)
    return _frame(given.table, items, dict(zip(ADDED, (expected, bound, order), strict=True)))


def _frame(history: Table, items: Items, added: dict[str, np.ndarray]) -> Any:
    """In pandas for a pandas history, and otherwise Polars. The products are named as the items name them."""
    data, names, _ = items.table.source
    if is_from("pandas", history.source[0], "DataFrame"):
        import pandas as pd

        if is_from("pandas", data, "DataFrame"):
            return data.iloc[:, [names.index(name) for name in items.series]].assign(**added)
        return pd.DataFrame({name: as_array(data[name], name) for name in items.series} | added)
    import polars as pl

    series = {
        name: data[name] if isinstance(data, pl.DataFrame) else as_array(data[name], name).tolist()
        for name in items.series
    }
    return pl.DataFrame(series | added, strict=False, nan_to_null=True)


def _numbers(table: Table, name: str) -> np.ndarray:
    if name not in table.names:
        return np.full(len(table), np.nan if name in SHARES else 0.0)
    values = table.column(name).as_kind("number").floats()
    if name in SHARES:
        _refuse(table, name, (values <= 0) | (values >= 1), "Give a share between 0 and 1, such as 0.95.")
        if len(np.unique(values[~np.isnan(values)])) > MOST_SHARES:
            raise CoverfitError(
                f"The items have over {MOST_SHARES} different values of {name!r}. Round them."
            )
        return values.round(7)  # a float32 0.9 means 0.9
    none = f"Write {int(name == 'pack')} for {'single units' if name == 'pack' else 'none'}."
    _refuse(table, name, ~np.isfinite(values), f"Fill in a number. {none}")
    _refuse(table, name, values <= 0 if name == "pack" else values < 0, f"Correct it. {none}")
    if name == "lead_time":
        remedy = f"Give it in whole periods of the history, rounded up, and fewer than {MOST_STEPS:,}."
        _refuse(table, name, (values % 1 > 0) | (values >= MOST_STEPS), remedy)
    return values


def _refuse(table: Table, name: str, wrong: np.ndarray, remedy: str) -> None:
    if len(rows := np.flatnonzero(wrong)):
        cell = table.column(name)[rows[:1]]
        value = "empty" if cell.missing[0] else in_full(float(cell.as_kind("number").floats()[0]))
        others = f" ({counted(len(rows), 'such row')} in all)" * (len(rows) > 1)
        raise CoverfitError(f"{row_names(rows[:1], 'items')} has {name!r} {value}{others}. {remedy}")


def _warn_of_near_names(names: list[str]) -> None:
    """Stock on order under another name would be ordered again."""
    for lacking in (name for name in (*AMOUNTS, *SHARES) if name not in names):
        for name in (name for name in names if name not in COLUMNS):
            if lacking in name.lower() or difflib.get_close_matches(name.lower(), [lacking], cutoff=0.8):
                message = f"The items' column {name!r} is not read. If it means {lacking!r}, rename it."
                warnings.warn(message, CoverfitWarning, stacklevel=4)
