"""Winsorising: wild labels and numbers are learned as the nearest ordinary ones, but counted as they are."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from coverfit.learners.task import Sample
from coverfit.tables.encoding import Features
from coverfit.tables.summaries import FEWEST_ROWS
from coverfit.tables.wild_values import are_wild


def winsorised(sample: Sample) -> Sample:
    features, far = sample.features, are_wild(sample.labels)
    numbers = features.numbers
    for column, values in enumerate(features.numbers.T):
        wild = are_wild(values)
        if wild.any() and not (wild & far).any():
            numbers = numbers.copy() if numbers is features.numbers else numbers
            numbers[:, column] = _clipped(values, wild)
    labels = _clipped(sample.labels, wild_labels(features, sample.labels))
    return replace(sample, features=replace(features, numbers=numbers), labels=labels)


def wild_labels(features: Features, labels: np.ndarray) -> np.ndarray:
    """A mask for wild labels, unless some column tells their rows from the others, and so explains them."""
    wild = are_wild(labels)
    if not wild.any():
        return wild
    for values in features.numbers.T:
        if are_wild(values)[wild].all():
            return np.zeros_like(wild)
    if wild.sum() >= FEWEST_ROWS:
        numbers, categories = features.numbers, features.categories
        among = (numbers[wild].min(0) <= numbers) & (numbers <= numbers[wild].max(0))
        alike = np.hstack([among, categories == categories[wild][0]])
        if (alike[wild].all(0) & (alike.sum(0) <= 2 * wild.sum())).any():
            return np.zeros_like(wild)
    return wild


def _clipped(values: np.ndarray, wild: np.ndarray) -> np.ndarray:
    return values.clip(np.nanmin(values[~wild]), np.nanmax(values[~wild])) if wild.any() else values
