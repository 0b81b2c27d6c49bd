"""Rows that add up other rows, and are not data."""

from __future__ import annotations

import math
import re

import polars as pl

from coverfit.datafiles.number_cells import NUMBER
from coverfit.datafiles.sheet import Sheet
from coverfit.errors import CoverfitError
from coverfit.wording import join, listed

FOOTER = re.compile(r"(?i)(grand |sub-?)?totals?( .*)?|sum|summe|gesamt|totale|totaal|average|mean")
FOOTER_ROWS = 3
TOTAL_WORD = r"(?i)\b((sub-?)?totals?( for)?|(zwischen)?summe|gesamt|totale|totaal)\b"
SURE_LABEL = r"(?i)^\s*(grand |sub-?)totals?[\s:]*$"
MOST_SUMMED_LABELS = 20  # per column, since adding rows up is slow


def settle_totals(table: Sheet) -> None:
    """Leave out the totals, keep them or refuse them, as --total-row says."""
    if table.options.total_row == "keep" or not (totals := _totals(table.cells)):
        return
    if table.options.total_row is None:
        shown = listed([cell for cell in table.cells.row(totals[0]) if cell.strip()], most=3)
        others = f" ({len(totals):,} such rows in all)" * (len(totals) > 1)
        raise CoverfitError(
            f"{table.place(totals[0])} looks like a total, not data: {shown}{others}. "
            "Leave such rows out with --total-row drop, or use them with --total-row keep."
        )
    where = "totals in rows" if totals[1:] else "total in row"
    table.notes.append(f"Left out the {where} {join([str(row) for row in table.rows.gather(totals)])}.")
    table.keep(~pl.int_range(table.cells.height, eager=True).is_in(totals))


def _totals(cells: pl.DataFrame) -> list[int]:
    height = cells.height
    totals = {row for row in range(max(height - FOOTER_ROWS, 1), height) if _is_footer(cells, row)}
    totals.update(row for column in cells for row in _labelled_in(column, cells))
    if len(totals) == height:
        return []  # there is nothing for them to add up
    others = cells.filter(~pl.int_range(height).is_in(totals)) if totals else cells
    if height - 1 not in totals and _ends_with_sums(others):
        totals.add(height - 1)
    return sorted(totals)


def _is_footer(cells: pl.DataFrame, row: int) -> bool:
    """A word such as 'Average' opens the row, and is not an ordinary value of its column."""
    column, cell = next((name, cell) for name, cell in cells.row(row, named=True).items() if cell.strip())
    return bool(FOOTER.fullmatch(cell.strip(" :"))) and (cells[column] == cell).sum() == 1


def _labelled_in(column: pl.Series, cells: pl.DataFrame) -> list[int]:
    """Rows with a label such as 'North Total'. A firm or a product may be called so too."""
    rows = column.str.contains(TOTAL_WORD).arg_true()
    if rows.is_empty():
        return []
    labels = column.gather(rows)
    group = labels.str.replace(TOTAL_WORD, "").str.strip_chars(" :")
    names_group = (group == "") | group.is_in(column.str.strip_chars().unique().implode())
    summing = [
        labels[index]
        for index in labels.arg_unique().head(MOST_SUMMED_LABELS)
        if _ends_with_sums(cells[rows[index - 1] + 1 if index else 0 : rows[index] + 1])
    ]
    sure = labels.str.contains(SURE_LABEL) | labels.is_in(summing)
    return rows.filter(sure | (names_group & labels.is_unique())).to_list()


def _ends_with_sums(cells: pl.DataFrame) -> bool:
    sums = 0
    for column in cells:
        if NUMBER.fullmatch(column[-1]):
            values = column.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
            above, last = values.head(-1), values[-1]
            sums += bool(last and (above != 0).sum() >= 5 and math.isclose(above.sum(), last, rel_tol=1e-6))
    # One column may add up by chance, so it counts only in a row with gaps.
    return sums >= (1 if "" in cells.row(-1) else 2)
