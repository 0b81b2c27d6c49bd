"""Work side by side, in threads that end with the call, so that a process may fork at any time."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import numpy as np

Piece = TypeVar("Piece")
Result = TypeVar("Result")
NAME = "coverfit-piece"


def side_by_side(
    function: Callable[[Piece], Result],
    pieces: Sequence[Piece],
    report: Callable[[float], None] = lambda done: None,
) -> list[Result]:
    """For work in NumPy, LightGBM or ONNX Runtime, which release the GIL. `report` gets the share done."""
    threads, results = cores() if len(pieces) > 1 else 1, []
    with ExitStack() as stack:
        each: Callable[..., Iterable[Result]] = map
        if threads > 1:
            pool = ThreadPoolExecutor(threads, NAME)
            stack.callback(pool.shutdown, cancel_futures=True)
            each = pool.map
        report(0.0)
        for result in each(function, pieces):
            results.append(result)
            report(len(results) / len(pieces))
    return results


@contextmanager
def meanwhile(work: Callable[[], Result], wanted: bool = True) -> Iterator[Callable[[], Result]]:
    """Gives a function for the result of `work`, which runs beside the block if a core is free for it."""
    if not wanted or cores() == 1:
        yield work
        return
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(work).result


def in_pieces(function: Callable[[slice], np.ndarray], rows: int, size: int) -> np.ndarray:
    """The joined results for pieces of `size` rows, which do not depend on the number of threads."""
    if rows <= size:
        return function(slice(None))
    return np.concatenate(side_by_side(function, [slice(at, at + size) for at in range(0, rows, size)]))


def cores() -> int:
    """How many threads a job may use. A piece of one that is already spread over them gets no more."""
    if threading.current_thread().name.startswith(NAME):
        return 1
    # A program may have given PyTorch a number of its own. Another thread may still be importing it.
    if threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return int(threads())
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(limit):
        return int(limit)
    import joblib  # it takes a while to import, and knows of affinity and of a container's quota

    return joblib.cpu_count()
