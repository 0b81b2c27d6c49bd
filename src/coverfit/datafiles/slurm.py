"""Slurm's accounting files, in which a job's memory stands in the rows of its steps."""

from __future__ import annotations

import polars as pl

from coverfit.datafiles.sheet import Sheet
from coverfit.promise.notation import Notation
from coverfit.promise.quantities import Quantities
from coverfit.wording import counted

STEP = r"^\s*([\d_+]+)\.(?:batch|extern|interactive|\d+)\s*$"


def fold_steps(table: Sheet) -> None:
    """Leave one row for each job, with its steps' largest size in columns such as MaxRSS."""
    cells = table.cells
    name = next((name for name in cells.columns if name.lower() in ("jobid", "jobidraw")), None)
    if name is None:
        return
    ids, parents = cells[name].str.strip_chars(), cells[name].str.extract(STEP)
    is_step = parents.is_in(ids.implode()).fill_null(False)
    if not is_step.any():
        return
    jobs = parents.zip_with(is_step, ids)
    for column in (column for column in cells if column.name.lower().startswith("max")):
        sizes = Quantities(column.str.strip_chars().to_list()).values(Notation("size"))
        frame = pl.DataFrame({"job": jobs, "cell": column, "size": pl.Series(sizes, nan_to_null=True)})
        # A cell that is no size outranks all, so that it is named and not lost.
        rank = pl.col("size").fill_null(
            pl.when(pl.col("cell").str.strip_chars() == "").then(-1).otherwise(1e300)
        )
        cells = cells.with_columns(
            frame.select(pl.col("cell").sort_by(rank).last().over("job").alias(column.name))
        )
    table.cells, table.rows = cells.filter(~is_step), table.rows.filter(~is_step)
    table.notes.append(f"Folded {counted(int(is_step.sum()), 'row')} of job steps into their jobs.")
