"""Sheets with a column for each period or each series, as rows of one series and period."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import polars as pl

from coverfit.datafiles.cells import TextCells, trimmed
from coverfit.datafiles.date_cells import Dates
from coverfit.datafiles.sheet import Sheet
from coverfit.errors import CoverfitError
from coverfit.series.spellings import fields_of
from coverfit.wording import listed

WIDE = ("periods", "series")
FEWEST_COLUMNS = 3
NUMBERED = re.compile(r"(?i)(?:(?:week|wk|w|month|m|day|d|period|p|t)[ _-]?)?(\d{1,5})")


def are_periods(table: Sheet, texts: Sequence[str]) -> list[bool]:
    """Which are dates, or weeks and months as people type them."""
    days = Dates(TextCells(table, pl.Series(texts), {}, False)).days.select(pl.coalesce(pl.all()))
    return [bool(day or fields_of(text)) for text, day in zip(texts, days.to_series(), strict=True)]


def period_headers(table: Sheet) -> dict[str, str]:
    """The headers that name a period, each with its time. 'Week 7' and 'd_7' are the number 7."""
    headers = table.cells.columns
    times = {name: name for name in compress(headers, are_periods(table, headers))}
    numbers = {name: match[1] for name in headers if (match := NUMBERED.fullmatch(name))}
    found = max(times, numbers, key=len)
    return found if len(found) >= FEWEST_COLUMNS else {}


def unpivoted(table: Sheet, kept: Sequence[str], spread: dict[str, str], name: str, target: str) -> Sheet:
    """A row for each filled cell of the columns `spread`, whose values go under `name`, beside those `kept`.

    A pivot table leaves a cell empty where a long table has no row, so that is how it is read.
    """
    if len({name, target, *kept}) < len(kept) + 2:
        raise CoverfitError(
            f"With --wide, {name!r} and {target!r} name new columns, so they must differ from each other and "
            f"from {listed(kept)}."
        )
    cells = table.cells.select(pl.nth([*map(table.cells.get_column_index, spread)]))
    values = cells.unpivot(variable_name=" ", value_name="  ").to_series(1)
    filled = values.is_not_null() if values.dtype.is_numeric() else trimmed(values).fill_null("") != ""
    columns, rows = np.divmod(filled.arg_true().to_numpy(), cells.height)
    long = pl.DataFrame(
        {each: table.cells[each].gather(rows) for each in kept}
        | {name: pl.Series(list(spread.values())).gather(columns), target: values.filter(filled)}
    )
    headers = dict.fromkeys([name, target], pl.Series(list(spread)).gather(columns))
    numeric = {each: table.numeric[each] for each in kept if each in table.numeric}
    if table.numeric:  # marks are kept by the sheet's row, so one cell of text makes its row's cells text
        marks = np.array([table.numeric[each].to_numpy() for each in spread])
        places = table.rows.to_numpy()[rows] - 1
        numeric[target] = pl.Series(np.bincount(places, ~marks[columns, places], marks.shape[1]) == 0)
    elapsed = (target,) if set(spread) & set(table.elapsed) else ()
    return replace(
        table, cells=long, rows=table.rows.gather(rows), numeric=numeric, elapsed=elapsed, headers=headers
    )
