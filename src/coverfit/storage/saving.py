"""The one path by which every kind of model is saved and loaded."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from weakref import WeakKeyDictionary

from coverfit.errors import ModelFileError
from coverfit.model.model import Model
from coverfit.storage.file import FORMAT_VERSION, read_state, write_state
from coverfit.storage.records import Saved, from_record, to_record
from coverfit.storage.retired import Newcomers

_LOCKS: WeakKeyDictionary[Saving, threading.RLock] = WeakKeyDictionary()  # a lock cannot be pickled


class Saving:
    """What every kind of model shares, so that no outcome is lost to another thread or process."""

    _files: Mapping[str, str] = MappingProxyType({})  # the checksum that it last saw in each of its files

    @property
    def _lock(self) -> threading.RLock:
        """Held from reading the model to replacing it, or to writing it."""
        return _LOCKS.setdefault(self, threading.RLock())

    def _write(self, path: str | os.PathLike[str], saved: Saved) -> None:
        state = to_record(replace(saved, probe=_inner(saved).predictor.probe()))
        real = os.path.realpath(path)
        self._files = {**self._files, real: write_state(path, state, self._files.get(real))}


def read(path: str | os.PathLike[str]) -> tuple[Saved, dict[str, str]]:
    """What the file holds, and the `_files` of a model that is made from that."""
    version, state, checksum = read_state(path)
    try:
        if version < FORMAT_VERSION:
            from coverfit.storage.migrations import migrated

            state = migrated(state, version)
        saved = from_record(state)
        model = _inner(saved)
        _check_sizes(saved)
        model.predictor.graph.check(saved.probe)
        if (newcomers := model.find(Newcomers)) and newcomers.graph:
            newcomers.graph.check(None)
    except ModelFileError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ModelFileError(
            f"{path} does not hold a whole model. Give a file written by `coverfit fit` or `model.save`."
        ) from error
    return saved, {os.path.realpath(path): checksum}


def _check_sizes(saved: Saved) -> None:
    """The sizes that set a prediction's cost must be those of tables that the file really holds."""
    model = _inner(saved)
    shapes = [table.shape for table in model.offsets.tables]
    if shapes != [(size + 1, len(model.shares)) for size in model.groups.sizes or [0]]:
        raise ValueError("the offsets do not fit the groups")
    if not isinstance(saved.model, Model) and saved.model.reading.horizon != model.groups.sizes[0]:
        raise ValueError("the horizon does not fit the offsets")


def _inner(saved: Saved) -> Model:
    return saved.model if isinstance(saved.model, Model) else saved.model.model
