"""Dataclasses as plain values with named fields, and back."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import msgspec

Record = TypeVar("Record")
UNSAVED = {"saved": False}  # a field's metadata, for what no file may hold


def as_plain(value: Any) -> Any:
    """Dicts and lists of JSON values and arrays."""
    if dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value) if each.metadata != UNSAVED)
        return {name: as_plain(getattr(value, name)) for name in fields}
    if isinstance(value, dict):
        return {name: as_plain(item) for name, item in value.items()}
    return list(map(as_plain, value)) if isinstance(value, list | tuple) else value


def from_plain(plain: Any, kind: type[Record]) -> Record:
    """Raises a `ValueError` where a field is missing or of another type."""
    return msgspec.convert(plain, kind)
