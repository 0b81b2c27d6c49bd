"""From a table to raw bounds: all that was learned from the fitted rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.graphs.formulas.scalers import LabelScale
from coverfit.graphs.graph import Graph, Probe
from coverfit.tables.encoding import Encoder, Features
from coverfit.tables.sparse import SparseTable
from coverfit.tables.table import Table

CELLS_AT_ONCE = 4_000_000
PROBE_ROWS = 8


class OwnLearner(Protocol):
    """A user's own module or regressor. Its output is one more input of the graph."""

    def __call__(self, table: Table, features: Features) -> np.ndarray: ...

    def saved(self) -> dict[str, Any]:
        """What a model file keeps to restore or recognise it."""


@dataclass(frozen=True)
class Predictor:
    encoder: Encoder
    graph: Graph
    own: OwnLearner | None = None
    # A learner that knows each row's distribution gives more columns after the promised shares:
    rungs: tuple[float, ...] = ()  # the cheapest bounds for about these shares,
    scores: tuple[float, ...] = ()  # and the quantiles at these normal scores

    def raw(self, table: Table) -> np.ndarray:
        """Raw bounds `(rows, ends, shares)`."""
        return self.promised(self.outputs(table))

    def without_rungs(self) -> Predictor:
        if not self.rungs:
            return self

        def narrow(features: Any, own: Any) -> np.ndarray:
            inputs = {"numbers": features.numbers, "categories": features.categories, "own": own}
            return self.promised(features.numbers.tape.inline(self.graph.proto(), inputs))

        like = self.encoder.transform(self.encoder.made_up(1))
        return Predictor(self.encoder, Graph.of(narrow, like, () if self.graph.reads_own else None), self.own)

    def promised(self, outputs: np.ndarray) -> np.ndarray:
        others = len(self.rungs) + len(self.scores)
        return outputs[:, :, :-others] if others else outputs

    def outputs(self, table: Table) -> np.ndarray:
        """`(rows, ends, columns)`, all of them finite."""
        size = max(CELLS_AT_ONCE // max(len(self.encoder.columns), 20), 1)
        pieces = (table[start : start + size] for start in range(0, len(table), size))
        raw = self._raw(table) if len(table) <= size else np.concatenate(list(map(self._raw, pieces)))
        if not np.isfinite(raw).all():
            row = int(np.isfinite(raw).all((1, 2)).argmin())
            raise CoverfitError(
                f"The model gives no finite bound for row {row}. Check it for extreme values."
            )
        return raw

    def precision(self, table: Table) -> float:
        """The relative rounding error of raw bounds. A user's regressor may compute in float32."""
        own = self._own_output(table[:1], self.encoder.transform(table[:1]))
        return float(np.finfo(np.float64 if own is None else own.dtype).eps)

    def probe(self) -> Probe:
        return self.graph.probe(self.encoder.transform(self.encoder.made_up(PROBE_ROWS)))

    def _raw(self, table: Table) -> np.ndarray:
        features = self.encoder.transform(table)
        return self.graph(features, self._own_output(table, features))

    def _own_output(self, table: Table, features: Features) -> np.ndarray | None:
        return self.own(table, features) if self.own is not None and self.graph.reads_own else None


@dataclass(frozen=True)
class SparseLine:
    """A linear guess at the label from every column. The learner builds on it, as on a user's regressor."""

    names: tuple[str, ...]
    slopes: np.ndarray
    intercept: float
    scale: LabelScale

    def __call__(self, table: Table, features: Any = None) -> np.ndarray:
        if isinstance(table, SparseTable):
            return self.in_label_units(table.finite() @ self.slopes + self.intercept)
        total = np.zeros(len(table))
        for name, slope in zip(self.names, self.slopes, strict=True):
            values = table.column(name).as_kind("number").floats()
            total += slope * np.where(np.isfinite(values), values, 0)
        return self.in_label_units(total + self.intercept)

    def in_label_units(self, scaled: np.ndarray) -> np.ndarray:
        return self.scale.link.to_labels(self.scale.raw(scaled))

    def saved(self) -> dict[str, Any]:
        return {"kind": "sparse", "line": self}
