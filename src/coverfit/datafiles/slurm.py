"""Slurm's accounting files: a job's memory stands in the rows of its steps, and some jobs are unfinished."""

from __future__ import annotations

import re

import polars as pl

from coverfit.datafiles.sheet import Sheet, name_key
from coverfit.units.notation import Notation
from coverfit.units.quantities import Quantities
from coverfit.wording import counted, listed

STEP = r"^\s*([\d_+]+)\.(?:batch|extern|interactive|\d+)\s*$"
# Fields as `name_key` spells them.
BYTES = re.compile(r"(max|ave)(rss|vmsize|diskread|diskwrite)")
OF_STEPS = re.compile(rf"({BYTES.pattern}|(max|ave)pages|avecpu)(node|task)?")
TIMES = re.compile(r"elapsed|timelimit|cputime|(total|user|system|ave)cpu")
# What grows while a job runs. The last two kinds are Nextflow's.
USAGE = re.compile(
    rf"{BYTES.pattern}|(max|ave)pages|(elapsed|cputime|consumedenergy)(raw)?|(total|user|system|ave)cpu"
    "|realtime|peak(rss|vmem)"
)
# By their starts, since sacct writes "CANCELLED by 1000" and "OUT_OF_ME+". ABORTED is Nextflow's.
UNFINISHED = (
    r"^\s*(ABORTED|BOOT_FAIL|CANCELLED|CONFIGURI|DEADLINE|FAILED|NODE_FAIL|OUT_OF_ME|PENDING|PREEMPTED|REQUEUE"
    "|RESIZING|RESV_DEL|REVOKED|RUNNING|SIGNALING|SPECIAL_E|STOPPED|SUSPENDED|TIMEOUT)"
)


def fold_steps(table: Sheet) -> None:
    """Leave one row for each job, with its steps' largest value in columns such as MaxRSS."""
    cells = table.cells
    if (name := _job_ids(table)) is None:
        return
    ids, parents = cells[name].str.strip_chars(), cells[name].str.extract(STEP)
    is_step = parents.is_in(ids.implode()).fill_null(False)
    if not is_step.any():
        return
    jobs = parents.zip_with(is_step, ids)
    for column in table.cells:
        if field := OF_STEPS.fullmatch(name_key(column.name)):
            # MaxRSSNode and MaxRSSTask go with the step that has the largest MaxRSS.
            rank = _ranks(table.cells[_field(table, field[1]) or column.name])
            frame = pl.DataFrame({"job": jobs, "cell": column, "rank": rank})
            largest = pl.col("cell").sort_by("rank").last().over("job")
            cells = cells.with_columns(frame.select(largest.alias(column.name)))
    table.cells = cells
    table.keep(~is_step)
    table.notes.append(f"Folded {counted(int(is_step.sum()), 'row')} of job steps into their jobs.")


def slurm_measure(table: Sheet, name: str) -> str | None:
    """Whether a column is one of Slurm's own that hold a "duration" or a "size"."""
    key = name_key(name)
    is_size = BYTES.fullmatch(key) or key == "reqmem"
    measure = "duration" if TIMES.fullmatch(key) else "size" if is_size else None
    return measure if measure and _job_ids(table) else None


def in_plain_forms(table: Sheet, text: pl.Series) -> pl.Series:
    """A column of Slurm's, without the forms that only its name or its neighbours explain."""
    if slurm_measure(table, text.name) == "duration":
        return text.str.replace(r"^(\d+-\d\d?)$", "${1}:00")
    if BYTES.fullmatch(name_key(text.name)):
        return text.str.replace(r"^(\d+)$", "${1}B")  # from --noconvert
    # 100Mc is memory for each CPU. Like --mem, the result is for each node.
    text = text.str.replace(r"^0[cn?]$", "0")
    cpus = _largest(table, "alloccpus", "ncpus", "reqcpus", "cpus")
    cpus = (cpus / _largest(table, "allocnodes", "nnodes", "reqnodes", "nodes").fill_null(1)).ceil()
    each = pl.lit(text).str.extract_groups(r"^(\d+(?:\.\d+)?)([KMGT])c$").struct
    total = pl.concat_str((each[0].cast(pl.Float64) * cpus).round(2), each[1])
    return table.cells.select(total.fill_null(text).alias(text.name)).to_series()


def state_column(table: Sheet, target: str) -> str | None:
    """The column that says whether a job's `target` is final."""
    return _field(table, "state", "status") if USAGE.fullmatch(name_key(target)) else None


def unfinished_jobs(table: Sheet, target: str, labels: pl.Series) -> tuple[pl.Series, pl.Series] | None:
    """Which labels are cut short, and which rows show anything of their label. None if all jobs finished."""
    if (name := state_column(table, target)) is None:
        return None
    states = table.cells[name].cast(pl.String)
    if not (unfinished := states.str.contains(UNFINISHED).fill_null(False)).any():
        return None
    unmeasured = unfinished & (labels.to_physical().cast(pl.Float64, strict=False).fill_null(0) == 0)
    for rows, result in ((unfinished & ~unmeasured, "cut short"), (unmeasured, "missing")):
        if rows.any():
            found = states.filter(rows).str.extract(r"(\w+)").unique().sort().to_list()
            jobs = counted(int(rows.sum()), "unfinished job")
            table.notes.append(f"{target!r} counts as {result} for {jobs}: {listed(found)}.")
    return unfinished, ~unmeasured


def _field(table: Sheet, *keys: str) -> str | None:
    return next((name for name in table.cells.columns if name_key(name) in keys), None)


def _job_ids(table: Sheet) -> str | None:
    return next((name for name in table.cells.columns if name.lower() in ("jobid", "jobidraw")), None)


def _largest(table: Sheet, *keys: str) -> pl.Expr:
    """Of the counts that are above 0. A waiting job has asked for CPUs, and has none yet."""
    names = [name for name in table.cells.columns if name_key(name) in keys]
    largest = pl.max_horizontal(0.0, pl.col(names).cast(pl.String).cast(pl.Float64, strict=False))
    return pl.when(largest > 0).then(largest)


def _ranks(column: pl.Series) -> pl.Series:
    """An empty cell is last. One that cannot be read outranks all, so that it is named and not lost."""
    text = column.str.strip_chars().fill_null("")
    ranks, cells = text.cast(pl.Float64, strict=False), Quantities(text.to_list())
    for notation in (Notation("size"), Notation("duration", pair="m:ss")):
        ranks = ranks.fill_null(pl.Series(cells.values(notation), nan_to_null=True))
    return ranks.fill_null(1e300).set(text == "", -1)
