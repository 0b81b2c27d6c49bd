"""The part of ONNX's Protocol Buffers schema that coverfit writes, with ONNX's names and field numbers.

The `onnx` package has all of it, but takes longer to import than a prediction takes in all. This part also
has no field for a subgraph, a function or a tensor outside the file, so what fits it is only data.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory

# Each field is `number:name:type`, with a star for a repeated one.
MESSAGES = {
    "Model": "1:ir_version:int64 2:producer_name:string 3:producer_version:string 7:graph:Graph "
    "8:opset_import:Opset* 14:metadata_props:Entry*",
    "Opset": "1:domain:string 2:version:int64",
    "Entry": "1:key:string 2:value:string",
    "Graph": "1:node:Node* 2:name:string 5:initializer:Tensor* 11:input:Value* 12:output:Value*",
    "Node": "1:input:string* 2:output:string* 3:name:string 4:op_type:string 5:attribute:Attribute* "
    "7:domain:string",
    "Attribute": "1:name:string 3:i:int64 4:s:string 5:t:Tensor 8:ints:int64* 20:type:int32",
    "Tensor": "1:dims:int64* 2:data_type:int32 6:string_data:string* 8:name:string 9:raw_data:bytes",
    "Value": "1:name:string 2:type:Type",
    "Type": "1:tensor_type:TensorType",
    "TensorType": "1:elem_type:int32 2:shape:Shape",
    "Shape": "1:dim:Dimension*",
    "Dimension": "1:dim_value:int64 2:dim_param:string",
}
DATA_TYPES = {"uint8": 2, "int32": 6, "int64": 7, "object": 8, "bool": 9, "float64": 11}
ATTRIBUTE_TYPES = {"i": 2, "s": 3, "t": 4, "ints": 7}


def _model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="onnx")
    for message, fields in MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, name, kind in (field.split(":") for field in fields.split()):
            label, kind = "LABEL_REPEATED" if "*" in kind else "LABEL_OPTIONAL", kind.rstrip("*")
            typed = {"type_name": kind} if kind in MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=name, number=int(number), label=label, **typed)
    return message_factory.GetMessages([file])["Model"]


ModelProto = _model_class()


def tensor(array: np.ndarray) -> dict[str, Any]:
    fields = {"dims": array.shape, "data_type": DATA_TYPES[array.dtype.name]}
    if array.dtype == object:
        return fields | {"string_data": array.ravel().tolist()}
    return fields | {"raw_data": array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()}


def attribute(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        field, value = "t", tensor(value)
    else:
        field = "s" if isinstance(value, str) else "ints" if isinstance(value, list | tuple) else "i"
    return {"name": name, "type": ATTRIBUTE_TYPES[field], field: value}


def value(name: str, example: np.ndarray) -> dict[str, Any]:
    """An input or output like `example`, with any number of rows."""
    shape = {"dim": [{"dim_param": "rows"}, *({"dim_value": size} for size in example.shape[1:])]}
    kind = {"elem_type": DATA_TYPES[example.dtype.name], "shape": shape}
    return {"name": name, "type": {"tensor_type": kind}}
