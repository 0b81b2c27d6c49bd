"""The default learner: networks, trees and a line, joined on their out-of-fold predictions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.learners.blend import best_blend, remembers
from coverfit.learners.centres import Centres, fit_centres
from coverfit.learners.chunks import in_chunks, with_columns
from coverfit.learners.distribution import Distribution, Recipe, Start, fit_distribution
from coverfit.learners.folds import held_rows, make_folds
from coverfit.learners.network import NETWORK
from coverfit.learners.policy import Policy, fit_policy
from coverfit.learners.quantiles import MASSES, log_gaps
from coverfit.learners.ridge import Ridge, fit_ridge
from coverfit.learners.task import Sample, Task
from coverfit.tables.features import Features

JOIN = Recipe("Joining trees and networks", width=32, depth=2, frequencies=0, effort=3, pace=0.5)
OUTLINE = (-1.6, 0.0, 1.0, 2.0)
_PARTS: dict[str, Any] = {
    "network": Distribution,
    "trees": Centres,
    "ridge": Ridge,
    "join": Distribution,
    "policy": Policy,
}


@dataclass(frozen=True)
class StackShape:
    network: Distribution
    trees: Centres
    ridge: Ridge
    join: Distribution
    policy: Policy
    blend: np.ndarray  # (models,) the shares of the network, the trees, the ridge and perhaps a base
    uses_base: bool
    ordered: bool

    def predict(self, features: Features, base: np.ndarray | None = None) -> np.ndarray:
        """`base` holds the predictions `(rows,)` of the user's regressor, if the fit had one."""

        def of_chunk(rows: slice) -> np.ndarray:
            chunk = features[rows]
            quantiles = self.network.quantiles(chunk)
            anchors = np.column_stack(
                [quantiles @ MASSES, self.trees.predict(chunk), self.ridge.predict(chunk)]
            )
            if self.uses_base:
                assert base is not None
                anchors = np.column_stack([anchors, base[rows]])
            opinions = _opinions(chunk, quantiles, anchors, self.blend, self.ordered)
            return self.policy.bounds(self.join.quantiles(opinions, anchors), chunk)

        return in_chunks(of_chunk, len(features), self.policy.usual.shape)

    def state(self) -> dict[str, Any]:
        return vars(self) | {name: getattr(self, name).state() for name in _PARTS}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> StackShape:
        return cls(**state | {name: kind.from_state(state[name]) for name, kind in _PARTS.items()})


def fit_stack(sample: Sample, task: Task, base: np.ndarray | None = None) -> StackShape:
    """`base`, `(rows,)`, holds a user's regressor's predictions of the scaled labels."""
    folds = make_folds(sample, task.seed)
    trees, centres = fit_centres(sample, folds, task, rounds=500, rate=0.15)
    ridge, line = fit_ridge(sample, folds)
    network, quantiles = fit_distribution(sample, folds, task, NETWORK)

    held = held_rows(folds)
    sample, anchors = sample[held], np.column_stack([quantiles @ MASSES, centres, line])
    # Trees are the keenest witness against other trees, and the blend against the rest.
    uses_base, witnesses = False, [centres, anchors @ best_blend(anchors, sample)]
    if base is not None and not remembers(base[held], witnesses, sample.labels):
        anchors, uses_base = np.column_stack([anchors, base[held]]), True
    blend, ordered = best_blend(anchors, sample), sample.times is not None
    opinions = replace(sample, features=_opinions(sample.features, quantiles, anchors, blend, ordered))
    folds = make_folds(sample, task.seed)
    start = Start(anchors, blend, derived=len(blend) + len(OUTLINE))
    join, quantiles = fit_distribution(opinions, folds, task, JOIN, start)
    policy = fit_policy(quantiles, sample[held_rows(folds)], task)
    return StackShape(network, trees, ridge, join, policy, blend, uses_base, ordered)


def _opinions(
    features: Features, quantiles: np.ndarray, anchors: np.ndarray, blend: np.ndarray, ordered: bool
) -> Features:
    """What the joining network reads. Where the models disagree, a row is uncertain."""
    if ordered:
        # From the features it would learn to repair what the chain's early models had not yet seen. The
        # final models have seen it, so the repair would be made twice.
        features = Features(features.numbers[:, :0], features.categories[:, :0], ())
    consensus = anchors @ blend
    dissent = anchors - consensus[:, None]
    discord = np.log(np.sqrt(dissent**2 @ blend) + 1e-3)
    return with_columns(features, consensus, dissent[:, 1:], discord, log_gaps(quantiles, OUTLINE))
