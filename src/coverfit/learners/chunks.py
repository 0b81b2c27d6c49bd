"""Small helpers that the cross-fitted learners share for handling rows and columns."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from coverfit.tables.features import Features

CHUNK = 32_768


def in_chunks(predict: Callable[[slice], np.ndarray], rows: int, shape: tuple[int, ...]) -> np.ndarray:
    """Fill `(rows, *shape)` a chunk at a time, so that working memory does not grow with the rows."""
    result = np.empty((rows, *shape))
    for start in range(0, rows, CHUNK):
        result[start : start + CHUNK] = predict(slice(start, start + CHUNK))
    return result


def with_columns(features: Features, *columns: np.ndarray) -> Features:
    """`features` with more numbers, each `(rows,)` or `(rows, any number)`."""
    return Features(
        np.column_stack([*columns, features.numbers]), features.categories, features.cardinalities
    )
