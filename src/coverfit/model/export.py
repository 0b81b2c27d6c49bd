"""A whole model as one ONNX file: encoding, graph, offsets, rounding and limits."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx

from coverfit.errors import CoverfitError
from coverfit.files import replacing
from coverfit.graphs.tracing import Tape
from coverfit.model.model import Model
from coverfit.model.traced_encoding import traced_blanks, traced_codes, traced_features
from coverfit.promise.bounds import Offsets, finish
from coverfit.promise.certificate import Certificate
from coverfit.tables.encoding import UTC_YEAR, FittedColumn
from coverfit.tables.groups import MISSING_GROUP
from coverfit.tables.sparse import WHOLE_ROW
from coverfit.tables.table import Column

OUTPUT = "bounds"
LEAST_RUNTIME = "1.29"  # earlier ones give other bounds for trees, or lack a float64 cosine


def export_model(model: Model, certificate: Certificate, path: str | os.PathLike[str]) -> None:
    """Write the file whole or not at all. It traces the code that `predict` runs."""
    current = None if model.history is None else model.history.current
    timed = [model.time] if model.predictor.trend is not None or (current and current.correction) else []
    read = [
        column
        for column in model.encoder.fitted
        if column.parts or column.values is not None or column.name in (*model.groups.by, *timed)
    ]
    _check_exportable(model, read)
    tape = Tape()
    # A graph needs one input to learn the number of rows from, even if it reads none.
    inputs = {
        column.name: tape.input(column.name, object if column.kind == "text" else np.float64)
        for column in read or model.encoder.fitted[:1]
    }
    inputs = {name: traced_blanks(model.encoder, name, given) for name, given in inputs.items()}
    groups = [
        _group_codes(inputs[name], model.encoder.column(name), code_of)
        for name, code_of in zip(model.groups.by, model.groups.code_of, strict=True)
    ]
    features = traced_features(model.encoder, inputs)

    def plain(name: str) -> Any:
        column = model.encoder.column(name)
        return (
            inputs[name]
            if column.values is None
            else traced_codes(inputs[name], column.code_of, 0).astype(np.float64)
        )

    def raw_and_offsets(route: Model) -> list[Any]:
        raw = tape.inline(route.predictor.graph.proto(), features)
        if (trend := route.predictor.trend) is not None:
            raw = raw + trend(inputs[trend.column])[:, None, None]
        if route.gaps is not None:
            flags = [
                np.isnan(plain(name)) if model.encoder.column(name).values is None else plain(name) == 0
                for name in route.gaps.columns
            ]
            raw = model.widened(
                raw, route.gaps.extra(np.column_stack([each.astype(np.float64) for each in flags]))
            )
        codes = np.column_stack(groups) if groups else None
        if current is not None and timed:
            raw = current.corrected(model.promise, raw, codes, inputs[str(model.time)])
        tables = Offsets(tuple(map(tape.constant, route.offsets.tables)))
        return [raw, tables.of_rows(codes)]

    raw, offsets = raw_and_offsets(model if model.newcomers is None else model.for_newcomers)
    if model.newcomers is not None and (known := model.newcomers.known) is not None and len(known.marks):
        marks = known.marks_of(list(map(plain, known.columns)))
        is_known = (traced_codes(marks, dict.fromkeys(known.marks.tolist(), 1), 0) > 0)[:, None]
        raw = raw + np.nan if model.newcomers.refused else raw
        own_raw, own_offsets = raw_and_offsets(model)
        raw, offsets = np.where(is_known[:, :, None], own_raw, raw), np.where(is_known, own_offsets, offsets)
    exported = tape.finish(OUTPUT, model.as_asked(finish(model.promise, raw, offsets)))
    exported.producer_version = version("coverfit")
    described = {
        "promise": certificate.statement,
        "certificate": repr(replace(certificate, named_rows=())),
        "bounds": json.dumps(model.bound_names),
        "runtime": f"onnxruntime>={LEAST_RUNTIME}",
    }
    onnx.helper.set_model_props(exported, described)
    with replacing(path) as file:
        file.write(exported.SerializeToString())


def _check_exportable(model: Model, read: Sequence[FittedColumn]) -> None:
    if model.predictor.graph.reads_own or WHOLE_ROW in model.together:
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
