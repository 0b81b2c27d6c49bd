"""Files of outcomes, read for a fitted model."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass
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
    weight: Annotated[str | None, option("COLUMN", "How much each row counts. Default: as in fitting.")] = None
    drop_missing_target: DropMissingTarget = False

    def read(self, model: BoundRegressor, tables: Iterable[Table]) -> Iterator[tuple[Table, Labelled]]:
        """The outcomes of each table, beside its rows that have one. Reading is told of once, at the end."""
        from coverfit.cli.data import labelled_rows, model_layout

        roles, layout = self._roles(model), model_layout(model)
        layout["columns"] = roles.layout()["columns"] | layout["columns"]
        read = kept = 0
        for table in tables:
            rows_before, read, name = read, read + table.cells.height, table.name
            if self.drop_missing_target and _has_no_outcome(table, roles.target):
                continue
            with redirect_stderr(io.StringIO() if rows_before else sys.stderr):
                rows = labelled_rows(table, roles, layout, self.drop_missing_target)
            kept += len(rows.y)
            yield table, rows
        if not kept:
            raise CoverfitError(
                f"The target {roles.target!r} has no values in {name}. Give rows with known outcomes."
            )
        if rows_before:
            tell(f"Read on to the end: {counted(read, 'row')} in all, {kept:,} with an outcome.")

    def _roles(self, model: BoundRegressor) -> Roles:
        from coverfit.cli.data import Roles

        target, features = self.target or model.target_name_, model.encoder_.columns
        if target is None:
            raise CoverfitError("The model was fitted on labels without a name. Name their column with --target.")
        # The layout describes the features, the target and the weight, and no other column.
        others = set((model.layout_ or {}).get("columns", ())) - {*features, model.target_name_}
        weight = self.weight or min(others, default=None)
        if target in features or weight in (*features, target):
            raise CoverfitError("--target and --weight must name two columns that are not the model's features.")
        return Roles(target, features, time=model.certificate_.time, weight=weight)


def _has_no_outcome(table: Table, target: str) -> bool:
    from coverfit.tables.columns import kind_of

    return kind_of(table.cells[table.find(target)]) == "empty"
