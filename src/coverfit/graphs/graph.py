"""A learner's result: one float64 ONNX graph from features to raw bounds, which ONNX Runtime runs.

A session has no threads of its own, which would hang after a fork. A batch runs in pieces, side by side.
"""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from coverfit.errors import ModelFileError
from coverfit.graphs.schema import ModelProto
from coverfit.graphs.tracing import OPERATORS, Tape
from coverfit.tables.encoding import Features
from coverfit.threads import in_pieces

# ONNX Runtime reports on its use unless it is told not to, and reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

# Rows in one run. A layer's output should stay in the processor's cache.
MOST_ROWS = 256
MOST_CELLS = 100_000
# Limits for a graph in a file. A default model takes a few megabytes and a few million cells.
MOST_BYTES = 2**28
FREE_BYTES, MOST_COMPRESSION = 2**22, 50  # beyond the first, its size in the file limits it too
MOST_NODES = 50_000
MOST_LIVE_CELLS = 2**27  # in the tensors that one run holds at once
MOST_WORK = 2**35  # in one run: the cells that it computes, and the terms of its matrix products
PROBE_TOLERANCE = 1e-8

# Features, and the output of a user's own learner if there is one, to a value for each row.
Formula = Callable[[Features, Any], np.ndarray]


@dataclass(frozen=True, eq=False)
class Probe:
    """What a graph gave for a few made-up rows when it was saved, so that no runtime changes it unseen."""

    features: Features
    own: np.ndarray | None
    raw: np.ndarray

    @property
    def inputs(self) -> list[np.ndarray]:
        return [
            each for each in (self.features.numbers, self.features.categories, self.own) if each is not None
        ]


@dataclass(frozen=True, eq=False)
class Graph:
    packed: np.ndarray  # the ONNX model's bytes, compressed with zlib

    @classmethod
    def of(cls, formula: Formula, like: Features, own_shape: tuple[int, ...] | None = None) -> Graph:
        """Trace `formula` on features with the columns of `like`. `own_shape` is that of one row's `own`."""
        tape = Tape()
        numbers = tape.input("numbers", np.float64, like.numbers.shape[1])
        categories = tape.input("categories", np.int32, like.categories.shape[1])
        own = None if own_shape is None else tape.input("own", np.float64, *own_shape)
        model = tape.finish("raw", formula(Features(numbers, categories, like.cardinalities), own))
        return cls(np.frombuffer(zlib.compress(model.SerializeToString(), 1), np.uint8))

    @classmethod
    def mean(cls, graphs: Sequence[Graph], like: Features) -> Graph:
        def formula(features: Any, _: None) -> np.ndarray:
            inputs = {"numbers": features.numbers, "categories": features.categories}
            outputs = [features.numbers.tape.inline(graph.proto(), inputs) for graph in graphs]
            return np.stack(outputs, 1).mean(1)

        return cls.of(formula, like)

    def proto(self) -> Any:
        """The model, if it is only data: listed operators, and tensors that lie inside it."""
        try:
            model = ModelProto.FromString(self._unpacked())
        except (zlib.error, DecodeError) as error:
            raise ModelFileError("The model's graph cannot be read. Fit the model again.") from error
        if fault := next(_faults(model), None):
            raise ModelFileError(
                f"The model holds {fault}, which coverfit never writes, so it is not run. Fit the model "
                "again."
            )
        return model

    def probe(self, features: Features) -> Probe:
        own = next((given.shape[1:] for given in self.session.get_inputs() if given.name == "own"), None)
        guesses = None if own is None else np.ones((len(features), *own))
        return Probe(features, guesses, self(features, guesses))

    def check(self, probe: Probe | None) -> None:
        """Refuse a graph from a file if it would take unbounded time or memory, or fails its `probe`."""
        model = self.proto()
        columns = sum(math.prod(size.dim_value for size in _shape(given)[1:]) for given in model.graph.input)
        for size in (size for given in model.graph.input for size in _shape(given)[:1]):
            size.Clear()
            size.dim_value = _rows_at_once(columns)
        _check_cost(model)
        if probe is None:
            return
        if not len(probe.features) <= MOST_ROWS or columns != sum(map(_width, probe.inputs)):
            raise ValueError("the probe does not fit the graph")
        found, saved = self(probe.features, probe.own), probe.raw
        if not np.allclose(found, saved, PROBE_TOLERANCE, PROBE_TOLERANCE * np.ptp(saved), equal_nan=True):
            raise ModelFileError(
                f"ONNX Runtime {onnxruntime.__version__} gives other bounds for this model than it had when "
                "it was saved. Install the version that it was saved with, or fit the model again."
            )

    def _unpacked(self) -> bytes:
        most = min(MOST_BYTES, FREE_BYTES + MOST_COMPRESSION * len(self.packed))
        content = zlib.decompressobj().decompress(self.packed.tobytes(), most + 1)
        if len(content) > most:
            raise ModelFileError(
                f"The model's graph unpacks to more than its limit of {most:,} bytes, so it is not run. Fit "
                "the model again, with fewer categories or shares."
            )
        return content

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        session = _session(self.proto())
        # A session plans its memory for the size of its first run, and only a single row gains by that.
        with _running():
            session.run(None, {each.name: _zeros(each) for each in session.get_inputs()})
        return session

    @property
    def width(self) -> int:
        """The last axis of its output."""
        return self.session.get_outputs()[0].shape[-1]

    @cached_property
    def reads_own(self) -> bool:
        return any(given.name == "own" for given in self.session.get_inputs())

    def __call__(self, features: Features, own: np.ndarray | None = None) -> np.ndarray:
        inputs = {"numbers": features.numbers, "categories": features.categories.astype(np.int32, copy=False)}
        if own is not None:
            inputs["own"] = own.astype(np.float64, copy=False)
        session = self.session

        def run(rows: slice) -> np.ndarray:
            return session.run(None, {name: values[rows] for name, values in inputs.items()})[0]

        return in_pieces(run, len(features), self._size)

    @cached_property
    def _size(self) -> int:
        return _rows_at_once(sum(math.prod(given.shape[1:]) for given in self.session.get_inputs()))

    def __getstate__(self) -> dict[str, Any]:
        return {"packed": self.packed}


def _session(model: Any) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    with _running():
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no other base
        raise ModelFileError(f"ONNX Runtime cannot run the model's graph: {error}") from error


def _faults(model: Any) -> Iterator[str]:
    size = model.ByteSize()
    model.DiscardUnknownFields()
    if model.ByteSize() < size:
        yield "more than plain operations and tensors inside the file"
    if len(model.graph.node) > MOST_NODES or len(model.graph.output) != 1:
        yield f"more than {MOST_NODES:,} operations or one output"
    for node in model.graph.node:
        if (node.domain, node.op_type) not in OPERATORS:
            yield f"the operator {node.op_type!r}"


def _check_cost(model: Any) -> None:
    """The inputs' sizes fix those of all tensors in a graph that coverfit wrote.

    ONNX Runtime infers the shapes of a session's outputs without running it, so here every tensor is one.
    """
    graph = model.graph
    del graph.output[:]
    for name in (name for node in graph.node for name in node.output):
        graph.output.add(name=name)
    session = _session(model)
    shapes: dict[str, list[float]] = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for value in (*session.get_inputs(), *session.get_outputs()):
        # No tensor of coverfit's has no axes, and one of unknown rank looks the same.
        shapes[value.name] = [size if isinstance(size, int) else math.inf for size in value.shape or [None]]
    last_use = {name: place for place, node in enumerate(graph.node) for name in node.input}
    live, held, work = dict[str, float](), 0.0, 0.0
    for place, node in enumerate(graph.node):
        cells = math.prod(shapes.get(node.output[0], [math.inf])) if node.output else 0
        terms = shapes.get(node.input[0], [1])[-1:] if node.op_type == "MatMul" and node.input else []
        work += math.prod([cells, *terms])
        live |= dict.fromkeys(node.output, cells)
        held += cells
        if not (held <= MOST_LIVE_CELLS and work <= MOST_WORK):
            raise ModelFileError(
                f"The model's graph cannot run within the limits of {MOST_LIVE_CELLS:,} numbers in memory "
                f"and {MOST_WORK:,} operations for a batch, so it is not run. Fit the model again."
            )
        for name in (*node.input, *node.output):
            if last_use.get(name, place) <= place:
                held -= live.pop(name, 0)


def _shape(value: Any) -> list[Any]:
    return list(value.type.tensor_type.shape.dim)


def _zeros(given: Any) -> np.ndarray:
    return np.zeros((1, *given.shape[1:]), np.int32 if given.name == "categories" else np.float64)


def _width(values: np.ndarray) -> int:
    return math.prod(values.shape[1:])


def _rows_at_once(columns: int) -> int:
    return min(MOST_CELLS // (columns + 1) + 1, MOST_ROWS)
