"""The files that commands read, and what the user is told of them. It loads Polars, so import it late."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import coverfit
from coverfit.cli.options import ColumnOptions, OutcomeOptions
from coverfit.datafiles.layout import Layout, dates_among, typed
from coverfit.datafiles.memory import most_bytes
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.parts import BATCH_ROWS, PARQUET_SUFFIXES, ParquetParts, expand
from coverfit.datafiles.reading import (
    EXCEL_SUFFIXES,
    are_parquet,
    parquet_table,
    read_batches,
    read_second,
    read_table,
)
from coverfit.datafiles.roles import KnownRows, Roles, known_rows
from coverfit.datafiles.sheet import Sheet
from coverfit.errors import CoverfitError, log
from coverfit.files import check_writable
from coverfit.wording import counted, join, listed

MOST_ROWS_WHOLE = 1_000_000
MOST_BYTES_WHOLE = 2**28
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
DATA_SUFFIXES = (*PARQUET_SUFFIXES, *EXCEL_SUFFIXES, ".csv", ".tsv", ".txt", *PACKED_SUFFIXES)
# Each kind's usual ending, and what its first bytes hold.
OUTPUTS = {
    "a model": (".coverfit", rb'"coverfit"'),
    "an ONNX model": (".onnx", rb"\x12\x08coverfit"),
    "a page": (".html", rb"(?i)^<!doctype html"),
}


@dataclass(frozen=True)
class Files:
    data: list[str]
    columns: ColumnOptions
    reading: ReadOptions
    calibration: str | None = None
    test: str | None = None

    @cached_property
    def paths(self) -> list[Path]:
        return expand(self.data)

    @property
    def inputs(self) -> list[Path]:
        return [*self.paths, *expand(self.calibration or ()), *expand(self.test or ())]

    def check(self, output: Path | None, kind: str) -> None:
        """Refuse, before any work, a file that is given for two purposes."""
        check_output(output, inputs := self.inputs, kind)
        if len(expand(inputs)) < len(inputs):
            given = filter(None, ["DATA", self.calibration and "--calibration", self.test and "--test"])
            raise CoverfitError(f"{' and '.join(given)} must be different files, with different rows.")

    def read_whole(self) -> tuple[Roles, KnownRows]:
        table = read_table(self.paths, self.reading)
        roles = Roles.choose(table, self.columns)
        rows = self._rows(table, roles, roles.layout())
        _tell_columns(table, roles, rows.layout)
        return roles, rows

    def read_others(self, roles: Roles, layout: Layout) -> list[KnownRows | None]:
        """The calibration and test rows. They are read first, so that a fault does not cost a whole fit."""
        return [
            None if name is None else self._rows(read_second(name, self.reading), roles, layout)
            for name in (self.calibration, self.test)
        ]

    def _rows(self, table: Sheet, roles: Roles, layout: Layout) -> KnownRows:
        rows = read_rows(table, roles, layout, self.columns.drop_missing_target)
        if len(dropped := (~rows.kept).arg_true()):
            _tell_left_out(table.some_rows(len(dropped), dropped[0]))
        return rows

    def streams(self, parameters: dict[str, Any], wanted: bool | None) -> bool:
        """`wanted` is the user's choice, if they made one."""
        has_peers = int(os.environ.get("WORLD_SIZE", "1")) > 1
        if has_peers and wanted is False:
            raise CoverfitError("Several processes always stream. Leave out --no-stream.")
        if has_peers or wanted is not None:
            return has_peers or bool(wanted)
        if parameters["calibration_size"] == "cross" or not are_parquet(self.paths):
            return False
        parts = ParquetParts(self.paths)
        large = parts.rows > MOST_ROWS_WHOLE or parts.bytes_in_memory > MOST_BYTES_WHOLE
        # Trees and lines are quick enough to learn from all rows that memory can hold.
        slow = parameters["learner"] in ("auto", "network") and parameters["solver"] != "alternating"
        return (large and slow) or parts.bytes_in_memory > most_bytes()

    def stream(self) -> tuple[Roles, Layout, Callable[[int, int], Iterable[Any]], int]:
        """Also returns the `read` and `rows` of `fit_batches`."""
        if not are_parquet(self.paths):
            roles, whole = self.read_whole()

            def read_whole(start: int, stop: int) -> Iterator[Any]:
                for first in range(start, stop, BATCH_ROWS):
                    yield whole.batch.at(slice(first, min(first + BATCH_ROWS, stop)))

            return roles, whole.layout, read_whole, whole.batch.X.height
        parts, first = ParquetParts(self.paths), next(read_batches(self.paths, self.reading))
        roles = Roles.choose(first, self.columns)
        layout = typed(first, roles.columns, roles.layout())[1]
        log.info(f"Streaming {counted(parts.rows, 'row')} from {parts.name}.")
        _tell_columns(first, roles, layout)

        # One batch may lack a column's values, so most are read by the kinds that the encoder finds.
        known = set(roles.layout()["columns"]) - set(roles.by) | {roles.time}
        columns = {
            name: each for name, each in layout["columns"].items() if name in known or "notation" in each
        }
        settled = layout | {"columns": roles.layout()["columns"] | columns}

        def read(start: int, stop: int) -> Iterator[Any]:
            for cells in parts.between(start, stop):
                table = parquet_table(parts, cells, self.reading, rows_before=start)
                rows = known_rows(table, roles, settled, self.columns.drop_missing_target)
                start += cells.height
                if rows.kept.any():
                    yield rows.batch

        return roles, settled, read, parts.rows


def estimator_for(roles: Roles, parameters: dict[str, Any]) -> coverfit.BoundRegressor:
    return coverfit.BoundRegressor(**parameters, **roles.parameters())


def read_outcomes(
    model: coverfit.BoundRegressor, options: OutcomeOptions, tables: Iterable[Sheet]
) -> Iterator[KnownRows]:
    """The rows with outcomes, of each table that has some. Tables may be the batches of one file."""
    read = kept = 0
    notes: list[str] = []
    for table in tables:
        if not read:
            roles = Roles.of_model(model, table, options)
            layout = roles.layout_for(model)
        rows = known_rows(table, roles, layout, options.drop_missing_target)
        read, kept, notes = read + table.cells.height, kept + int(rows.kept.sum()), notes or table.notes
        if rows.kept.any():
            yield rows if roles.time else _with_other_dates(table, rows)
    tell_read(read, table, notes)
    if not kept:
        raise roles.no_outcomes(table)
    if kept < read:
        _tell_left_out(counted(read - kept, "row"))


def files_name(*paths: Path) -> str:
    """For a page that is sent on, and so without folders."""
    return join([path.name for path in paths])


def check_output(output: Path | None, inputs: Iterable[Path], kind: str) -> None:
    """Refuse, before any work, an output that cannot be written, is an input, or is of another `kind`."""
    if output is None:
        return
    for path in inputs:
        if output.exists() and path.exists() and os.path.samefile(output, path):
            raise CoverfitError(f"The output {output} would overwrite the input {path}. Choose another name.")
    check_writable(output)
    if kind == "table":
        return
    ending, start = OUTPUTS[kind]
    if output.suffix.lower() in DATA_SUFFIXES:
        raise CoverfitError(
            f"{output} is the name of a data file, and this writes {kind}. End it in {ending}."
        )
    if output.exists() and output.suffix.lower() != ending:
        with output.open("rb") as file:
            if (found := file.read(64)) and not re.search(start, found):
                raise CoverfitError(f"{output} exists, and is not {kind}. Choose another name, or delete it.")


def holds_model(path: Path) -> bool:
    ending, start = OUTPUTS["a model"]
    if path.suffix.lower() in DATA_SUFFIXES or not path.is_file():
        return path.suffix.lower() == ending
    with path.open("rb") as file:
        return bool(re.search(start, file.read(64)))


def read_rows(table: Sheet, roles: Roles, layout: Layout, drop_missing_target: bool) -> KnownRows:
    """The `known_rows` of a whole file, which must have some. Says what was read."""
    rows = known_rows(table, roles, layout, drop_missing_target)
    tell_read(table.cells.height, table, table.notes)
    if not rows.kept.any():
        raise roles.no_outcomes(table)
    return rows


def tell_read(rows: int, table: Sheet, notes: list[str]) -> None:
    log.info("\n  ".join([f"Read {counted(rows, 'row')} from {table.name}.", *notes]))


def _tell_left_out(rows: str) -> None:
    log.info(f"Left out {rows}, where the target is missing or infinite.")


def _tell_columns(table: Sheet, roles: Roles, layout: Layout) -> None:
    """Say how each column is used, so that a wrong type or a column that leaks the target is seen."""
    kind = layout["columns"][roles.target]["kind"]
    remarks = [
        None if kind == "number" else f"as {kind.split()[-1]}s",
        roles.weight and f"weighted by {roles.weight!r}",
        roles.censored and f"cut short where {roles.censored!r} says so",
    ]
    log.info(", ".join([f"  Target: {roles.target!r}", *filter(None, remarks)]))
    if roles.carried:
        log.info(f"  Identifiers: {listed(roles.carried)}")
    for words, names in roles.features_by_kind(layout).items():
        log.info(f"  Features with {words}: {listed(names)}")
    used = set(roles.columns)
    if unused := [name for name in table.cells.columns if name not in used]:
        log.info(f"  Left out: {listed(unused)}")


def _with_other_dates(table: Sheet, rows: KnownRows) -> KnownRows:
    """Without a time column, misses may cluster along dates that are not features."""
    used = {table.find(name) for name in rows.layout["columns"]}
    dates = dates_among(table, [name for name in table.cells.columns if name not in used], rows.layout)
    X = rows.batch.X.hstack([column.filter(rows.kept) for column in dates])
    return rows._replace(batch=rows.batch._replace(X=X))
