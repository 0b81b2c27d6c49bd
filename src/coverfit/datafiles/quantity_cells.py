"""Durations and sizes in a file's cells."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import msgspec
import polars as pl

from coverfit.datafiles.cells import TextCells, blanked
from coverfit.datafiles.date_cells import clock_times
from coverfit.datafiles.number_cells import UNCLEAR_MARK, Marks
from coverfit.datafiles.slurm import in_plain_forms, slurm_measure
from coverfit.units.notation import SECOND, Notation
from coverfit.units.quantities import EXAMPLES, Quantities, UnclearError

NO_DURATION = ["unlimited", "partition_limit", "invalid"]  # as Slurm writes them
DURATION_NAME = re.compile(r"(?i)elapsed|duration|(time|wall)[ _]?limit|(run|wall|real)[ _]?time|cpu")
NO_TIME_OF_DAY = r"^(-|24:0*[1-9]|24:00:0*[1-9]|(2[5-9]|[3-9]\d|\d{3,}):|\d+[-.]\d+:|\d+ day|\d+:\d\d[.,]\d)"
FEW_VALUES = 10
UNCLEAR_PAIR = (
    "may be hours and minutes, or minutes and seconds. Say which with --durations h:mm or --durations m:ss."
)


def quantity_measure(cells: TextCells, sample: TextCells) -> str | None:
    """Whether a column that is first seen holds a "duration" or a "size"."""
    if measure := slurm_measure(cells.table, cells.text.name):
        plain = blanked(in_plain_forms(cells.table, cells.text), NO_DURATION).drop_nulls().unique()
        if any(shape and shape.measure == measure for shape in Quantities(plain.to_list()).shapes):
            return measure
    found = Quantities(blanked(sample.text, NO_DURATION).drop_nulls().to_list())
    measure = found.measure()
    if measure is None or cells.layout.get("is_target"):
        return measure
    if sample.are_mostly(clock_times(sample).is_not_null()):
        is_told = cells.table.options.durations and not cells.layout.get("orders_rows")
        if is_told or DURATION_NAME.search(cells.text.name) or cells.text.str.contains(NO_TIME_OF_DAY).any():
            return measure
        return None
    if None in found.shapes and sample.text.n_unique() <= FEW_VALUES:  # 3G, 4G and LTE
        cells.note(f"has {measure}s among other text, and is read as categories.")
        return None
    return measure


@dataclass(frozen=True)
class QuantityCells:
    """A column that waits for the file's decimal mark. It gives durations, or floats of bytes."""

    cells: TextCells

    def read(self, marks: Marks) -> pl.Series:
        cells, layout = self.cells, self.cells.layout
        if is_slurms := slurm_measure(cells.table, cells.text.name):
            cells = replace(cells, text=in_plain_forms(cells.table, cells.text))
        if layout["kind"] == "duration":
            cells = replace(cells, text=blanked(cells.text, NO_DURATION))
        distinct = cells.text.drop_nulls().unique(maintain_order=True)
        found = Quantities(distinct.to_list())
        notation = self._notation(found, marks, bool(is_slurms))
        numbers = pl.Series(found.values(notation), nan_to_null=True)
        values = cells.text.replace_strict(distinct, numbers, default=None, return_dtype=pl.Float64)
        if (per_cpu := cells.text.str.contains(r"\d[KMGT]c$").index_of(True)) is not None:
            problem = "is memory for each CPU. Add the job's CPUs, in a column named ReqCPUS beside JobID."
            raise cells.error(per_cpu, problem)
        values = cells.checked(values, EXAMPLES[notation.measure])
        return as_durations(values) if notation.kind == "duration" else values

    def _notation(self, found: Quantities, marks: Marks, is_slurms: bool) -> Notation:
        cells, layout, options = self.cells, self.cells.layout, self.cells.table.options
        fitted = msgspec.convert(layout["notation"], Notation) if "notation" in layout else None
        pair = options.durations or (fitted.pair if fitted else None)
        mark = marks.likely or (fitted.mark if fitted else "" if cells.table.separator == ";" else None)
        # Where a new feature has only cells like 36:00, either reading keeps their order.
        only_pairs = {shape.style for shape in found.shapes if shape and shape.measure} == {"pair"}
        if only_pairs and not pair and cells.may_be_text and not layout.get("is_target"):
            pair = "h:mm"
            cells.note("is read as hours and minutes; --durations m:ss changes that.")
        try:
            notation = found.notation("duration" if layout["kind"] == "duration" else "size", pair, mark)
        except UnclearError as error:
            problem = UNCLEAR_PAIR if error.what == "pair" else UNCLEAR_MARK
            raise cells.error(cells.text.index_of(error.text) or 0, problem) from None
        if not cells.is_new:
            return replace(notation, kind=layout["kind"])
        notation = notation.for_slurm() if is_slurms and notation.kind != "decimal size" else notation
        layout["kind"], layout["notation"] = notation.kind, msgspec.to_builtins(notation)
        if notation.measure == "size" and (unit := notation.units[-1]).lower() not in ("b", "bytes"):
            cells.note(f"is read as sizes, with 1 {unit} as {notation.size_of(unit):,} bytes.")
        return notation


def as_durations(seconds: pl.Series) -> pl.Series:
    return (seconds * SECOND).round().cast(pl.Int64, strict=False).cast(pl.Duration("us"))
