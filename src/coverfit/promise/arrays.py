"""The array operations that make bounds, so that NumPy, an export and PyTorch share one code."""

from __future__ import annotations

from typing import Any

import numpy as np


class Arrays:
    """For NumPy's arrays, and for those that an export traces. `coverfit.nn` has a subclass for tensors."""

    exp: Any = staticmethod(np.exp)
    maximum: Any = staticmethod(np.maximum)
    minimum: Any = staticmethod(np.minimum)
    rint: Any = staticmethod(np.rint)
    stack: Any = staticmethod(np.stack)
    where: Any = staticmethod(np.where)

    @staticmethod
    def constant(value: float, like: Any) -> Any:
        """A number that keeps float64 precision in an operation with `like`."""
        return value

    def clip(self, values: Any, low: float, high: float) -> Any:
        values = values if low == -np.inf else self.maximum(values, self.constant(low, values))
        return values if high == np.inf else self.minimum(values, self.constant(high, values))

    def outermost(self, sign: float, first: Any, second: Any) -> Any:
        return self.maximum(first, second) if sign > 0 else self.minimum(first, second)


NUMPY = Arrays()


def entries(table: np.ndarray, codes: Any) -> Any:
    """`table[codes]`, which NumPy does not hand over to traced codes by itself."""
    return (codes.tape.constant(table) if hasattr(codes, "tape") else table)[codes]
