"""Files of outcomes, read for a fitted model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from coverfit.cli.options import DropMissingTarget, option
from coverfit.cli.running import counted, tell
from coverfit.errors import CoverfitError

if TYPE_CHECKING:
    from coverfit.cli.data import Labelled, Roles
    from coverfit.estimator import BoundRegressor
    from coverfit.tables.reading.table import Table


@dataclass(frozen=True)
class OutcomeOptions:
    """Where a file has its outcomes."""

    target: Annotated[
        str | None, option("COLUMN", "The column of outcomes. Default: as in fitting.", "--target", "-t")
    ] = None
    weight: Annotated[str | None, option("COLUMN", "How much each row counts. Default: as in fitting.")] = (
        None
    )
    drop_missing_target: DropMissingTarget = False

    def read(self, model: BoundRegressor, tables: Iterable[Table]) -> Iterator[Labelled]:
        """The rows with outcomes, of each table that has some. Tables may be the batches of one file."""
        from coverfit.cli.data import known_rows, model_layout

        roles, layout = self._roles(model), model_layout(model)
        # Under whatever name they come, outcomes and weights have the units that they had in fitting.
        for name, fitted in ((roles.target, model.target_name_), (roles.weight, layout.get("weight"))):
            if name is not None:
                layout["columns"][name] = layout["columns"].get(fitted, {"kind": "number", "unit": None})
        if roles.time is not None:
            layout["columns"][roles.time] |= {"orders_rows": True}
        read = kept = 0
        notes: list[str] = []
        for table in tables:
            rows = known_rows(table, roles, layout, self.drop_missing_target)
            read, kept, notes = read + table.cells.height, kept + len(rows.y), notes or table.notes
            if len(rows.y):
                yield rows if roles.time else _with_other_dates(table, rows)
        tell("\n  ".join([f"Read {counted(read, 'row')} from {table.name}.", *notes]))
        if not kept:
            raise roles.no_outcomes(table)
        if kept < read:
            tell(f"Left out {counted(read - kept, 'row')}, where the target is missing or infinite.")

    def _roles(self, model: BoundRegressor) -> Roles:
        from coverfit.cli.data import Roles

        target, features = self.target or model.target_name_, model.encoder_.columns
        if target is None:
            raise CoverfitError(
                "The model was fitted on labels without a name. Name their column with --target."
            )
        weight = self.weight or (model.layout_ or {}).get("weight")
        if target in features or weight in (*features, target):
            raise CoverfitError(
                "--target and --weight must name two columns that are not the model's features."
            )
        return Roles(target, features, time=model.certificate_.time, weight=weight)


def _with_other_dates(table: Table, rows: Labelled) -> Labelled:
    """Without a time column, misses may cluster along dates that are not features."""
    from coverfit.tables.reading.layout import dates_among

    used = {table.find(name) for name in rows.layout["columns"]}
    dates = dates_among(table, [name for name in table.cells.columns if name not in used], rows.layout)
    return replace(rows, X=rows.X.hstack([column.filter(rows.kept) for column in dates]))
