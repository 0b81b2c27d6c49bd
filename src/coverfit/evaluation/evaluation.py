"""How a model's bounds fared on rows with known outcomes."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from coverfit.evaluation.coverage import Coverage
from coverfit.evaluation.notebook import evaluation_html
from coverfit.evaluation.periods import Timeline
from coverfit.evaluation.results import Misses, ShareResult
from coverfit.evaluation.summary import summary
from coverfit.promise.terms import Promise
from coverfit.promise.wording import sentence


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """With one share, each property is a plain value. With several, it is a tuple over them, ascending."""

    promise: Promise
    target: str | None
    loss_name: str | None
    results: tuple[ShareResult, ...]
    promised_groups: frozenset[tuple[str, str]]  # the `(column, group)` pairs with a promise of their own
    timeline: Timeline | None
    bounds: np.ndarray  # (rows, ends, shares)
    labels: np.ndarray
    weights: np.ndarray | None

    @property
    def rows(self) -> int:
        return len(self.labels)

    @property
    def covered(self) -> Any:
        return self._each([result.overall.covered for result in self.results])

    @property
    def coverage(self) -> Any:
        """The covered share of the rows, or of their weight."""
        return self._each([result.overall.coverage for result in self.results])

    @property
    def coverage_range(self) -> Any:
        """`(low, high)` for the coverage of many rows like these, with 95% confidence."""
        return self._each([(result.overall.low, result.overall.high) for result in self.results])

    @property
    def loss(self) -> Any:
        """The mean loss of the bounds as they are. None if a user's own loss was not loaded."""
        return self._each([result.loss for result in self.results])

    @property
    def groups(self) -> dict[str, tuple[Coverage, ...]] | Any:
        return self._each([result.groups for result in self.results])

    @property
    def periods(self) -> tuple[Coverage, ...] | Any:
        return self._each([result.periods for result in self.results])

    @property
    def slices(self) -> tuple[Coverage, ...] | Any:
        return self._each([result.slices for result in self.results])

    @property
    def misses(self) -> Misses | Any:
        return self._each([result.misses for result in self.results])

    def to_dict(self) -> dict[str, Any]:
        """Everything but the rows themselves, ready for JSON. `results` has an entry for each share."""
        return {
            "promise": sentence(self.promise),
            "holds_on": self.promise.holds_on,
            "side": self.promise.side,
            "target": self.target,
            "rows": self.rows,
            "weighted": self.weights is not None,
            "loss_name": self.loss_name,
            "time": self.timeline and {"column": self.timeline.column, "unit": self.timeline.unit},
            "results": [self._plain(result) for result in self.results],
        }

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        return evaluation_html(self)

    def _plain(self, result: ShareResult) -> dict[str, Any]:
        overall = result.overall
        return {
            "share": result.share,
            **{name: getattr(overall, name) for name in ("covered", "coverage", "low", "high")},
            "loss": result.loss,
            "room": result.room,
            "misses": result.misses and asdict(result.misses),
            "groups": {
                column: [
                    asdict(one) | {"promised": (column, one.name) in self.promised_groups} for one in groups
                ]
                for column, groups in result.groups.items()
            },
            "periods": [asdict(period) for period in result.periods],
            "slices": [asdict(one) | {"weak": one in result.weak_slices} for one in result.slices],
        }

    @staticmethod
    def _each(values: list[Any]) -> Any:
        return values[0] if len(values) == 1 else tuple(values)
