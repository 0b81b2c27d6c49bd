"""Files of outcomes, read for a fitted model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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
    weight: Annotated[str | None, option("COLUMN", "How much each row counts. Default: as in fitting.")] = (
        None
    )
    drop_missing_target: DropMissingTarget = False

    def read(self, model: BoundRegressor, tables: Iterable[Table]) -> Iterator[tuple[Table, Labelled]]:
        """Each table that has outcomes, and its rows with one. Tables may be the batches of one file."""
        from coverfit.cli.data import known_rows, model_layout

        roles, layout = self._roles(model), model_layout(model)
        layout["columns"] = roles.layout()["columns"] | layout["columns"]
        read = kept = 0
        notes: list[str] = []
        for table in tables:
            rows = known_rows(table, roles, layout, self.drop_missing_target)
            read, kept, notes = read + table.cells.height, kept + len(rows.y), notes or table.notes
            if len(rows.y):
                yield table, rows
        tell("\n  ".join([f"Read {counted(read, 'row')} from {table.name}.", *notes]))
        if not kept:
            raise CoverfitError(
                f"The target {roles.target!r} has no values in {table.name}. Give rows with known outcomes."
            )
        if kept < read:
            tell(f"Left out {counted(read - kept, 'row')}, where the target is missing or infinite.")

    def _roles(self, model: BoundRegressor) -> Roles:
        from coverfit.cli.data import Roles

        target, features = self.target or model.target_name_, model.encoder_.columns
        if target is None:
            raise CoverfitError(
                "The model was fitted on labels without a name. Name their column with --target."
            )
        # The layout describes the features, the target and the weight, and no other column.
        others = set((model.layout_ or {}).get("columns", ())) - {*features, model.target_name_}
        weight = self.weight or min(others, default=None)
        if target in features or weight in (*features, target):
            raise CoverfitError(
                "--target and --weight must name two columns that are not the model's features."
            )
        return Roles(target, features, time=model.certificate_.time, weight=weight)
