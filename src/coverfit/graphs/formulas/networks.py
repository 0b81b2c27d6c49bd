"""A trained tabular network, and the two things that one estimates: a distribution, and a policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coverfit.graphs.formulas.forest import zeros
from coverfit.graphs.formulas.quantiles import MIDDLE, NO_ATOM, Atom, at_scores, log_gaps, mean_quantiles
from coverfit.graphs.formulas.scalers import SOFT_LIMIT, Scaler
from coverfit.promise.arrays import entries
from coverfit.tables.encoding import Features

CATEGORY_SIZE = 8
PERIODIC_SIZE = 3
TERMS_PER_COSINE = 4  # what takes as long in ONNX Runtime
MOST_TERMS = 256
POLICY_OUTLINE = (-2.4, -1.2, -0.6, 0.0, 0.6, 1.2, 1.8, 2.6)


@dataclass(frozen=True)
class Network:
    """Independent members side by side. `learners.tabular_network` trains it, and names the parameters."""

    scaler: Scaler
    parameters: dict[str, np.ndarray]  # float64, each with the members as its first axis

    @classmethod
    def of(cls, scaler: Scaler, parameters: Mapping[str, np.ndarray]) -> Network:
        members = len(parameters["gains"])

        def by_member(name: str, values: np.ndarray) -> np.ndarray:
            flat = name in ("frequencies", "phases", "mixes", "table")
            return values.reshape(members, len(values) // members, *values.shape[1:]) if flat else values

        arrays = {name: by_member(name, values).astype(np.float64) for name, values in parameters.items()}
        return cls(scaler, arrays)

    def only(self, members: Sequence[int]) -> Network:
        return Network(self.scaler, {name: values[list(members)] for name, values in self.parameters.items()})

    def __call__(self, features: Features) -> np.ndarray:
        """`(members, outputs, rows)`. With the rows last, every layer is one batched product."""
        own = self.parameters
        members, layers = len(own["gains"]), sum(name.startswith("weights") for name in own)
        parts = []
        if self.scaler.width:
            parts.append(self.scaler.squashed(features.numbers).transpose(1, 0))
        if own["frequencies"].size:
            parts.append(self._periodic(parts[0]).reshape(members, self.scaler.width * PERIODIC_SIZE, -1))
        if features.cardinalities:
            codes = features.categories + np.cumsum([0, *features.cardinalities[:-1]])
            vectors = entries(own["table"].transpose(1, 0, 2), codes).transpose(2, 1, 3, 0)
            parts.append(vectors.reshape(members, len(features.cardinalities) * CATEGORY_SIZE, -1))
        # SiLU(x) is h + h tanh(h) with h = x / 2, and ONNX Runtime has a fast float64 tanh.
        cuts = np.cumsum([part.shape[-2] for part in parts])
        firsts = np.split(own["weights.0"] * own["gains"] / 2, cuts, 2)
        half = own["biases.0"] / 2 if parts else own["biases.0"] / 2 + zeros(features)
        for weight, part in zip(firsts, parts, strict=False):
            half = half + weight @ part
        for layer in range(1, layers):
            factor = 0.5 if layer < layers - 1 else 1.0
            weight, bias = factor * own[f"weights.{layer}"], factor * own[f"biases.{layer}"]
            half = weight @ (half + half * np.tanh(half)) + bias
        return half

    def _periodic(self, numbers: np.ndarray) -> np.ndarray:
        """From squashed `(columns, rows)` to `(members, columns, PERIODIC_SIZE, rows)`.

        Cosines are slow in float64, so only each column's fastest waves are computed. The sum of its others
        is a polynomial to 13 digits, and all members share the terms of that.
        """
        own = self.parameters
        members, columns = own["mixes"].shape[:2]
        # For each column, the waves of all members, the fastest first.
        frequencies, phases = (
            own[name].swapaxes(0, 1).reshape(columns, -1, 1) for name in ("frequencies", "phases")
        )
        order = np.argsort(-np.abs(frequencies), 1)
        frequencies, phases = (np.take_along_axis(each, order, 1) for each in (frequencies, phases))
        mixes = np.einsum("mcpw,mn->cmpnw", own["mixes"], np.eye(members)).reshape(
            columns, -1, order.shape[1]
        )
        mixes = np.take_along_axis(mixes, order.mT, 2)

        def mixed(values: np.ndarray, waves: slice) -> np.ndarray:
            return mixes[:, :, waves] @ np.cos(frequencies[:, waves] * values[:, None] + phases[:, waves])

        # From this degree on, the Chebyshev coefficients of a wave are below 1e-14.
        angles = SOFT_LIMIT * np.r_[np.abs(frequencies).max((0, 2)), 0]
        terms = angles + 10 * np.cbrt(angles) + 5
        fast = np.where(terms < MOST_TERMS, terms + TERMS_PER_COSINE * np.arange(len(terms)), np.inf).argmin()
        points = SOFT_LIMIT * np.polynomial.chebyshev.chebpts1(size := int(terms[fast]))[None]
        weights = np.linalg.solve(
            _polynomials(points, size)[0].T, mixed(points, slice(fast, None)).reshape(-1, size).T
        )
        found = weights.T.reshape(columns, -1, size) @ _polynomials(numbers, size)
        found = found + mixed(numbers, slice(fast)) if fast else found
        return found.reshape(columns, members, PERIODIC_SIZE, -1).transpose(1, 0, 2, 3)


def _polynomials(values: np.ndarray, terms: int) -> np.ndarray:
    """`(columns, terms, rows)`, one of each degree: products of Chebyshev's 2 T1, 2 T2, 2 T4, ..."""
    factor = 2 / SOFT_LIMIT * values[:, None]
    found = np.concatenate([0 * factor + 1, factor], 1)
    while (size := found.shape[1]) < terms:
        factor = factor * factor - 2
        found = np.concatenate(
            [found, factor * (found if 2 * size <= terms else found[:, : terms - size])], 1
        )
    return found


@dataclass(frozen=True)
class Distribution:
    network: Network
    unit: float  # the labels' typical distance from the anchors

    def __call__(self, features: Features, anchors: np.ndarray | None = None) -> np.ndarray:
        """Quantiles `(rows, levels)`."""
        return mean_quantiles(self.network(features), anchors, self.unit)


@dataclass(frozen=True)
class Policy:
    """Maps the outline of a row's distribution to the normal scores at which its bounds lie."""

    network: Network
    usual: np.ndarray  # (ends, shares) the scores that an output of 0 stands for
    floors: np.ndarray  # (shares,)
    signs: Sequence[float]
    grouped: bool  # multipliers differ by group, so the policy also reads the features
    atom: Atom = NO_ATOM

    def __call__(self, quantiles: np.ndarray, features: Features) -> np.ndarray:
        """Map quantiles `(rows, levels)` to bounds `(rows, ends, shares)`."""
        outputs = self.network(outline_of(quantiles, features, self.grouped))[0].transpose(1, 0)
        scores = np.maximum(self.usual + outputs.reshape(-1, *self.usual.shape), self.floors)
        return self.atom.opened(at_scores(quantiles, scores * np.array(self.signs)[:, None]), self.atom.depth)


def outline_of(quantiles: np.ndarray, features: Features, grouped: bool) -> Features:
    """What a policy reads."""
    kept = features if grouped else features.without_columns()
    return kept.with_numbers(quantiles[:, MIDDLE], log_gaps(quantiles, POLICY_OUTLINE))
