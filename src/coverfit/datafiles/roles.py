"""Which column of a file is the target, which are features, and the rows whose outcome is known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from coverfit.datafiles.layout import Layout, fitted_layout, typed
from coverfit.datafiles.sheet import NoRowsError, Sheet
from coverfit.errors import BadRowsError, CoverfitError
from coverfit.frames.observed import as_labels
from coverfit.frames.series import as_column
from coverfit.model.encoding import as_times
from coverfit.model.table import KIND_WORDS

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
    def choose(cls, table: Sheet, options: Any) -> Roles:
        """`options` has the attributes `target`, `features`, `drop`, `by`, `time` and `weight`."""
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

    def features_by_kind(self, layout: Layout) -> dict[str, list[str]]:
        found = {
            words: [name for name in self.features if layout["columns"][name]["kind"] == kind]
            for kind, words in KIND_WORDS.items()
        }
        return {words: names for words, names in found.items() if names}

    def no_outcomes(self, table: Sheet) -> NoRowsError:
        return NoRowsError(
            f"The target {self.target!r} has no values in {table.name}. Give rows with known outcomes."
        )

    @classmethod
    def of_model(cls, model: BoundRegressor, target: str | None, weight: str | None) -> Roles:
        """As in fitting, unless `target` or `weight` names another column."""
        target, features = target or model.target_name_, model.encoder_.columns
        if target is None:
            raise CoverfitError(
                "The model was fitted on labels without a name. Name their column with --target."
            )
        weight = weight or (model.layout_ or {}).get("weight")
        if target in features or weight in (*features, target):
            raise CoverfitError(
                "--target and --weight must name two columns that are not the model's features."
            )
        return cls(target, features, time=model.certificate_.time, weight=weight)


class KnownRows(NamedTuple):
    arguments: tuple[pl.DataFrame, pl.Series, pl.Series | None]  # X, y and the weights, for the estimator
    layout: Layout
    kept: pl.Series  # which of the sheet's rows these are

    def among(self, rows: np.ndarray) -> tuple[pl.DataFrame, pl.Series, pl.Series | None]:
        """The arguments for a mask over the sheet's rows."""
        chosen, (X, y, weights) = pl.Series(rows).filter(self.kept), self.arguments
        return X.filter(chosen), y.filter(chosen), None if weights is None else weights.filter(chosen)


def known_rows(table: Sheet, roles: Roles, layout: Layout, drop_missing_target: bool) -> KnownRows:
    """The typed rows that have a target, perhaps none. An error names the file's own row."""
    frame, layout = typed(table, [*roles.features, roles.target, *filter(None, [roles.weight])], layout)
    kept = pl.repeat(True, frame.height, eager=True)
    if drop_missing_target:
        kept = pl.Series(np.isfinite(as_column(roles.target, frame[roles.target]).as_kind("number").floats()))
        frame = frame.filter(kept)
    y, weights = frame[roles.target], None if roles.weight is None else frame[roles.weight]
    try:
        for what, values in (("label", y), ("weight", weights)):
            if values is not None:
                as_labels(values, None, len(values), what)
        if roles.time is not None:
            as_times(as_column(roles.time, frame[roles.time]))
    except BadRowsError as error:
        problem, remedy = {
            "label": (
                f"The target {roles.target!r} is missing or infinite",
                "Fill them in, or leave those rows out with --drop-missing-target.",
            ),
            "weight": (f"The weight {roles.weight!r} is missing or negative", "Mend them."),
            "time": (f"The time {roles.time!r} is missing", "Fill them in or remove those rows."),
        }[error.part]
        raise CoverfitError(
            f"{problem} in {table.some_rows(error.rows, kept.arg_true()[error.first])}. {remedy}"
        ) from None
    return KnownRows((frame.select(pl.nth(range(len(roles.features)))), y, weights), layout, kept)


def model_layout(model: BoundRegressor) -> Layout:
    """How to read a file for a fitted model."""
    groups: dict[str, list[str]] = {}
    for tally in model.certificate_.groups:
        groups.setdefault(str(tally.column), []).append(str(tally.group))
    return fitted_layout(model.encoder_, model.layout_, groups)
