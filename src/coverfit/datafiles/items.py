"""A planner's file of products, as `Forecaster.orders` takes it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import polars as pl

from coverfit.datafiles.histories import HistoryFile, naming_rows
from coverfit.datafiles.layout import Layout, typed, with_names
from coverfit.datafiles.sheet import Sheet, name_key
from coverfit.datafiles.writing import Extended
from coverfit.errors import CoverfitError
from coverfit.forecasting.items import ADDED, COLUMNS, NEEDED, Items
from coverfit.frames.series import as_column
from coverfit.series.frequency import Frequency
from coverfit.wording import listed

# Each column's headers, by their letters alone. A lead time's may end in its unit.
HEADERS = {
    "lead_time": r"leadtime(?:in)?(?P<unit>(?:minute|hour|day|week|month|quarter|year|period)s?)?",
    "on_hand": r"(stock|qty|quantity)?onhand|(in)?stock",
    "on_order": r"(stock|qty|quantity)?onorder",
    "pack": r"(case)?pack(size)?",
    "minimum": r"minimum|moq|min(imum)?order(qty|quantity)?",
    "cover": r"cover",
    "fill_rate": r"fillrate",
}


@dataclass(frozen=True)
class ItemsFile:
    """`products` has a row for each of the `table`. Build one with `read`, which checks them."""

    table: Sheet
    layout: Layout
    products: pl.DataFrame
    review: int
    horizon: int  # the longest lead time, and the review period

    @classmethod
    def read(cls, table: Sheet, history: HistoryFile, review: int) -> ItemsFile:
        series, options = tuple(history.roles.by), table.options
        headers = {name: found for name in COLUMNS if (found := _header(table, name))}
        headers |= {name: table.find(name) for name in NEEDED if name not in headers}
        others = [name for name in table.cells.columns if name not in (*headers.values(), *table.unnamed)]
        if len(series) == 1 and not table.among(series) and others:  # a wide sheet gives them no header
            headers[series[0]] = others[0]
            table.notes.append(f"The products of {table.name} are read from {others[0]!r}.")
        headers = {name: table.find(name) for name in series if name not in headers} | headers
        if unread := [name for name in others if name not in headers.values() and name not in ADDED]:
            table.notes.append(f"The orders do not depend on {listed(unread)} of {table.name}.")
        known = with_names(history.layout, history.X.select(series))["columns"]
        numbers = {header: {"kind": "number"} for name, header in headers.items() if name not in series}
        columns = numbers | {headers[name]: known[name] for name in series}
        # The columns that --text and --number name may be those of the history.
        own = replace(options, text=None, number=table.among(options.number or ()))
        products, layout = typed(replace(table, options=own), list(headers.values()), {"columns": columns})
        _check_unit(table, headers["lead_time"], layout, history)
        products = products.select(pl.col(header).alias(name) for name, header in headers.items())
        with naming_rows(items=table):
            return cls(table, layout, products, review, Items.of(products, series, review).horizon)

    def with_orders(self, orders: pl.DataFrame) -> Extended:
        """The file's own rows, with these in place of any earlier orders."""
        earlier = [name for name in self.table.cells.columns if name in ADDED]
        added = orders.select(ADDED).with_columns(pl.col("expected").round(2))
        return Extended.of(replace(self.table, cells=self.table.cells.drop(earlier)), added, self.layout)


def _letters(header: str) -> str:
    return re.sub(r"\W", "", name_key(header))


def _header(table: Sheet, name: str) -> str | None:
    found = [header for header in table.cells.columns if re.fullmatch(HEADERS[name], _letters(header))]
    if found[1:] and name not in found:
        raise CoverfitError(f"{listed(found)} of {table.name} could each mean {name!r}. Give one that name.")
    return name if name in found else next(iter(found), None)


def _check_unit(table: Sheet, header: str, layout: Layout, history: HistoryFile) -> None:
    """14 days must not become 14 weeks."""
    named = re.fullmatch(HEADERS["lead_time"], _letters(header))
    for unit in filter(None, [named and named["unit"], layout["columns"][header]["unit"]]):
        times = as_column(history.time, history.X[history.time])
        noun = Frequency.of(times, history.layout["shape"]["period"]).noun
        meanings = ("period", noun, *[history.time.lower()] * (noun == "period"))
        if unit.lower().removesuffix("s") not in meanings:
            raise CoverfitError(
                f"The lead times of {table.name} are in {unit!r}, and the history is in {noun}s. Give them "
                f"in whole {noun}s, rounded up, under the header 'lead time'."
            )
