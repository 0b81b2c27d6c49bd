"""The rows that commands work on. This module loads Polars, so commands import it late."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from coverfit.cli.options import ColumnOptions
from coverfit.cli.running import counted, tell
from coverfit.errors import CoverfitError
from coverfit.files import check_writable
from coverfit.tables.columns import KIND_WORDS, as_kind, listed
from coverfit.tables.reading.layout import Layout, fitted_layout, typed
from coverfit.tables.reading.table import NoRowsError, Table

if TYPE_CHECKING:
    from coverfit.estimator import BoundRegressor


@dataclass(frozen=True)
class Roles:
    """Each column's part in a fit, under the name that the training file gives it."""

    target: str
    features: tuple[str, ...]  # `by` and `time` are among them
    by: tuple[str, ...] = ()
    time: str | None = None
    weight: str | None = None

    @classmethod
    def choose(cls, table: Table, options: ColumnOptions) -> Roles:
        target, by = table.find(options.target), table.find_all(options.by)
        time, weight = (None if name is None else table.find(name) for name in (options.time, options.weight))
        chosen, dropped = table.find_all(options.features), table.find_all(options.drop)
        needed = [*chosen, *by, *filter(None, [time])]
        for names, role in (([target], "--target"), ([weight], "--weight"), (dropped, "--drop")):
            if clashes := [name for name in [*needed, *[target] * (role != "--target")] if name in names]:
                raise CoverfitError(
                    f"Column {clashes[0]!r} is given to {role} and to another option, but a column has one "
                    "part in a fit. Take it out of one of them."
                )
        unwanted = {target, weight, *dropped, *table.unnamed}
        features = [
            name for name in table.cells.columns if name in needed or not (chosen or name in unwanted)
        ]
        if not features:
            raise CoverfitError(f"{table.name} has no column left to predict {target!r} from. Add a feature.")
        return cls(target, tuple(features), tuple(by), time, weight)

    def layout(self) -> Layout:
        """What the roles settle about reading, before any cell is seen."""
        columns: Layout = {name: {"kind": "number"} for name in (self.target, self.weight) if name}
        columns |= {self.time: {"orders_rows": True}} if self.time else {}
        return {"columns": columns, "weight": self.weight}

    def estimator(self, parameters: dict[str, Any]) -> BoundRegressor:
        from coverfit.estimator import BoundRegressor

        return BoundRegressor(**parameters, by=list(self.by) or None, time=self.time)

    def no_outcomes(self, table: Table) -> NoRowsError:
        return NoRowsError(
            f"The target {self.target!r} has no values in {table.name}. Give rows with known outcomes."
        )


@dataclass(frozen=True)
class Labelled:
    X: pl.DataFrame
    y: pl.Series
    weights: pl.Series | None
    layout: Layout
    kept: pl.Series  # which of the table's rows these are

    @property
    def arguments(self) -> tuple[pl.DataFrame, pl.Series] | tuple[pl.DataFrame, pl.Series, pl.Series]:
        """What the estimator's methods take: X and y, then the weights if there are any."""
        return (self.X, self.y) if self.weights is None else (self.X, self.y, self.weights)


def labelled_rows(table: Table, roles: Roles, layout: Layout, drop_missing_target: bool) -> Labelled:
    """The `known_rows` of a whole file. Says what was read, and what was left out."""
    rows = known_rows(table, roles, layout, drop_missing_target)
    tell_read(table)
    if not rows.kept.any():
        raise roles.no_outcomes(table)
    if not rows.kept.all():
        tell(f"Left out {_rows_where(table, ~rows.kept)}, where the target is missing or infinite.")
    return rows


def known_rows(table: Table, roles: Roles, layout: Layout, drop_missing_target: bool) -> Labelled:
    """The typed rows that have a target, perhaps none. An error names the file's own row."""
    frame, layout = typed(table, [*roles.features, roles.target, *filter(None, [roles.weight])], layout)
    y = as_kind(frame[roles.target], "number")
    kept = y.is_finite().fill_null(False)
    if not drop_missing_target:
        remedy = "Fill them in, or leave those rows out with --drop-missing-target."
        _refuse_any(table, ~kept, f"The target {roles.target!r} is missing or infinite", remedy)
    weights = None if roles.weight is None else as_kind(frame[roles.weight], "number")
    if weights is not None:
        usable = (weights.is_finite() & (weights >= 0)).fill_null(False)
        _refuse_any(
            table, kept & ~usable, f"The weight {roles.weight!r} is missing or negative", "Mend them."
        )
        weights = weights.filter(kept)
    if roles.time is not None:
        untimed = kept & frame[roles.time].is_null()
        _refuse_any(
            table, untimed, f"The time {roles.time!r} is missing", "Fill them in or remove those rows."
        )
    return Labelled(
        frame.select(pl.nth(range(len(roles.features)))).filter(kept), y.filter(kept), weights, layout, kept
    )


def model_layout(model: BoundRegressor) -> Layout:
    """How to read a file for a fitted model."""
    groups = model.model_.groups
    return fitted_layout(model.encoder_, model.layout_, dict(zip(groups.by, groups.names, strict=True)))


def keep_layout(model: BoundRegressor, layout: Layout) -> None:
    """Let a fitted model remember how its file was read."""
    offsets = {name: column.get("offset") for name, column in layout["columns"].items()}
    predictor = replace(model.model_.predictor, encoder=model.encoder_.with_offsets(offsets))
    model.model_, model.layout_ = replace(model.model_, predictor=predictor), layout


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, an output that cannot be written or that is one of the inputs."""
    for path in inputs:
        if output.exists() and path.exists() and os.path.samefile(output, path):
            raise CoverfitError(f"The output {output} would overwrite the input {path}. Choose another name.")
    check_writable(output)


def tell_read(table: Table) -> None:
    tell(f"Read {counted(table.cells.height, 'row')} from {table.name}.")
    for note in table.notes:
        tell(f"  {note}")


def tell_columns(table: Table, roles: Roles, layout: Layout) -> None:
    """Say how each column is used, so that a wrong type or a column that leaks the target is seen."""
    tell(f"  Target: {roles.target!r}" + (f", weighted by {roles.weight!r}" if roles.weight else ""))
    for kind, words in KIND_WORDS.items():
        if names := [name for name in roles.features if layout["columns"][name]["kind"] == kind]:
            tell(f"  Features with {words}: {listed(names)}")
    used = {roles.target, roles.weight, *roles.features}
    if unused := [name for name in table.cells.columns if name not in used]:
        tell(f"  Left out: {listed(unused)}")


def _rows_where(table: Table, marked: pl.Series) -> str:
    first = table.rows[marked.arg_true()[0]]
    return f"{marked.sum():,} of the {len(marked):,} rows of {table.name} (the first is row {first})"


def _refuse_any(table: Table, marked: pl.Series, problem: str, remedy: str) -> None:
    if marked.any():
        raise CoverfitError(f"{problem} in {_rows_where(table, marked)}. {remedy}")
