"""`learner="network"` for new rows: estimate each row's distribution, then take its cheapest bound."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.learners.chunks import in_chunks
from coverfit.learners.distribution import Distribution, Recipe, fit_distribution
from coverfit.learners.folds import held_rows, make_folds
from coverfit.learners.policy import Policy, fit_policy
from coverfit.learners.task import Sample, Task
from coverfit.tables.features import Features

NETWORK = Recipe("Training networks", width=64, depth=3, frequencies=16, effort=7)


@dataclass(frozen=True)
class NetworkShape:
    distribution: Distribution
    policy: Policy

    def predict(self, features: Features) -> np.ndarray:
        def of_chunk(rows: slice) -> np.ndarray:
            return self.policy.bounds(self.distribution.quantiles(features[rows]), features[rows])

        return in_chunks(of_chunk, len(features), self.policy.usual.shape)

    def state(self) -> dict[str, Any]:
        return {"distribution": self.distribution.state(), "policy": self.policy.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> NetworkShape:
        return cls(Distribution.from_state(state["distribution"]), Policy.from_state(state["policy"]))


def fit_network(sample: Sample, task: Task) -> NetworkShape:
    folds = make_folds(sample, task.seed)
    distribution, quantiles = fit_distribution(sample, folds, task, NETWORK)
    return NetworkShape(distribution, fit_policy(quantiles, sample[held_rows(folds)], task))
