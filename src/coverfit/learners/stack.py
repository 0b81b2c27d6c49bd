"""The default learner: trees and networks, joined by a small network on their out-of-fold predictions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.learners.centres import Centres, fit_centres
from coverfit.learners.chunks import in_chunks, with_columns
from coverfit.learners.distribution import Distribution, Recipe, fit_distribution
from coverfit.learners.folds import held_rows, make_folds
from coverfit.learners.network import NETWORK
from coverfit.learners.policy import Policy, fit_policy
from coverfit.learners.quantiles import MASSES, log_gaps
from coverfit.learners.task import Sample, Task
from coverfit.tables.features import Features

JOIN = Recipe("Joining trees and networks", width=32, depth=2, frequencies=0, effort=3, pace=0.5)
LEAK = 0.08  # a weaker correlation also arises from an honest model that was shrunk
OUTLINE = (-1.6, 0.0, 1.0, 2.0)


@dataclass(frozen=True)
class StackShape:
    trees: Centres
    network: Distribution
    join: Distribution
    policy: Policy
    uses_base: bool
    ordered: bool

    def predict(self, features: Features, base: np.ndarray | None = None) -> np.ndarray:
        """`base` holds the predictions `(rows,)` of the user's regressor, if the fit had one."""

        def of_chunk(rows: slice) -> np.ndarray:
            chunk = features[rows]
            others = [self.trees.predict(chunk)]
            if self.uses_base:
                assert base is not None
                others.append(base[rows])
            quantiles = self.join.quantiles(
                *_opinions(chunk, self.network.quantiles(chunk), others, self.ordered)
            )
            return self.policy.bounds(quantiles, chunk)

        return in_chunks(of_chunk, len(features), self.policy.usual.shape)

    def state(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state() for name in ("trees", "network", "join", "policy")}
        return parts | {"uses_base": self.uses_base, "ordered": self.ordered}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> StackShape:
        return cls(
            Centres.from_state(state["trees"]),
            Distribution.from_state(state["network"]),
            Distribution.from_state(state["join"]),
            Policy.from_state(state["policy"]),
            state["uses_base"],
            state["ordered"],
        )


def fit_stack(sample: Sample, task: Task, base: np.ndarray | None = None) -> StackShape:
    """`base`, `(rows,)`, holds a user's regressor's predictions of the scaled labels."""
    folds = make_folds(sample, task.seed)
    trees, centres = fit_centres(sample, folds, task, rounds=500, rate=0.15)
    network, quantiles = fit_distribution(sample, folds, task, NETWORK)

    held = held_rows(folds)
    sample, others = sample[held], [centres]
    if base is not None and not _remembers(base[held], (quantiles @ MASSES + centres) / 2, sample.labels):
        others.append(base[held])
    ordered = sample.times is not None
    features, anchors = _opinions(sample.features, quantiles, others, ordered)
    folds = make_folds(sample, task.seed)
    join, quantiles = fit_distribution(replace(sample, features=features), folds, task, JOIN, anchors)
    policy = fit_policy(quantiles, sample[held_rows(folds)], task)
    return StackShape(trees, network, join, policy, uses_base=len(others) > 1, ordered=ordered)


def _remembers(base: np.ndarray, honest: np.ndarray, labels: np.ndarray) -> bool:
    """Whether `base` was fitted to these very labels, so that its errors here say nothing about new rows.

    Such a model has moved part of the way from an honest prediction to each label. The label then lies
    beyond it, on the side away from `honest`: given `base`, the two correlate negatively. A model that
    never saw the rows shows no such sign, however good it is.
    """
    design, both = np.column_stack([np.ones(len(base)), base]), np.column_stack([labels, honest])
    left = both - design @ np.linalg.lstsq(design, both)[0]
    products = left.prod(1)
    chance = 2 * np.sqrt(np.square(products).sum())
    return bool(-products.sum() > max(chance, LEAK * np.sqrt(np.square(left).sum(0).prod())))


def _opinions(
    features: Features, quantiles: np.ndarray, others: list[np.ndarray], ordered: bool
) -> tuple[Features, np.ndarray]:
    """What the joining network reads, and its anchors. Where the models disagree, a row is uncertain."""
    anchors = np.column_stack([quantiles @ MASSES, *others])
    consensus = anchors.mean(1, keepdims=True)
    discord = np.log(anchors.std(1) + 1e-3)
    columns = consensus, anchors[:, 1:] - consensus, discord, log_gaps(quantiles, OUTLINE)
    if ordered:
        # From the features it would learn to repair what the chain's early models had not yet seen. The
        # final models have seen it, so the repair would be made twice.
        features = Features(features.numbers[:, :0], features.categories[:, :0], ())
    return with_columns(features, *columns), anchors
