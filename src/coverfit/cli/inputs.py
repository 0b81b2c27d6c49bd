"""The files that commands read, and what the user is told of them. It loads Polars, so import it late."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import coverfit
from coverfit.cli.options import ColumnOptions, FileOptions, OutcomeOptions
from coverfit.datafiles.layout import Layout, dates_among, typed
from coverfit.datafiles.memory import most_bytes
from coverfit.datafiles.parts import BATCH_ROWS, Parts, expand
from coverfit.datafiles.reading import are_parquet, parquet_table, read_batches, read_table
from coverfit.datafiles.roles import KnownRows, Roles, known_rows, model_layout
from coverfit.datafiles.sheet import Sheet
from coverfit.errors import CoverfitError, log
from coverfit.files import check_writable
from coverfit.wording import counted, listed

MOST_ROWS_WHOLE = 1_000_000
MOST_BYTES_WHOLE = 2**28


@dataclass(frozen=True)
class Files:
    paths: list[Path]
    columns: ColumnOptions
    reading: FileOptions
    calibration: str | None = None
    test: str | None = None

    def check(self, output: Path | None) -> None:
        """Refuse, before any work, a file that is given for two purposes."""
        inputs = [*self.paths, *expand(self.calibration or ()), *expand(self.test or ())]
        if output is not None:
            check_output(output, inputs)
        if len(expand(inputs)) < len(inputs):
            given = [
                "DATA",
                *(
                    name
                    for name, file in (("--calibration", self.calibration), ("--test", self.test))
                    if file
                ),
            ]
            raise CoverfitError(f"{' and '.join(given)} must be different files, with different rows.")

    def read_whole(self) -> tuple[Roles, KnownRows]:
        table = read_table(self.paths, self.reading.for_file())
        roles = Roles.choose(table, self.columns)
        rows = _read_rows(table, roles, roles.layout(), self.columns.drop_missing_target)
        _tell_columns(table, roles, rows.layout)
        return roles, rows

    def read_others(self, roles: Roles, layout: Layout) -> list[KnownRows | None]:
        """The calibration and test rows. They are read first, so that a fault does not cost a whole fit."""

        def read(name: str) -> KnownRows:
            table = read_table(expand(name), self.reading.for_file(name))
            return _read_rows(table, roles, layout, self.columns.drop_missing_target)

        return [None if name is None else read(name) for name in (self.calibration, self.test)]

    def streams(self, parameters: dict[str, Any], wanted: bool | None) -> bool:
        """`wanted` is the user's choice, if they made one."""
        has_peers = int(os.environ.get("WORLD_SIZE", "1")) > 1
        if has_peers and wanted is False:
            raise CoverfitError("Several processes always stream. Leave out --no-stream.")
        if has_peers or wanted is not None:
            return has_peers or bool(wanted)
        can_stream = parameters["learner"] in ("auto", "network") and parameters["solver"] != "alternating"
        if not can_stream or self.columns.time is not None or not are_parquet(self.paths):
            return False
        parts = Parts(self.paths)
        return parts.rows > MOST_ROWS_WHOLE or parts.bytes_in_memory > min(MOST_BYTES_WHOLE, most_bytes())

    def stream(self) -> tuple[Roles, Layout, Callable[[int, int], Iterable[Any]], int]:
        """Also returns the `read` and `rows` of `fit_batches`."""
        if not are_parquet(self.paths):
            roles, whole = self.read_whole()

            def read_whole(start: int, stop: int) -> Iterator[Any]:
                for first in range(start, stop, BATCH_ROWS):
                    yield [
                        None if part is None else part[first : min(first + BATCH_ROWS, stop)]
                        for part in whole.arguments
                    ]

            return roles, whole.layout, read_whole, whole.arguments[0].height
        parts, options = Parts(self.paths), self.reading.for_file()
        first = next(read_batches(self.paths, options))
        roles = Roles.choose(first, self.columns)
        layout = typed(first, [*roles.features, roles.target, *filter(None, [roles.weight])], roles.layout())[
            1
        ]
        log.info(f"Streaming {counted(parts.rows, 'row')} from {parts.name}.")
        _tell_columns(first, roles, layout)

        def read(start: int, stop: int) -> Iterator[Any]:
            for cells in parts.between(start, stop):
                table = parquet_table(parts, cells, options, rows_before=start)
                rows = known_rows(table, roles, roles.layout(), self.columns.drop_missing_target)
                start += cells.height
                if rows.kept.any():
                    yield rows.arguments

        # One batch may lack a column's values, so later files are read by the kinds that the encoder found.
        settled = {name: layout["columns"][name] for name in roles.layout()["columns"]}
        return roles, layout | {"columns": settled}, read, parts.rows


def estimator_for(roles: Roles, parameters: dict[str, Any]) -> coverfit.BoundRegressor:
    return coverfit.BoundRegressor(**parameters, by=list(roles.by) or None, time=roles.time)


def read_outcomes(
    model: coverfit.BoundRegressor, options: OutcomeOptions, tables: Iterable[Sheet]
) -> Iterator[KnownRows]:
    """The rows with outcomes, of each table that has some. Tables may be the batches of one file."""
    roles, layout = Roles.of_model(model, options.target, options.weight), model_layout(model)
    # Under whatever name they come, outcomes and weights have the units that they had in fitting.
    for name, fitted in ((roles.target, model.target_name_), (roles.weight, layout.get("weight"))):
        if name is not None:
            layout["columns"][name] = layout["columns"].get(fitted, {"kind": "number", "unit": None})
    if roles.time is not None:
        layout["columns"][roles.time] |= {"orders_rows": True}
    read = kept = 0
    notes: list[str] = []
    for table in tables:
        rows = known_rows(table, roles, layout, options.drop_missing_target)
        read, kept, notes = read + table.cells.height, kept + int(rows.kept.sum()), notes or table.notes
        if rows.kept.any():
            yield rows if roles.time else _with_other_dates(table, rows)
    log.info("\n  ".join([f"Read {counted(read, 'row')} from {table.name}.", *notes]))
    if not kept:
        raise roles.no_outcomes(table)
    if kept < read:
        log.info(f"Left out {counted(read - kept, 'row')}, where the target is missing or infinite.")


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, an output that cannot be written or that is one of the inputs."""
    for path in inputs:
        if output.exists() and path.exists() and os.path.samefile(output, path):
            raise CoverfitError(f"The output {output} would overwrite the input {path}. Choose another name.")
    check_writable(output)


def _read_rows(table: Sheet, roles: Roles, layout: Layout, drop_missing_target: bool) -> KnownRows:
    """The `known_rows` of a whole file. Says what was read, and what was left out."""
    rows = known_rows(table, roles, layout, drop_missing_target)
    log.info("\n  ".join([f"Read {counted(table.cells.height, 'row')} from {table.name}.", *table.notes]))
    if not rows.kept.any():
        raise roles.no_outcomes(table)
    if len(dropped := (~rows.kept).arg_true()):
        log.info(
            f"Left out {table.some_rows(len(dropped), dropped[0])}, where the target is missing or infinite."
        )
    return rows


def _tell_columns(table: Sheet, roles: Roles, layout: Layout) -> None:
    """Say how each column is used, so that a wrong type or a column that leaks the target is seen."""
    log.info(f"  Target: {roles.target!r}" + (f", weighted by {roles.weight!r}" if roles.weight else ""))
    for words, names in roles.features_by_kind(layout).items():
        log.info(f"  Features with {words}: {listed(names)}")
    used = {roles.target, roles.weight, *roles.features}
    if unused := [name for name in table.cells.columns if name not in used]:
        log.info(f"  Left out: {listed(unused)}")


def _with_other_dates(table: Sheet, rows: KnownRows) -> KnownRows:
    """Without a time column, misses may cluster along dates that are not features."""
    used, (X, y, weights) = {table.find(name) for name in rows.layout["columns"]}, rows.arguments
    dates = dates_among(table, [name for name in table.cells.columns if name not in used], rows.layout)
    return rows._replace(arguments=(X.hstack([column.filter(rows.kept) for column in dates]), y, weights))
