"""The link function, between labels and the scale on which raw bounds are learned and moved."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.promise.arrays import NUMPY, Arrays

_LARGEST_EXPONENT = 700.0


@dataclass(frozen=True)
class Link:
    """`label = centre + scale * g(raw)`, where `g` is the identity, `exp` or `sinh`.

    With "log" an offset is a factor. With "asinh" it is a shift for labels below `scale`, and a factor for
    those above. A forecaster gives each row its own `centre` and `scale`, as arrays `(rows,)`.
    """

    kind: str = "identity"
    scale: Any = 1.0
    centre: Any = 0.0

    @property
    def is_linear(self) -> bool:
        return self.kind == "identity"

    @property
    def is_log(self) -> bool:
        return self.kind == "log"

    @property
    def rounding(self) -> float:
        """The size of a raw bound whose rounding error equals the one that the link adds."""
        return float(np.max(np.abs(self.centre / self.scale), initial=0)) if self.is_linear else 1.0

    def to_raw(self, labels: Any) -> Any:
        values = labels if self._is_standard else (labels - self.centre) / self.scale
        if self.is_log:
            with np.errstate(divide="ignore"):
                return np.log(np.maximum(values, 0))
        return values if self.is_linear else np.arcsinh(values)

    def to_labels(self, raw: Any, xp: Arrays = NUMPY) -> Any:
        if self.is_log:
            raw = xp.exp(xp.clip(raw, -np.inf, _LARGEST_EXPONENT))
        elif not self.is_linear:
            grown = xp.exp(xp.clip(raw, -_LARGEST_EXPONENT / 2, _LARGEST_EXPONENT / 2))
            raw = (grown - 1 / grown) / 2
        return raw if self._is_standard else self.centre + self.scale * raw

    @property
    def _is_standard(self) -> bool:
        return isinstance(self.scale, float) and self.scale == 1 and self.centre == 0


IDENTITY, LOG = Link(), Link("log")
