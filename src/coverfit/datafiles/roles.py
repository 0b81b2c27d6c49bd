"""Which column of a file is the target, which are features, and the rows whose outcome is known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from coverfit.datafiles.layout import Layout, fitted_layout, typed
from coverfit.datafiles.sheet import NoRowsError, Sheet
from coverfit.datafiles.slurm import state_column, unfinished_jobs
from coverfit.errors import BadRowsError, CoverfitError, log
from coverfit.frames.observed import as_labels, label_column
from coverfit.frames.series import as_column
from coverfit.tables.encoding import as_times
from coverfit.tables.groups import MISSING_GROUP
from coverfit.tables.table import KIND_WORDS, Column
from coverfit.units.notation import Notation
from coverfit.wording import listed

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
    cluster: tuple[str, ...] = ()
    row_id: str | None = None
    carried: tuple[str, ...] = ()  # columns of X that are not features
    censored: str | None = None
    censored_values: tuple[str, ...] = ()  # those that mark a row, if the column is not true or false
    monotone: dict[str, int] = field(default_factory=dict)
    whole: bool = False  # the user has said that no outcome is cut short

    @classmethod
    def choose(cls, table: Sheet, options: Any) -> Roles:
        """`options` has an attribute for each option that names columns."""
        target = table.find(options.target)
        by, cluster = table.find_all(options.by), table.find_all(options.cluster)
        singles = (options.time, options.weight, options.row_id)
        time, weight, row_id = (name and table.find(name) for name in singles)
        censored, values = _censored(table, options.censored)
        chosen, dropped = table.find_all(options.features), table.find_all(options.drop)
        rising, falling = table.find_all(options.increasing), table.find_all(options.decreasing)
        needed = [*chosen, *by, *filter(None, [time]), *rising, *falling]
        carried = [name for name in dict.fromkeys([*cluster, row_id]) if name and name not in (*by, time)]
        _check_apart({"--increasing": rising, "--decreasing": falling})
        _check_apart(
            {
                "--target": [target],
                "--weight": [weight],
                "--censored": [censored],
                "--drop": [name for name in dropped if name not in (weight, censored, *carried)],
                "--cluster or --row-id": carried,
                "another option": needed,
            }
        )
        unwanted = {target, weight, censored, *carried, *dropped, *table.unnamed, state_column(table, target)}
        present = table.cells.columns
        features = [name for name in present if name in needed or not (chosen or name in unwanted)]
        if not features:
            raise CoverfitError(f"{table.name} has no column left to predict {target!r} from. Add a feature.")
        return cls(
            target,
            tuple(features),
            tuple(by),
            time,
            weight,
            tuple(cluster),
            row_id,
            tuple(carried),
            censored,
            values,
            dict.fromkeys(rising, 1) | dict.fromkeys(falling, -1),
            whole=bool(options.censored) and not censored,
        )

    @classmethod
    def of_model(cls, model: BoundRegressor, table: Sheet, options: Any) -> Roles:
        """As in fitting, unless the `target`, `weight` or `censored` of `options` names another column."""
        fitted, features = model.layout_ or {}, model.encoder_.columns
        if (target := options.target or model.target_name_) is None:
            raise CoverfitError(
                "The model was fitted on labels without a name. Name their column with --target."
            )
        weight = options.weight or fitted.get("weight")
        censored, values = _censored(table, options.censored)
        if options.censored is None and (marks := fitted.get("censored")):
            if table.among(marks[:1]):
                censored, values = marks[0], tuple(marks[1:])
            else:
                log.info(f"{table.name} has no column {marks[0]!r}, so no outcome counts as cut short.")
        headers = [table.find(name) for name in (target, weight, censored) if name]
        if len(set(headers)) < len(headers) or set(headers) & set(map(table.find, features)):
            raise CoverfitError(
                "--target, --weight and --censored must name different columns that are not the model's "
                "features."
            )
        return cls(
            target,
            features,
            time=model.certificate_.time,
            weight=weight,
            carried=tuple(table.among(sorted(model.model_.unread))),
            censored=censored,
            censored_values=values,
            whole=bool(options.censored) and not censored,
        )

    @property
    def columns(self) -> list[str]:
        """All that are read."""
        return [*self.features, *self.carried, self.target, *filter(None, [self.weight, self.censored])]

    def parameters(self) -> dict[str, Any]:
        """The estimator's parameters that name columns."""
        named = {"by": list(self.by), "cluster": list(self.cluster), "monotone": self.monotone}
        singles = {"time": self.time, "row_id": self.row_id}
        return {name: value or None for name, value in named.items()} | singles

    def layout(self) -> Layout:
        """What the roles settle about reading, before any cell is seen."""
        columns: Layout = {name: {"is_name": True} for name in self.by}
        columns |= {name: {"kind": "text", "is_name": True} for name in self.carried}
        columns[self.target] = {"is_target": True}
        for name, layout in (
            (self.weight, {"kind": "number"}),
            (self.time, {"orders_rows": True}),
            (self.censored, {"kind": "text" if self.censored_values else "boolean"}),
        ):
            columns |= {name: layout} if name else {}
        censored = self.censored and [self.censored, *self.censored_values]
        return {"columns": columns, "weight": self.weight, "censored": censored}

    def layout_for(self, model: BoundRegressor) -> Layout:
        """Under whatever name they come, outcomes and weights have the units that they had in fitting."""
        layout, own = model_layout(model), self.layout()["columns"]
        columns = layout["columns"]
        for name, fitted in ((self.target, model.target_name_), (self.weight, layout.get("weight"))):
            if name is not None:
                columns[name] = columns.get(fitted, {"kind": "number", "unit": None})
        if (notation := model.certificate_.promise.grid.notation) is not None:
            saved = msgspec.to_builtins(notation)
            columns[self.target] = {"kind": notation.kind, "notation": saved, "is_target": True}
        for name in filter(None, [*self.carried, self.censored]):
            columns[name] = own[name]
        if self.time is not None:
            columns[self.time] |= own[self.time]
        return layout

    def features_by_kind(self, layout: Layout) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {words: [] for words in KIND_WORDS.values()}
        for name in self.features:
            found[KIND_WORDS[layout["columns"][name]["kind"]]].append(name)
        return {words: names for words, names in found.items() if names}

    def no_outcomes(self, table: Sheet) -> NoRowsError:
        return NoRowsError(
            f"The target {self.target!r} has no values in {table.name}. Give rows with known outcomes."
        )


class FitArguments(NamedTuple):
    """Rows as the estimator takes them."""

    X: pl.DataFrame
    y: pl.Series | Column  # the second for durations and sizes that carry their notation
    weights: pl.Series | None
    censored: pl.Series | None

    def at(self, rows: np.ndarray | slice) -> FitArguments:
        parts: Any = (None if part is None else part[rows] for part in self)
        return FitArguments(*parts)


class KnownRows(NamedTuple):
    batch: FitArguments
    layout: Layout
    kept: pl.Series  # which of the sheet's rows these are

    def among(self, rows: np.ndarray) -> FitArguments:
        """For a mask over the sheet's rows."""
        return self.batch.at(np.flatnonzero(rows[self.kept.to_numpy()]))


def known_rows(table: Sheet, roles: Roles, layout: Layout, drop_missing_target: bool) -> KnownRows:
    """The typed rows that have a target, perhaps none. An error names the file's own row."""
    frame, layout = typed(table, roles.columns, layout)
    batch = FitArguments(
        frame.select(pl.nth(range(len(roles.features) + len(roles.carried)))),
        _labels(frame[roles.target], layout["columns"][roles.target]),
        None if roles.weight is None else frame[roles.weight],
        None if roles.censored is None else _flags(table, frame[roles.censored], roles.censored_values),
    )
    kept = pl.repeat(True, frame.height, eager=True)
    batch = batch._replace(censored=~kept) if roles.whole else batch
    if jobs := unfinished_jobs(table, roles.target, frame[roles.target]):
        cut, kept = jobs
        batch = batch._replace(censored=cut if batch.censored is None else cut | batch.censored)
    if drop_missing_target:
        labels = as_column(roles.target, batch.y)
        numbers = labels.as_kind("number") if labels.kind == "text" else labels
        kept &= pl.Series(np.isfinite(numbers.floats()))
    if not kept.all():
        batch = batch.at(kept.arg_true().to_numpy())
    try:
        for what, values in (("label", batch.y), ("weight", batch.weights), ("flag", batch.censored)):
            if values is not None:
                as_labels(values, None, len(values), what)
        if roles.time is not None:
            as_times(as_column(roles.time, batch.X[roles.time]))
    except BadRowsError as error:
        problem, remedy = {
            "label": (
                f"The target {roles.target!r} is missing or infinite",
                "Fill them in, or leave those rows out with --drop-missing-target.",
            ),
            "weight": (f"The weight {roles.weight!r} is missing or negative", "Mend them."),
            "flag": (
                f"The flag {roles.censored!r} is missing",
                f"Fill them in, or name the values that mark a row, as in --censored {roles.censored}=yes.",
            ),
            "time": (f"The time {roles.time!r} is missing", "Fill them in or remove those rows."),
        }[error.part]
        rows = table.some_rows(error.rows, kept.arg_true()[error.first])
        raise CoverfitError(f"{problem} in {rows}. {remedy}") from None
    return KnownRows(batch, layout, kept)


def label_values(model: BoundRegressor, table: Sheet, name: str) -> np.ndarray:
    """A column of values like the model's labels, as numbers. An empty cell gives NaN."""
    layout = Roles(target=name, features=()).layout_for(model)
    frame, layout = typed(table, [name], layout)
    labels, notation = _labels(frame[name], layout["columns"][name]), model.certificate_.promise.grid.notation
    return label_column(labels, None, frame.height, notation).floats()


def model_layout(model: BoundRegressor) -> Layout:
    """How to read a file for a fitted model."""
    groups: dict[str, list[str]] = {}
    for tally in model.certificate_.groups:
        if tally.group != MISSING_GROUP:
            groups.setdefault(str(tally.column), []).append(str(tally.group))
    return fitted_layout(model.encoder_, model.layout_, groups)


def _check_apart(roles: dict[str, Sequence[str | None]]) -> None:
    for (first, some), (second, others) in combinations(roles.items(), 2):
        if clashes := [name for name in some if name is not None and name in others]:
            raise CoverfitError(
                f"Column {clashes[0]!r} is given to {first} and to {second}, but a column has one part in a "
                "fit. Take it out of one of them."
            )


def _censored(table: Sheet, text: str | None) -> tuple[str | None, tuple[str, ...]]:
    """From COLUMN, from COLUMN=VALUES, or from false."""
    if text and text.lower() == "false" and text not in table.cells.columns:
        return None, ()
    if text is None or text in table.cells.columns or "=" not in text:
        return text and table.find(text), ()
    name, _, values = text.partition("=")
    return table.find(name), tuple(value.strip() for value in values.split(","))


def _flags(table: Sheet, column: pl.Series, values: Sequence[str]) -> pl.Series:
    if not values:
        return column
    given = pl.Series(values, dtype=pl.String)
    # A stock of 0 is often written with decimals.
    cells, marks = (each.str.to_lowercase().str.replace(r"^0[.,]0+$", "0") for each in (column, given))
    flags = cells.is_in(marks.to_list()).fill_null(False)
    if not flags.any():
        table.notes.append(f"No row has {listed(values)} as its {column.name!r}, so none is cut short.")
    return flags


def _labels(values: pl.Series, layout: Layout) -> pl.Series | Column:
    if "notation" not in layout:
        return values
    notation, column = msgspec.convert(layout["notation"], Notation), as_column(values.name, values)
    if column.kind == "number" and notation.kind == "duration":  # of no known unit, which the model refuses
        return values
    return Column(values.name, notation.kind, column.floats(), notation=notation)
