"""Each learner's whole prediction.

A call takes the features and `base`, a user's regressor's predictions `(rows,)` or None. It gives bounds
`(rows, ends, shares)`. Both are on the scale of `LabelScale`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.graphs.formulas.forest import Forest, zeros
from coverfit.graphs.formulas.networks import Distribution, Network, Policy
from coverfit.graphs.formulas.quantiles import MIDDLE, STEP, log_gaps, mean_of
from coverfit.graphs.formulas.scalers import Contrasts, LabelScale, Scaler
from coverfit.graphs.graph import Formula, Graph
from coverfit.promise.arrays import entries
from coverfit.promise.link import Link
from coverfit.tables.encoding import Features

RIDGE_REACH = 4.0  # standard deviations, beyond which a number counts no further
SPLINE_REACH = 8.0
PINNED_STEPS = 2.0**14  # in one spread of the labels
JOIN_OUTLINE = (-1.6, 0.0, 1.0, 2.0)


def traced(formula: Formula, scale: LabelScale, like: Features, *, with_base: bool = False) -> Graph:
    """The graph from features, and a regressor's predictions in the label's units, to raw bounds."""

    def raw(features: Features, own: Any) -> np.ndarray:
        return scale.raw(formula(features, None if own is None else scale.guess(own)))

    return Graph.of(raw, like, () if with_base else None)


def passing_on(scale: LabelScale, like: Features, shape: tuple[int, ...]) -> Graph:
    """The graph for a user's module, whose output is already scaled bounds."""
    return Graph.of(lambda _, own: scale.raw(own), like, shape)


@dataclass(frozen=True)
class Centres:
    """Trees on `asinh((label - median) / scale)`, so that a few huge labels do not take all the splits."""

    forest: Forest
    median: float
    scale: float

    def __call__(self, features: Features) -> np.ndarray:
        return self.as_labels(self.forest(features)[:, 0])

    def as_labels(self, scores: np.ndarray) -> np.ndarray:
        return Link("asinh", self.scale, self.median).to_labels(scores)


@dataclass(frozen=True)
class Ridge:
    scaler: Scaler
    coefficients: np.ndarray  # (1 + number columns,) the intercept first

    def __call__(self, features: Features) -> np.ndarray:
        scaled = self.scaler.scaled(features.numbers, RIDGE_REACH)
        return (scaled * self.coefficients[1:]).sum(1) + self.coefficients[0]


@dataclass(frozen=True)
class SplineInputs:
    """A row's scaled numbers, a 1, and a flag for each of some categories."""

    scaler: Scaler
    texts: np.ndarray  # (flags,) each one's text column
    codes: np.ndarray  # (flags,) and its category there

    def __call__(self, features: Features) -> np.ndarray:
        flags = [features.categories[:, self.texts] == self.codes] if len(self.codes) else []
        return np.column_stack(
            [self.scaler.with_flags(features.numbers, SPLINE_REACH), zeros(features) + 1, *flags]
        )


@dataclass(frozen=True)
class Splines:
    """A line, plus the weighted distances from some hyperplanes: linear splines in any direction."""

    inputs: SplineInputs
    lines: np.ndarray  # (inputs, members)
    hinges: np.ndarray  # (inputs, hinges)
    bends: np.ndarray  # (hinges, members)

    def __call__(self, features: Features) -> np.ndarray:
        return self.members(features).mean(1)

    def members(self, features: Features) -> np.ndarray:
        inputs = self.inputs(features)
        distances = inputs @ self.hinges
        return inputs @ self.lines + np.maximum(distances, -distances) @ self.bends


@dataclass(frozen=True)
class Join:
    """A distribution around a mix of a ridge, trees, and perhaps the networks' mean and a base."""

    trees: Centres
    ridge: Callable[[Features], np.ndarray]
    distribution: Distribution
    blend: np.ndarray  # (models,) their usual shares
    blind: bool  # it reads the other models only, and no column
    atom: float = -np.inf
    head_start: float = 0.0  # the share of the first model that the trees were boosted from
    uses_base: bool = False

    def __call__(
        self, features: Features, quantiles: np.ndarray | None, base: np.ndarray | None
    ) -> np.ndarray:
        models = [] if quantiles is None else [mean_of(quantiles, self.atom)[:, 0]]
        models.append(self.ridge(features))
        models.insert(1, self.head_start * models[0] + self.trees(features))
        anchors = np.column_stack(models if base is None else [*models, base])
        return self.distribution(join_inputs(features, quantiles, anchors, self.blend, self.blind), anchors)


def join_inputs(
    features: Features, quantiles: np.ndarray | None, anchors: np.ndarray, blend: np.ndarray, blind: bool
) -> Features:
    """What the joining network reads. Where the models disagree, a row is uncertain."""
    if blind:
        features = features.without_columns()
    blended = anchors @ blend[:, None]
    deviations = anchors - blended
    log_spread = np.log(np.sqrt((deviations * deviations) @ blend[:, None]) + 1e-3)
    outline = [] if quantiles is None else [log_gaps(quantiles, JOIN_OUTLINE)]
    return features.with_numbers(blended, deviations[:, 1:], log_spread, *outline)


@dataclass(frozen=True)
class Stack:
    """Estimate each row's distribution, then take its cheapest bound. `learner="network"` has no join."""

    distribution: Distribution | None  # None where the join needs no networks before it
    policy: Policy
    join: Join | None = None
    contrasts: Contrasts | None = None
    scores: tuple[float, ...] = ()  # at which the quantiles follow the bounds, the same for each end

    def __call__(self, features: Features, base: np.ndarray | None = None) -> np.ndarray:
        quantiles: Any = self.distribution and self.distribution(for_networks(features, self.contrasts))
        quantiles = quantiles if self.join is None else self.join(features, quantiles, base)
        bounds = self.policy(quantiles, features)
        if not self.scores:
            return bounds
        places = np.array([[MIDDLE + round(score / STEP) for score in self.scores]] * bounds.shape[1])
        return np.concatenate([bounds, self.policy.atom.as_quantiles(quantiles[:, places])], 2)


def for_networks(features: Features, contrasts: Contrasts | None) -> Features:
    return features if contrasts is None else features.with_numbers(contrasts(features.numbers))


@dataclass(frozen=True)
class Trees:
    """An end lies at `centre + sign * spread * max(score + offset, floor)`."""

    centres: Centres
    log_spreads: Forest | None
    unit: float  # multiplies the spreads
    scores: Forest | None  # None where no round of boosting paid
    offsets: np.ndarray  # (shares,)
    floors: np.ndarray  # (ends, shares)
    signs: Sequence[float]

    def __call__(self, features: Features, base: None = None) -> np.ndarray:
        centres = self.centres(features)
        features = features.with_numbers(centres)
        logarithms = zeros(features) if self.log_spreads is None else self.log_spreads(features)[:, 0]
        spreads, scores = self.unit * np.exp(logarithms), self.offsets
        if self.scores is not None:
            scores = self.scores(features.with_numbers(spreads)).reshape(-1, *self.floors.shape) + scores
        steps = np.array(self.signs)[:, None] * spreads[:, None, None]
        return centres[:, None, None] + steps * np.maximum(scores, self.floors)


@dataclass(frozen=True)
class Pinned:
    """A formula with some number columns held at fixed values, so that it cannot break an order in them."""

    formula: Formula
    values: np.ndarray  # (number columns,) NaN for those that stay free

    def __call__(self, features: Features, base: None = None) -> np.ndarray:
        numbers = np.where(np.isnan(self.values), features.numbers, self.values)
        # A row's place in its batch can move the last bits, which must not pass for a step in the order.
        return np.rint(self.formula(replace(features, numbers=numbers), None) * PINNED_STEPS) / PINNED_STEPS


@dataclass(frozen=True)
class Imitation:
    """A forest for each end and share. It reads `base`, or else reads and adds to the bound of `start`."""

    forests: Sequence[Forest]
    shape: tuple[int, int]
    start: Pinned | None = None

    def __call__(self, features: Features, base: np.ndarray | None = None) -> np.ndarray:
        if self.start is None:
            features = features if base is None else features.with_numbers(base)
            bounds = [forest(features)[:, 0] for forest in self.forests]
        else:
            starts = self.start(features).reshape(-1, len(self.forests))
            bounds = [
                starts[:, place] + forest(features.with_numbers(starts[:, place]))[:, 0]
                for place, forest in enumerate(self.forests)
            ]
        return np.column_stack(bounds).reshape(-1, *self.shape)


@dataclass(frozen=True)
class Linear:
    scaler: Scaler
    slopes: np.ndarray  # (number columns + flagged, ends, shares)
    levels: np.ndarray  # (1 + all categories, ends, shares): the intercept, then a level for each category

    def __call__(self, features: Features, base: None = None) -> np.ndarray:
        raw = zeros(features)[:, None, None] + self.levels[0]
        if len(self.slopes):
            products = self.scaler.with_flags(features.numbers) @ self.slopes.reshape(len(self.slopes), -1)
            raw = raw + products.reshape(-1, *self.slopes.shape[1:])
        if features.cardinalities:
            raw = raw + entries(self.levels, level_codes(features)).sum(1)
        return raw


def level_codes(features: Features) -> np.ndarray:
    """Each row's positions in a `Linear`'s levels, `(rows, text columns)`."""
    return features.categories + np.cumsum([1, *features.cardinalities])[:-1]


@dataclass(frozen=True)
class PlainNetwork:
    network: Network
    ends: int

    def __call__(self, features: Features, base: np.ndarray | None = None) -> np.ndarray:
        outputs = self.network(with_base(features, base))[0].transpose(1, 0)
        bounds = outputs.reshape(-1, self.ends, outputs.shape[1] // self.ends)
        return bounds if base is None else bounds + base[:, None, None]


def with_base(features: Features, base: np.ndarray | None) -> Features:
    return features if base is None else replace(features, numbers=np.column_stack([features.numbers, base]))
