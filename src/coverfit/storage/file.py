"""The model file: plain state to and from one safetensors file.

The state is JSON in a tensor, since safetensors limits its header to 100 MB. What JSON cannot hold stands
there as a tag: `{"$array": name}` points to a tensor, and `{"$float": "inf"}` spells a number that is not
finite.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from coverfit.errors import CoverfitError, ModelFileError
from coverfit.files import replacing

FORMAT_VERSION = 3
METADATA_KEY = "coverfit"  # only one, since safetensors writes several in random order
_DAMAGE = (safetensors.SafetensorError, ValueError, TypeError, LookupError, RecursionError)

Tensors = dict[str, np.ndarray]


class Contents(NamedTuple):
    version: int
    state: Any  # with tuples as lists, and the keys of each dict in sorted order
    checksum: str


def write_state(path: str | os.PathLike[str], state: Any, last_seen: str | None = None) -> str:
    """Write nested dicts and lists of JSON values and arrays. Equal states give the same bytes.

    Returns the checksum. A file that no longer has the `last_seen` one is not replaced.
    """
    tensors: Tensors = {}
    packed = _pack(state, tensors)
    checksum = _checksum(packed, tensors, FORMAT_VERSION)
    tensors["state"] = np.frombuffer(_json(packed).encode(), np.uint8)
    with replacing(path) as file:
        if last_seen is not None and _checksum_in(path) not in (None, last_seen, checksum):
            raise CoverfitError(
                f"{path} has changed since this model was loaded from it or saved to it, perhaps by another "
                "update, which saving would undo. Load it again and repeat this update, or save elsewhere."
            )
        header = {"version": FORMAT_VERSION, "checksum": checksum}
        file.write(safetensors.numpy.save(tensors, {METADATA_KEY: _json(header)}))
    return checksum


def _checksum_in(path: str | os.PathLike[str]) -> str | None:
    """None if there is no model to lose."""
    with suppress(OSError, *_DAMAGE), safetensors.safe_open(path, framework="numpy") as file:
        return json.loads(file.metadata()[METADATA_KEY])["checksum"]
    return None


def read_state(path: str | os.PathLike[str]) -> Contents:
    _check_start(path)
    damaged = f"{path} is cut short or was altered after it was saved. Copy it again, or fit the model again."
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = json.loads(file.metadata()[METADATA_KEY])
            _check_version(path, header["version"])
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        packed = header["state"] if header["version"] == 1 else json.loads(tensors.pop("state").tobytes())
        if header["checksum"] == _checksum(packed, tensors, header["version"]):
            return Contents(header["version"], _unpack(packed, tensors), header["checksum"])
    except ModelFileError:
        raise
    except _DAMAGE as error:
        raise ModelFileError(damaged) from error
    raise ModelFileError(damaged)


def _check_start(path: str | os.PathLike[str]) -> None:
    """Tell a foreign file from a damaged one: ours name their key just after the header's length."""
    try:
        with open(path, "rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelFileError(f"Cannot read the model file {path}: {error.strerror}.") from error
    if f'"{METADATA_KEY}"'.encode() not in start[8:64] or b'"__metadata__"' not in start[8:64]:
        raise ModelFileError(
            f"{path} is not a coverfit model file. Give a file written by `coverfit fit` or `model.save`."
        )


def _check_version(path: str | os.PathLike[str], version: Any) -> None:
    if version > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, from a newer coverfit; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade coverfit."
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"no format has version {version}")


def _pack(value: Any, tensors: Tensors) -> Any:
    def tag(kind: str, array: np.ndarray) -> dict[str, str]:
        name = str(len(tensors))
        # safetensors copies raw memory, so it would scramble a strided or byte-swapped array.
        tensors[name] = np.asarray(array, dtype=array.dtype.newbyteorder("<"), order="C")
        return {kind: name}

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf":
            raise TypeError(f"A model file holds arrays of numbers only; got {value.dtype}.")
        return tag("$array", value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, list | tuple):
        return [_pack(item, tensors) for item in value]
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"The keys of a model's state must be text; got {list(value)}.")
        # A second dollar sign keeps a user's column named "$array" from being taken for a tag.
        return {"$" * key.startswith("$") + key: _pack(value[key], tensors) for key in sorted(value)}
    return value


def _unpack(value: Any, tensors: Tensors) -> Any:
    match value:
        case {"$array": name}:
            return tensors[name]
        case {"$text": name}:  # format 1
            return tensors[name].tobytes().decode()
        case {"$float": text}:
            return float(text)
        case dict():
            return {key.removeprefix("$"): _unpack(item, tensors) for key, item in value.items()}
        case list():
            return [_unpack(item, tensors) for item in value]
    return value


def _checksum(packed: Any, tensors: Tensors, version: int) -> str:
    names = sorted(tensors)
    shapes = [[name, tensors[name].dtype.name, tensors[name].shape] for name in names]
    digest = hashlib.sha256(_json([packed, shapes, version] if version > 2 else [packed, shapes]).encode())
    for name in names:
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()


def _json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
