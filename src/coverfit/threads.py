"""Work side by side, in threads that end with the call, so that a process may fork at any time."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

Piece = TypeVar("Piece")
Result = TypeVar("Result")
NAME = "coverfit-piece"


def side_by_side(function: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    """For work in NumPy or ONNX Runtime, which release the GIL. A call from such work adds no threads."""
    if len(pieces) < 2 or threading.current_thread().name.startswith(NAME) or (threads := _cores()) == 1:
        return list(map(function, pieces))
    with ThreadPoolExecutor(threads, NAME) as pool:
        return list(pool.map(function, pieces))


def in_pieces(function: Callable[[slice], np.ndarray], rows: int, size: int) -> np.ndarray:
    """The joined results for pieces of `size` rows, which do not depend on the number of threads."""
    if rows <= size:
        return function(slice(None))
    return np.concatenate(side_by_side(function, [slice(at, at + size) for at in range(0, rows, size)]))


def _cores() -> int:
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(limit):
        return int(limit)
    import joblib  # it takes a while to import, and knows of affinity and of a container's quota

    return joblib.cpu_count()
