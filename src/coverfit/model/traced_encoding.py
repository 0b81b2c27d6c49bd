"""An encoder as ONNX nodes, from one input for each column to the inputs of a learner's graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from coverfit.graphs.tracing import traced_codes
from coverfit.promise.arrays import entries
from coverfit.tables.encoding import Encoder, FittedColumn
from coverfit.tables.words import SEPARATORS


def traced_features(encoder: Encoder, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`Encoder.transform` on traced columns: at least one, and all that give features."""
    first = next(iter(inputs.values()))
    nothing = traced_codes(first, {"": 0} if first.example.dtype == object else {0.0: 0}, 0)[:, None][:, :0]
    numbers = [
        part for column in encoder.fitted if column.parts for part in _parts(column, inputs[column.name])
    ]
    categories = [traced_codes(inputs[column.name], column.code_of, 0) for column in encoder.categorical]
    return {
        "numbers": np.column_stack(numbers or [nothing]).astype(np.float64),
        "categories": np.column_stack(categories or [nothing]).astype(np.int32),
    }


def traced_blanks(encoder: Encoder, name: str, given: Any) -> Any:
    """`Encoder.blanked` on one traced column. Text markers are known in their usual letter cases."""
    kind, markers = encoder.column(name).kind, encoder.markers
    if kind == "number" and markers.numbers:
        return np.where(traced_codes(given, dict.fromkeys(markers.numbers, 1), 0) > 0, np.nan, given)
    if kind == "text" and markers.texts:
        cases = [case(text) for text in markers.texts for case in (str.lower, str.upper, str.title)]
        marked = traced_codes(given, dict.fromkeys(cases, 1), 0) > 0
        return given.tape.node("Where", [marked, np.array([""], object), given], given.example)
    return given


def _parts(column: FittedColumn, given: Any) -> list[Any]:
    if column.kind != "text":
        return column.parts_of(given)
    for separator in SEPARATORS:  # each adds an axis, which is padded with ""
        given = given.tape.node("StringSplit", [given], given.example[..., None], delimiter=separator)
        given.tape.graph.node[-1].output.append(f"{given.name}/sizes")
    size = len(column.parts)
    return [entries(np.eye(size + 1, size), traced_codes(given, column.word_positions, size)).sum(2).sum(1)]
