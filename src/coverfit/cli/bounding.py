"""The columns that `predict` adds to a file's rows."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import coverfit
from coverfit.cli.command import tell
from coverfit.cli.options import number_or_text
from coverfit.errors import CoverfitError, CoverfitWarning, RowsWarning

if TYPE_CHECKING:
    from coverfit.datafiles.sheet import Sheet
    from coverfit.datafiles.writing import Extended


class Bounding:
    """Bounds for one batch after another, with each note and kind of warning told once."""

    def __init__(
        self,
        model: coverfit.BoundRegressor,
        prefix: str,
        explains: bool,
        cover: Any,
        chance: str | None,
        expected: bool,
        diagnoses: bool,
    ) -> None:
        if explains and cover is not None:
            raise CoverfitError("--explain is about the fitted bound, so it takes no --cover. Leave one out.")
        self.model, self.explains, self.diagnoses = model, explains, diagnoses
        self.cover, self.chance, self.expected = cover, chance, expected
        promise = model.certificate_.promise
        if cover is not None:
            promise = replace(promise, listed=tuple(cover) if isinstance(cover, list) else None)
        self.bound_names = [prefix + name for name in promise.bound_names]
        self.names = list(self.bound_names)
        if explains:
            parts = ["base", *(f"from_{column}" for column in model.encoder_.columns)]
            self.names += [f"{name}_{part}" for part in parts for name in self.names]
        self.names += [f"{prefix}chance"] * (chance is not None) + [f"{prefix}expected"] * expected
        self.names += [f"{prefix}diagnosis"] * diagnoses
        self.rows = 0
        self.warned: dict[str, Warning | str] = {}

    def extend(self, tables: Iterable[Sheet]) -> Iterator[Extended]:
        """At least one batch, which for a file without rows has only its header."""
        import polars as pl

        from coverfit.datafiles.layout import typed
        from coverfit.datafiles.roles import model_layout
        from coverfit.datafiles.sheet import NoRowsError
        from coverfit.datafiles.writing import Extended

        fitted = model_layout(self.model)
        try:
            for table in tables:
                self._check_names(table)
                X, layout = typed(table, self.model.encoder_.columns, fitted)
                for note in table.notes if self.rows == 0 else ():
                    tell(note)
                added = self._columns(table, X)
                self.rows += len(X)
                yield Extended.of(table, added, layout, self.model.model_.unread)
        except NoRowsError as error:
            if error.table is None:
                raise
            self._check_names(error.table)
            notation = self.model.certificate_.promise.grid.notation
            types: dict[str, Any] = dict.fromkeys(self.names, pl.Float64)
            if notation is not None:
                written = pl.Duration("us") if notation.style == "timedelta" else pl.String
                types |= dict.fromkeys(self.bound_names, written)
            if self.diagnoses:
                types[self.names[-1]] = pl.String
            yield Extended(error.table, pl.DataFrame(schema=types), ".", frozenset(error.table.cells.columns))

    def _columns(self, table: Sheet, X: Any) -> Any:
        import polars as pl

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CoverfitWarning)
            answers = self.model.answers(X)
            bounds = answers.bounds(self.cover).reshape(len(X), -1)
        for warning in (each.message for each in caught):
            topic = warning.topic if isinstance(warning, RowsWarning) else str(warning)
            earlier = self.warned.get(topic)
            if isinstance(warning, RowsWarning) and isinstance(earlier, RowsWarning):
                warning += earlier
            self.warned[topic] = warning
        columns = [column.tolist() if column.dtype == object else column for column in bounds.T]
        if self.explains:
            found = self.model.explain(X)
            columns += [pl.repeat(base, len(X), eager=True) for base in pl.Series(found.base.ravel())]
            read = [found.columns.index(name) for name in self.model.encoder_.columns]
            columns += list(found.contributions[:, read].reshape(len(X), -1).T)
        if self.chance is not None:
            columns.append(self._chances(table, answers, self.chance))
        if self.expected:
            columns.append(answers.expected())
        if self.diagnoses:
            columns.append(self.model.diagnose(X).tolist())
        return pl.DataFrame(dict(zip(self.names, columns, strict=True)))

    def _chances(self, table: Sheet, answers: Any, given: str) -> Any:
        """A row whose value is missing gets no chance."""
        import numpy as np
        import polars as pl

        from coverfit.datafiles.roles import label_values

        value, has_units = number_or_text(given), self.model.certificate_.promise.grid.notation is not None
        is_value = isinstance(value, float) or (has_units and value[:1].isdecimal())
        if is_value and not table.among([given]):
            return answers.chance(value)
        values = label_values(self.model, table, table.find(given))
        missing = np.isnan(values)
        chances = answers.chance(np.where(missing, 0, values))
        return pl.Series(np.where(missing, np.nan, chances), nan_to_null=True)

    def _check_names(self, table: Sheet) -> None:
        for name in self.model.encoder_.columns:
            table.find(name)
        if taken := [name for name in self.names if name in table.cells.columns]:
            raise CoverfitError(
                f"{table.name} already has a column {taken[0]!r}. "
                "Give the new columns other names with --prefix, as in --prefix new_."
            )
