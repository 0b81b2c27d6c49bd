"""A whole model as one ONNX file: encoding, graph, offsets, rounding and limits."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextvars import Context
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from coverfit.adjustments.adjustment import Inputs
from coverfit.errors import CoverfitError
from coverfit.files import replacing
from coverfit.graphs.graph import Graph
from coverfit.graphs.tracing import Tape, traced_codes
from coverfit.model.any_share import bounds_at, needs_paths, promise_at
from coverfit.model.model import Model
from coverfit.model.traced_encoding import traced_blanks, traced_features
from coverfit.promise.certificate import Certificate
from coverfit.tables.encoding import UTC_YEAR, FittedColumn
from coverfit.tables.groups import MISSING_GROUP
from coverfit.tables.sparse import WHOLE_ROW
from coverfit.tables.table import Column

OUTPUT = "bounds"
LEAST_RUNTIME = "1.32"  # earlier ones give other bounds, or lack a float64 cosine


class _TracedInputs(Inputs):
    """`table` holds a traced array for each column."""

    def column(self, name: str) -> Any:
        fitted, given = self.encoder.column(name), self.table[name]
        return given if fitted.values is None else traced_codes(given, fitted.code_of, 0).astype(np.float64)

    def run(self, graph: Graph) -> Any:
        features = traced_features(self.encoder, self.table)
        return features["numbers"].tape.inline(graph.proto(), features)

    def in_pieces(self, function: Any, values: Any) -> Any:
        return function(values)

    def is_in(self, values: Any, ascending: np.ndarray) -> Any:
        return traced_codes(values, dict.fromkeys(ascending.tolist(), 1) or {0.0: 0}, 0) > 0

    def may_have(self, mask: np.ndarray) -> bool:
        return True


def export_model(
    model: Model, certificate: Certificate, path: str | os.PathLike[str], cover: Any = None
) -> None:
    """Write the file whole or not at all. It traces the code that `predict` runs."""
    encoder, tape = model.encoder, Tape()
    named = {*model.groups.by, *(name for adjustment in model.adjustments for name in adjustment.reads)}
    read = [each for each in encoder.fitted if each.parts or each.values is not None or each.name in named]
    _check_exportable(model, read)
    columns = {}
    # A graph needs one input to learn the number of rows from, even if it reads none.
    for column in read or encoder.fitted[:1]:
        given = tape.input(column.name, object if column.kind == "text" else np.float64)
        columns[column.name] = traced_blanks(encoder, column.name, given)
    groups = [
        _group_codes(columns[name], encoder.column(name), code_of)
        for name, code_of in zip(model.groups.by, model.groups.code_of, strict=True)
    ]
    inputs = _TracedInputs(model.promise.signs, encoder, np.column_stack(groups) if groups else None, columns)
    promise = promise_at(model, cover)
    rows = model.walk(inputs.run(model.predictor.graph), inputs, spans=needs_paths(model, promise))
    bounds = bounds_at(model, rows, promise)
    for adjustment in model.adjustments:
        if (refused := adjustment.refused(inputs)) is not None:
            bounds = np.where(refused[:, None, None], np.nan, bounds)
    exported = tape.finish(OUTPUT, promise.as_asked(bounds))
    exported.producer_version = version("coverfit")
    described = {
        "promise": replace(certificate, promise=promise).statement,
        "certificate": Context().run(repr, certificate),  # as Python spells settings, whoever exports
        "bounds": json.dumps(promise.bound_names),
        "runtime": f"onnxruntime>={LEAST_RUNTIME}",
    }
    for key, value in described.items():
        exported.metadata_props.add(key=key, value=value)
    with replacing(path) as file:
        file.write(exported.SerializeToString())


def _check_exportable(model: Model, read: Sequence[FittedColumn]) -> None:
    if model.predictor.graph.reads_own or any(WHOLE_ROW in each.reads for each in model.adjustments):
        raise CoverfitError(
            "This model runs your own module or regressor, or reads a wide sparse matrix, which an exported "
            "file cannot hold. Fit dense columns with a built-in learner, or use save and load."
        )
    for column in read:
        if column.name in ("", OUTPUT) or column.name.startswith("coverfit/"):
            raise CoverfitError(
                f"An exported input cannot be named {column.name!r}. Rename that column, and fit again."
            )
        if UTC_YEAR in column.parts:
            raise CoverfitError(
                f"This model reads {column.name!r} both on its clock and in UTC, and an exported file takes "
                "only the clock. Fit it again with this release."
            )


def _group_codes(given: Any, column: FittedColumn, code_of: Mapping[str | None, int]) -> Any:
    if column.kind == "text":
        return traced_codes(given, code_of, -1)
    names = [name for name in code_of if name and name != MISSING_GROUP]
    values = (
        Column.of_text(column.name, names)
        .as_kind("number" if column.kind == "empty" else column.kind)
        .floats()
    )
    if column.kind == "date":
        given = np.rint(given * 1e6)
    codes = traced_codes(
        given,
        {value: code_of[name] for value, name in zip(values.tolist(), names, strict=True)} or {0.0: -1},
        -1,
    )
    return np.where(np.isnan(given), code_of[None], codes)
