"""NumPy code as ONNX nodes.

A `Traced` stands in for an array. Each operation on it runs on a two-row example, which settles shapes and
types, and adds the same operation to a `Tape`. So a formula is written once, for arrays and graphs alike.
Such code must not branch on values, change an array in place, or name the number of rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coverfit.graphs import schema

OPSETS = {"": 21, "ai.onnx.ml": 5}
IR_VERSION = 10
EXAMPLE_ROWS = 2
_ELEMENTWISE = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "cos": "Cos",
    "floor": "Floor",
    "rint": "Round",
    "maximum": "Max",
    "minimum": "Min",
    "isnan": "IsNaN",
    "equal": "Equal",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "invert": "Not",
    "bitwise_and": "And",
    "bitwise_or": "Or",
}
_STRUCTURAL = [
    *("Cast", "Concat", "Gather", "GatherElements", "Identity", "MatMul", "ReduceMax", "ReduceSum"),
    *("Reshape", "Slice", "Transpose", "Unsqueeze", "Where"),
]
# All that a model file may hold. None of them loops, reads a file or runs code.
OPERATORS = {("", name) for name in (*_ELEMENTWISE.values(), *_STRUCTURAL)}
OPERATORS |= {("ai.onnx.ml", "LabelEncoder"), ("ai.onnx.ml", "TreeEnsemble")}


class Tape:
    """A graph under construction."""

    def __init__(self) -> None:
        self.graph = schema.ModelProto().graph
        self._names = (f"coverfit/{number}" for number in itertools.count())

    def input(self, name: str, dtype: Any, *shape: int) -> Any:
        """An input of shape `(rows, *shape)`."""
        traced = Traced(self, name, np.zeros((EXAMPLE_ROWS, *shape), dtype))
        self.graph.input.add(**schema.value(name, traced.example))
        return traced

    def constant(self, value: Any, dtype: Any = None) -> Any:
        array, name = np.asarray(value, dtype), next(self._names)
        self.graph.initializer.add(name=name, **schema.tensor(array))
        return Traced(self, name, array)

    def node(self, operator: str, inputs: Sequence[Any], example: Any, **attributes: Any) -> Any:
        names = [(each if isinstance(each, Traced) else self.constant(each)).name for each in inputs]
        result = Traced(self, next(self._names), np.asarray(example))
        domain = attributes.pop("domain", None)
        node = self.graph.node.add(op_type=operator, domain=domain, input=names, output=[result.name])
        for name, value in sorted(attributes.items()):
            node.attribute.add(**schema.attribute(name, value))
        return result

    def inline(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        """The output of another graph on these inputs. It renames the values of `model`."""
        graph, prefix = model.graph, f"{next(self._names)}/"
        sources = {given.name: inputs[given.name].name for given in graph.input}
        for node in graph.node:
            node.input[:] = [sources.get(name, prefix + name) for name in node.input]
            node.output[:] = [prefix + name for name in node.output]
        for tensor in graph.initializer:
            tensor.name = prefix + tensor.name
        self.graph.node.extend(graph.node)
        self.graph.initializer.extend(graph.initializer)
        shape = [size.dim_value for size in graph.output[0].type.tensor_type.shape.dim[1:]]
        return Traced(self, prefix + graph.output[0].name, np.zeros((EXAMPLE_ROWS, *shape)))

    def finish(self, name: str, output: Any) -> Any:
        """The model that computes `output`, without the nodes that it does not need."""
        nodes, needed = [{"op_type": "Identity", "input": [output.name], "output": [name]}], {output.name}
        for node in reversed(self.graph.node):
            if node.output[0] in needed:
                nodes.append(node)
                needed.update(node.input)
        graph = {
            "name": "coverfit",
            "node": nodes[::-1],
            "input": self.graph.input,
            "output": [schema.value(name, output.example)],
            "initializer": [tensor for tensor in self.graph.initializer if tensor.name in needed],
        }
        opsets = [{"domain": domain, "version": version} for domain, version in OPSETS.items()]
        return schema.ModelProto(
            graph=graph, opset_import=opsets, ir_version=IR_VERSION, producer_name="coverfit"
        )


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, tape: Tape, name: str, example: np.ndarray) -> None:
        self.tape, self.name, self.example = tape, name, example
        self.shape, self.ndim = example.shape, example.ndim

    def __bool__(self) -> bool:
        raise TypeError("A traced formula cannot branch on values.")

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if function is np.arcsinh:  # ONNX Runtime has none in float64
            (given,) = inputs
            size = np.minimum(np.maximum(given, -given), 1e150)
            magnitude = np.log(size + np.sqrt(size * size + 1))
            return np.where(given < 0, -magnitude, magnitude)
        examples = list(map(_example, inputs))
        with np.errstate(all="ignore"):
            result = function(*examples)
        dtype = np.result_type(*examples) if result.dtype == bool else result.dtype
        if function is np.matmul:
            return self.tape.node("MatMul", [self._operand(each, dtype) for each in inputs], result)
        operands = [self._operand(each, dtype, result.ndim) for each in inputs]
        return self.tape.node(_ELEMENTWISE[function.__name__], operands, result)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return getattr(self, f"_{function.__name__}")(*arguments, **options)

    def __getitem__(self, key: Any) -> Any:
        """Slices, None and at most one array or list of positions."""
        result, axis = self, 0
        for index in key if isinstance(key, tuple) else (key,):
            example = result.example[(*[slice(None)] * axis, _example(index))]
            gained = example.ndim - result.ndim
            if index is None:
                result = self.tape.node("Unsqueeze", [result, [axis]], example)
            elif not isinstance(index, slice):
                result = self.tape.node(
                    "Gather", [result, self._operand(index, np.int64)], example, axis=axis
                )
            elif index != slice(None):
                start, stop, step = index.indices(result.shape[axis])
                result = self.tape.node("Slice", [result, [start], [stop], [axis], [step]], example)
            axis += 1 if index is None else 1 + gained
        return result

    def astype(self, dtype: Any) -> Any:
        if self.example.dtype == dtype:
            return self
        with np.errstate(all="ignore"):
            example = self.example.astype(dtype)
        return self.tape.node("Cast", [self], example, to=schema.DATA_TYPES[example.dtype.name])

    def reshape(self, *shape: int) -> Any:
        """The size that depends on the rows must be -1."""
        return self.tape.node("Reshape", [self, shape], self.example.reshape(shape))

    def transpose(self, *axes: int) -> Any:
        return self.tape.node("Transpose", [self], self.example.transpose(axes), perm=axes)

    def sum(self, axis: int, keepdims: bool = False) -> Any:
        example = self.example.sum(axis, keepdims=keepdims)
        return self.tape.node("ReduceSum", [self, [axis]], example, keepdims=int(keepdims))

    def max(self, axis: int, keepdims: bool = False) -> Any:
        example = self.example.max(axis, keepdims=keepdims)
        return self.tape.node("ReduceMax", [self, [axis]], example, keepdims=int(keepdims))

    def mean(self, axis: int) -> Any:
        return self.sum(axis) / self.shape[axis]

    def _operand(self, value: Any, dtype: Any, axes: int = 0) -> Any:
        if isinstance(value, Traced):
            return value.astype(dtype)
        # ONNX Runtime would fold a bare scalar into a neighbouring product, and round it to float32.
        return self.tape.constant(np.array(value, dtype, ndmin=axes))

    def _where(self, condition: Any, *choices: Any) -> Any:
        result = np.where(*map(_example, (condition, *choices)))
        operands = [self._operand(each, result.dtype) for each in choices]
        return self.tape.node("Where", [condition, *operands], result)

    def _clip(self, values: Any, low: float, high: float) -> Any:
        values = values if low == -np.inf else np.maximum(values, low)
        return values if high == np.inf else np.minimum(values, high)

    def _concatenate(self, parts: Sequence[Any], axis: int) -> Any:
        result = np.concatenate(list(map(_example, parts)), axis)
        filled = [self._operand(part, result.dtype) for part in parts if part.shape[axis]]
        return self.tape.node("Concat", filled or parts[:1], result, axis=axis)

    def _stack(self, parts: Sequence[Any], axis: int) -> Any:
        return self._concatenate([part[(*[slice(None)] * axis, None)] for part in parts], axis)

    def _column_stack(self, parts: Sequence[Any]) -> Any:
        return self._concatenate([part[:, None] if part.ndim == 1 else part for part in parts], 1)

    def _take_along_axis(self, values: Any, positions: Any, axis: int) -> Any:
        return self.tape.node("GatherElements", [values, positions], np.zeros(positions.shape), axis=axis)


def traced_codes(given: Any, code_of: Mapping[Any, int], unknown: int) -> Any:
    keys = [key for key in code_of if key is not None]
    return given.tape.node(
        "LabelEncoder",
        [given],
        np.zeros(given.shape, np.int64),
        domain="ai.onnx.ml",
        keys_tensor=np.array(keys, given.example.dtype),
        values_tensor=np.array([code_of[key] for key in keys], np.int64),
        default_tensor=np.array([unknown], np.int64),
    )


def _example(value: Any) -> Any:
    return value.example if isinstance(value, Traced) else value
